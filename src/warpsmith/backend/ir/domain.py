"""A region's iteration space, and how a tensor's dimensions lie in it.

Sizes may be symbolic. Nothing here guards on them: what isn't known for all sizes counts as false.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch.fx.experimental.symbolic_shapes import statically_known_true

from warpsmith.backend.ir.values import UnsupportedError

Size: TypeAlias = Any
"""An int or a SymInt."""
Indexing: TypeAlias = tuple[tuple[int, ...], ...]
"""For each dimension of a tensor, the axes that it is made of, outermost first."""


def same(a: Size, b: Size) -> bool:
    return statically_known_true(a == b)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def hint(size: Size) -> int:
    """Its value in the call that is being compiled, or 0 if that depends on data."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def axes_in(indexing: Indexing) -> tuple[int, ...]:
    return tuple(itertools.chain(*indexing))


def broadcast(indexing: Indexing, shape: Sequence[Size]) -> Indexing:
    """That of an argument of this shape, given that of the result."""
    trailing = indexing[len(indexing) - len(shape) :]
    return tuple(() if same(size, 1) else axes for size, axes in zip(shape, trailing, strict=True))


class TooCoarseError(Exception):
    """A view cuts an axis in two, so the work must start again in the domain `finer`."""

    def __init__(self, finer: "Domain") -> None:
        self.finer = finer


class Domain(NamedTuple):
    sizes: tuple[Size, ...]
    reduced: tuple[bool, ...]

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(len(self.sizes)))

    @property
    def along(self) -> tuple[int, ...]:
        """The axes that make up a line."""
        return tuple(axis for axis in self.axes if self.reduced[axis])

    @property
    def across(self) -> tuple[int, ...]:
        return tuple(axis for axis in self.axes if not self.reduced[axis])

    def extent(self, axes: Iterable[int]) -> Size:
        return math.prod(self.sizes[axis] for axis in axes)

    def regroup(self, axes: Sequence[int], shape: Sequence[Size]) -> Indexing:
        """`axes` reshaped to `shape`."""
        if not same(self.extent(axes), math.prod(shape)):
            raise UnsupportedError
        left, dims = list(axes), []
        for size in shape:
            taken = []
            while not same(size, 1):
                if not left:
                    raise UnsupportedError
                axis = left.pop(0)
                own = self.sizes[axis]
                if not same(size // own * own, size):
                    raise self._split(axis, size)
                size //= own
                taken.append(axis)
            dims.append(tuple(taken))
        return tuple(dims)

    def _split(self, axis: int, outer: Size) -> Exception:
        sizes, reduced, inner = self.sizes, self.reduced, self.sizes[axis] // outer
        if not same(outer * inner, sizes[axis]):
            return UnsupportedError()
        sizes = (*sizes[:axis], outer, inner, *sizes[axis + 1 :])
        return TooCoarseError(Domain(sizes, reduced[: axis + 1] + reduced[axis:]))

    def strides(self, indexing: Indexing, strides: Sequence[Size]) -> tuple[Size, ...]:
        """A tensor's stride along its lines, and then along each axis across them."""
        found = self._by_axis(indexing, strides)
        run = [axis for axis in self.along if axis in found]
        return (found[run[-1]] if run else 0, *(found.get(axis, 0) for axis in self.across))

    def gaps(self, indexing: Indexing, strides: Sequence[Size]) -> dict[int, Size]:
        """The axes of a line whose steps skip more than the next axis spans, and by how much."""
        found = self._by_axis(indexing, strides)
        pairs = itertools.pairwise(axis for axis in self.along if axis in found)
        gaps = {outer: found[outer] - found[inner] * self.sizes[inner] for outer, inner in pairs}
        return {axis: gap for axis, gap in gaps.items() if not same(gap, 0)}

    def within(self, outer: int) -> Size:
        """How many elements of a line one step along this axis covers."""
        return self.extent(axis for axis in self.along if axis > outer)

    def _by_axis(self, indexing: Indexing, strides: Sequence[Size]) -> dict[int, Size]:
        return {
            axis: stride * self.extent(axes[place + 1 :])
            for axes, stride in zip(indexing, strides, strict=True)
            for place, axis in enumerate(axes)
        }
