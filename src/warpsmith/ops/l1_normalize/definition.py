"""l1_normalize in plain PyTorch."""

from torch import Tensor

from warpsmith.ops.core.checks import accumulator


def l1_normalize(x: Tensor, dim: int = 1, *, reduction: str = "mean", eps: float = 0.0) -> Tensor:
    wide = x.to(accumulator(x.dtype))
    count = x.shape[dim] if reduction == "mean" and x.ndim else 1
    # The count comes in last, because a mean of subnormal numbers loses most of its digits.
    total = wide.abs().sum(dim, keepdim=True).clamp_min(eps * count)
    return (wide / total).mul_(count).to(x.dtype)
