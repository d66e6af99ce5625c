"""Which of the weights that start as constants must stay so."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import NoReturn

import torch

from warpsmith.judge.model.weights import Constant, constant_in, weights
from warpsmith.judge.referee.context import Context, Retry
from warpsmith.judge.referee.reference import Reference
from warpsmith.judge.referee.study import study
from warpsmith.judge.verdict import Failure

_FILTERS = torch.nn.modules.conv._ConvNd, torch.nn.Linear
_SHUT_GATE = 2e-3  # A branch behind a smaller factor can hide under the tolerance.


@dataclass(frozen=True)
class _AllBut:
    spared: Collection[Constant]

    def __contains__(self, constant: object) -> bool:
        return constant not in self.spared


def construct_varied(reference: Reference, only: Collection[Constant] | None) -> None:
    """Makes the reference so that it differs from its author's in the `varied_weights` alone."""
    reference.construct(only)
    if reference.overwritten and only is None:
        # Once spared, a weight that `__init__` scales ends as another constant, which is varied.
        reference.construct(_AllBut(reference.overwritten))
    if (definitions := _definitions(reference)) or reference.overwritten:
        reference.construct(reference.constants - definitions)


def _definitions(reference: Reference) -> set[Constant]:
    """The constants that are part of the model's definition, as a frozen box filter's 1/9 is.

    Other frozen ones and zeros, such as a norm's or a gate's, expect values from a checkpoint.
    """
    varied, tensors = _varied(reference), weights(reference.model)
    # With other values around an identity, a recurrence grows until it hides errors.
    fixed = {name for name in reference.patterns if _has_set_diagonal(tensors[name])}
    frozen = {name for name in varied if not tensors[name].requires_grad}
    for name in frozen:
        (prefix, dot, attribute), value = name.rpartition("."), varied[name][1]
        is_pattern = name in reference.patterns
        is_filter = attribute == "weight" and (value or is_pattern)
        if is_filter and isinstance(reference.model.get_submodule(prefix), _FILTERS):
            fixed |= {name, f"{prefix}{dot}bias"} & frozen
        elif is_pattern or not (value in (0, 1) or _is_shut_gate(tensors[name], value)):
            fixed.add(name)
    return {varied[name] for name in fixed} - {varied[name] for name in varied.keys() - fixed}


def _is_shut_gate(tensor: torch.Tensor, value: float) -> bool:
    """A small buffer is an epsilon, and a small matrix is a wide filter."""
    is_factor = isinstance(tensor, torch.nn.Parameter) and not _is_matrix(tensor)
    return is_factor and abs(value) <= _SHUT_GATE


def _has_set_diagonal(tensor: torch.Tensor) -> bool:
    is_square = tensor.dim() > 1 and tensor.shape[-2] == tensor.shape[-1] > 1
    return is_square and bool(constant_in(tensor.detach().diagonal(dim1=-2, dim2=-1)))


def _is_matrix(tensor: torch.Tensor) -> bool:
    return tensor.squeeze().dim() > 1


def retry_with_fewer(context: Context, reference: Reference) -> NoReturn:
    """The reference is undefined as it was varied. One exponent must not excuse every norm."""
    varied, constants, harmless = _varied(reference), sorted(reference.constants), []
    is_defined = functools.partial(_is_defined, context, reference)
    if len(constants) > 1 and context.attempt.constants is None and is_defined(()):
        harmless = [constant for constant in constants if is_defined([constant])]
    kept = [name for name, constant in varied.items() if constant not in harmless]
    raise Retry(constants=harmless, kept=kept if harmless else [])


def _is_defined(context: Context, reference: Reference, only: Collection[Constant]) -> bool:
    try:
        reference.construct(only)
        reference.place()
        study(reference, functools.partial(context.seed_for, "study"))
    except Failure:
        return False
    return not reference.traits.gives_nan


def _varied(reference: Reference) -> dict[str, Constant]:
    tensors = weights(reference.model)
    return {name: (tensors[name].numel(), c) for name, c in reference.varied_weights.items()}
