"""Launch plans of large mixtures. The samples go in chunks, so that the workspace is bounded."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from warpsmith.ops.importance_sampling.problem import Problem
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.plan import (
    WARP,
    Fields,
    KernelInstance,
    Launch,
    Plan,
    ceil_div,
    clamp,
    instance,
    next_power_of_two,
    round_up,
)

_PRODUCTS = Path(__file__).with_name("products.cu")
_REDUCTIONS = Path(__file__).with_name("reductions.cu")

CHUNK_BYTES = 32 * 2**20  # Of a chunk's densities.
STEP = 16
LEAST_SPAN = 4 * STEP  # Of a split, so that its start and its stores are worth it.
THREADS_PER_SM = 1024  # Two waves. A product with fewer tiles than that is split.
NARROW_COST = 1.25  # Of a term in a narrow tile, which reuses its operands less.
ITEM_THREADS = 256  # In a block of the kernels between the products.
ITEM_TERMS = 16  # For each of its threads.
_ITEM_BYTES = 8 * ITEM_THREADS // WARP


class Tile(NamedTuple):
    """`Tile` of tile.cuh."""

    rows: int
    columns: int
    held: int

    @property
    def threads(self) -> int:
        return self.rows // self.held * self.columns // 4


# The first of each is the square one. A moment takes four registers, so a thread holds fewer.
SAMPLE_TILES = (Tile(64, 64, 8), Tile(128, 16, 4))
MOMENT_TILES = (Tile(64, 64, 4), Tile(16, 64, 4), Tile(64, 16, 4))


class Product(NamedTuple):
    """A product for a whole chunk. Its tile and splits serve a shorter last chunk too."""

    tile: Tile
    splits: int

    def fields(self, rows: int, columns: int, depth: int) -> Fields:
        return rows, columns, depth, self.splits, round_up(ceil_div(depth, self.splits), STEP)

    def blocks(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.tile.rows) * ceil_div(columns, self.tile.columns) * self.splits


class Chunk(NamedTuple):
    first_mixture: int
    mixtures: int
    first_row: int
    rows: int


@dataclass
class _Planner:
    """Both passes get the same chunks and splits, and so the same bits."""

    gpu: Gpu
    problem: Problem
    samples: bool = False
    parameters: bool = False
    kept: bool = False
    """Whether the forward pass has left the densities."""
    log_weights_at: int = 0
    start: int = 0
    """The bytes of the workspace before this are not ours."""

    def __post_init__(self) -> None:
        problem = self.problem
        batches, count, self.dim = problem.sizes
        self.gaussians = gaussians = problem.gaussians
        self.all_rows = batches // problem.mixtures * count

        dim_pitch, pitch = round_up(self.dim, 4), round_up(gaussians, 4)
        plane, room = gaussians * dim_pitch, CHUNK_BYTES // 4
        chunks = ceil_div(self.all_rows, max(room // pitch, 1))
        self.rows = rows = ceil_div(self.all_rows, chunks)
        self.mixtures = clamp(room // (rows * pitch + 7 * plane), 1, problem.mixtures)

        self.densities = self._product(SAMPLE_TILES, rows, gaussians, self.dim)
        self.moments = self._product(MOMENT_TILES, gaussians, self.dim, rows)
        self.slopes = self._product(SAMPLE_TILES, rows, self.dim, gaussians)
        self.in_parts = self.samples and self.slopes.splits > 1
        *self.offsets, self.floats = accumulate(
            (
                5 * plane + 3 * pitch,
                (1 if self.kept else self.densities.splits) * rows * pitch,
                round_up(rows, 4),
                self.parameters * self.moments.splits * (2 * plane + pitch),
                self.in_parts * self.slopes.splits * rows * dim_pitch,
            )
        )

        batch_stride, sample_stride, _ = problem.strides
        self.row_stride = batch_stride if count == 1 else sample_stride
        self.ragged = self.all_rows > count and batch_stride != count * self.row_stride
        packed = problem.packed and not self.ragged
        self.source = instance("Samples", problem.inputs.samples.dtype, packed)

    def plan(self, backward: bool) -> Plan:
        launches: list[Launch] = []
        for first in range(0, self.problem.mixtures, self.mixtures):
            mixtures = min(self.mixtures, self.problem.mixtures - first)
            for row in range(0, self.all_rows, self.rows):
                chunk = Chunk(first, mixtures, row, min(self.rows, self.all_rows - row))
                launches += self._launches(chunk, backward)
        return Plan(tuple(launches), self.start + 4 * self.mixtures * self.floats)

    def _product(self, tiles: tuple[Tile, ...], rows: int, columns: int, depth: int) -> Product:
        def cost(tile: Tile) -> float:
            padded = round_up(rows, tile.rows) * round_up(columns, tile.columns)
            return padded * (1 if tile is tiles[0] else NARROW_COST)

        tile = min(tiles, key=cost)
        threads = self.mixtures * Product(tile, 1).blocks(rows, columns) * tile.threads
        splits = clamp(THREADS_PER_SM * self.gpu.sms // threads, 1, depth // LEAST_SPAN)
        return Product(tile, ceil_div(depth, round_up(ceil_div(depth, splits), STEP)))

    def _launches(self, chunk: Chunk, backward: bool) -> Iterator[Launch]:
        rows, dim, gaussians, task = chunk.rows, self.dim, self.gaussians, self.problem.task
        shape = (
            self.problem.fields,
            (*chunk, self.row_stride, int(self.ragged)),
            self.densities.fields(rows, gaussians, dim),
            self.moments.fields(gaussians, dim, rows),
            self.slopes.fields(rows, dim, gaussians),
            (self.log_weights_at, self.start // 4, self.floats, *self.offsets),
        )

        def tiles(template: str, product: Product, rows: int, columns: int) -> Launch:
            name = instance(template, self.source, instance("Tile", *product.tile))
            blocks = chunk.mixtures * product.blocks(rows, columns)
            return Launch(KernelInstance(_PRODUCTS, name), blocks, (product.tile.threads, 1), shape)

        def items(name: str, count: int, threads: int, source: Path = _REDUCTIONS) -> Launch:
            across = min(next_power_of_two(threads), ITEM_THREADS)
            down = ITEM_THREADS // across
            blocks = ceil_div(chunk.mixtures * count, down)
            return Launch(KernelInstance(source, name), blocks, (across, down), shape, _ITEM_BYTES)

        if chunk.first_row == 0:
            yield items("tabulate_planes", gaussians, ceil_div(dim, 4))
        if not self.kept:
            yield tiles("densities", self.densities, rows, gaussians)
        of_row = max(ceil_div(max(gaussians, dim * (task == "kImportance")), ITEM_TERMS), 4)
        yield items(instance("share", self.source, task) if backward else "mix", rows, of_row)
        if self.samples:
            yield tiles("slopes", self.slopes, rows, dim)
        if self.in_parts:
            name = instance("add_slopes", self.problem.inputs.samples.dtype)
            yield items(
                name, rows * ceil_div(dim, 4), ceil_div(self.slopes.splits, ITEM_TERMS), _PRODUCTS
            )
        if self.parameters:
            yield tiles("moments", self.moments, gaussians, dim)
        if self.parameters and chunk.first_row + rows == self.all_rows:
            yield items("add_moments", gaussians * dim, ceil_div(self.moments.splits, ITEM_TERMS))


def plan_log_prob(gpu: Gpu, problem: Problem) -> Plan:
    return _Planner(gpu, problem).plan(backward=False)


def plan_log_weights(gpu: Gpu, problem: Problem, at: int) -> Plan:
    """Leaves them in the workspace, from byte `at` on."""
    batches, count, _ = problem.sizes
    start = round_up(at + 4 * batches * count, 16)
    return _Planner(gpu, problem, log_weights_at=at, start=start).plan(backward=False)


def plan_backward(gpu: Gpu, problem: Problem, samples: bool, parameters: bool, kept: bool) -> Plan:
    return _Planner(gpu, problem, samples, parameters, kept).plan(backward=True)
