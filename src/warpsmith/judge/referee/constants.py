"""Which of the weights that start as constants must stay so."""

import functools
from collections.abc import Collection
from typing import NoReturn

import torch

from warpsmith.judge.model.weights import Constant, weights
from warpsmith.judge.referee.context import Context, Retry
from warpsmith.judge.referee.reference import Reference
from warpsmith.judge.referee.study import study
from warpsmith.judge.verdict import Failure

_FILTERS = torch.nn.modules.conv._ConvNd, torch.nn.Linear


def without_filters(reference: Reference) -> set[Constant]:
    """The varied constants, less those of box filters, which are part of a model's definition.

    Any other frozen constant, such as a norm's or a gate's, expects values from a checkpoint.
    """
    varied, tensors, fixed = _varied(reference), weights(reference.model), set[str]()
    for name, (_, value) in varied.items():
        prefix, dot, attribute = name.rpartition(".")
        is_filter = attribute == "weight" and value and not tensors[name].requires_grad
        if is_filter and isinstance(reference.model.get_submodule(prefix), _FILTERS):
            fixed |= {name, f"{prefix}{dot}bias"}
    learned = {c for name, c in varied.items() if name not in fixed or tensors[name].requires_grad}
    return reference.constants - (set(varied.values()) - learned)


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
