"""The error of a result against a more precise reference."""

import math

import torch

BASE_BOUND = 1e-5
_SLICE_ELEMENTS = 1 << 26


class ErrorMeter:
    """Accumulates ‖out − ref‖/‖ref‖ in float64, over the slices of one result.

    Where the reference is infinite or NaN the result must be the same, and where it is finite the
    result must be finite. Otherwise the error is infinite. It is never NaN, which would slip
    through `error > bound`.
    """

    def __init__(self, *, logarithms: bool = False) -> None:
        """With `logarithms`, the error of n values is divided by max(‖ref‖, √n)."""
        self._logarithms = logarithms
        self._count = 0
        self._difference_norm = 0.0
        self._reference_norm = 0.0

    def add(self, out: torch.Tensor, ref: torch.Tensor) -> None:
        if out.shape != ref.shape:
            raise ValueError(f"the result has shape {tuple(out.shape)}, not {tuple(ref.shape)}")
        if out.numel() > _SLICE_ELEMENTS:
            longest = max(range(out.dim()), key=out.size)
            for halves in zip(out.chunk(2, longest), ref.chunk(2, longest), strict=True):
                self.add(*halves)
            return
        wide = torch.complex128 if out.is_complex() or ref.is_complex() else torch.float64
        out, ref = out.detach().to(ref.device, wide), ref.detach().to(wide)
        difference_norm, reference_norm = _norm(out - ref), _norm(ref)
        if not math.isfinite(difference_norm + reference_norm):
            special = ~ref.isfinite()
            agree = special & ((out == ref) | (out.isnan() & ref.isnan()))
            difference_norm = _norm((out - ref).masked_fill_(agree, 0))
            reference_norm = _norm(ref.masked_fill(special, 0))
        self._count += ref.numel()
        self._difference_norm = math.hypot(self._difference_norm, difference_norm)
        self._reference_norm = math.hypot(self._reference_norm, reference_norm)

    @property
    def error(self) -> float:
        if self._difference_norm == 0:
            return 0.0
        scale = max(self._reference_norm, math.sqrt(self._count) if self._logarithms else 0.0)
        if scale == 0 or not math.isfinite(self._difference_norm):
            return math.inf
        return self._difference_norm / scale


def error_bound(eager_error: float, base: float = BASE_BOUND) -> float:
    """The error allowed: `base`, or four times eager PyTorch's where that is finite and larger."""
    return max(base, 4 * eager_error) if math.isfinite(eager_error) else base


def _norm(values: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(values))
