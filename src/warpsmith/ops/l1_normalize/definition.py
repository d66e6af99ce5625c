"""l1_normalize in plain PyTorch."""

from torch import Tensor

from warpsmith.ops.core.checks import accumulator
from warpsmith.ops.core.routes import is_differentiated


def l1_normalize(x: Tensor, dim: int = 1, *, reduction: str = "mean", eps: float = 0.0) -> Tensor:
    wide = x.to(accumulator(x.dtype))
    count = x.shape[dim] if reduction == "mean" and x.ndim else 1
    total = wide.abs().sum(dim, keepdim=True)
    if eps:
        total = total.clamp_min(eps * count)
    overwrites = x.itemsize < 4 and not is_differentiated(x)  # A copy that nothing else needs.
    out = wide.div_(total) if overwrites else wide / total
    # The count comes in last, because a mean of subnormal numbers loses most of its digits.
    return (out.mul_(count) if reduction == "mean" else out).to(x.dtype)
