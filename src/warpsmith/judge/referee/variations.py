"""Inputs that the problem never draws, made in place from ones that it does.

Each variation is a function of an element's value, so symmetry, zeros and ties survive. Floats that
hold only whole numbers are masks or labels, and are left alone like integers.
"""

import math
import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from warpsmith.judge.model.ipc import at_hand, is_dense, window
from warpsmith.judge.model.outputs import slices

_HASH = 0x61C88647  # Odd, and 2³² over the golden ratio squared: it mixes low bits into the top.
_KEPT_SHARE = 0.7
_JITTER = 2**-15


@dataclass(frozen=True)
class Variation:
    name: str
    applies: Callable[[torch.Tensor], bool]
    change: Callable[[torch.Tensor], object]

    def targets(self, inputs: list[Any]) -> list[int]:
        return [i for i, tensor in _distinct(inputs).items() if self.applies(tensor)]

    def apply(self, inputs: list[Any], targets: Collection[int]) -> list[Any]:
        for i, tensor in _distinct(inputs).items():
            if i in targets:
                for piece in _pieces(tensor):
                    self.change(changed := at_hand(piece))
                    piece.copy_(changed)
        return inputs


def refresh(inputs: list[Any], targets: Collection[int], seed: int) -> list[Any]:
    """Changes inputs that are the same for every seed a little, so that no old answer fits."""
    return rescale(inputs, targets, random.Random(seed).uniform(0.5, 1)) if targets else inputs


def rescale(inputs: list[Any], targets: Collection[int], factor: float) -> list[Any]:
    variation = Variation("", _is_continuous, lambda piece: piece.mul_(factor))
    return variation.apply(inputs, set(variation.targets(inputs)) & set(targets))


def jitter(inputs: list[Any], seed: int, sign: int) -> list[Any]:
    """Moves each value by more than rounding would, to show which results hang on rounding."""

    def change(piece: torch.Tensor) -> None:
        generator = torch.Generator(piece.device).manual_seed(next(seeds))
        step = sign * max(_JITTER, torch.finfo(piece.dtype).eps)
        coins = torch.empty(piece.shape, device=piece.device).bernoulli_(generator=generator)
        piece.copy_(piece * coins.mul_(2 * step).add_(1 - step))

    seeds = iter(range(seed, seed + 2**32))
    variation = Variation("", _is_continuous, change)
    return variation.apply(inputs, variation.targets(inputs))


def _distinct(inputs: list[Any]) -> dict[int, torch.Tensor]:
    """Tensors by their place among the leaves, one for each storage."""
    first: dict[int, tuple[int, torch.Tensor]] = {}
    for i, leaf in enumerate(tree_leaves(inputs)):
        if is_dense(leaf) and leaf.numel():
            first.setdefault(leaf.untyped_storage().data_ptr(), (i, leaf))
    return dict(first.values())


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The whole storage, so that broadcast and overlapping views change as one."""
    storage = tensor.untyped_storage()
    flat = window(storage, tensor.dtype, (storage.nbytes() // tensor.element_size(),))
    return (flat[index] for index in slices(flat.shape))


def _values(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    tensor = at_hand(tensor)
    return (tensor[index] for index in slices(tensor.shape))


def _is_continuous(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return False
    # Past 1/eps every float is whole, and that says nothing of what it holds.
    coarse = 1 / torch.finfo(tensor.dtype).eps
    sizes = (piece.abs().nan_to_num_(0, 0) for piece in _values(tensor))
    return any(bool(((size.frac() > 0) | (size > coarse)).any()) for size in sizes)


def _is_constant(tensor: torch.Tensor) -> bool:
    if tensor.numel() < 2 or tensor.is_complex():
        return False
    first = tensor[(0,) * tensor.dim()].item()
    if not (tensor.is_floating_point() or tensor.dtype is torch.bool or first > 0):
        return False  # No other index or count is known to be in range.
    return all(bool((piece == first).all()) for piece in _values(tensor))


def _flip_signs(piece: torch.Tensor) -> None:
    flipped = piece.float().view(torch.int32) * _HASH < 0
    piece.copy_(torch.where(flipped & piece.isfinite(), -piece, piece))


def _make_negative(piece: torch.Tensor) -> None:
    piece.copy_(torch.where(piece.isfinite(), -piece.abs(), piece))


def _enlarge(piece: torch.Tensor) -> None:
    """Far enough for an exponential to overflow. A power of two rounds nothing."""
    piece.mul_(16 if piece.dtype is torch.float16 else 128)


def _shrink(piece: torch.Tensor) -> None:
    piece.mul_(2**-5 if piece.dtype is torch.float16 else 2**-10)


def _enlarge_and_flip(piece: torch.Tensor) -> None:
    _flip_signs(piece)
    _enlarge(piece)


def _make_uneven(piece: torch.Tensor) -> None:
    value = piece[0].item()
    chance = torch.rand(piece.shape, device=piece.device)
    if value in (0, 1):  # Perhaps a mask, so it stays one.
        piece.copy_((chance > _KEPT_SHARE) != bool(value))
    elif not piece.is_floating_point():  # Perhaps lengths.
        piece.copy_((chance * value).clamp_(1, value))
    elif math.isfinite(value):
        piece.copy_((0.5 + 0.5 * chance) * value)


VARIATIONS = (
    Variation("random signs", _is_continuous, _flip_signs),
    Variation("negative values", _is_continuous, _make_negative),
    Variation("larger values", _is_continuous, _enlarge),
    Variation("larger values of random signs", _is_continuous, _enlarge_and_flip),
    Variation("smaller values", _is_continuous, _shrink),
    Variation("constant tensors made uneven", _is_constant, _make_uneven),
)
