"""logsumexp in plain PyTorch."""

from torch import Tensor

from warpsmith.ops.core.checks import accumulator
from warpsmith.ops.core.routes import is_differentiated


def logsumexp(x: Tensor, dim: int | tuple[int, ...], keepdim: bool = False) -> Tensor:
    """The result is float32 for 16-bit inputs."""
    if not (x.numel() and x.is_floating_point() and (x.itemsize < 4 or is_differentiated(x))):
        return x.to(accumulator(x.dtype)).logsumexp(dim, keepdim)
    # PyTorch's gradient is exp(x - out), in which a large maximum has rounded the sum's log away.
    wide = x.to(accumulator(x.dtype))
    top = wide.detach().amax(dim, keepdim=True)
    shift = top.nan_to_num(0, 0, 0)
    shifted = wide.sub_(shift) if x.itemsize < 4 else wide - shift  # Our copy may be overwritten.
    # Only a line of -inf alone sums to under 1. Clamped, its gradient is 0 and not NaN.
    log_total = shifted.exp_().sum(dim, keepdim).clamp_min(0.5).log()
    return log_total + (top if keepdim else top.sum(dim))  # A DTensor can't squeeze several.
