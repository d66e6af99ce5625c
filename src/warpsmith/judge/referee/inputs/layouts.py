"""The same values in other places of memory."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch

from warpsmith.judge.referee.inputs.nests import Inputs, replace_tensors


@dataclass(frozen=True)
class Layout:
    name: str
    least_axes: int
    """Of those with more than one element."""
    arrange: Callable[[torch.Tensor], torch.Tensor]

    def applies(self, tensor: torch.Tensor) -> bool:
        return sum(size > 1 for size in tensor.shape) >= self.least_axes and tensor.numel() > 0

    def apply(self, inputs: Inputs, targets: Collection[int]) -> Inputs:
        return replace_tensors(inputs, lambda i, t: self.arrange(t) if i in targets else t)


def _transposed(tensor: torch.Tensor) -> torch.Tensor:
    axes = tuple(reversed(range(tensor.dim())))
    return tensor.permute(axes).contiguous().permute(axes)


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def _sliced(tensor: torch.Tensor) -> torch.Tensor:
    """The gaps hold values of the tensor, which are valid where it holds indices."""
    if sum(size > 1 for size in tensor.shape) == 1:
        return torch.stack([tensor, tensor.flip(tuple(range(tensor.dim())))], -1)[..., 0]
    return torch.cat([tensor, tensor[..., :8]], -1)[..., : tensor.shape[-1]]


def _misaligned(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.reshape(-1)
    return torch.cat([flat[-1:], flat])[1:].view(tensor.shape)


LAYOUTS = (
    Layout("transposed", 2, _transposed),
    Layout("channels-last", 3, _channels_last),
    Layout("sliced", 1, _sliced),
    Layout("misaligned", 1, _misaligned),
)
