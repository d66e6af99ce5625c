import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch

import warpsmith as ws
from warpsmith.bench.check import map_slices
from warpsmith.bench.operators.mixture import (
    Mixture,
    log_mixture,
    log_mixture_by_products,
    log_normal,
)
from warpsmith.bench.targets import LITTLE_MEMORY, TENTH_OF_EAGER_MEMORY, Target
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

_Q_STD = 3.0


@dataclass(frozen=True)
class ImportanceSampling(Mixture):
    """The distributions are the module's defaults, in float32 whatever the samples' dtype."""

    operator = "importance_sampling"
    logarithms = frozenset({2})

    by_products: bool = False
    """Whether the baseline may also expand the squares, which the bundled problem does not."""

    def cost(self, backward: bool) -> Cost:
        # A term takes three operations (subtract, scale, square and add), each an FMA's time.
        # Backward reads the samples and computes the terms again, then does as much for gradients.
        passes = 3 if backward else 1
        return Cost(passes * self.input_bytes, passes * 3 * 2 * self.n * self.d * self.k)

    def inputs(self, generator: torch.Generator) -> Tensors:
        samples = randn(generator, self.dtype, self.n, self.d).mul_(_Q_STD)
        mus = 2 * randn(generator, torch.float32, self.k, self.d)
        weights = mus.new_full((self.k,), 1 / self.k)
        q_mu, q_std = mus.new_zeros(self.d), mus.new_full((self.d,), _Q_STD)
        return samples, weights, mus, torch.ones_like(mus), q_mu, q_std

    def inputs_to_check(self, inputs: Tensors) -> list[Tensors]:
        # In many dimensions a few samples take all the weight. Near q, every sample counts.
        samples, weights, mus, _, q_mu, q_std = inputs
        nearby = mus / math.sqrt(self.d)
        stds = _Q_STD * torch.exp(-0.1 * nearby.abs().flip(0) / math.sqrt(self.d))
        uneven = weights * torch.linspace(0.5, 1.5, self.k, device=weights.device)
        return [inputs, (samples, uneven, nearby, stds, q_mu, q_std)]

    def cotangents(self, generator: torch.Generator, outputs: Tensors) -> Tensors:
        # ess grows with N. Unscaled, its gradient would drown those of the other two outputs.
        mean, ess, log_evidence = super().cotangents(generator, outputs)
        return mean, ess / self.n, log_evidence

    def ours(self, *inputs: torch.Tensor) -> Tensors:
        return ws.importance_sampling(*inputs)

    def plain(self, *inputs: torch.Tensor) -> Tensors:
        return _estimate(inputs[0], _log_weights(*inputs))

    def plain_forms(self) -> list[Function]:
        def by_products(*inputs: torch.Tensor) -> Tensors:
            log_q = log_normal(inputs[0], *inputs[4:])
            return _estimate(inputs[0], log_mixture_by_products(*inputs[:4]) - log_q)

        return [self.plain, by_products] if self.by_products else [self.plain]

    def reference(self, inputs: Tensors, backward: bool) -> Function:
        def in_slices(samples: torch.Tensor, *parameters: torch.Tensor) -> Tensors:
            terms = self.k * self.d
            log_w = map_slices(_log_weights, [samples], parameters, dim=0, elements_each=terms)
            return _estimate(samples, log_w)

        return in_slices

    @classmethod
    def standard(cls) -> list[Workload]:
        backward = Target("vs_compiled", 3), TENTH_OF_EAGER_MEMORY
        speedups = Target("vs_compiled", 10), Target("vs_compiled", 14, stretch=True)
        small_targets = Target("vs_eager", 20), Target("launches", 1)
        return [
            Workload(cls(1 << 24, 16, 3), (Target("limit_share", 0.90), LITTLE_MEMORY), backward),
            Workload(cls(1 << 21, 64, 32), (*speedups, LITTLE_MEMORY), backward),
            Workload(cls(4096, 16, 3), small_targets, timer="loop"),
        ]

    @classmethod
    def quick(cls) -> list[Case]:
        return [cls(65536, 16, 3), cls(2048, 64, 32)]

    @classmethod
    def sweep(cls, rng: random.Random, max_bytes: int) -> Iterator[Self]:
        for d, k in zip(spanning(rng, 1, 512, 24), spanning(rng, 1, 256, 24), strict=True):
            # Eager holds several float32 tensors of N × K × D terms.
            most = max(2, min(max_bytes // (4 * d), max_bytes // (2 * d * k), 1 << 24))
            n = log_uniform(rng, max(2, most // rng.choice([4, 4, 4096])), most)
            yield cls(n, d, k, rng.choice(list(DTYPE_NAMES)), by_products=True)


def _log_weights(samples: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
    weights, mus, stds, q_mu, q_std = parameters
    return log_mixture(samples, weights, mus, stds) - log_normal(samples, q_mu, q_std)


def _estimate(samples: torch.Tensor, log_w: torch.Tensor) -> Tensors:
    log_total = torch.logsumexp(log_w, dim=0)
    w = torch.exp(log_w - log_total)
    mean = (w.unsqueeze(1) * samples).sum(0)
    return mean, 1 / (w**2).sum(), log_total - math.log(len(samples))
