import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F

import warpsmith as ws
from warpsmith.bench.check import map_slices
from warpsmith.bench.targets import AS_FAST_AS_EAGER, LITTLE_MEMORY, TENTH_OF_EAGER_MEMORY, Target
from warpsmith.bench.workload import (
    DTYPE_NAMES,
    Case,
    Cost,
    Function,
    Tensors,
    Workload,
    log_uniform,
    mixed_precision,
    product_unit,
    randn,
    spanning,
)
from warpsmith.ops.pairwise_readout.function import winning_edges


@dataclass(frozen=True)
class PairwiseReadout(Case):
    """The mask keeps `edges` percent of the edges, at random."""

    operator = "pairwise_readout"
    constants = frozenset({2})

    b: int
    n: int
    d: int
    p: int
    h: int
    dtype: torch.dtype = torch.float32
    edges: int = 70

    @property
    def label(self) -> str:
        return f"B={self.b} N={self.n} D={self.d} P={self.p} H={self.h} {self.edges}% edges"

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def input_bytes(self) -> int:
        return self.b * self.n * (self.n * self.p + self.d) * self.stored_dtype.itemsize

    def cost(self, backward: bool) -> Cost:
        # Only live edges count, and the nodes' share of the first layer is computed once a node.
        # Backward adds the writing of the gradients; its arithmetic is on few edges and left out.
        nodes = self.b * self.n
        live = nodes * self.n * self.edges // 100
        moved = (live * self.p + nodes * (self.n + 2 * self.d)) * self.stored_dtype.itemsize
        moved += self.input_bytes if backward else 0
        flops = 2 * self.h * (live * (self.p + self.d) + nodes * 2 * self.d)
        return Cost(moved, flops, product_unit(self.dtype))

    def inputs(self, generator: torch.Generator) -> Tensors:
        def normal(*shape: int, std: float = 1.0) -> torch.Tensor:
            return randn(generator, self.stored_dtype, *shape).mul_(std)

        b, n, d, p, h = self.b, self.n, self.d, self.p, self.h
        chance = torch.rand(b, n, n, generator=generator, device=generator.device)
        return (
            normal(b, n, d),
            normal(b, n, n, p),
            (chance < self.edges / 100).to(self.dtype),
            normal(h, 2 * d + p, std=(2 * d + p) ** -0.5),
            normal(h, std=0.1),
            normal(d, h, std=h**-0.5),
            normal(d, std=0.1),
            1 + normal(d, std=0.1),
            normal(d, std=0.1),
        )

    def ours(self, *inputs: torch.Tensor) -> torch.Tensor:
        nodes, pair_feats, mask, w1, b1, w2, b2, weight, bias = inputs
        with mixed_precision(nodes, self.dtype):
            return ws.pairwise_readout(nodes, pair_feats, mask, w1, b1, w2, b2, weight, bias)

    def plain(self, *inputs: torch.Tensor) -> torch.Tensor:
        nodes, pair_feats, mask, *layers, weight, bias = inputs
        with mixed_precision(nodes, self.dtype):
            pooled = _messages(nodes, pair_feats, mask, nodes, *layers).max(dim=2).values
            return nodes + F.layer_norm(pooled, (self.d,), weight, bias)

    def reference(self, inputs: Tensors, backward: bool) -> Function:
        """Unlike the plain module, it pools a node with no edge to zeros.

        Rounding can turn a near tie, so gradients are checked on the operator's own winners. The
        output is then compared on those winners too, which shows that they are true maxima.
        """

        def pool_maximum(*parts: torch.Tensor) -> torch.Tensor:
            pooled = _messages(*parts).amax(dim=2)
            return pooled.masked_fill(pooled == -math.inf, 0)

        def pool_winners(winners: torch.Tensor, *parts: torch.Tensor) -> torch.Tensor:
            pooled = _messages(*parts).gather(2, winners.clamp(min=0).unsqueeze(2)).squeeze(2)
            return pooled.masked_fill(winners < 0, 0)

        pool = pool_winners if backward else pool_maximum
        with mixed_precision(inputs[0], self.dtype):
            winners = [winning_edges(*inputs[:7]).long()] if backward else []

        def in_slices(*inputs: torch.Tensor) -> torch.Tensor:
            nodes, pair_feats, mask, *layers, weight, bias = inputs
            with mixed_precision(nodes, self.dtype):
                pooled = map_slices(
                    pool,
                    [*winners, nodes, pair_feats, mask],
                    [nodes, *layers],
                    dim=1,
                    elements_each=self.b * self.n * max(2 * self.d + self.p, self.h),
                )
                return nodes + F.layer_norm(pooled, (self.d,), weight, bias)

        return in_slices

    @classmethod
    def standard(cls) -> list[Workload]:
        def large(dtype: torch.dtype, speedup: float, stretch: float) -> list[Workload]:
            case = cls(32, 256, 96, 16, 192, dtype)
            dense, sparse = replace(case, edges=100), replace(case, edges=5)
            speedups = Target("vs_compiled", speedup), Target("vs_compiled", stretch, stretch=True)
            backward = Target("vs_compiled", 4), TENTH_OF_EAGER_MEMORY
            return [
                Workload(case, (*speedups, LITTLE_MEMORY), backward),
                Workload(dense, headline=False),
                Workload(sparse, (Target("vs_baseline", 4, baseline=dense.name),), headline=False),
            ]

        scenes = _Autocast(8, 36, 256, 32, 512, torch.bfloat16, edges=100)
        small_targets = Target("vs_eager", 8), Target("launches", 2)
        return [
            *large(torch.float32, 6, 8),
            *large(torch.bfloat16, 7, 10),
            Workload(cls(4, 24, 96, 16, 192), small_targets, timer="loop"),
            Workload(scenes, (AS_FAST_AS_EAGER,), (AS_FAST_AS_EAGER,), headline=False),
        ]

    @classmethod
    def quick(cls) -> list[Case]:
        return [cls(4, 48, 96, 16, 192), cls(2, 24, 96, 16, 192, torch.bfloat16)]

    @classmethod
    def sweep(cls, rng: random.Random, max_bytes: int) -> Iterator[Self]:
        count = 24
        for n, d, h, edges in zip(
            spanning(rng, 5, 2000, count),
            spanning(rng, 20, 512, count),
            spanning(rng, 20, 512, count),
            spanning(rng, 2, 100, count),
            strict=True,
        ):
            p = log_uniform(rng, 1, 64)
            # Eager holds every edge's inputs, hidden layer and message, up to twice over.
            edge_bytes = 4 * (3 * d + p + h)
            n = max(5, min(n, math.isqrt(32 * max_bytes // edge_bytes)))
            most = max(1, min(1024, 2 * max_bytes // (edge_bytes * n * n)))
            yield cls(log_uniform(rng, 1, most), n, d, p, h, rng.choice(list(DTYPE_NAMES)), edges)


class _Autocast(PairwiseReadout):
    """On float32 inputs."""

    @property
    def label(self) -> str:
        return super().label.replace("100% edges", "every edge") + " autocast"

    @property
    def stored_dtype(self) -> torch.dtype:
        return torch.float32


def _messages(
    receivers: torch.Tensor,
    pair_feats: torch.Tensor,
    mask: torch.Tensor,
    senders: torch.Tensor,
    *layers: torch.Tensor,
) -> torch.Tensor:
    """Every edge's message, and -inf on those that the mask drops."""
    w1, b1, w2, b2 = layers
    shape = (*mask.shape, -1)
    edges = [receivers.unsqueeze(2).expand(shape), senders.unsqueeze(1).expand(shape), pair_feats]
    messages = F.linear(F.silu(F.linear(torch.cat(edges, dim=-1), w1, b1)), w2, b2)
    return messages.masked_fill(mask.unsqueeze(-1) < 0.5, -math.inf)
