"""Launch plans of the kernels on edge lists. They depend on the layers alone: in a model's training
every batch has another number of nodes and edges, and none needs a new plan."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import torch

from warpsmith.ops.device.operand import operand
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.plan import (
    WARP,
    KernelInstance,
    Launch,
    Plan,
    View,
    ceil_div,
    instance,
    round_up,
)

_FOLDER = Path(__file__).with_name("kernels")

BLOCK = 16  # The side of a tensor-core product.
SLICE_UNITS = 32
WARPS = 4
WARP_RUNS = 8
TILE_EDGES = 2  # Of one run.
LONGEST_RUN = 64  # Short runs keep the GPU on one stretch of the list, whose nodes stay in L2.
MOST_PART_BLOCKS = 4  # Of dimensions, whose maxima one warp keeps.
MOST_FUSED_OUT = 128  # Beyond these widths a weight's gradient does not fit in registers.
MOST_FUSED_PAIR = 32
MOST_COORDINATES = 32
SPREAD_THREADS = 256
SPREAD_BLOCKS_PER_SM = 4
MOST_STRIPES = 256  # As in rows.cuh.
HUB_EDGES, HUB_COPIES = 64 * 128, 32  # As in hubs.cuh.


class Widths(NamedTuple):
    """H, P and D_out, padded."""

    hidden: int
    pair: int
    out: int

    @classmethod
    def of(cls, hidden: int, pair_dim: int, out_dim: int) -> Self:
        out = round_up(out_dim, BLOCK * _part_blocks(out_dim))
        return cls(round_up(hidden, SLICE_UNITS), round_up(pair_dim, BLOCK), out)

    @property
    def fuses_out(self) -> bool:
        return self.out <= MOST_FUSED_OUT

    @property
    def fuses_pair(self) -> bool:
        return self.pair <= MOST_FUSED_PAIR


class Form(NamedTuple):
    """What the layers compute."""

    activation: str
    negative_slope: float = 0.0
    differences: bool = False
    """Whether w1 takes `[target, source − target]`, as in EdgeConv."""


class Layouts(NamedTuple):
    """The tensors of a call, with no rows where their number depends on the graph."""

    nodes: View
    edge_feats: View | None
    w1: View
    b1: View | None
    w2: View
    b2: View | None
    sources: View
    targets: View
    grad: View | None


@dataclass(frozen=True, kw_only=True)
class Walk(Plan):
    """A plan with a kernel that walks the edges."""

    runs: int
    """That the GPU walks at once."""

    def run_length(self, edges: int) -> int:
        """Such that the last wave of runs is as full as the others."""
        waves = ceil_div(edges, self.runs * LONGEST_RUN)
        return round_up(ceil_div(edges, self.runs * waves), TILE_EDGES)


class Planner:
    """`dtype` is that of the products' operands."""

    def __init__(self, gpu: Gpu, layouts: Layouts, form: Form, dtype: torch.dtype) -> None:
        self.gpu, self.layouts, self.form, self.dtype = gpu, layouts, form, dtype
        nodes, features, w1, _, w2, _, sources, targets, grad = layouts
        dim, self.pair_dim = nodes.shape[1], features.shape[1] if features else 0
        self.widths = hidden, pair, out = Widths.of(w1.shape[0], self.pair_dim, w2.shape[0])
        # Differences of nearby nodes cancel, so their two products must keep their bits. Few
        # features may be coordinates, of which w1 learns to take differences.
        precise = form.differences or (dim <= MOST_COORDINATES and nodes.dtype == torch.float32)
        self.node_dtype = torch.float32 if precise else dtype
        # `Weights` of tiles.cuh.
        elements = hidden * (2 * pair + out * self.widths.fuses_out)
        self.weight_bytes = 4 * hidden + elements * (8 if dtype == torch.float32 else 2)
        self._shape = (
            (dim, w1.shape[0], self.pair_dim, w2.shape[0]),
            tuple(width // BLOCK for width in self.widths),
            *map(operand, (*layouts[:6], grad)),
            (sources.strides[0], targets.strides[0], form.differences, form.negative_slope),
        )

    def prepare(self, fuses_out: bool) -> Plan:
        backward = self.layouts.grad is not None
        name = instance("prepare", self.dtype, self.node_dtype, backward, fuses_out)
        return Plan((self._spread("prepare.cu", name),))

    def sums(self) -> Walk:
        finish = self._spread("sums.cu", instance("finish_sums", self.dtype))
        return self._walk("sums.cu", "sum_runs", (), blocks_per_sm=4, then=(finish,))

    def maxima(self, fused: bool) -> Walk:
        blocks = _part_blocks(self.layouts.w2.shape[0])
        parts = self.widths.out // (BLOCK * blocks)
        then = self.finish_maxima().launches if fused else ()
        blocks_per_sm = 2 if fused and self.dtype == torch.float32 else 3
        return self._walk(
            "maxima.cu", "maximize_runs", (blocks, fused), blocks_per_sm, parts, then=then
        )

    def finish_maxima(self) -> Plan:
        return Plan((self._spread("maxima.cu", instance("finish_maxima", self.dtype)),))

    def expand(self) -> Walk:
        return self._walk("expand.cu", "expand_runs", (), blocks_per_sm=4)

    def backward(self, fuses_out: bool, fuses_pair: bool, has_hubs: bool) -> Walk:
        held = (self.widths.out // BLOCK * fuses_out, self.widths.pair // BLOCK * fuses_pair)
        # `Scratch` of backward.cu.
        floats = sum(
            BLOCK * (BLOCK * blocks + SLICE_UNITS + 16) if blocks else 4 for blocks in held
        )
        registers = 104 + 16 * sum(held) + 32 * any(held) * (self.dtype == torch.float32)
        walk = self._walk(
            "backward.cu",
            "differentiate_runs",
            (*held, self.gpu.hopper),
            blocks_per_sm=max(2, 512 // registers),
            shared_bytes=4 * floats * WARPS,
        )
        if not has_hubs:
            return walk
        find = self._spread("backward.cu", instance("find_hubs", self.layouts.sources.dtype))
        launches = (find, *walk.launches, self._spread("backward.cu", "drain_hubs"))
        return replace(walk, launches=launches)

    def narrow_nodes(self) -> Plan:
        return Plan((self._spread("gradients.cu", instance("narrow_nodes", self.node_dtype)),))

    def finish_weights(self) -> Plan:
        return Plan((self._spread("gradients.cu", "finish_weights"),))

    def _walk(
        self,
        source: str,
        name: str,
        arguments: tuple[int, ...],
        blocks_per_sm: int,
        parts: int = 0,
        shared_bytes: int = 0,
        then: tuple[Launch, ...] = (),
    ) -> Walk:
        """One wave of blocks. A team has a warp for each of `parts`, or else for each slice."""
        features = self.layouts.edge_feats if self.pair_dim else None
        types = instance(
            "Types",
            self.dtype,
            self.form.activation.title().replace("_", ""),
            self.layouts.targets.dtype,
            features.dtype if features else "void",
            features is not None and self.pair_dim % 4 == 0 and features.is_aligned(4),
        )
        parts = parts or self.widths.hidden // SLICE_UNITS
        blocks_per_sm = min(blocks_per_sm, self.gpu.shared_bytes // (shared_bytes + 1024))
        blocks = max(self.gpu.sms * blocks_per_sm, ceil_div(parts, WARPS))
        kernel = KernelInstance(_FOLDER / source, instance(name, types, *arguments, blocks_per_sm))
        launch = Launch(kernel, blocks, (WARPS * WARP, 1), self._shape, shared_bytes)
        return Walk((launch, *then), runs=blocks * WARPS // parts * WARP_RUNS)

    def _spread(self, source: str, name: str) -> Launch:
        """For a kernel whose blocks loop over its work."""
        blocks = self.gpu.sms * SPREAD_BLOCKS_PER_SM
        return Launch(
            KernelInstance(_FOLDER / source, name), blocks, (SPREAD_THREADS, 1), self._shape
        )


def _part_blocks(out_dim: int) -> int:
    return ceil_div(out_dim, BLOCK * ceil_div(out_dim, BLOCK * MOST_PART_BLOCKS))
