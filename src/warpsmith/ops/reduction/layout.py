"""Tensors cut into lines. A line is the run of elements that one reduction covers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from warpsmith.runtime.plan import (
    VECTOR_BYTES,
    Fields,
    KernelInstance,
    View,
    ceil_div,
    contiguous_strides,
    instance,
)

BLOCK = 256
LARGEST_BLOCK = 512
BLOCKS_PER_SM = 16  # Lines are split until there are this many blocks.
RESULT_BYTES = 16
STATE_BYTES = 8


class Axis(NamedTuple):
    """A size, and the stride of each tensor along it."""

    size: int
    x: int = 0
    grad: int = 0
    out: int = 0
    line: int = 0


class Policy(NamedTuple):
    """An `Op` of policy.cuh."""

    source: Path
    name: str
    weight: float = 1.0
    eps: float = 0.0
    state_bytes: int = STATE_BYTES
    """At least the size of its `State`. A smaller one leaves more shared memory for the data."""

    def kernel(self, template: str, *options: str | int) -> KernelInstance:
        return KernelInstance(self.source, instance(template, self.name, *options))

    @property
    def scalars(self) -> Fields:
        return self.weight, self.eps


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

    policy: Policy
    along: Axis
    across: Sequence[Axis]
    rows: bool
    vectorized: bool
    ragged: bool
    """Whether some row starts or ends between 16-byte boundaries."""
    vec_size: int
    views: Mapping[str, View]

    @classmethod
    def cut(cls, policy: Policy, along: Axis, across: Iterable[Axis], **views: View) -> "Lines":
        """`views` are the tensors that have an element for each of x's, named as in `Axis`."""
        lead = "out" if "out" in views else "x"  # Scattered writes cost more than scattered reads.
        across = merge_axes(across, lead) or [Axis(1)]
        vec_size = VECTOR_BYTES // views["x"].dtype.itemsize
        rows = _spacing(along, lead) < _spacing(across[0], lead) or across[0].size == 1
        dense, others = (along, across) if rows else (across[0], [along, *across[1:]])
        phases = {
            (view.misalignment, *(getattr(axis, name) % vec_size for axis in others))
            for name, view in views.items()
        }
        ragged = dense.size % vec_size != 0 or any(map(any, phases))
        vectorized = len(phases) == 1 and all(getattr(dense, name) == 1 for name in views)
        if ragged:  # Each element of the head and tail needs a thread of its own.
            vectorized = vectorized and rows and along.size >= 2 * vec_size * vec_size
        return cls(policy, along, across, rows, vectorized, ragged, vec_size, views)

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
        return VECTOR_BYTES // self.vec_size

    @property
    def bytes(self) -> int:
        return self.count * self.along.size * self.itemsize

    @property
    def lines_per_thread(self) -> int:
        return self.vec_size if self.vectorized and not self.rows else 1

    @property
    def groups(self) -> int:
        """The number of lines, where those that one vector spans count as one."""
        return self.count // self.lines_per_thread

    @property
    def vecs(self) -> int:
        """How many vectors of four registers hold one of the `groups`."""
        size = max(self.along.size, 1)  # An empty line still has a result to write.
        if self.lines_per_thread > 1:
            return size
        return max(size // self.vec_size, 1) if self.vectorized else ceil_div(size, 4)
