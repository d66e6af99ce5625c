"""The sizes of a call, as every plan of importance sampling sees them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from warpsmith.ops.device.operand import operand
from warpsmith.runtime.plan import Fields, View

RANKS = (2, 1, 2, 2, 1, 1, 1)
"""Of the `Inputs`, without their leading dimensions."""


class Inputs(NamedTuple):
    """The tensors of any of the three functions. Leading dimensions come flattened into one."""

    samples: View
    mix_weights: View | None
    mix_mus: View | None
    mix_stds: View | None
    q_mu: View | None
    q_std: View | None
    log_weights: View | None


@dataclass(frozen=True)
class Problem:
    inputs: Inputs
    weighed: bool = False
    """Whether earlier launches have left the log weights in the workspace."""

    @property
    def task(self) -> str:
        if not self.components:
            return "kGiven"
        return "kImportance" if self.inputs.q_mu else "kLogProb"

    @cached_property
    def sizes(self) -> tuple[int, int, int]:
        count, dim = self.inputs.samples.shape[-2:]
        return next((size for size, _ in self._leading if size != 1), 1), count, dim

    @property
    def components(self) -> int:
        weights = self.inputs.mix_weights
        return weights.shape[-1] if weights and not self.weighed else 0

    @property
    def gaussians(self) -> int:
        return self.components + (self.inputs.q_mu is not None)

    @property
    def mixtures(self) -> int:
        """One for all batches, or one for each."""
        return max(1, *(size for size, _ in self._leading[1:6]))

    @property
    def strides(self) -> tuple[int, int, int]:
        *_, sample_stride, dim_stride = self.inputs.samples.strides
        return self._leading[0][1], sample_stride, dim_stride

    @property
    def packed(self) -> bool:
        """Whether the samples can be loaded four dimensions at a time."""
        return self.sizes[2] % 4 == 0 and self.inputs.samples.is_aligned(4)

    @cached_property
    def fields(self) -> Fields:
        """`Problem` of arguments.cuh."""
        parameters = tuple(
            (operand(view), stride)
            for view, (_, stride) in zip(self.inputs[1:6], self._leading[1:6], strict=True)
        )
        sizes = (*self.sizes, self.components, self.gaussians, self.mixtures)
        return (sizes, self.strides, parameters, operand(self.inputs.log_weights))

    @cached_property
    def _leading(self) -> list[tuple[int, int]]:
        """The size and stride of each input's leading dimension."""
        return [
            (view.shape[0], view.strides[0])
            if view and len(view.shape) > rank and view.shape[0] != 1
            else (1, 0)
            for view, rank in zip(self.inputs, RANKS, strict=True)
        ]
