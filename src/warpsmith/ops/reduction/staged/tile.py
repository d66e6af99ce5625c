"""How a tile of tile.cuh lies in shared memory."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from warpsmith.ops.reduction.layout import LARGEST_BLOCK, Axis, Lines
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.plan import (
    WARP,
    Fields,
    Launch,
    ceil_div,
    clamp,
    next_power_of_two,
    round_up,
)

INNER, ALONG, OUTER, LAYERS = AXES = range(4)
LARGE_BLOCKS_PER_SM = 2  # One computes while the other waits for memory.
BANKS = 32  # Of shared memory, 4 bytes wide.
HARMLESS_PASSES = 2  # Of shared memory for one access: they hide behind global memory.
LEAST_ELEMENTS = 16  # For each thread of a line, to be worth its part of the sum.
RESERVED_BYTES = 1 << 10  # Of shared memory, which the driver takes for each block.


class Threads(NamedTuple):
    rows: bool
    """Whether a line's threads are neighbours."""
    line_threads: int
    block_lines: int


class _Staging(NamedTuple):
    """One tensor's part of a tile: `Staging` of tile.cuh, in elements."""

    pitches: tuple[int, ...] = (0, 0, 0, 0)
    cut: int | None = None
    run_stride: int = 0
    vecs: int = 1
    size: int = 0


@dataclass(frozen=True)
class StagedTile:
    """A box of `size` elements along the four `axes`."""

    lines: Lines
    axes: tuple[Axis, ...]
    size: tuple[int, ...]
    overlap: int = 0

    @classmethod
    def of_one_line(cls, lines: Lines, layers: Axis | None = None) -> Self | None:
        """None for mixed dtypes, empty lines, or lines that it takes more axes to tell apart."""
        layers = layers or lines.unit
        if not (axes := lines.inner_and_outer) or lines.along.size == 0 or not lines.uniform:
            return None
        inner, outer = axes
        if 0 < layers.x < inner.x and outer.size == 1:
            inner, outer = outer, inner
        return cls(
            lines, (inner, lines.along, outer, layers), (1, lines.along.size, 1, layers.size)
        )

    def resized(self, width: int, height: int, slabs: int = 1) -> Self:
        """At most so large, and no larger than it takes to cover the axes with as many tiles."""
        inner, along, outer, layers = (axis.size for axis in self.axes)
        height = ceil_div(along, ceil_div(along, max(height, 1)))
        sector, overlap = 2 * self.lines.vec_size, 0
        if width < inner:
            overlap = sector * any(
                self.lines.out(axis) % sector for axis in self.axes[1:] if axis.size > 1
            )
            steps = ceil_div(inner - overlap, width - overlap)
            width = round_up(ceil_div(inner - overlap, steps), sector) + overlap
        size = (min(width, inner), height, clamp(slabs, 1, outer), layers)
        return replace(self, size=size, overlap=overlap)

    @property
    def steps(self) -> tuple[int, ...]:
        """From one tile to the next."""
        return (self.size[INNER] - self.overlap, *self.size[1:])

    @cached_property
    def counts(self) -> tuple[int, ...]:
        """How many tiles cover each axis."""
        sizes = (self.axes[INNER].size - self.overlap, *(axis.size for axis in self.axes[1:]))
        return tuple(map(ceil_div, sizes, self.steps))

    @property
    def panels(self) -> int:
        """A panel is the tiles that share their lines."""
        return self.counts[INNER] * self.counts[OUTER]

    @property
    def held_lines(self) -> int:
        return self.size[INNER] * self.size[OUTER]

    @cached_property
    def held_tensors(self) -> range:
        """Those that need room of their own. The output overwrites an input that lies alike."""
        views, out = self.lines.views, self.lines.inputs
        alike = (
            self.lines.maps
            and views[0].misalignment == views[out].misalignment
            and all(axis.x == axis.strides[out] for axis in self.axes if axis.size > 1)
            and self._stagings[0] == self._stagings[out]
        )
        return range(len(views) - alike)

    @cached_property
    def bytes(self) -> float:
        """Infinite if the tile is not made of runs in every tensor."""
        stagings = (self._stagings[tensor] for tensor in self.held_tensors)
        sizes = [staging.size if staging else math.inf for staging in stagings]
        return sum(sizes) * self.lines.itemsize

    def threads(self, block: int) -> Threads:
        """About `block` of them.

        Rows or slabs that lie a little off a multiple of 128 bytes apart start in a few banks. A
        warp then does better to take more threads of fewer lines.
        """
        return self._column_threads(block) if self.size[INNER] > 1 else self._row_threads(block)

    def _row_threads(self, block: int) -> Threads:
        block_lines = min(next_power_of_two(self.held_lines), block)
        line_threads = block // block_lines
        if line_threads < WARP:
            choices = (Threads(rows, line_threads, block_lines) for rows in (False, True))
            return min(choices, key=self._bank_passes)
        # Rows take a warp each, or the whole block in turn.
        return Threads(True, WARP, block_lines) if line_threads == WARP else Threads(True, block, 1)

    def _column_threads(self, block: int) -> Threads:
        block_lines = ceil_div(self.held_lines, ceil_div(self.held_lines, block))
        choices = [Threads(False, block // block_lines, block_lines)]
        if self.counts[ALONG] == 1:  # Else a thread can't take several lines in turn.
            fewest = 2 * block // next_power_of_two(block_lines)
            most = min(self.size[ALONG] // LEAST_ELEMENTS, WARP)
            choices += [Threads(True, n, block // n) for n in (fewest, 2 * fewest) if n <= most]
        return min(choices, key=lambda threads: max(self._bank_passes(threads), HARMLESS_PASSES))

    def _bank_passes(self, threads: Threads) -> float:
        """How many passes shared memory takes on average to give the first warp its elements."""
        if self.size[LAYERS] > 1:  # These avoid clashes by their swizzle.
            return 1
        rows, per_line, block_lines = threads
        spots = [divmod(i, per_line) if rows else divmod(i, block_lines)[::-1] for i in range(WARP)]
        passes = []
        for tensor, staging in enumerate(self._stagings):
            across, along, down, _ = (staging or _Staging()).pitches
            elements = (
                line % self.size[INNER] * across + line // self.size[INNER] * down + thread * along
                for line, thread in spots
            )
            words = {element * self.lines.itemsize // 4 for element in elements}
            visits = 1 + (
                tensor < self.lines.inputs
            )  # An input is read for its sum, and to be mapped.
            passes += visits * [max(Counter(word % BANKS for word in words).values())]
        return statistics.fmean(passes)

    def launch(
        self, kernel: str, *options: int, blocks: int, threads: Threads, tiles: int = 1
    ) -> Launch:
        rows, line_threads, block_lines = threads
        block = line_threads * block_lines
        start, stagings = 0, []
        for tensor in range(len(self.lines.views)):
            staging = self._stagings[tensor] or _Staging()
            held = tensor in self.held_tensors
            span = 1 + sum((axis.size - 1) * axis.strides[tensor] for axis in self.axes)
            stagings.append((span, *self._fields(staging, start * held, block)))
            start += staging.size * held
        tile_bytes, splits = start * self.lines.itemsize, ceil_div(self.counts[ALONG], tiles)
        box = (self.axes, self.size, self.counts, _divisor(self.size[INNER]), self.overlap)
        return Launch(
            self.lines.policy.kernel(kernel, rows, *options),
            blocks,
            threads=(line_threads, block_lines) if rows else (block_lines, line_threads),
            shape=(
                *box,
                _divisor(line_threads),
                self._swizzle,
                *stagings,
                tile_bytes,
                self.lines.count,
                splits,
                tiles,
                self.lines.policy.scalars,
            ),
            shared_bytes=tile_bytes + block * self.lines.policy.state_bytes * (line_threads > 1),
        )

    @property
    def _swizzle(self) -> int:
        """The address bits of the words in a vector, if every vector lies within one line."""
        axes = [axis for axis in self.axes if axis.size > 1]
        whole = [axis.size if axis.x == 1 else axis.x for axis in axes]
        dense = [a for a in AXES if self.axes[a].x == 1 and self.axes[a].size > 1]
        uncut = dense == [LAYERS] or (dense == [ALONG] and self.counts[ALONG] == 1)
        aligned = not self.lines.views[0].misalignment
        return 0b1100 * (uncut and aligned and not any(n % self.lines.vec_size for n in whole))

    @cached_property
    def _stagings(self) -> list[_Staging | None]:
        return [self._staging(tensor) for tensor in range(len(self.lines.views))]

    def _staging(self, tensor: int) -> _Staging | None:
        vec_size = self.lines.vec_size
        strides = [axis.strides[tensor] for axis in self.axes]
        left = sorted((a for a in AXES if self.size[a] > 1), key=strides.__getitem__)
        run, whole = 1, True
        while left:
            stride = strides[left[0]]
            # Reads may pass over a small gap, unless another tile lies in it.
            joins = stride == run or (tensor < self.lines.inputs and whole and stride <= 2 * run)
            # At such a stride a warp's lines would start in a few banks, so they get padding.
            clashes = left == [OUTER] and self.size[INNER] < WARP and stride % (2 * vec_size) == 0
            if not joins or (clashes and stride):
                break
            axis = left.pop(0)
            run, whole = run + (self.size[axis] - 1) * stride, self.counts[axis] == 1
        if len(left) > 1 or (left and run < 1.5 * vec_size):
            return None

        starts = [strides[a] * self.steps[a] for a in AXES if self.counts[a] > 1]
        starts += [strides[a] for a in left]
        ragged = self.lines.views[tensor].misalignment or any(s % vec_size for s in starts)
        reach = run + (vec_size - 1) * bool(ragged)
        vecs = ceil_div(reach, vec_size)
        if not left:
            return _Staging(tuple(strides), vecs=vecs, size=vecs * vec_size)
        (cut,) = left
        stride = strides[cut]
        pitch = reach + (stride - reach) % vec_size
        strides[cut] = pitch = pitch + vec_size * (cut == OUTER and pitch % (2 * vec_size) == 0)
        size = round_up((self.size[cut] - 1) * pitch + reach, vec_size)
        return _Staging(tuple(strides), cut, stride, vecs, size)

    def _fields(self, staging: _Staging, start: int, block: int) -> Fields:
        pitches, cut, run_stride, vecs, _ = staging
        runs, run_pitch = (1, 0) if cut is None else (self.size[cut], pitches[cut])
        vec_size = self.lines.vec_size
        short = runs > 1.5 * vec_size or (runs > 1 and vecs < block // 2)
        period = max(block // vecs // vec_size, 1) * vec_size * short
        cuts = tuple(int(a == cut) for a in AXES)
        return start, pitches, cuts, run_stride, run_pitch, _divisor(vecs), period


def tile_room(gpu: Gpu, lines: Lines) -> int:
    """The shared memory for the largest tile."""
    share = (gpu.shared_bytes + RESERVED_BYTES) // LARGE_BLOCKS_PER_SM
    return share - RESERVED_BYTES - LARGEST_BLOCK * max(lines.policy.state_bytes, 8)


def _divisor(value: int) -> Fields:
    return value, ceil_div(2**31, value)
