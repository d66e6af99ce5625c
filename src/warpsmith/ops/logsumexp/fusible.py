"""logsumexp as torch.compile traces it for training, so that it fuses with its neighbours.

Inductor computes a line's numbers anew for each element that uses them, unless they are stored.
With that done, an element costs what it does in PyTorch's less accurate gradient.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dims: list[int]) -> Tensor:
        top, limits = x.amax(dims, keepdim=True), torch.finfo(x.dtype)
        shift = top.clamp(limits.min, limits.max)
        total = (x - shift).exp().sum(dims, keepdim=True) + (top == -math.inf)
        ctx.save_for_backward(x, _stored(shift), _stored(total))
        ctx.dims = dims
        return _stored(total.log() + top)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, shift, total = ctx.saved_tensors
        powers = (x - shift).exp()
        if not torch.is_grad_enabled():
            return _stored(grad / total) * powers, None
        total = powers.sum(ctx.dims, keepdim=True)  # A second derivative goes through it too.
        return grad / (total + (total == 0)) * powers, None


def _stored(tensor: Tensor) -> Tensor:
    from torch._inductor.inductor_prims import force_stride_order  # It takes a second to import.

    static = all(isinstance(stride, int) for stride in tensor.stride())
    given = tensor if static else tensor.reshape(-1)  # Inductor can't sort symbolic strides.
    stored: Tensor = force_stride_order(given, given.stride())
    return stored if static else stored.view(tensor.shape)


# An operator, since a function that Dynamo has traced loses its second derivatives.
_LIBRARY = torch.library.Library("warpsmith", "FRAGMENT")
_LIBRARY.define(
    "fusible_logsumexp(Tensor x, int[] dims) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,)
)
_LIBRARY.impl("fusible_logsumexp", _LogSumExp.apply, "CompositeImplicitAutograd")
logsumexp: Callable[[Tensor, Sequence[int]], Tensor] = torch.ops.warpsmith.fusible_logsumexp.default
"""It keeps the dimensions."""
