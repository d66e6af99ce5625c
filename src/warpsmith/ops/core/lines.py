"""Tensors cut into lines, and how the kernels of lines.cuh tile them in registers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from warpsmith.runtime.plan import (
    VECTOR_BYTES,
    WARP,
    Fields,
    Kernel,
    Launch,
    Plan,
    View,
    ceil_div,
    clamp,
    contiguous_strides,
    instance,
    next_power_of_two,
    round_up,
)

BLOCK = 256
LARGEST_BLOCK = 512
BLOCKS_PER_SM = 16  # Lines are split until there are this many blocks.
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
    state_bytes: int = STATE_BYTES
    """At least the size of its `State`. Crews hold more of a line if it is smaller."""

    def kernel(self, template: str, *options: str | int) -> Kernel:
        return Kernel(self.source, instance(template, self.name, *options))

    @property
    def scalars(self) -> Fields:
        return self.weight, self.eps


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
    views: Mapping[str, View]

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
        return cls(operator, along, across, rows, packed, ragged, vector, views)

    def numbered(self) -> "Lines":
        """With a place for each line's result, in the order in which the lines are visited."""
        strides = contiguous_strides(tuple(axis.size for axis in reversed(self.across)))[::-1]
        across = [a._replace(line=stride) for a, stride in zip(self.across, strides, strict=True)]
        return replace(self, across=across)

    @property
    def inputs(self) -> int:
        return 1 + ("grad" in self.views)

    @property
    def maps(self) -> bool:
        return "out" in self.views

    @property
    def count(self) -> int:
        return math.prod(axis.size for axis in self.across)

    @property
    def inner_and_outer(self) -> tuple[Axis, Axis] | None:
        """The axis across a slab's columns, and that from slab to slab. None if it takes more."""
        inner, outer, *rest = [Axis(1)] * self.rows + [*self.across, Axis(1)]
        return None if len(rest) > 1 else (inner, outer)

    @property
    def itemsize(self) -> int:
        return VECTOR_BYTES // self.vector

    @property
    def bytes(self) -> int:
        return self.count * self.along.size * self.itemsize

    @property
    def lines_in_slot(self) -> int:
        return self.vector if self.packed and not self.rows else 1

    @property
    def slots(self) -> int:
        return self.count // self.lines_in_slot

    @property
    def packs(self) -> int:
        """How many packs of four registers hold one slot."""
        size = max(self.along.size, 1)  # An empty line still has a result to write.
        if self.lines_in_slot > 1:
            return size
        return max(size // self.vector, 1) if self.packed else ceil_div(size, 4)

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
        walk = f"k{'Row' if self.rows else 'Column'}{'Packs' if self.packed else 'Elements'}"
        rank = next_power_of_two(len(self.across))
        across = [*self.across, *[Axis(1)] * (rank - len(self.across))]
        geometry = (self.along, tuple(across), self.count)
        threads = (tiling.members, tiling.slots) if self.rows else (tiling.slots, tiling.members)
        warps = tiling.members * tiling.slots // WARP
        states = warps if self.rows else warps * min(tiling.slots, WARP) * self.lines_in_slot
        return Launch(
            self.operator.kernel(kernel, walk, tiling.packs, rank, *extra),
            blocks=ceil_div(self.slots, tiling.slots) * tiling.splits,
            threads=threads,
            shape=(geometry, tiling.splits, tiling.tiles, self.operator.scalars),
            shared_bytes=states * STATE_BYTES * (kernel != "apply" and tiling.members > 1),
            cluster=cluster,
        )

    def merged(self, reduce: Launch, splits: int) -> Plan:
        """`reduce`, and what turns the states of split lines into results."""
        if splits == 1:
            return Plan((reduce,))
        lines, wanted_height = next_power_of_two(self.count), next_power_of_two(ceil_div(splits, 4))
        # Neighbouring lines share sectors, unless that would leave a few blocks with long loops.
        width = min(lines, max(BLOCK // wanted_height, clamp(lines // 128, 1, 8)))
        height = clamp(wanted_height, ceil_div(WARP, width), BLOCK // width)
        merge = Launch(
            self.operator.kernel("merge"),
            blocks=ceil_div(self.count, width),
            threads=(width, height),
            shape=(self.count, splits, self.operator.scalars),
            shared_bytes=width * height * TOTAL_BYTES,
            follows=True,
        )
        return Plan((reduce, merge), self.count * (RESULT_BYTES + splits * STATE_BYTES))
