"""Launch plans of the kernels on edge lists. They depend on the layers alone: in a model's training
every batch has another number of nodes and edges, and none needs a new plan."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch

from warpsmith.ops.device.operand import operand
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.plan import (
    WARP,
    Fields,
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
TILE_EDGES = 4  # Of one run.
LONGEST_RUN = 64  # Short runs keep the GPU on one stretch of the list, whose nodes stay in L2.
MOST_PART_BLOCKS = 4  # Of dimensions, whose maxima one warp keeps.
MOST_FUSED_OUT = 128  # Beyond these widths a weight's gradient does not fit in registers.
MOST_FUSED_PAIR = 32
FINISH_THREADS = 256
FINISH_BLOCKS_PER_SM = 8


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


class Kind(NamedTuple):
    """What a plan must know beside the weights."""

    dtype: torch.dtype
    activation: str
    negative_slope: float
    index_dtype: torch.dtype
    pair_dim: int
    feature_dtype: torch.dtype | None
    packed_features: bool


@dataclass(frozen=True, kw_only=True)
class EdgePlan(Plan):
    runs: int
    """That the GPU walks at once."""

    def run_length(self, edges: int) -> int:
        """Such that the last wave of runs is as full as the others."""
        waves = ceil_div(edges, self.runs * LONGEST_RUN)
        return round_up(ceil_div(edges, self.runs * waves), TILE_EDGES)


@dataclass
class Planner:
    gpu: Gpu
    w1: View
    b1: View | None
    w2: View
    b2: View | None
    kind: Kind

    def sums(self) -> EdgePlan:
        walk = self._walk("sums.cu", "sum_runs", blocks_per_sm=4 if self.kind.pair_dim else 6)
        return self._plan(self._prepare(), walk, self._finish("sums.cu", "finish_sums"))

    def maxima(self) -> EdgePlan:
        prepare = self._prepare(second_layer=True)
        return self._plan(prepare, self._maximize(fused=True), *self.finish_maxima().launches)

    def expand(self) -> EdgePlan:
        return self._plan(self._prepare(), self._walk("expand.cu", "expand_runs", blocks_per_sm=4))

    def maxima_of_messages(self) -> EdgePlan:
        walk = self._maximize(fused=False)
        return EdgePlan((walk.launch,), runs=walk.runs)

    def finish_maxima(self) -> EdgePlan:
        return EdgePlan((self._finish("maxima.cu", "finish_maxima"),), runs=1)

    def backward(self, fuses_out: bool, fuses_pair: bool) -> EdgePlan:
        held = (self._widths.out // BLOCK * fuses_out, self._widths.pair // BLOCK * fuses_pair)
        # `Scratch` of backward.cu.
        floats = sum(
            BLOCK * (BLOCK * blocks + SLICE_UNITS + 16) if blocks else 4 for blocks in held
        )
        registers = 96 + 16 * sum(held) + 32 * any(held) * (self.kind.dtype == torch.float32)
        walk = self._walk(
            "backward.cu",
            "differentiate_runs",
            *held,
            self.gpu.hopper,
            blocks_per_sm=max(2, 512 // registers),
            shared_bytes=4 * floats * WARPS,
        )
        return self._plan(self._prepare(backward=True, second_layer=fuses_out), walk)

    class _Walk(NamedTuple):
        launch: Launch
        runs: int

    @functools.cached_property
    def _widths(self) -> Widths:
        return Widths.of(self.w1.shape[0], self.kind.pair_dim, self.w2.shape[0])

    @functools.cached_property
    def _shape(self) -> Fields:
        (hidden, inputs), pair_dim = self.w1.shape, self.kind.pair_dim
        return (
            ((inputs - pair_dim) // 2, hidden, pair_dim, self.w2.shape[0]),
            tuple(width // BLOCK for width in self._widths),
            *map(operand, (self.w1, self.b1, self.w2, self.b2)),
            self.kind.negative_slope,
        )

    def _plan(self, prepare: Launch, walk: _Walk, *others: Launch) -> EdgePlan:
        """With the workspace that `Weights` of tiles.cuh describes."""
        hidden, pair, out = self._widths
        element_bytes = 8 if self.kind.dtype == torch.float32 else 2
        weights = hidden * (2 * pair + out * self._widths.fuses_out) * element_bytes
        return EdgePlan((prepare, walk.launch, *others), 4 * hidden + weights, runs=walk.runs)

    def _prepare(self, backward: bool = False, second_layer: bool = False) -> Launch:
        hidden, pair, out = self._widths
        warps = hidden // BLOCK * max(pair // BLOCK, out // BLOCK * second_layer, 1)
        name = instance("prepare", self.kind.dtype, backward, second_layer)
        kernel = KernelInstance(_FOLDER / "prepare.cu", name)
        return Launch(kernel, ceil_div(warps, WARPS), (WARPS * WARP, 1), self._shape)

    def _maximize(self, fused: bool) -> _Walk:
        blocks = _part_blocks(self.w2.shape[0])
        parts = self._widths.out // (BLOCK * blocks)
        return self._walk(
            "maxima.cu", "maximize_runs", 1, blocks, fused, blocks_per_sm=3, parts=parts
        )

    def _walk(
        self,
        source: str,
        name: str,
        *arguments: int,
        blocks_per_sm: int,
        parts: int = 0,
        shared_bytes: int = 0,
    ) -> _Walk:
        """One wave of blocks. A team has a warp for each of `parts`, or else for each slice."""
        dtype, activation, _, index_dtype, _, feature_dtype, packed = self.kind
        function = activation.title().replace("_", "")
        types = instance("Types", dtype, function, index_dtype, feature_dtype or "void", packed)
        parts = parts or self._widths.hidden // SLICE_UNITS
        blocks_per_sm = min(blocks_per_sm, self.gpu.shared_bytes // (shared_bytes + 1024))
        blocks = max(self.gpu.sms * blocks_per_sm, ceil_div(parts, WARPS))
        kernel = KernelInstance(_FOLDER / source, instance(name, types, *arguments, blocks_per_sm))
        launch = Launch(kernel, blocks, (WARPS * WARP, 1), self._shape, shared_bytes)
        return self._Walk(launch, blocks * WARPS // parts * WARP_RUNS)

    def _finish(self, source: str, name: str) -> Launch:
        kernel = KernelInstance(_FOLDER / source, instance(name, self.kind.dtype))
        return Launch(kernel, self.gpu.sms * FINISH_BLOCKS_PER_SM, (FINISH_THREADS, 1), self._shape)


def _part_blocks(out_dim: int) -> int:
    return ceil_div(out_dim, BLOCK * ceil_div(out_dim, BLOCK * MOST_PART_BLOCKS))
