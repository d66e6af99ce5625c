"""Tensors cut into lines. A line is the run of elements that one reduction covers."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from warpsmith.runtime.plan import (
    VECTOR_BYTES,
    Fields,
    KernelInstance,
    View,
    ceil_div,
    instance,
    next_power_of_two,
)

BLOCK = 256
LARGEST_BLOCK = 512
BLOCKS_PER_SM = 16  # Lines are split until there are this many blocks.


class Axis(NamedTuple):
    """A size, and the stride of each operand along it, in the order of policy.cuh."""

    size: int
    strides: tuple[int, ...]

    @property
    def x(self) -> int:
        """The first input's stride."""
        return self.strides[0]


class Policy(NamedTuple):
    """An `Op` of policy.cuh, and what plans must know of it."""

    source: Path | str
    """Its file, or the text of one that lies beside reduction.cuh."""
    name: str
    scalars: Fields = (0.0,)
    state_bytes: int = 8
    """At least the size of its `State`, and half that of its `Total`."""
    factor_bytes: int = 16
    """At least the size of its `Factor`, in whole vectors."""
    padded: bool = False
    """Whether it has a `kPadding`."""
    heavy: bool = False
    """Whether a thread waits for lookups before or after its elements, and so gets more."""
    segmented: bool = False
    """Whether its scalars have `segments`."""

    def kernel(self, template: str, *options: str | int) -> KernelInstance:
        sizes = self.state_bytes, self.factor_bytes
        return _kernel(self.source, sizes, instance(template, self.name, *options))


@lru_cache(4096)
def _kernel(source: Path | str, sizes: tuple[int, int], name: str) -> KernelInstance:
    defines = f"STATE_BYTES={sizes[0]}", f"FACTOR_BYTES={sizes[1]}"
    if isinstance(source, Path):
        return KernelInstance(source, name, defines)
    return KernelInstance(Path(__file__).with_name("generated.cu"), name, defines, text=source)


def axes_of(shape: Sequence[int], *strides: Sequence[int]) -> list[Axis]:
    """Given each operand's strides. One that does not vary along an axis has 0 there."""
    return list(map(Axis, shape, zip(*strides, strict=True)))


def per_line(view: View | None, dim: int, rank: int) -> tuple[int, ...]:
    """The strides of an operand that lacks the dimension `dim`, or is left out."""
    strides = list(view.strides) if view else [0] * (rank - 1)
    strides.insert(dim % rank, 0)
    return tuple(strides)


def per_column(view: View | None, dim: int, rank: int) -> tuple[int, ...]:
    """The strides of a vector along the dimension `dim`, or of one that is left out."""
    return tuple(view.strides[0] if view and d == dim % rank else 0 for d in range(rank))


def merge_axes(axes: Iterable[Axis], by: int) -> list[Axis]:
    """The fewest axes that cover the same elements, densest in the operand `by` first."""
    axes = [axis for axis in axes if axis.size != 1]
    if len(axes) < 2:
        return axes
    last, *rest = sorted(axes, key=lambda axis: _spacing(axis, by))
    merged = []
    for axis in rest:
        size, strides = last
        if axis.strides == tuple([size * stride for stride in strides]):
            last = Axis(size * axis.size, strides)
        else:
            merged.append(last)
            last = axis
    return [*merged, last]


def unit_axis(operands: int) -> Axis:
    return Axis(1, (0,) * operands)


def _spacing(axis: Axis, operand: int) -> float:
    return (axis.size > 1 and axis.strides[operand]) or math.inf


@dataclass(slots=True)
class Lines:
    """Some tensors of one shape, cut into lines.

    A program whose shapes change plans in every step, so what all plans need is worked out once.
    """

    policy: Policy
    along: Axis
    across: Sequence[Axis]
    rows: bool
    vectorized: bool
    ragged: bool
    """Whether some row starts or ends between 16-byte boundaries."""
    vec_size: int
    views: Sequence[View]
    """The inputs, and then the outputs."""
    inputs: int

    maps: bool = field(init=False)
    """Whether there are outputs."""
    itemsize: int = field(init=False)
    count: int = field(init=False)
    bytes: int = field(init=False)
    lines_per_thread: int = field(init=False)
    groups: int = field(init=False)
    """The number of lines, where those that one vector spans count as one."""
    vecs: int = field(init=False)
    """How many vectors of four registers hold one of the `groups`."""

    def __post_init__(self) -> None:
        self.maps = len(self.views) > self.inputs
        self.itemsize = VECTOR_BYTES // self.vec_size
        self.count = math.prod([axis.size for axis in self.across])
        self.bytes = self.count * self.along.size * self.itemsize
        self.lines_per_thread = self.vec_size if self.vectorized and not self.rows else 1
        self.groups = self.count // self.lines_per_thread
        size = self.along.size or 1  # An empty line still has a result to write.
        if not self.vectorized:
            self.vecs = ceil_div(size, 4)
        else:
            self.vecs = (size // self.vec_size or 1) if self.rows else size

    @classmethod
    def cut(
        cls,
        policy: Policy,
        along: Axis,
        across: Iterable[Axis],
        inputs: Sequence[View],
        outputs: Sequence[View] = (),
    ) -> "Lines":
        views = (*inputs, *outputs)
        lead = len(inputs) if outputs else 0  # Scattered writes cost more than scattered reads.
        across = merge_axes(across, lead) or [unit_axis(len(along.strides))]
        vec_size = VECTOR_BYTES // max([view.dtype.itemsize for view in views])
        rows = _spacing(along, lead) < _spacing(across[0], lead) or across[0].size == 1
        dense, others = (along, across) if rows else (across[0], [along, *across[1:]])
        ragged, vectorized, first = dense.size % vec_size != 0, True, None
        for k, view in enumerate(views):
            phases = [view.offset % vec_size, *[axis.strides[k] % vec_size for axis in others]]
            first = first or phases
            ragged = ragged or any(phases)
            vectorized = vectorized and phases == first and dense.strides[k] == 1
        if ragged:  # Each element of the head and tail needs a thread of its own.
            vectorized = vectorized and rows and along.size >= 2 * vec_size * vec_size
        return cls(policy, along, across, rows, vectorized, ragged, vec_size, views, len(inputs))

    def out(self, axis: Axis) -> int:
        """The first output's stride, or 0."""
        return axis.strides[self.inputs] if self.maps else 0

    @property
    def unit(self) -> Axis:
        return unit_axis(len(self.along.strides))

    @property
    def uniform(self) -> bool:
        """Whether inputs and outputs have one dtype, and there is one output at most."""
        return len(self.views) <= self.inputs + 1 and len({v.dtype for v in self.views}) == 1

    @property
    def ranked(self) -> tuple[Axis, ...]:
        """`across`, filled up to a number of axes that kernels are built for."""
        if len(self.across) <= 2:
            return tuple(self.across)
        missing = next_power_of_two(len(self.across)) - len(self.across)
        return (*self.across, *[self.unit] * missing)

    @property
    def factors_bytes(self) -> int:
        """The workspace through which a reduction hands its factors to `apply`."""
        return self.count * self.policy.factor_bytes * self.maps

    @property
    def inner_and_outer(self) -> tuple[Axis, Axis] | None:
        """The axis across a slab's columns, and that from slab to slab. None if it takes more."""
        inner, outer, *rest = [self.unit] * self.rows + [*self.across, self.unit]
        return None if len(rest) > 1 else (inner, outer)
