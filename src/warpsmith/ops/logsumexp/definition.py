"""logsumexp in plain PyTorch."""

import math

import torch
from torch import Tensor

from warpsmith.ops.core.checks import widened
from warpsmith.ops.core.routes import are_within, can_read_values, is_differentiated

_FEW = 2**14  # With more elements, the longer formula is the faster.
_LARGE = 32  # `kLargeY` of kernels.cu.


def logsumexp(x: Tensor, dim: int | tuple[int, ...], keepdim: bool = False) -> Tensor:
    """The result is float32 for 16-bit inputs."""
    wide = widened(x)
    if not (x.numel() and x.is_floating_point() and (x.itemsize < 4 or is_differentiated(x))):
        return wide.logsumexp(dim, keepdim)
    # PyTorch's gradient is exp(x - out), in which a large maximum has rounded the sum's log away.
    if can_read_values(x) and x.numel() <= _FEW:
        out = wide.logsumexp(dim, keepdim)
        if are_within(out, -_LARGE, _LARGE):
            return out
    top = wide.detach().amax(dim, keepdim=True)
    shift = top.clamp(torch.finfo(top.dtype).min, torch.finfo(top.dtype).max)
    shifted = wide.sub_(shift) if x.itemsize < 4 else wide - shift  # Our copy may be overwritten.
    top = top if keepdim else top.sum(dim)  # A DTensor has no squeeze of several dimensions.
    # A line of -inf alone gets a sum of 1, so that its gradient is 0 and not NaN.
    return (shifted.exp_().sum(dim, keepdim) + (top == -math.inf)).log() + top
