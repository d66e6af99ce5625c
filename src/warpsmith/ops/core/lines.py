"""Launch plans for the kernels of lines.cuh."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from warpsmith.runtime.card import Card
from warpsmith.runtime.plan import (
    VECTOR_BYTES,
    WARP,
    Kernel,
    Launch,
    Plan,
    View,
    ceil_div,
    clamp,
    instance,
    next_power_of_two,
    round_up,
)

BLOCK = 256
LARGEST_BLOCK = 512
LARGEST_CLUSTER = 8
STREAMING_PACKS = 4  # 64 bytes in flight for each thread keep the memory system full.
RESIDENT_PACKS = 16  # 64 registers of data, over all inputs.
# A block's tiles are bounded to shorten the last wave, and a thread's chain of float additions.
MOST_ROW_TILES = 8
MOST_COLUMN_TILES = 64  # Each split of a column leaves a state for every line of the block.
BLOCKS_PER_SM = 16  # Lines are split until there are this many blocks.
ELEMENT_COLUMNS = 128  # In a block, so that few of its sectors are shared with a neighbour.
SHORT_COLUMN = 16
SLAB_PACKS = 4 * BLOCK
RESULT_BYTES = 16
STATE_BYTES = 8
TOTAL_BYTES = 16


class Axis(NamedTuple):
    """A size, and the stride of each tensor along it."""

    size: int
    x: int = 0
    grad: int = 0
    out: int = 0
    line: int = 0


class Operator(NamedTuple):
    """An `Op` of lines.cuh."""

    source: Path
    name: str
    weight: float = 1.0
    eps: float = 0.0


class Tiling(NamedTuple):
    packs: int
    members: int
    """Threads of a block that share a line."""
    slots: int
    """Lines in a block, or packs of them."""
    splits: int = 1
    tiles: int = 1


def merge_axes(axes: Iterable[Axis], by: str) -> list[Axis]:
    """The fewest axes that cover the same elements, densest in the tensor `by` first."""
    merged: list[Axis] = []
    for axis in sorted((a for a in axes if a.size != 1), key=lambda a: _spacing(a, by)):
        if merged and axis[1:] == tuple(merged[-1].size * stride for stride in merged[-1][1:]):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * axis.size)
        else:
            merged.append(axis)
    return merged


def _spacing(axis: Axis, tensor: str) -> float:
    return (axis.size > 1 and getattr(axis, tensor)) or math.inf


@dataclass(frozen=True)
class Lines:
    """Some tensors of one shape, cut into lines."""

    operator: Operator
    along: Axis
    across: Sequence[Axis]
    rows: bool
    packed: bool
    ragged: bool
    """Whether some row starts or ends between 16-byte boundaries."""
    vector: int
    inputs: int
    slabs: tuple[Axis, Axis] | None
    """The inner and the outer axis, if the tensors are aligned and dense."""

    @classmethod
    def cut(cls, operator: Operator, along: Axis, across: Iterable[Axis], **views: View) -> "Lines":
        """`views` are the tensors that have an element for each of x's, named as in `Axis`."""
        lead = "out" if "out" in views else "x"  # Scattered writes cost more than scattered reads.
        across = merge_axes(across, lead) or [Axis(1)]
        vector = VECTOR_BYTES // views["x"].dtype.itemsize
        rows = _spacing(along, lead) < _spacing(across[0], lead) or across[0].size == 1
        dense, others = (along, across) if rows else (across[0], [along, *across[1:]])
        phases = {
            (view.misalignment, *(getattr(axis, name) % vector for axis in others))
            for name, view in views.items()
        }
        ragged = dense.size % vector != 0 or any(map(any, phases))
        packed = len(phases) == 1 and all(getattr(dense, name) == 1 for name in views)
        if ragged:  # Each element of the head and tail needs a thread of its own.
            packed = packed and rows and along.size >= 2 * vector * vector
        inner, outer, *rest = [Axis(1)] * rows + across + [Axis(1)]
        dense_strides = (1, inner.size, inner.size * along.size)
        slabs = len(rest) <= 1 and all(
            view.misalignment == 0 and (axis.size == 1 or getattr(axis, name) == stride)
            for name, view in views.items()
            for axis, stride in zip((inner, along, outer), dense_strides, strict=True)
        )
        inputs, axes = 1 + ("grad" in views), (inner, outer) if slabs else None
        return cls(operator, along, across, rows, packed, ragged, vector, inputs, axes)

    @property
    def count(self) -> int:
        return math.prod(axis.size for axis in self.across)

    @property
    def spread(self) -> bool:
        """Whether a thread takes four columns, since one would leave too few loads in flight."""
        short = 0 < self.along.size <= SHORT_COLUMN
        return short and not self.rows and not self.packed and self._longest.size >= 4 * WARP

    @property
    def lines_in_slot(self) -> int:
        return 4 if self.spread else self.vector if self.packed and not self.rows else 1

    @property
    def slots(self) -> int:
        if self.spread:
            return self.count // self._longest.size * ceil_div(self._longest.size, 4)
        return self.count // self.lines_in_slot

    @property
    def packs(self) -> int:
        """How many packs of four registers hold one slot."""
        size = max(self.along.size, 1)  # An empty line still has a result to write.
        if self.lines_in_slot > 1:
            return size
        return max(size // self.vector, 1) if self.packed else ceil_div(size, 4)

    @property
    def _longest(self) -> Axis:
        return max(self.across, key=lambda axis: axis.size)

    def tiling(self, packs: int, most_members: int, block: int = BLOCK) -> Tiling:
        """A block for each tile of up to `most_members` threads with up to `packs` packs each."""
        members = clamp(ceil_div(self.packs, packs), 1, most_members)
        if self.rows:
            # A row's members read neighbouring addresses: let them cover whole sectors.
            least = 2 * self.vector if self.packed and self.ragged else min(self.packs, 4)
            members = max(members, least)
        if self.rows and members > WARP:
            members, slots = round_up(members, WARP), 1
        else:
            members = next_power_of_two(members)
            slots = clamp(next_power_of_two(self.slots), ceil_div(WARP, members), block // members)
        packs = min(packs, next_power_of_two(ceil_div(self.packs, members)))
        return Tiling(packs, members, slots, ceil_div(self.packs, members * packs))

    def launch(self, kernel: str, tiling: Tiling, *extra: bool, cluster: int = 1) -> Launch:
        manner = "Packs" if self.packed else "Spread" if self.spread else "Elements"
        walk = f"k{'Row' if self.rows else 'Column'}{manner}"
        rank = next_power_of_two(len(self.across))
        across = [*self.across, *[Axis(1)] * (rank - len(self.across))]
        spread, spread_axis, firsts = across[0], across.index(self._longest), self.count
        if self.spread:
            size, *strides = self._longest
            quarter = ceil_div(size, 4)
            spread, firsts = Axis(size, *(quarter * stride for stride in strides)), self.slots
            across[spread_axis] = Axis(quarter, *strides)
        geometry = (self.along, tuple(across), spread, spread_axis, self.count, firsts)
        source, name, weight, eps = self.operator
        threads = (tiling.members, tiling.slots) if self.rows else (tiling.slots, tiling.members)
        warps = tiling.members * tiling.slots // WARP
        states = warps if self.rows else warps * min(tiling.slots, WARP) * self.lines_in_slot
        return Launch(
            Kernel(source, instance(kernel, name, walk, tiling.packs, rank, *extra)),
            blocks=ceil_div(self.slots, tiling.slots) * tiling.splits,
            threads=threads,
            shape=(geometry, tiling.splits, tiling.tiles, (weight, eps)),
            shared_bytes=states * STATE_BYTES * (kernel != "apply" and tiling.members > 1),
            cluster=cluster,
        )


def plan_reduce(card: Card, lines: Lines) -> Plan:
    """Leaves each line's result."""
    if plan := _plan_slabs(card, lines, reduces=True, applies=False):
        return plan
    tiling = lines.tiling(STREAMING_PACKS, _streaming_members(lines))
    tiles = tiling.splits
    wanted = ceil_div(BLOCKS_PER_SM * card.sms, ceil_div(lines.slots, tiling.slots))
    # A second launch costs about what a few tiles do.
    most = MOST_ROW_TILES if lines.rows else MOST_COLUMN_TILES
    each = clamp(ceil_div(tiles, wanted), 2, most) if tiles > 4 else tiles
    splits = ceil_div(tiles, each)
    tiling = tiling._replace(splits=splits, tiles=ceil_div(tiles, splits))
    reduce = lines.launch("reduce", tiling)
    if splits == 1:
        return Plan((reduce,))
    workspace_bytes = lines.count * (RESULT_BYTES + splits * STATE_BYTES)
    return Plan((reduce, _merge(lines, splits)), workspace_bytes)


def plan_apply(card: Card, lines: Lines) -> Plan:
    """Maps each element, given its line's factor."""
    if plan := _plan_slabs(card, lines, reduces=False, applies=True):
        return plan
    # Light threads keep the stores close behind the loads, where a row fills their block.
    packs = 1 if lines.rows and lines.packed and lines.packs >= LARGEST_BLOCK else STREAMING_PACKS
    tiling = lines.tiling(packs, _streaming_members(lines))
    return Plan((lines.launch("apply", tiling),))


def plan_reduce_and_apply(card: Card, lines: Lines) -> Plan:
    """Reads the inputs once if a line fits in registers, and twice if not."""
    if plan := _plan_slabs(card, lines, reduces=True, applies=True):
        return plan
    if tiling := _resident_tiling(card, lines):
        return Plan((lines.launch("resident", tiling, tiling.splits > 1, cluster=tiling.splits),))
    reduce = plan_reduce(card, lines)
    workspace_bytes = max(reduce.workspace_bytes, lines.count * RESULT_BYTES)
    return Plan(reduce.launches + plan_apply(card, lines).launches, workspace_bytes)


def _plan_slabs(card: Card, lines: Lines, reduces: bool, applies: bool) -> Plan | None:
    """For many short lines that 16-byte packs would serve badly, or not at all."""
    length = lines.along.size
    if not lines.slabs or not 0 < length * WARP * 2 <= SLAB_PACKS * lines.vector:
        return None
    inner, outer = lines.slabs
    dense_size = length if lines.rows else inner.size
    if lines.packed and not lines.ragged and dense_size >= 4 * lines.vector:
        return None
    slab = length * inner.size
    step = lines.vector // math.gcd(slab, lines.vector)  # Keeps every block's start aligned.
    slabs = SLAB_PACKS * lines.vector // slab // step * step
    if slabs == 0 or outer.size < slabs * card.sms // 2:
        return None
    source, name, weight, eps = lines.operator
    batch = length if length <= 6 else 8 if length % 8 in (0, 7) or length > 32 else 4
    kernel = Kernel(source, instance("slabs", name, reduces, applies, batch))
    shape = (lines.along, inner, outer, slabs, (weight, eps))
    shared_bytes = SLAB_PACKS * VECTOR_BYTES * lines.inputs
    return Plan((Launch(kernel, ceil_div(outer.size, slabs), (BLOCK, 1), shape, shared_bytes),))


def _streaming_members(lines: Lines) -> int:
    if lines.rows:
        return LARGEST_BLOCK
    return BLOCK // min(next_power_of_two(lines.slots), WARP if lines.packed else ELEMENT_COLUMNS)


def _resident_tiling(card: Card, lines: Lines) -> Tiling | None:
    """The lightest blocks that hold a whole line: many small ones overlap loads with stores."""
    most_packs = RESIDENT_PACKS // lines.inputs
    choices = [(packs, BLOCK) for packs in (STREAMING_PACKS, 8, most_packs)]
    choices.append((most_packs, LARGEST_BLOCK))
    if lines.rows:
        for packs, block in choices:
            may_cluster = card.hopper and packs == most_packs
            splits = ceil_div(lines.packs, packs * block)
            if splits <= (LARGEST_CLUSTER if may_cluster else 1):
                return lines.tiling(packs, ceil_div(lines.packs, packs * next_power_of_two(splits)))
        return None
    # A block's columns span a whole cache line if they can, and half of one if they must.
    widest = min(next_power_of_two(lines.slots), 8 if lines.packed else WARP)
    for width in (widest, max(widest // 2, 1)):
        for packs, block in choices:
            if lines.packs <= packs * block // width:
                return lines.tiling(packs, block // width, block)
    return None


def _merge(lines: Lines, splits: int) -> Launch:
    width = min(next_power_of_two(lines.count), 8)
    height = clamp(next_power_of_two(ceil_div(splits, 4)), WARP // width, BLOCK // width)
    source, name, weight, eps = lines.operator
    return Launch(
        Kernel(source, instance("merge", name)),
        blocks=ceil_div(lines.count, width),
        threads=(width, height),
        shape=(lines.count, splits, (weight, eps)),
        shared_bytes=width * width * height // WARP * TOTAL_BYTES,
    )
