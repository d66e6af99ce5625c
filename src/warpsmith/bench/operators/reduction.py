"""What the entries of the two reductions share: their inputs, and their part of the sweep."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal, Self

import torch

from warpsmith.bench.targets import SWEEP_FLOOR, Target
from warpsmith.bench.workload import DTYPE_NAMES, Case, Tensors, log_uniform, randn, spanning

_LONGEST_ROW = 1 << 24
_LARGE_BYTES = 256 << 20


@dataclass(frozen=True)
class Reduction(Case):
    """One input, reduced over `dims`.

    A transposed input has the reverse of the usual order in memory. A sliced one is `x[..., 1:]`.
    """

    times_backward_alone = True
    keeps_shape: ClassVar[bool]
    takes_several_dims: ClassVar[bool]

    shape: tuple[int, ...]
    dims: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    layout: Literal["contiguous", "transposed", "sliced"] = "contiguous"

    @property
    def label(self) -> str:
        label = f"{'×'.join(map(str, self.shape))} dim {','.join(map(str, self.dims))}"
        return label if self.layout == "contiguous" else f"{label} {self.layout}"

    @property
    def input_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def read_bytes(self) -> int:
        """Memory moves in sectors, so a slice's skipped elements are read along with the rest."""
        skipped = self.input_bytes // self.shape[-1] if self.layout == "sliced" else 0
        return self.input_bytes + skipped

    @property
    def row_length(self) -> int:
        return math.prod(self.shape[dim] for dim in self.dims)

    def inputs(self, generator: torch.Generator) -> Tensors:
        if self.layout == "transposed":
            x = randn(generator, self.dtype, *reversed(self.shape))
            x = x.permute(*reversed(range(x.dim())))
        elif self.layout == "sliced":
            x = randn(generator, self.dtype, *self.shape[:-1], self.shape[-1] + 1)[..., 1:]
        else:
            x = randn(generator, self.dtype, *self.shape)
        # The scale grows along every axis. Otherwise long rows would all have about the same sum,
        # and half a row, or the wrong row, would pass in 16 bits.
        for axis, size in enumerate(self.shape):
            scale = torch.linspace(0.5, 1.5, size, device=x.device)
            x.movedim(axis, -1).mul_(scale.to(self.dtype))
        return (x,)

    def independent_axes(self) -> tuple[int, int] | None:
        kept = [axis for axis in range(len(self.shape)) if axis not in self.dims]
        if not kept:
            return None
        axis = max(kept, key=lambda axis: self.shape[axis])
        return axis, axis if self.keeps_shape else kept.index(axis)

    def sweep_targets(self) -> tuple[Target, ...]:
        return (SWEEP_FLOOR,) if self.input_bytes > _LARGE_BYTES else ()

    @classmethod
    def sweep(cls, rng: random.Random, max_bytes: int) -> Iterator[Self]:
        longest = min(_LONGEST_ROW, max_bytes // 8)

        draw = partial(cls._draw, rng, max_bytes)
        # Launch plans change at powers of two, so go just past each.
        for power in range(1, longest.bit_length() - 1):
            yield draw((1 << power) + 1, "inner")
        yield draw(2, "inner", max_bytes)
        yield draw(longest, "inner", max_bytes)
        yield draw(longest, "inner", 0)
        yield draw(_next_prime(log_uniform(rng, 2, longest // 2)), "inner", 0)
        kinds = ["inner", "middle", "outer", "transposed", "sliced"]
        kinds.append("several" if cls.takes_several_dims else "middle")
        for length, kind in zip(spanning(rng, 2, longest // 2, 36), itertools.cycle(kinds)):
            power_of_two = 1 << (length.bit_length() - 1)
            yield draw(rng.choice([length | 1, _next_prime(length), power_of_two]), kind)

    @classmethod
    def _draw(
        cls, rng: random.Random, max_bytes: int, length: int, kind: str, size: int | None = None
    ) -> Self:
        """Rows of `length` elements that fill about `size` bytes: by default, mostly large."""
        dtype = rng.choice(list(DTYPE_NAMES))
        if size is None and rng.random() < 0.65:
            size = rng.randint(max_bytes * 3 // 10, max_bytes)
        elif size is None:
            size = log_uniform(rng, 1 << 12, max_bytes // 4)
        rows = max(1, size // (length * dtype.itemsize))
        match kind:
            case "middle":
                outer = log_uniform(rng, 1, rows)
                return cls((outer, length, max(2, rows // outer)), (1,), dtype)
            case "outer":
                return cls((length, rows), (0,), dtype)
            case "several":
                outer = log_uniform(rng, 2, max(2, length // 2))
                return cls((outer, rows, max(1, length // outer)), (0, 2), dtype)
            case "transposed" if rng.random() < 0.5:
                return cls((length, rows), (0,), dtype, "transposed")
            case "transposed" | "sliced":
                return cls((rows, length), (1,), dtype, kind)
        return cls((rows, length), (1,), dtype)


def _next_prime(start: int) -> int:
    return next(
        n for n in itertools.count(start) if all(n % d for d in range(2, math.isqrt(n) + 1))
    )
