"""l1_normalize in plain PyTorch."""

import math

import torch
from torch import Tensor

from warpsmith.ops.core.checks import widened
from warpsmith.ops.core.routes import are_within, can_read_values, is_differentiated

_TINY, _TINY_HALF = 1e-30, 2**-14


def l1_normalize(x: Tensor, dim: int = 1, *, reduction: str = "mean", eps: float = 0.0) -> Tensor:
    half = x.dtype is torch.float16
    if can_read_values(x) and not (half and is_differentiated(x)):  # That gradient may overflow.
        divisor = (torch.mean if reduction == "mean" else torch.sum)(x.abs(), dim, keepdim=True)
        if are_within(divisor, max(eps, _TINY_HALF if half else _TINY), math.inf):
            return x / divisor
    wide = widened(x)
    count = x.shape[dim] if reduction == "mean" and x.ndim else 1
    total = wide.abs().sum(dim, keepdim=True)
    if eps:
        total = total.clamp_min(eps * count)
    overwrites = x.itemsize < 4 and not is_differentiated(x)  # A copy that nothing else needs.
    out = wide.div_(total) if overwrites else wide / total
    # The count comes in last, because a mean of subnormal numbers loses most of its digits.
    return (out.mul_(count) if reduction == "mean" else out).to(x.dtype)
