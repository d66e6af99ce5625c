import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch

import warpsmith as ws
from warpsmith.bench.operators.reduction import Reduction
from warpsmith.bench.targets import LITTLE_MEMORY, Target
from warpsmith.bench.workload import Case, Cost, Workload

_ON_CHIP_BYTES = 16 * (256 << 10)  # The register files of the largest thread-block cluster.
_SECTOR_BYTES = 32


@dataclass(frozen=True)
class L1Normalize(Reduction):
    operator = "l1_normalize"
    keeps_shape = True
    takes_several_dims = False

    counts_second_read: bool = False
    """Whether the forward roofline, like the backward one, reads twice what can't stay on chip."""

    def ours(self, *inputs: torch.Tensor) -> torch.Tensor:
        return ws.l1_normalize(inputs[0], self.dims[0])

    def plain(self, *inputs: torch.Tensor) -> torch.Tensor:
        (x,) = inputs
        return x / x.abs().mean(self.dims[0], keepdim=True)

    def cost(self, backward: bool) -> Cost:
        read = self.read_bytes + (self.input_bytes if backward else 0)
        if not self._stays_on_chip(2 if backward else 1) and (backward or self.counts_second_read):
            read *= 2
        return Cost(read + self.input_bytes)

    def _stays_on_chip(self, tensors: int) -> bool:
        (dim,) = self.dims
        inner = self.shape[:dim] if self.layout == "transposed" else self.shape[dim + 1 :]
        # A strided row brings along its neighbours in each sector.
        width = min(_SECTOR_BYTES, math.prod(inner) * self.dtype.itemsize)
        return tensors * self.row_length * width <= _ON_CHIP_BYTES

    @classmethod
    def standard(cls) -> list[Workload]:
        def large(case: Self, share: float, *more: Target) -> Workload:
            backward_share = 0.90 if case._stays_on_chip(2) else 0.85
            return Workload(
                case,
                (Target("limit_share", share), *more, LITTLE_MEMORY),
                (Target("limit_share", backward_share),),
            )

        return [
            large(cls((32768, 65535), (1,)), 0.96),
            large(cls((32768, 65535), (1,), torch.bfloat16), 0.93),
            large(cls((262144, 4096), (1,)), 0.96),
            large(cls((64, 1 << 24), (1,)), 0.65, Target("vs_compiled", 1)),
        ]

    @classmethod
    def quick(cls) -> list[Case]:
        return [cls((64, 65535), (1,)), cls((1024, 4096), (1,), torch.bfloat16)]

    @classmethod
    def sweep(cls, rng: random.Random, max_bytes: int) -> Iterator[Self]:
        return (replace(case, counts_second_read=True) for case in super().sweep(rng, max_bytes))
