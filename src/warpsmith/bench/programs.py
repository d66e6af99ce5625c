"""Training steps as users write them, each with our operators and without.

The host bounds most of them, so they show what the times of single kernels hide.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, distributions

import warpsmith as ws
from warpsmith.bench.targets import Target
from warpsmith.bench.workload import Case, Cost, Function, Tensors, Workload, randn

_Shape = tuple[int, ...]
_LogSumExp = Callable[[Tensor, int], Tensor]


@dataclass(frozen=True)
class Program(Case):
    """Forward and backward, on normal inputs of the given shapes."""

    operator = "program"

    title: str
    with_ours: Function
    with_torch: Function
    shapes: tuple[_Shape, ...]
    later_shapes: tuple[_Shape, ...] = ()
    """Of the only input, one for each step."""
    dtype: torch.dtype = torch.float32

    @property
    def label(self) -> str:
        return self.title

    @property
    def input_bytes(self) -> int:
        return sum(map(math.prod, self.shapes)) * self.dtype.itemsize

    def cost(self, backward: bool) -> Cost:
        return Cost(2 * self.input_bytes)

    def inputs(self, generator: torch.Generator) -> Tensors:
        return tuple(randn(generator, self.dtype, *shape) for shape in self.shapes)

    def steps(self, generator: torch.Generator) -> Iterator[Tensors] | None:
        steps = ((randn(generator, self.dtype, *shape),) for shape in self.later_shapes)
        return steps if self.later_shapes else None

    def ours(self, *inputs: Tensor) -> Tensor | Tensors:
        return self.with_ours(*inputs)

    def plain(self, *inputs: Tensor) -> Tensor | Tensors:
        return self.with_torch(*inputs)

    @classmethod
    def standard(cls) -> list[Workload]:
        def workload(program: Case, speedup: float) -> Workload:
            targets = (Target("vs_eager", speedup),)
            return Workload(program, targets, backward_targets=targets, headline=False)

        return [workload(program, speedup) for program, speedup in _programs(shrink=1)]

    @classmethod
    def quick(cls) -> list[Case]:
        return [program for program, _ in _programs(shrink=16)]

    @classmethod
    def sweep(cls, rng: random.Random, max_bytes: int) -> Iterator[Case]:
        return iter(())


def _programs(shrink: int) -> Iterator[tuple[Program, float]]:
    """Each with the speedup that it should reach."""

    def by_logsumexp(
        title: str, step: Function, *shapes: _Shape, later: tuple[_Shape, ...] = ()
    ) -> Program:
        ours, plain = partial(step, ws.logsumexp), partial(step, torch.logsumexp)
        return Program(title, ours, plain, shapes, later)

    calls = 50 // shrink
    yield by_logsumexp(f"{calls} calls of logsumexp 50×256", _each, *[(50, 256)] * calls), 1 / 0.85
    steps = 128 // shrink
    yield by_logsumexp(f"CRF T={steps} B=32 K=17", _crf, (steps, 32, 17), (17, 17)), 1
    n = 1024 // shrink + 1
    yield by_logsumexp(f"Sinkhorn 8×{n}×{n}, 20 iterations", sinkhorn, (8, n, n)), 1
    longest = 512 // shrink
    sizes = random.Random(0).sample(range(20, longest + 1), 96 // shrink)
    first, *later = ((16, size, size) for size in sizes)
    title = f"logsumexp 16×L×L, a new L up to {longest} in each step"
    yield by_logsumexp(title, _mean_of_rows, first, later=tuple(later)), 1 / 2
    n = 100_000 // shrink
    yield Program(f"self_normalize {n}×4", ws.self_normalize, _self_normalize, ((n, 4), (n,))), 1
    n = 8192 // shrink
    yield Program(f"l1_normalize {n}×1024", ws.l1_normalize, _l1_normalize, ((n, 1024),)), 1
    n = 512 // shrink
    shapes = (n, 2), (n, 10), (n, 10, 2), (n, 10, 2)
    title = f"mixture density network B={n} K=10 D=2"
    yield Program(title, _density_loss, _density_loss_by_distributions, shapes), 1


def _each(logsumexp: _LogSumExp, *inputs: Tensor) -> Tensor:
    return torch.stack([logsumexp(x, 0) for x in inputs])


def _crf(logsumexp: _LogSumExp, emissions: Tensor, transitions: Tensor) -> Tensor:
    """The forward algorithm, which gives the log-partition function."""
    alpha, *later = emissions.unbind()
    for emission in later:
        alpha = chain_step(logsumexp, alpha, transitions) + emission
    return logsumexp(alpha, 1)


def chain_step(logsumexp: _LogSumExp, alpha: Tensor, transitions: Tensor) -> Tensor:
    return logsumexp(alpha[:, :, None] + transitions, 1)


def sinkhorn(logsumexp: _LogSumExp, scores: Tensor, iterations: int = 20) -> Tensor:
    u = v = scores.new_zeros(scores.shape[:2])
    for _ in range(iterations):
        u = -logsumexp(scores + v[:, None], 2)
        v = -logsumexp(scores + u[:, :, None], 1)
    return scores + u[:, :, None] + v[:, None]


def _mean_of_rows(logsumexp: _LogSumExp, scores: Tensor) -> Tensor:
    return logsumexp(scores, 2).mean()


def _self_normalize(values: Tensor, log_weights: Tensor) -> Tensors:
    log_total = log_weights.logsumexp(0)
    weights = (log_weights - log_total).exp()
    return weights @ values, 1 / weights.square().sum(), log_total - math.log(len(values))


def _l1_normalize(x: Tensor) -> Tensor:
    return x / x.abs().mean(1, keepdim=True)


def _density_loss(y: Tensor, logits: Tensor, mus: Tensor, log_stds: Tensor) -> Tensor:
    return -ws.mixture_log_prob(y[:, None], logits.softmax(1), mus, log_stds.exp()).mean()


def _density_loss_by_distributions(
    y: Tensor, logits: Tensor, mus: Tensor, log_stds: Tensor
) -> Tensor:
    # By default each distribution checks its arguments, and so waits for the GPU.
    normals = distributions.Normal(mus, log_stds.exp(), validate_args=False)
    mixture = distributions.MixtureSameFamily(
        distributions.Categorical(logits=logits, validate_args=False),
        distributions.Independent(normals, 1, validate_args=False),
        validate_args=False,
    )
    log_prob: Tensor = mixture.log_prob(y)
    return -log_prob.mean()
