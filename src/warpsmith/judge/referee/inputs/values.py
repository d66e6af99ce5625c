"""Other values for a problem's inputs, made in place from ones that it draws.

Zeros and symmetry survive each variation, and ties survive all but the trends. Rows that are
sorted, beside an input that is not, are sorted again. Floats that hold only whole numbers are masks
or labels, and are left alone like integers.
"""

import functools
import itertools
import math
import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch

from warpsmith.judge.model.ipc import SLICE_ELEMENTS, at_hand, window
from warpsmith.judge.model.outputs import sample, slices
from warpsmith.judge.referee.inputs.nests import Inputs, dense_leaves

Change = Callable[[torch.Tensor], object]

JITTER = 2**-15

_HASH = 0x61C88647  # Odd, and 2³² over the golden ratio squared: it mixes low bits into the top.
_KEPT_SHARE = 0.7
_OUTLIER_BITS = 9  # One value in 512.
# In standard deviations. Each leaves the values enough bits, and their squares too few.
_OFFSETS = {torch.float16: 16, torch.bfloat16: 4}
_OFFSET = 2048
_TREND = 4  # Standard deviations for each doubling of an index.


@dataclass(frozen=True)
class Variation:
    name: str
    applies: Callable[[torch.Tensor], bool]
    change: Change
    jitter: float = JITTER
    coarse: bool = False

    def apply(self, inputs: Inputs, targets: Collection[int]) -> Inputs:
        return _apply(self.change, inputs, targets)


def targets_in(inputs: Inputs, applies: Callable[[torch.Tensor], bool]) -> list[int]:
    return [i for i, tensor in _distinct(inputs).items() if applies(tensor)]


def refresh(inputs: Inputs, targets: Collection[int], seed: int) -> Inputs:
    """Changes inputs that are the same for every seed a little, so that no old answer fits."""
    return rescale(inputs, targets, random.Random(seed).uniform(0.5, 1)) if targets else inputs


def rescale(inputs: Inputs, targets: Collection[int], factor: float) -> Inputs:
    change = _elementwise(lambda piece: piece.mul_(factor))
    return _apply(change, inputs, set(continuous_in(inputs)) & set(targets))


def beyond(inputs: Inputs) -> Inputs:
    """All negative and twice as large, so outside the range of the problem's own."""
    change = _elementwise(lambda piece: _make_negative(piece.mul_(2)))
    return _apply(change, inputs, continuous_in(inputs))


def both_signs(inputs: Inputs, targets: Collection[int], factor: float) -> Inputs:
    """Flipped values shrink a little, or c and -c could become a tie, which splits a gradient."""
    change = _elementwise(lambda piece: _flip_signs(piece.mul_(factor), -(2**-0.2)))
    return _apply(change, inputs, targets)


def continuous_in(inputs: Inputs) -> list[int]:
    return targets_in(inputs, _is_continuous)


def is_wide_float(tensor: torch.Tensor) -> bool:
    """Of 16 bits or more. PyTorch has almost no arithmetic on the others."""
    return tensor.is_floating_point() and tensor.element_size() > 1


def holds_labels(tensor: torch.Tensor) -> bool:
    return is_wide_float(tensor) and not _is_continuous(tensor.detach())


def jitter(inputs: Inputs, step: float, seed: int | None) -> Inputs:
    """Moves each value by up to `step` of itself, to show which results hang on rounding.

    With no seed the moves grow with the place in memory, which breaks every tie the same way.
    """

    def change(piece: torch.Tensor) -> None:
        if seed is None:
            moves = torch.linspace(-1, 1, len(piece), dtype=torch.float64, device=piece.device)
        else:
            generator = torch.Generator(piece.device).manual_seed(seed + next(numbers))
            moves = torch.empty(piece.shape, device=piece.device).uniform_(
                -1, 1, generator=generator
            )
        if piece.dtype is not torch.float64:  # A smaller move could be rounded away.
            moves = moves.sign_().float()
        size = math.copysign(max(abs(step), torch.finfo(piece.dtype).eps), step)
        piece.copy_(
            piece * moves.to(torch.promote_types(piece.dtype, moves.dtype)).mul_(size).add_(1)
        )

    numbers = itertools.count()
    return _apply(_elementwise(change), inputs, continuous_in(inputs))


def _apply(change: Change, inputs: Inputs, targets: Collection[int]) -> Inputs:
    tensors = _distinct(inputs)
    ordered = [i for i, tensor in tensors.items() if i in targets and _ascends(tensor)]
    # With no other data to search them for, they are the data, such as a `linspace` in a test.
    if ordered and not any(_is_continuous(t) and not _ascends(t) for t in tensors.values()):
        ordered = []
    for i, tensor in tensors.items():
        if i in targets:
            change(tensor)
            if i in ordered:
                tensor.copy_(at_hand(tensor).sort().values)
    return inputs


def _elementwise(change: Change) -> Change:
    def apply(tensor: torch.Tensor) -> None:
        for piece in _pieces(tensor):
            change(changed := at_hand(piece))
            piece.copy_(changed)

    return apply


def _distinct(inputs: Inputs) -> dict[int, torch.Tensor]:
    """Tensors by their place among the leaves, one for each storage."""
    first: dict[int, tuple[int, torch.Tensor]] = {}
    for i, leaf in dense_leaves(inputs).items():
        if leaf.numel():
            first.setdefault(leaf.untyped_storage().data_ptr(), (i, leaf.detach()))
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
    if not is_wide_float(tensor):
        return False
    # Past 1/eps every float is whole, and that says nothing of what it holds.
    coarse = 1 / torch.finfo(tensor.dtype).eps
    sizes = (piece.abs().nan_to_num_(0, 0) for piece in _values(tensor))
    return any(bool(((size.frac() > 0) | (size > coarse)).any()) for size in sizes)


def _ascends(tensor: torch.Tensor) -> bool:
    """As the edges of buckets do, or a distribution function. A search needs them so."""
    whole = tensor.dim() and tensor.is_contiguous() and tensor.numel() <= SLICE_ELEMENTS
    if not (whole and is_wide_float(tensor)):
        return False
    rows = at_hand(tensor)
    return bool((rows[..., 0] < rows[..., -1]).all() and (rows.diff() >= 0).all())


def _has_spread(tensor: torch.Tensor) -> bool:
    return _is_continuous(tensor) and _deviation(tensor) > 0


def _deviation(tensor: torch.Tensor) -> float:
    part = sample(tensor).double()
    part = part[part.isfinite()]
    return float(part.std()) if len(part) > 1 else 0.0


def _is_constant(tensor: torch.Tensor) -> bool:
    if tensor.numel() < 2 or tensor.is_complex():
        return False
    first = tensor[(0,) * tensor.dim()].item()
    if not (tensor.is_floating_point() or tensor.dtype is torch.bool or first > 0):
        return False  # No other index or count is known to be in range.
    return all(bool((piece == first).all()) for piece in _values(tensor))


def _hashes(piece: torch.Tensor) -> torch.Tensor:
    return piece.float().view(torch.int32) * _HASH


def _flip_signs(piece: torch.Tensor, factor: float = -1) -> None:
    flipped = _hashes(piece) < 0
    piece.copy_(torch.where(flipped & piece.isfinite(), factor * piece, piece))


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


def _add_outliers(piece: torch.Tensor) -> None:
    chosen = (_hashes(piece) >> (32 - _OUTLIER_BITS) == 1) | (piece == piece.max())
    piece.copy_(torch.where(chosen, piece * (16 if piece.dtype is torch.float16 else 64), piece))


def _add_offset(tensor: torch.Tensor) -> None:
    offset = _OFFSETS.get(tensor.dtype, _OFFSET) * _deviation(tensor)
    _elementwise(lambda piece: piece.copy_(torch.where(piece == 0, piece, piece + offset)))(tensor)


def _add_trend(tensor: torch.Tensor, *, rising: bool) -> None:
    """By the logarithm of each index, so that neighbours differ however long the axis is."""
    step = _TREND * _deviation(tensor) / (tensor.dim() if tensor.dtype in _OFFSETS else 1)
    tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    for index in slices(tensor.shape):
        piece = at_hand(tensor[index])
        trend = torch.zeros((), device=piece.device)
        for cut, size in zip(index, tensor.shape, strict=True):
            rise = torch.arange(cut.start + 1, cut.stop + 1, device=piece.device).float().log2_()
            trend = trend[..., None] + step * (rise if rising else math.log2(size) - rise)
        moved = torch.where(piece == 0, piece, piece + trend)
        tensor[index].copy_(moved)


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
    Variation("random signs", _is_continuous, _elementwise(_flip_signs)),
    Variation("negative values", _is_continuous, _elementwise(_make_negative)),
    Variation("larger values", _is_continuous, _elementwise(_enlarge)),
    Variation("larger values of random signs", _is_continuous, _elementwise(_enlarge_and_flip)),
    Variation("smaller values", _is_continuous, _elementwise(_shrink)),
    Variation("constant tensors made uneven", _is_constant, _elementwise(_make_uneven)),
    Variation("a few outliers", _has_spread, _elementwise(_add_outliers)),
    Variation("a falling trend", _has_spread, functools.partial(_add_trend, rising=False)),
    Variation("a rising trend", _has_spread, functools.partial(_add_trend, rising=True)),
    # The usual jitter would be a large part of these values' spread. This looks for cancellation,
    # and not for the drift of a long sum whose terms are alike and so round alike.
    Variation("a large offset", _has_spread, _add_offset, jitter=2**-20, coarse=True),
)
