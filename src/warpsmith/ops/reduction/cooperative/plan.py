"""Launch plans for the cooperative kernel."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from warpsmith.ops.reduction.layout import BLOCK, Axis, Lines
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.plan import (
    VECTOR_BYTES,
    WARP,
    Launch,
    Plan,
    ceil_div,
    round_up,
)

THREADS = 512
BATCH_VECS = 4  # For each thread, over all inputs.
BATCH_BYTES = THREADS * BATCH_VECS * VECTOR_BYTES
MOST_HELD_BATCHES = 5
LEAST_QUEUED_BATCHES = 2
SLOTS_AT_ONCE = 4 * THREADS  # That a block can await.
STRIP_BYTES = (512, 1024, 2048)
SECOND_READ_LOSS = 0.26  # See `_loss`: beyond this, two passes are faster.


class _Cut(NamedTuple):
    """How a block group covers a slab: see partition.cuh."""

    strips: int
    own: int
    overlap: int
    lines: int
    runs: int
    run_vecs: int
    splits: int
    stride: int
    """From step to step: in elements for a whole slab, and in rows for a strip."""
    steps: int


@dataclass(frozen=True)
class _Slabs:
    """Lines as the columns of some matrices, and what a block can hold of them."""

    gpu: Gpu
    lines: Lines
    inner: Axis
    outer: Axis
    located: Lines | None
    """The same with every operand's strides, if threads must know their place: see `RowSums`."""

    @cached_property
    def dense(self) -> bool:
        return all(stride == self.inner.size for stride in self.lines.along.strides)

    @cached_property
    def shifted(self) -> bool:
        """Whether an input lies otherwise than out between 16-byte boundaries."""
        axes, vec_size = (self.lines.along, self.outer), self.lines.vec_size
        return any(
            view.misalignment or any((a.strides[k] - a.strides[-1]) % vec_size for a in axes)
            for k, view in enumerate(self.lines.views)
        )

    @cached_property
    def held(self) -> int:
        """Batches in registers: any more would make the kernel spill."""
        if self.located:
            return 3 if self.lines.itemsize == 4 and self.lines.inputs == 1 else 2
        busy = self.shifted or self.lines.itemsize < 4
        return MOST_HELD_BATCHES - (1 if busy else 0) - (self.lines.inputs - 1)

    @cached_property
    def sums_bytes(self) -> int:
        """A state for each thread, and one for each element of its vector, with gaps."""
        if self.located:
            return 2 * WARP * self.lines.policy.state_bytes
        return (THREADS + THREADS * self.lines.vec_size * 33 // 32) * self.lines.policy.state_bytes

    @cached_property
    def queued(self) -> int:
        """Batches in shared memory."""
        return (self.gpu.shared_bytes - self.sums_bytes) // BATCH_BYTES

    def panels(self, cut: _Cut) -> int:
        return cut.strips * self.outer.size

    def groups(self, cut: _Cut) -> int:
        return min(self.gpu.sms // cut.splits, self.panels(cut))


def plan_cooperative(gpu: Gpu, lines: Lines) -> Plan | None:
    """Reduces and applies. None if it can't serve the lines, or they are better read twice."""
    streamed = len(lines.views)
    located = None if lines.policy.padded and len(lines.along.strides) == streamed else lines
    if located:
        if lines.ragged or not (lines.rows and lines.vectorized):
            return None
        along, *across = (Axis(a.size, a.strides[:streamed]) for a in (lines.along, *lines.across))
        views = lines.views[: lines.inputs], lines.views[lines.inputs :]
        lines = Lines.cut(lines.policy, along, across, *views)
    if streamed > 3 or not lines.uniform or not (axes := lines.inner_and_outer):
        return None
    inner, outer = axes
    slabs = _Slabs(gpu, lines, inner, outer, located)
    are_matrices = all(
        (lines.rows or across == 1) and down >= inner.size
        for across, down in zip(inner.strides, lines.along.strides, strict=True)
    )
    if not are_matrices or lines.views[-1].misalignment or slabs.queued < LEAST_QUEUED_BATCHES:
        return None
    cut = min(_cuts(slabs), key=lambda cut: _loss(slabs, cut), default=None)
    return _plan(slabs, cut) if cut and _loss(slabs, cut) < SECOND_READ_LOSS else None


def _cuts(slabs: _Slabs) -> Iterator[_Cut]:
    sms = slabs.gpu.sms
    for splits in sorted({sms // groups for groups in range(1, sms + 1)}):
        strips = (_strip(slabs, splits, run_bytes) for run_bytes in STRIP_BYTES)
        yield from filter(None, (_whole(slabs, splits), *strips))


def _whole(slabs: _Slabs, splits: int) -> _Cut | None:
    vec_size, columns = slabs.lines.vec_size, slabs.inner.size
    runs, own, cache_line = THREADS // WARP, (WARP - 2 * slabs.shifted) * vec_size, 8 * vec_size
    if not slabs.dense or columns > runs * own:
        return None
    # A step covers whole rows, and whole cache lines if that leaves few threads idle.
    most, unit = splits * runs * own, math.lcm(columns, cache_line)
    unit = unit if 16 * unit <= most else math.lcm(columns, 2 * vec_size)
    if not (stride := most // unit * unit):
        return None
    ragged = slabs.outer.strides[-1] % cache_line != 0
    steps = ceil_div(slabs.lines.along.size * columns + cache_line * ragged, stride)
    return _Cut(1, own, 0, columns, runs, WARP, splits, stride, steps)


def _strip(slabs: _Slabs, splits: int, run_bytes: int) -> _Cut | None:
    along, vec_size, columns = slabs.lines.along, slabs.lines.vec_size, slabs.inner.size
    sector = 2 * vec_size
    overlap = sector * any(
        size % sector for size in (columns, along.strides[-1], slabs.outer.strides[-1])
    )
    # A ragged run takes a sector for the overlap, and one for starting anywhere in a sector.
    widest = run_bytes // slabs.lines.itemsize - 2 * overlap
    if widest >= columns or slabs.shifted or (overlap and not slabs.dense):
        return None
    strips = ceil_div(columns, widest)
    own = round_up(ceil_div(columns, strips), sector)
    run_vecs = (own + 2 * overlap) // vec_size
    runs, period = THREADS // run_vecs, sector // math.gcd(along.strides[-1], sector)
    if not (rows := splits * runs // period * period):
        return None
    splits, steps = ceil_div(rows, runs), ceil_div(along.size + (overlap > 0), rows)
    return _Cut(strips, own, overlap, own + overlap, runs, run_vecs, splits, rows, steps)


def _loss(slabs: _Slabs, cut: _Cut) -> float:
    """The time lost against a copy, as a share of it. The weights are a fit on an H100."""
    vecs, groups, panels = cut.steps * slabs.lines.inputs, slabs.groups(cut), slabs.panels(cut)
    on_chip = (slabs.held + slabs.queued) * BATCH_VECS
    if vecs > on_chip * (3 if cut.strips == 1 else 2):  # L2 would have lost what was dropped.
        return math.inf
    dropped = max(vecs - on_chip, 0)
    short = max(max(slabs.held, slabs.queued) * BATCH_VECS - vecs, 0)
    slots = cut.lines * slabs.lines.inputs / THREADS
    wait = 5 / groups  # While one group waits for its sums, the others keep the memory busy.
    idle = ceil_div(panels, groups) * slabs.gpu.sms / (panels * cut.splits) - 1
    in_an_epoch = 0.2 * (dropped + short) + 0.7 * slots + wait
    return in_an_epoch / vecs + 1.6 * cut.overlap / cut.own + 0.15 * idle


def _plan(slabs: _Slabs, cut: _Cut) -> Plan:
    lines, along, columns = slabs.lines, slabs.lines.along, slabs.inner.size

    whole, groups = cut.strips == 1, slabs.groups(cut)
    # An empty batch takes as many instructions as a full one, so a short epoch gets fewer.
    batches = max(ceil_div(cut.steps * lines.inputs, BATCH_VECS), LEAST_QUEUED_BATCHES)
    held, queued = min(slabs.held, batches - 1), min(slabs.queued, batches)
    few_slots = cut.splits * cut.lines <= SLOTS_AT_ONCE
    places = (
        slabs.outer.strides,
        tuple(cut.own if whole else stride for stride in along.strides),
        tuple(cut.stride * (1 if whole else stride) for stride in along.strides),
        tuple((along.size - 1) * stride + columns for stride in along.strides),
    )
    located = slabs.located
    unused = (0,) * (len(located.along.strides) - len(along.strides)) if located else ()
    rows = (located.along, *located.ranked) if located else ()
    shape = (
        tuple(strides + unused for strides in places),
        (columns, cut.strips, slabs.panels(cut)),
        (cut.own, cut.overlap, cut.runs, cut.run_vecs, cut.lines, cut.splits),
        cut.lines if few_slots else ceil_div(cut.lines, cut.splits),
        batches,
        lines.policy.scalars,
        rows,
    )
    kernel = lines.policy.kernel("cooperative", held, queued, slabs.shifted, len(rows[1:]))
    shared_bytes = queued * BATCH_BYTES + slabs.sums_bytes
    main = Launch(kernel, groups * cut.splits, (THREADS, 1), shape, shared_bytes, cooperative=True)

    # Two tables of slots for each group. Each word of a state has a second one for its epoch.
    slot_words = 2 * groups * (cut.splits + 1) * cut.lines * lines.policy.state_bytes // 4
    kernel = lines.policy.kernel("clear_slots")
    clear = Launch(kernel, ceil_div(slot_words, BLOCK), (BLOCK, 1), (slot_words,))
    return Plan((clear, main), workspace_bytes=8 * slot_words)
