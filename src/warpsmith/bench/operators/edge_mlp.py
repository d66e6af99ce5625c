import functools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import warpsmith as ws
from warpsmith.bench.rivals import Rival
from warpsmith.bench.targets import AS_FAST_AS_EAGER, TENTH_OF_EAGER_MEMORY, Target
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
from warpsmith.ops.edge_mlp.function import winning_edges


@dataclass(frozen=True)
class EdgeMlp(Case):
    """`b` graphs of `n` nodes, with `k` edges for each node. Without edge features the layer is an
    `EdgeConv`. Every call gets a bare `edge_index`, so the time includes any sorting."""

    operator = "edge_mlp"
    constants = frozenset({1})

    b: int
    n: int
    k: int
    d: int
    p: int
    h: int
    aggr: str = "max"
    dtype: torch.dtype = torch.float32
    degrees: Literal["even", "power-law"] = "even"
    autocast: bool = False
    """Then the inputs are float32."""

    @property
    def label(self) -> str:
        sizes = f"N={self.b}×{self.n} k={self.k} D={self.d} P={self.p} H={self.h} {self.aggr}"
        return sizes + " power-law" * (self.degrees != "even") + " autocast" * self.autocast

    @property
    def stored_dtype(self) -> torch.dtype:
        return torch.float32 if self.autocast else self.dtype

    @property
    def input_bytes(self) -> int:
        numbers = self.d + self.k * self.p
        return self.b * self.n * (numbers * self.stored_dtype.itemsize + 16 * self.k)

    def cost(self, backward: bool) -> Cost:
        # The nodes' share of the first layer is computed once a node, as is a sum's second layer.
        # Backward doubles all products but that of a maximum's second layer, which is sparse.
        nodes = self.b * self.n
        moved = self.input_bytes + nodes * self.d * self.dtype.itemsize
        dense = self.k * self.p + 2 * self.d + self.d * (self.aggr != "max")
        terms = dense * (3 if backward else 1) + self.k * self.d * (self.aggr == "max")
        return Cost(moved * (1 + backward), 2 * nodes * self.h * terms, product_unit(self.dtype))

    def inputs(self, generator: torch.Generator) -> Tensors:
        def normal(*shape: int, std: float = 1.0) -> Tensor:
            return randn(generator, self.stored_dtype, *shape).mul_(std)

        nodes, d, p, h = self.b * self.n, self.d, self.p, self.h
        return (
            normal(nodes, d),
            self._edges(generator),
            normal(h, 2 * d + p, std=(2 * d + p) ** -0.5),
            normal(h, std=0.1),
            normal(d, h, std=h**-0.5),
            normal(d, std=0.1),
            *([normal(nodes * self.k, p)] if p else []),
        )

    def _edges(self, generator: torch.Generator) -> Tensor:
        """Even degrees come sorted, as from a search for neighbours. A power law does not: of 2¹⁷
        nodes, one receives half of the edges, and one sends a fiftieth."""
        device, count = generator.device, self.b * self.n * self.k
        draws = torch.rand(2, count, generator=generator, device=device, dtype=torch.float64)
        targets = torch.arange(count, device=device) // self.k
        firsts = targets // self.n * self.n
        if self.degrees == "even":
            return torch.stack((firsts + (self.n * draws[0]).long(), targets))
        ranks = (self.n * torch.stack((draws[0] ** 3, draws[1] ** 16))).long()
        return firsts + torch.randperm(self.n, generator=generator, device=device)[ranks]

    def ours(self, *inputs: Tensor) -> Tensor:
        nodes, edges, w1, b1, w2, b2, *features = inputs
        if not features:
            return self.call(self._layer, *inputs)
        with mixed_precision(nodes, self.dtype):
            return ws.edge_mlp(nodes, edges, w1, b1, w2, b2, edge_feats=features[0], aggr=self.aggr)

    @functools.cached_property
    def _layer(self) -> nn.Module:
        return ws.nn.EdgeConv(self.mlp(), self.aggr)

    def mlp(self) -> nn.Module:
        linear = functools.partial(nn.Linear, device="meta")
        return nn.Sequential(linear(2 * self.d + self.p, self.h), nn.SiLU(), linear(self.h, self.d))

    def call(self, layer: nn.Module, *inputs: Tensor) -> Tensor:
        """Calls a layer whose `nn` is an `mlp()`, with the weights among the inputs."""
        names = ("nn.0.weight", "nn.0.bias", "nn.2.weight", "nn.2.bias")
        weights = dict(zip(names, inputs[2:6], strict=True))
        with mixed_precision(inputs[0], self.dtype):
            out: Tensor = torch.func.functional_call(layer, weights, (*inputs[:2], *inputs[6:]))
        return out

    def plain(self, *inputs: Tensor) -> Tensor:
        messages, targets = self._messages(*inputs), inputs[1][1]
        zeros = messages.new_zeros(len(inputs[0]), self.d)
        index = targets[:, None].expand_as(messages)
        if self.aggr == "sum":
            return zeros.scatter_add_(0, index, messages)
        reduction = "amax" if self.aggr == "max" else "mean"
        return zeros.scatter_reduce_(0, index, messages, reduction, include_self=False)

    def _messages(self, *inputs: Tensor) -> Tensor:
        nodes, edges, w1, b1, w2, b2, *features = inputs
        other, own = nodes.index_select(0, edges[0]), nodes.index_select(0, edges[1])
        parts = [own, other, *features] if features else [own, other - own]
        with mixed_precision(nodes, self.dtype):
            return F.linear(F.silu(F.linear(torch.cat(parts, dim=1), w1, b1)), w2, b2)

    def rivals(self) -> list[Rival]:
        options = {"case": self}
        return [
            Rival("pyg", "eager", options),
            Rival("pyg_compiled", "compiled", options, compiles=True),
        ]

    def reference(self, inputs: Tensors, backward: bool) -> Function:
        """Rounding can turn a near tie, so gradients are checked on the operator's own winners. The
        output is then compared on those winners too, which shows that they are true maxima."""
        if not backward or self.aggr != "max":
            return self.plain
        nodes, edges, w1, b1, w2, _, *features = inputs
        feats = features[0] if features else None
        with mixed_precision(nodes, self.dtype):
            winners = winning_edges(
                nodes, edges, w1, b1, w2, edge_feats=feats, differences=not features
            )
        rows, lonely = winners.clamp_min(0), winners < 0
        return lambda *inputs: self._messages(*inputs).gather(0, rows).masked_fill(lonely, 0)

    @classmethod
    def standard(cls) -> list[Workload]:
        def beyond(eager: float, compiled: float) -> tuple[Target, ...]:
            return (
                *(Target("vs_eager", eager), Target("vs_compiled", compiled)),
                *(Target("vs_pyg", eager), Target("vs_pyg_compiled", compiled)),
            )

        clouds = cls(32, 1024, 20, 64, 0, 64)
        molecules = cls(128, 32, 3, 256, 16, 512, dtype=torch.bfloat16, autocast=True)
        skewed = cls(1, 2**17, 16, 64, 0, 64, degrees="power-law")
        level = (Target("vs_eager", 1 / 1.1), Target("vs_pyg", 1 / 1.1))
        faster = (AS_FAST_AS_EAGER, Target("vs_pyg", 1))
        return [
            Workload(clouds, faster, (*beyond(5, 2.5), TENTH_OF_EAGER_MEMORY)),
            Workload(replace(clouds, aggr="sum"), faster, beyond(5, 2)),
            Workload(molecules, level, level),
            Workload(replace(molecules, aggr="sum"), level, level, headline=False),
            Workload(skewed, faster, faster, headline=False),
            Workload(replace(skewed, aggr="sum"), faster, faster, headline=False),
        ]

    @classmethod
    def quick(cls) -> list[Case]:
        return [cls(2, 64, 8, 32, 0, 32), cls(4, 16, 3, 32, 8, 64, "sum", torch.bfloat16)]

    @classmethod
    def sweep(cls, rng: random.Random, max_bytes: int) -> Iterator[Self]:
        count = 24
        for k, d, h in zip(
            spanning(rng, 1, 200, count),
            spanning(rng, 3, 512, count),
            spanning(rng, 16, 1024, count),
            strict=True,
        ):
            p = rng.choice([0, log_uniform(rng, 1, 128)])
            # Eager holds every edge's inputs, hidden layer and message, up to twice over.
            most = max(2, 2 * max_bytes // (4 * (5 * d + p + 2 * h) * k))
            nodes = log_uniform(rng, max(2, most // 256), most)
            n = log_uniform(rng, min(16, nodes), nodes)
            aggr, dtype = rng.choice(["max", "sum", "mean"]), rng.choice(list(DTYPE_NAMES))
            # In 16 bits eager's sums over a hub stall or overflow, and so can't be checked against.
            uneven = dtype == torch.float32 and rng.random() < 0.5
            yield cls(nodes // n, n, k, d, p, h, aggr, dtype, "power-law" if uneven else "even")
