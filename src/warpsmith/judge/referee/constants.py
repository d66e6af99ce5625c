"""Which of the weights that start as constants must stay so."""

import functools
from collections.abc import Collection
from typing import NoReturn

from warpsmith.judge.model.weights import Constant, constant_in, weights
from warpsmith.judge.referee.context import Context, Retry
from warpsmith.judge.referee.reference import Reference
from warpsmith.judge.referee.study import study
from warpsmith.judge.verdict import Failure


def without_definitions(reference: Reference) -> set[Constant]:
    """The varied constants, less those that the model froze once it had filled them.

    Such a one is part of its definition, as a box filter is. But a frozen norm, or a model that
    freezes other values too, expects them from a checkpoint.
    """
    model, varied = reference.model, _varied(reference)
    parameters = dict(model.named_parameters()) if varied else {}
    frozen = {name for name, tensor in parameters.items() if not tensor.requires_grad}
    if any(constant_in(parameters[name]) is None for name in frozen - varied.keys()):
        return reference.constants
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in frozen}
    fixed = {name for name, owner in owners.items() if "Norm" not in type(owner).__name__}
    learned = {constant for name, constant in varied.items() if name not in fixed}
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
