"""Compares an output with its expected values, slice by slice, and says where they differ.

An element's error is |got − expected| / max(|expected|, scale), where the scale is the output's
root mean square. So large elements are held to a relative error, and small ones, which may be
differences of large ones, to an error relative to the output as a whole.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from warpsmith.judge.model.ipc import at_hand
from warpsmith.judge.model.outputs import Index, slices

Key = TypeVar("Key")
Read = Callable[[Index], torch.Tensor]
Errors = Callable[[torch.Tensor, Index], torch.Tensor]
"""From a slice of the solution's output, and its place, to each element's error."""


@dataclass(frozen=True)
class Tolerance:
    base: float
    cap: float
    """The most that the reference's own error can widen it to."""


FLOAT32 = Tolerance(1e-4, 1e-2)
FLOAT16 = Tolerance(5e-3, 5e-2)  # TF32's too: it has the same mantissa.
BFLOAT16 = Tolerance(2e-2, 1e-1)

_LEAST_FILL = 2**13  # Under 1e4, even as bfloat16 rounds it.
_LEAST_FILLED_SHARE = 2**-8  # Fewer are peaks, like a spectrum's, whose rounding reaches the rest.
_FILL_GAP = 64


def tolerance_for(dtypes: set[torch.dtype], tf32: bool) -> Tolerance:
    """That of the narrowest float among the dtypes."""
    eps = max((torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point), default=0)
    if eps > torch.finfo(torch.float16).eps:
        return BFLOAT16
    return FLOAT16 if tf32 or eps > torch.finfo(torch.float32).eps else FLOAT32


def is_exact(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def root_mean_square(tensor: torch.Tensor) -> float:
    """Over the finite elements."""
    tensor, squares, count = at_hand(tensor), 0.0, 0
    for index in slices(tensor.shape):
        piece = _widen(tensor[index]).abs()
        norm = float(torch.linalg.vector_norm(piece))
        count += piece.numel()
        if not 1e-12 < norm < math.inf:  # Infinities, NaN, or squares beyond float32.
            count -= int((~piece.isfinite()).sum())
            norm = float(torch.linalg.vector_norm(piece.nan_to_num_(0, 0), dtype=torch.float64))
        squares = math.hypot(squares, norm)
    return squares / math.sqrt(max(count, 1))


def scale_of(output: torch.Tensor) -> float:
    """The root mean square, leaving out a mask's fill such as -1e9, which would hide all else.

    A fill is many huge elements of one size, with a wide gap between them and the others.
    """
    scale = root_mean_square(output)
    if is_exact(output) or scale < _LEAST_FILL * math.sqrt(_LEAST_FILLED_SHARE):
        return scale
    output = at_hand(output)

    def sizes() -> Iterator[torch.Tensor]:
        return (_widen(output[i]).abs().nan_to_num_(0, 0) for i in slices(output.shape))

    largest = max(float(piece.max()) for piece in sizes())
    if largest < _LEAST_FILL:
        return scale
    filled, others = 0, 0.0
    for piece in sizes():
        fill = piece > largest * (1 - 1 / _FILL_GAP)
        filled += int(fill.sum())
        if float(piece.masked_fill_(fill, 0).max()) > largest / _FILL_GAP:
            return scale
        others = math.hypot(others, root_mean_square(piece) * math.sqrt(piece.numel()))
    if not others or filled < max(2, _LEAST_FILLED_SHARE * output.numel()):
        return scale
    return others / math.sqrt(output.numel() - filled)


def any_finite(tensor: torch.Tensor) -> bool:
    return _any(torch.isfinite, tensor)


def any_nan(tensor: torch.Tensor) -> bool:
    return _any(torch.isnan, tensor)


def _any(test: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> bool:
    tensor = at_hand(tensor)
    return any(bool(test(_widen(tensor[index])).any()) for index in slices(tensor.shape))


def same(first: torch.Tensor, second: torch.Tensor | None, tolerance: float) -> bool:
    """For small tensors."""
    if second is None or first.shape != second.shape or first.dtype != second.dtype:
        return False
    margin = tolerance * root_mean_square(first)
    wide = torch.complex128 if first.is_complex() else torch.float64
    return torch.allclose(first.to(wide), second.to(wide), tolerance, margin, equal_nan=True)


def all_same(
    first: Mapping[Key, torch.Tensor], second: Mapping[Key, torch.Tensor], tolerance: float
) -> bool:
    return all(same(first[key], second.get(key), tolerance) for key in first)


def least_scale(dtype: torch.dtype, tolerance: float) -> float:
    """Below this scale the tolerance would be finer than the dtype, or than a flush to zero."""
    step = 2**-23 if dtype is torch.float16 else torch.finfo(torch.float32).tiny
    return step / tolerance


def relative_errors(got: torch.Tensor, expected: torch.Tensor, scale: float) -> torch.Tensor:
    """Never NaN: infinite where a NaN, an infinity or an integer is not matched exactly."""
    if is_exact(expected):
        return _all_or_nothing(got != expected)
    got, expected = _widen(got), _widen(expected)
    errors = (got - expected).abs().div_(expected.abs().clamp_min_(scale))
    if not math.isfinite(errors.max()):
        same = (got == expected) | (got.isnan() & expected.isnan())
        errors.nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)
    return errors


def kernelbench_errors(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """KernelBench's `allclose`, with one figure for `atol` and `rtol`. No NaN matches."""
    got, expected = _widen(got), _widen(expected)
    errors = (got - expected).abs().div_(got.abs().add_(1))
    return errors.nan_to_num_(math.inf, math.inf).masked_fill_(got == expected, 0)


@dataclass
class Comparison:
    shape: tuple[int, ...]
    worst: float = 0.0
    wrong: int = 0
    index: tuple[int, ...] = ()
    expected: str = ""
    got: str = ""
    box: list[tuple[int, int]] = field(default_factory=list)
    """For each dimension, the first and the last index of a wrong element."""
    nans: int = 0
    zeros: int = 0

    @property
    def pattern(self) -> str | None:
        """What the wrong elements have in common."""
        if self.wrong < 2:
            return None
        alike = {self.nans: "all NaN", self.zeros: "all zero"}.get(self.wrong)
        return ", ".join(filter(None, [self._place(), alike])) or None

    def _place(self) -> str | None:
        sizes = [last - first + 1 for first, last in self.box]
        narrow = [dim for dim, size in enumerate(sizes) if size < self.shape[dim]]
        # Scattered faults have a bounding box too, but it is nearly empty or nearly everything.
        box, total = math.prod(sizes), math.prod(self.shape)
        if not narrow or 2 * self.wrong < box or (self.wrong < box and 2 * box > total):
            return None
        rank = len(self.shape)
        if narrow == [rank - 1]:
            return self._range(rank - 1, "element") + (" of each row" if rank > 1 else "")
        if narrow == [rank - 2]:
            return self._range(rank - 2, "row") + (" of each matrix" if rank > 2 else "")
        if rank == 2:
            return f"{self._range(1, 'element')} of {self._range(0, 'row')}"
        return " and ".join(f"{self._range(dim, 'slice')} of dimension {dim}" for dim in narrow)

    def _range(self, dim: int, noun: str) -> str:
        first, last = self.box[dim]
        many = noun if first == last else f"{last - first + 1} {noun}s"
        if last == self.shape[dim] - 1:
            return f"the last {many}"
        if first == 0:
            return f"the first {many}"
        return f"{noun} {first}" if first == last else f"{noun}s {first} to {last}"


def compare(expected: torch.Tensor, read: Read, errors_of: Errors, tolerance: float) -> Comparison:
    result = Comparison(tuple(expected.shape))
    for index in slices(expected.shape):
        got = read(index)
        errors = errors_of(got, index)
        worst = float(errors.max())
        if worst > tolerance:
            _note_faults(result, errors > tolerance, got, index)
            if worst > result.worst:
                inner = [int(i) for i in _unravel(int(errors.argmax()), errors.shape)]
                result.index = tuple(cut.start + i for cut, i in zip(index, inner, strict=True))
                result.expected, result.got = _show(expected[result.index]), _show(got[*inner])
        result.worst = max(result.worst, worst)
    return result


def _note_faults(result: Comparison, wrong: torch.Tensor, got: torch.Tensor, index: Index) -> None:
    result.wrong += int(wrong.sum())
    result.nans += int((wrong & _widen(got).isnan()).sum())
    result.zeros += int((wrong & (_widen(got) == 0)).sum())
    box = []
    for dim, cut in enumerate(index):
        hits = wrong.movedim(dim, 0).reshape(wrong.shape[dim], -1).any(dim=1).nonzero()
        box.append((cut.start + int(hits[0]), cut.start + int(hits[-1])))
    pairs = zip(box, result.box or box, strict=True)
    result.box = [(min(new[0], old[0]), max(new[1], old[1])) for new, old in pairs]


def _unravel(flat: int, shape: torch.Size) -> list[int]:
    return [flat // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape)]


def _all_or_nothing(differs: torch.Tensor) -> torch.Tensor:
    return torch.where(differs, math.inf, 0.0)


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex() or tensor.dtype is torch.float64:
        return tensor
    return tensor.double() if is_exact(tensor) else tensor.float()


def _show(element: torch.Tensor) -> str:
    value = element.item()
    return f"{value:.7g}" if isinstance(value, float | complex) else str(value)
