"""What a model returns, as named leaves that can be described and cut into slices."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from warpsmith.judge.model.ipc import SLICE_ELEMENTS, at_hand

Index = tuple[slice, ...]


@dataclass(frozen=True)
class Leaf:
    kind: str
    """What a solution must match before its values count: `a float32 tensor of shape …`, `None`."""
    values: torch.Tensor | None = None

    def copy(self) -> "Leaf":
        return self if self.values is None else Leaf(self.kind, self.values.clone())

    def detach(self) -> "Leaf":
        return self if self.values is None else Leaf(self.kind, self.values.detach())


def flatten(output: object, path: str = "output") -> dict[str, Leaf]:
    """Leaves by their Python path, such as `output[1]['mean']`. Lists and tuples count alike."""
    if dataclasses.is_dataclass(output) and not isinstance(output, type):
        items = [(f".{f.name}", getattr(output, f.name)) for f in dataclasses.fields(output)]
    elif isinstance(output, Mapping):
        items = [(f"[{key!r}]", item) for key, item in output.items()]
    elif isinstance(output, list | tuple):
        items = [(f"[{index}]", item) for index, item in enumerate(output)]
    else:
        return {path: _leaf(output)}
    leaves: dict[str, Leaf] = {}
    for step, item in items:
        leaves |= flatten(item, path + step)
    return leaves or {path: Leaf("empty")}


def _leaf(value: object) -> Leaf:
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        kind = f"a tensor of {dtype} with shape {tuple(value.shape)} on {value.device.type}"
        if value.is_meta:
            return Leaf(kind)
        return Leaf(kind, value if value.layout is torch.strided else value.to_dense())
    if isinstance(value, bool | int | float | complex):
        name = next(t.__name__ for t in (bool, int, float, complex) if isinstance(value, t))
        return Leaf(f"a Python {name}", torch.from_numpy(np.array(value)))
    if isinstance(value, np.ndarray | np.generic):
        kind = f"a NumPy array of {value.dtype} with shape {value.shape}"
        return Leaf(kind, torch.from_numpy(np.array(value)))
    if value is None or isinstance(value, str):
        return Leaf(repr(value))
    return Leaf(f"an object of type {type(value).__name__}")


def tensors(leaves: Mapping[str, Leaf]) -> dict[str, torch.Tensor]:
    return {path: leaf.values for path, leaf in leaves.items() if leaf.values is not None}


def slices(shape: Sequence[int], limit: int = SLICE_ELEMENTS) -> Iterator[Index]:
    """Cuts a shape into blocks of at most `limit` elements. Each index names every dimension."""
    if 0 in shape:
        return
    steps = [max(1, limit // math.prod(shape[dim + 1 :])) for dim in range(len(shape))]
    cuts = (
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, steps, strict=True)
    )
    yield from itertools.product(*cuts)


def sample(tensor: torch.Tensor, per_dimension: int = 64) -> torch.Tensor:
    """A small copy of evenly spaced elements, the last among them."""
    count = max(2, round(per_dimension ** (2 / max(2, tensor.dim()))))
    steps = [max(1, size // count) for size in tensor.shape]
    index = (slice((n - 1) % s, None, s) for n, s in zip(tensor.shape, steps, strict=True))
    return at_hand(tensor)[tuple(index)].to("cpu", copy=True)
