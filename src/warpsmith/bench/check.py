"""Checks an operator's results and gradients against float64, a slice at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from warpsmith.bench.workload import Case, Function, Tensors
from warpsmith.measure.error import ErrorMeter, error_bound

SLICE_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class Accuracy:
    """The error of one output or gradient, and the error that it is allowed."""

    part: str
    error: float
    bound: float

    @property
    def right(self) -> bool:
        return self.error <= self.bound


def check(case: Case, inputs: Tensors, cotangents: Tensors | None = None) -> Accuracy:
    """The output that is worst for its bound. Given `cotangents`, the gradients count too."""
    passes = [None] if cotangents is None else [None, cotangents]
    accuracies = [
        accuracy
        for variant in case.inputs_to_check(inputs)
        for weights in passes
        for accuracy in _compare(case, variant, weights)
    ]
    return max(accuracies, key=lambda accuracy: accuracy.error / accuracy.bound)


def as_tuple(result: torch.Tensor | Tensors) -> Tensors:
    return (result,) if isinstance(result, torch.Tensor) else tuple(result)


def with_grad(case: Case, inputs: Tensors) -> Tensors:
    """The same data as new leaves, which require grad unless the case calls them constants."""
    return tuple(x.detach().requires_grad_(i not in case.constants) for i, x in enumerate(inputs))


def gradients(outputs: Tensors, leaves: Tensors, cotangents: Tensors) -> Tensors:
    return torch.autograd.grad(outputs, [x for x in leaves if x.requires_grad], cotangents)


def evaluate(
    case: Case, function: Function, inputs: Tensors, cotangents: Tensors | None
) -> Tensors:
    """The outputs, followed by the gradients if there are `cotangents`."""
    if cotangents is None:
        with torch.no_grad():
            return as_tuple(function(*inputs))
    leaves = with_grad(case, inputs)
    with torch.enable_grad():
        outputs = as_tuple(function(*leaves))
    return (*(out.detach() for out in outputs), *gradients(outputs, leaves, cotangents))


def map_slices(
    function: Callable[..., Any],
    sliced: Sequence[torch.Tensor],
    shared: Sequence[torch.Tensor],
    *,
    dim: int,
    elements_each: int,
) -> torch.Tensor:
    """`function(*sliced, *shared)`, a few indices of `dim` at a time, in the backward pass too.

    `elements_each` is the size of the function's largest temporary for one index.
    """
    # Gradients add up over the slices in float64, so that slicing adds no error of its own.
    wide = [x.double() for x in shared]

    def on_slice(*parts: torch.Tensor) -> Any:
        return function(*parts, *(w.to(x.dtype) for w, x in zip(wide, shared, strict=True)))

    step = max(1, SLICE_ELEMENTS // elements_each)
    slices = zip(*(x.split(step, dim) for x in sliced), strict=True)
    if torch.is_grad_enabled():
        return torch.cat([checkpoint(on_slice, *s, use_reentrant=False) for s in slices], dim)
    return torch.cat([on_slice(*s) for s in slices], dim)


def _compare(case: Case, inputs: Tensors, cotangents: Tensors | None) -> Iterator[Accuracy]:
    ours = evaluate(case, case.ours, inputs, cotangents)
    reference = case.reference(inputs, backward=cotangents is not None)
    parts = [f"output {i}" for i in range(len(ours if cotangents is None else cotangents))]
    if cotangents is not None:
        parts += [f"gradient of input {i}" for i in range(len(inputs)) if i not in case.constants]
    meters = [
        [ErrorMeter(logarithms=i in case.logarithms) for _ in ("ours", "eager", "rounding")]
        for i in range(len(parts))
    ]
    for some_inputs, some_cotangents, some_ours in _slices(case, inputs, cotangents, ours):
        exact = evaluate(
            case,
            reference,
            tuple(x.double() if x.is_floating_point() else x for x in some_inputs),
            some_cotangents and tuple(g.double() for g in some_cotangents),
        )
        eager = evaluate(case, reference, some_inputs, some_cotangents)
        for part, (ours_meter, eager_meter, rounding_meter), out, plain, ref in zip(
            parts, meters, some_ours, eager, exact, strict=True
        ):
            if out.dtype != plain.dtype:
                raise TypeError(f"{part} is {out.dtype}, not {plain.dtype}")
            ours_meter.add(out, ref)
            eager_meter.add(plain, ref)
            if not math.isfinite(eager_meter.error):
                rounding_meter.add(ref.to(plain.dtype), ref)
    base = case.base_bound(inputs)
    for part, (ours_meter, eager_meter, rounding_meter) in zip(parts, meters, strict=True):
        # Where eager overflows, as float16 sums do, the best result in its dtype stands in for it.
        baseline = eager_meter if math.isfinite(eager_meter.error) else rounding_meter
        yield Accuracy(part, ours_meter.error, error_bound(baseline.error, base))


def _slices(
    case: Case, inputs: Tensors, cotangents: Tensors | None, ours: Tensors
) -> Iterator[tuple[Tensors, Tensors | None, Tensors]]:
    axes = case.independent_axes()
    if axes is None:
        yield inputs, cotangents, ours
        return
    (x,), (out, *grads), (axis, out_axis) = inputs, ours, axes
    length = x.size(axis)
    step = max(1, SLICE_ELEMENTS * length // x.numel())
    for start in range(0, length, step):
        span = start, min(step, length - start)
        yield (
            (x.narrow(axis, *span),),
            cotangents and tuple(g.narrow(out_axis, *span) for g in cotangents),
            (out.narrow(out_axis, *span), *(g.narrow(axis, *span) for g in grads)),
        )
