"""logsumexp in plain PyTorch."""

import math

from torch import Tensor

from warpsmith.ops.core.checks import accumulator


def logsumexp(x: Tensor, dim: int | tuple[int, ...], keepdim: bool = False) -> Tensor:
    """The result is float32 for 16-bit inputs."""
    wide = x.to(accumulator(x.dtype))
    # Lines of -inf alone take a detour through zeros, so that their gradient is 0 and not NaN.
    void = (wide == -math.inf).all(dim, keepdim=True)
    out = wide.masked_fill(void, 0).logsumexp(dim, keepdim=True).masked_fill(void, -math.inf)
    return out if keepdim else out.squeeze(dim)
