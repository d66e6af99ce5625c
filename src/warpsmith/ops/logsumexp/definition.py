"""logsumexp in plain PyTorch."""

import math

from torch import Tensor

from warpsmith.ops.core.checks import accumulator
from warpsmith.ops.core.routes import is_differentiated


def logsumexp(x: Tensor, dim: int | tuple[int, ...], keepdim: bool = False) -> Tensor:
    """The result is float32 for 16-bit inputs."""
    wide = x.to(accumulator(x.dtype))
    if not (wide.numel() and wide.is_floating_point() and is_differentiated(x)):
        return wide.logsumexp(dim, keepdim)
    # PyTorch's gradient is exp(x - out), in which a large maximum has rounded the sum's log away.
    top = wide.detach().amax(dim, keepdim=True).nan_to_num(0, 0, 0)
    total = (wide - top).exp_().sum(dim, keepdim=True)
    # Lines of -inf alone take a detour through ones, so that their gradient is 0 and not NaN.
    void = total == 0
    out = (total.masked_fill(void, 1).log() + top).masked_fill(void, -math.inf)
    return out if keepdim else out.sum(dim)  # A DTensor has no squeeze of several dimensions.
