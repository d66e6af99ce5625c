"""Launch plans: plain data, made by pure functions of a GPU and of the tensors' layouts."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

import torch

Fields: TypeAlias = "tuple[int | float | Fields, ...]"
"""A C++ struct, field by field: an int is a `long long`, a float a `float`, a tuple a struct."""

WARP = 32
MOST_POINTERS = 32
VECTOR_BYTES = 16


class View(NamedTuple):
    """All that a plan may know about a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int = 0
    """The first element's address, modulo `VECTOR_BYTES`."""

    @property
    def offset(self) -> int:
        """The misalignment in elements."""
        return self.misalignment // self.dtype.itemsize

    def is_aligned(self, elements: int) -> bool:
        """Whether every row is dense and starts at a multiple of `elements`."""
        rows = zip(self.shape[:-1], self.strides[:-1], strict=True)
        return (
            self.strides[-1] == 1
            and self.misalignment % (elements * self.dtype.itemsize) == 0
            and all(size == 1 or stride % elements == 0 for size, stride in rows)
        )


@dataclass(frozen=True)
class KernelInstance:
    """One instance of a kernel template."""

    source: Path
    name: str
    """A C++ expression, such as `reduce<float, 4>`."""
    defines: tuple[str, ...] = ()
    specific: bool = False
    """Whether it has instructions of one architecture alone, as `sm_90a` does."""
    text: str | None = None
    """Generated source, which stands for the file at `source`."""

    def read(self) -> str:
        return self.source.read_text(encoding="utf-8") if self.text is None else self.text


@dataclass(frozen=True)
class Launch:
    """A call of `kernel(Tensors, Shape)`. `Tensors` holds pointers, the workspace's first."""

    kernel: KernelInstance
    blocks: int
    threads: tuple[int, int]
    shape: Fields
    shared_bytes: int = 0
    cluster: int = 1
    cooperative: bool = False
    """Whether all blocks must run at once, because they wait for each other."""
    dependent: bool = False
    """Programmatic dependent launch: it may start before the plan's previous launch ends (see
    `ptx::await_prior_grid`). A cluster or cooperative launch ignores this."""


@dataclass(frozen=True)
class Plan:
    launches: tuple[Launch, ...]
    workspace_bytes: int = 0
    fallback: "Plan | None" = None
    """What runs if the driver refuses a cooperative launch."""


_CPP_TYPES = {
    torch.float32: "float",
    torch.float16: "Half",
    torch.bfloat16: "BFloat",
    torch.bool: "bool",
    torch.int32: "int",
    torch.int64: "i64",
}


@functools.lru_cache(4096, typed=True)
def instance(template: str, *arguments: str | int | torch.dtype) -> str:
    """`instance("reduce", torch.float32, 4, True)` is `"reduce<float, 4, true>"`."""

    def spell(argument: str | int | torch.dtype) -> str:
        if isinstance(argument, torch.dtype):
            return _CPP_TYPES[argument]
        return str(argument).lower() if isinstance(argument, bool) else str(argument)

    return f"{template}<{', '.join(map(spell, arguments))}>"


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length() if count > 1 else 1


def clamp(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return tuple(strides)
