"""Other sizes, made by cutting the problem's own inputs. The reference decides which are valid."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from warpsmith.judge.model.calls import Observer
from warpsmith.judge.referee.inputs import integers
from warpsmith.judge.referee.inputs.nests import Inputs, dense_leaves, replace_tensors

Place = tuple[int, int]
"""An input's place among the leaves, and one of its axes."""
Cut = Mapping[Place, int]

_MOST_DIMENSIONS = 48
_DRAWS = {
    *(torch.rand, torch.randn, torch.rand_like, torch.randn_like, torch.randint, torch.normal),
    *(torch.Tensor.normal_, torch.Tensor.uniform_),
}
_LEAST_REDRAWN = 16  # Fewer numbers may be what a shape is drawn from.


@dataclass(frozen=True)
class Dimension:
    """Axes of one size, which are taken to change together."""

    size: int
    places: tuple[Place, ...]
    partners: tuple[Place, ...]
    """The axes of that size which stay, in inputs that have the same shape up to there."""
    least: int
    """Under this size, the problem's integers would lose what they have in common."""

    def cut(self, size: int) -> Cut:
        return dict.fromkeys(self.places, size) if self.least <= size < self.size else {}

    @property
    def odd(self) -> int:
        """Far from a power of two and from a multiple of one, and 1 only if nothing else is."""
        return min(max(self.size * 5 // 8 | 1, 2), self.size - 1)


def find_dimensions(
    inputs: Inputs, held: Collection[int], drawn: Collection[int] = ()
) -> list[Dimension]:
    """For each size that is not `held`: all its axes, and then parts of them.

    Equal sizes need not belong together, as in a product of square matrices. So the parts are the
    axes with the same number, each axis alone, and each pair from two inputs. The integers that
    are `drawn` freely are no table merely because none of them repeats.
    """
    tensors = dense_leaves(inputs)
    indices = {i: t for i, t in tensors.items() if integers.holds_integers(t)}
    tables = [
        tensor
        for i, tensor in indices.items()
        if (integers.is_sorted if i in drawn else integers.is_structured)(tensor)
    ]
    held = {*held, *(size for t in tables if not integers.is_sample(t) for size in t.shape)}
    reaches = [int(table.max()) for table in tables]
    sizes = {size for tensor in tensors.values() for size in tensor.shape}
    for groups in (t for t in indices.values() if t.dim() == 1 and int(t.sum()) in sizes):
        held |= {len(groups), int(groups.sum())}
    lengths = [(int(t.max()), t.shape) for t in indices.values() if t.min() > 0]
    by_size: defaultdict[int, list[Place]] = defaultdict(list)
    for i, tensor in tensors.items():
        for axis, size in enumerate(tensor.shape):
            if size > 1 and size not in held:
                by_size[size].append((i, axis))
    ranked = []
    for size, places in by_size.items():
        # Cut to 1, a size would leave no index but 0 to those that never hold it.
        least = 1 + any(most <= size and size not in shape for most, shape in lengths)
        least = max([least, *(reach + 1 for reach in reaches if reach <= size)])
        numbers = sorted({axis for _, axis in places})
        ways = (
            [tuple(places)],
            [tuple(place for place in places if place[1] == number) for number in numbers],
            itertools.combinations(places, 1),
            [pair for pair in itertools.combinations(places, 2) if pair[0][0] != pair[1][0]],
        )
        # A 2 can only become 1, on which the reference may run by broadcasting alone.
        for rank, parts in enumerate(ways[:1] if size == 2 else ways):
            for part in parts:
                starts = {tensors[i].shape[: axis + 1] for i, axis in part}
                rest = (place for place in places if place not in part)
                partners = tuple((i, a) for i, a in rest if tensors[i].shape[: a + 1] in starts)
                ranked.append((rank, Dimension(size, part, partners, least)))
    ranked.sort(key=lambda entry: entry[0])
    return list(dict.fromkeys(dimension for _, dimension in ranked))[:_MOST_DIMENSIONS]


def crop(inputs: Inputs, cut: Cut) -> Inputs:
    """Indices that could point into a part that is cut off are moved into the rest."""
    tensors = dense_leaves(inputs)
    changes = {(tensors[i].shape[axis], size) for (i, axis), size in cut.items()}

    def change(i: int, tensor: torch.Tensor) -> torch.Tensor:
        part = tensor[tuple(slice(cut.get((i, axis))) for axis in range(tensor.dim()))]
        if integers.holds_integers(tensor):
            reach, room = int(tensor.max()), 1 + bool(tensor.min() > 0)  # Lengths stay positive.
            for old, new in changes:
                part = integers.below(part, max(new, room)) if new <= reach <= old else part
        return part.clone()

    return replace_tensors(inputs, change)


class FreshValues(TorchFunctionMode):
    """Gives a draw other random values, and leaves the generators to draw the same shapes."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self.redrawn = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _DRAWS or result.numel() < _LEAST_REDRAWN or (kwargs or {}).get("generator"):
            return result
        generator = torch.cuda.default_generators[0] if result.is_cuda else torch.default_generator
        state = generator.get_state()
        generator.manual_seed(self._seed + self.redrawn)
        self.redrawn += 1
        try:
            return func(*args, **(kwargs or {}))
        finally:
            generator.set_state(state)


class CheckedAttention(Observer):
    """Refuses keys and values of two lengths, where PyTorch's CPU kernel reads past the end."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = func is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        if is_attention and args[1].shape[-2] != args[2].shape[-2]:
            raise ValueError("Each key needs one value.")
        return func(*args, **(kwargs or {}))
