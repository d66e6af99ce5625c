"""An identity that has Inductor store a tensor and its gradient, as it does before `as_strided`.

Inductor would otherwise repeat a line's logarithm and division for each of the line's elements.
"""

from collections.abc import Callable

import torch
from torch import Tensor


class _Stored(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: object, tensor: Tensor) -> Tensor:
        return _restrided(tensor)

    @staticmethod
    def backward(_ctx: object, grad: Tensor) -> Tensor:
        return _restrided(grad)


def _restrided(tensor: Tensor) -> Tensor:
    # Inductor would drop a mere clone, and in torch 2.11 `as_strided` then loses a slice's offset.
    negated = (-tensor).contiguous()
    return -negated.as_strided(negated.shape, negated.stride())


# An operator, since a function that Dynamo has traced loses its second derivatives.
_LIBRARY = torch.library.Library("warpsmith", "FRAGMENT")
_LIBRARY.define("stored(Tensor tensor) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
_LIBRARY.impl("stored", _Stored.apply, "CompositeImplicitAutograd")
stored: Callable[[Tensor], Tensor] = torch.ops.warpsmith.stored.default
