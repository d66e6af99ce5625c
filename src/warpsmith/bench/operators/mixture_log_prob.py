import math
import random
from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor

import warpsmith as ws
from warpsmith.bench.check import map_slices
from warpsmith.bench.operators.mixture import Mixture, log_mixture, log_mixture_by_products
from warpsmith.bench.targets import AS_FAST_AS_EAGER, NEAR_EAGER, Target
from warpsmith.bench.workload import (
    DTYPE_NAMES,
    Case,
    Cost,
    Function,
    Tensors,
    Workload,
    log_uniform,
    randn,
    spanning,
)

_MOST_PARAMETERS = 500_000  # K·D, in the sweep.


class MixtureLogProb(Mixture):
    """The fit of a mixture to data: the means and standard deviations train."""

    operator = "mixture_log_prob"
    logarithms = frozenset({0})
    constants = frozenset({0, 1})

    def cost(self, backward: bool) -> Cost:
        # Two matrix products, and two more for the gradients.
        passes = 2 if backward else 1
        moved = self.input_bytes + 4 * (self.n + 2 * self.k * self.d)
        return Cost(passes * moved, passes * 4 * self.n * self.d * self.k, "3xtf32")

    def inputs(self, generator: torch.Generator) -> Tensors:
        # The components overlap in any number of dimensions, so that all of them count.
        mus, log_stds = randn(generator, torch.float32, 2, self.k, self.d) / math.sqrt(self.d)
        weights = randn(generator, torch.float32, self.k).softmax(0)
        return randn(generator, self.dtype, self.n, self.d), weights, mus, (0.3 * log_stds).exp()

    def ours(self, *inputs: Tensor) -> Tensor:
        return ws.mixture_log_prob(*inputs)

    def plain(self, *inputs: Tensor) -> Tensor:
        return log_mixture(*inputs)

    def plain_forms(self) -> list[Function]:
        return [self.plain, log_mixture_by_products]

    def reference(self, inputs: Tensors, backward: bool) -> Function:
        def in_slices(samples: Tensor, *mixture: Tensor) -> Tensor:
            return map_slices(log_mixture, [samples], mixture, dim=0, elements_each=self.k * self.d)

        return in_slices

    @classmethod
    def standard(cls) -> list[Workload]:
        def fit(d: int, k: int, target: Target) -> Workload:
            return Workload(cls(50_000, d, k), (target,), (target,), headline=False)

        moderate = [fit(d, k, AS_FAST_AS_EAGER) for d, k in ((128, 256), (512, 64), (64, 1024))]
        return [*moderate, fit(768, 256, NEAR_EAGER)]

    @classmethod
    def quick(cls) -> list[Case]:
        return [cls(1024, 48, 40)]

    @classmethod
    def sweep(cls, rng: random.Random, max_bytes: int) -> Iterator[Self]:
        for size in spanning(rng, 16, min(_MOST_PARAMETERS, max_bytes // 64), 16):
            d = log_uniform(rng, max(1, size // 2048), min(size, 2048))
            k = size // d
            # The matrix products hold N × D and N × K values, and the check computes N × K × D.
            most = max(2, min(max_bytes // (16 * max(d, k)), 8 * max_bytes // size))
            n = log_uniform(rng, max(2, most // 16), most)
            yield cls(n, d, k, rng.choice(list(DTYPE_NAMES)))
