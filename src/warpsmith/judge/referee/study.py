"""Learns the reference's traits from a twin, so that its own state stays untouched."""

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from warpsmith.judge.model import loading
from warpsmith.judge.model.ipc import is_dense
from warpsmith.judge.model.outputs import Leaf, sample, tensors
from warpsmith.judge.model.weights import attributes, state, weights
from warpsmith.judge.referee.accuracy.compare import all_same, is_exact, same, scale_of
from warpsmith.judge.referee.inputs import values
from warpsmith.judge.referee.inputs.nests import Inputs, bytes_of, dense_leaves, form_of
from warpsmith.judge.referee.reference import LARGE_BYTES, SHAPE_SEED, Reference
from warpsmith.judge.verdict import Failure, Status

Samples = dict[int, torch.Tensor]

_FEW_ELEMENTS = 32
_DRAWS_FOR_FEW = 6


def study(reference: Reference, seeds: Callable[[int], int]) -> None:
    """Fills in `reference.traits`."""
    traits = reference.traits
    traits.weight_bytes = bytes_of(weights(reference.model))
    twin = reference.twin(whole=True)
    inputs = reference.draw(SHAPE_SEED)
    given, numbers = _samples(inputs), _numbers(inputs)
    first, few = _first_call(reference, twin, inputs, given)
    del inputs
    starts = _starting_state(reference.model, twin)
    updates = _updates(starts, twin)

    inputs = reference.draw(SHAPE_SEED)
    repeats = _numbers(inputs) == numbers and all_same(given, _samples(inputs), 0)
    if not (repeats or traits.ignores_seed):
        del inputs, twin
        traits.ignores_seed = True
        study(reference, seeds)
        return
    traits.keeps_state = not all_same(first, _answer(reference, twin, inputs), 1e-5)
    del inputs

    inputs = reference.draw(seeds(0))
    others = _samples(inputs)
    traits.keeps_state |= _changes_attributes(reference, twin, inputs, seeds(0))
    del inputs
    updates |= _updates(starts, twin)
    traits.updates = tuple(updates)
    # A count can set something off after many calls. Other inputs can leave a running maximum.
    traits.keeps_state = (
        traits.keeps_state
        or any(tensor.numel() == 1 and is_exact(tensor) for tensor in updates.values())
        or not all_same(first, _answer(reference, twin, reference.draw(SHAPE_SEED)), 1e-5)
    )
    traits.fixed = frozenset(i for i in given if same(given[i], others.get(i), 0))
    if traits.fixed == given.keys() and traits.input_bytes <= LARGE_BYTES:
        by_seed = _differ(reference.draw(SHAPE_SEED), reference.draw(seeds(0)))
        traits.answer_can_change = by_seed or _minds_scale(reference, twin, first)
    if few:
        traits.typical = _typical_scales(reference, twin, few, seeds)


def _first_call(
    reference: Reference, twin: Any, inputs: Inputs, given: Samples
) -> tuple[Samples, list[str]]:
    """Returns samples of the outputs, and the paths of those with few elements."""
    traits = reference.traits
    with reference.problem_code("has an input that can't be sent to the solution's process"):
        pickle.dumps([leaf for leaf in tree_leaves(inputs) if not is_dense(leaf)])
    versions = {i: tensor._version for i, tensor in dense_leaves(inputs).items()}
    traits.stand_ins = {
        i: torch.empty(t.shape, dtype=t.dtype, device="meta", requires_grad=t.requires_grad)
        for i, t in dense_leaves(inputs).items()
    }
    traits.form, traits.input_bytes = form_of(inputs), bytes_of(inputs)
    loading.seed_everything(SHAPE_SEED)
    streams = _random_streams(reference.device)
    outputs = _comparable(reference.call(twin, inputs, SHAPE_SEED))
    traits.draws_random = streams != _random_streams(reference.device)
    traits.writes = tuple(  # A write through `.data` or NumPy leaves the version as it was.
        i
        for i, tensor in dense_leaves(inputs).items()
        if tensor._version != versions[i] or not same(given[i], sample(tensor), 0)
    )
    if not (outputs or traits.writes):
        message = "The reference returns no tensor or number, and writes to no input."
        raise Failure(Status.BAD_PROBLEM, message)
    traits.output_bytes = bytes_of(outputs, apart_from=inputs)
    batches = {tensor.shape[:1] for tensor in traits.stand_ins.values() if tensor.ndim}
    traits.batched = tuple(path for path, out in outputs.items() if out.shape[:1] in batches)
    samples = _samples(outputs)
    floats = [part for part in samples.values() if not is_exact(part)]
    traits.gives_floats = bool(floats)
    traits.gives_nan = any(bool((part != part).any()) for part in floats)
    return samples, [path for path, t in outputs.items() if 0 < t.numel() < _FEW_ELEMENTS]


def _changes_attributes(reference: Reference, twin: Any, inputs: Inputs, seed: int) -> bool:
    """A delay line or a warm-up shows in the output only after many calls, but here at once.

    A tensor that is made anew with the same values, as by `weight_norm`, is no change.
    """
    before = tree_leaves(attributes(twin))
    versions = _versions(before)
    reference.call(twin, inputs, seed)
    after = tree_leaves(attributes(twin))
    old, new = dense_leaves(before), dense_leaves(after)
    return (
        _numbers(before) != _numbers(after)
        or versions != _versions(before)
        or old.keys() != new.keys()
        or not all(old[i] is new[i] or torch.equal(old[i].to(new[i]), new[i]) for i in old)
    )


def _versions(leaves: list[Any]) -> list[int]:
    return [t._version for t in dense_leaves(leaves).values() if not t.is_inference()]


def _answer(reference: Reference, twin: Any, inputs: Inputs) -> Samples:
    return _samples(tensors(reference.call(twin, inputs, SHAPE_SEED)))


def _comparable(leaves: dict[str, Leaf]) -> dict[str, torch.Tensor]:
    for path, leaf in leaves.items():
        if leaf.kind.startswith("an object"):
            message = f"The reference's {path} is {leaf.kind}, which can't be compared."
            raise Failure(Status.BAD_PROBLEM, message)
    return tensors(leaves)


def _starting_state(model: Any, twin: Any) -> dict[str, torch.Tensor]:
    """A buffer that the twin's first call made or resized starts there, since it may be a table."""
    starts = state(model)
    return starts | {
        name: tensor.clone()
        for name, tensor in weights(twin).items()
        if name not in starts or starts[name].shape != tensor.shape
    }


def _updates(starts: dict[str, torch.Tensor], twin: Any) -> dict[str, torch.Tensor]:
    """The tensors in which the twin has come to differ, apart from counts that nothing reads."""
    changed = {}
    for name, now in state(twin).items():
        old = starts.get(name, now)
        if old is now or old.shape != now.shape or torch.equal(old.to(now), now):
            continue
        owner, _, attribute = name.rpartition(".")
        momentum = getattr(twin.get_submodule(owner), "momentum", None)
        if attribute != "num_batches_tracked" or momentum is None:
            changed[name] = now
    return changed


def _minds_scale(reference: Reference, twin: Any, answer: Samples) -> bool:
    """Whether the answer changes with the scale of the inputs, as a normalised one does not."""
    halved = values.rescale(reference.draw(SHAPE_SEED), reference.traits.fixed, 0.5)
    try:
        other = _answer(reference, twin, halved)
    except Failure:
        return True
    return not all_same(answer, other, 1e-3)


def _typical_scales(
    reference: Reference, twin: Any, paths: list[str], seeds: Callable[[int], int]
) -> dict[str, float]:
    """A sum of both signs can land near zero by chance; that is not its scale."""
    scales: dict[str, list[float]] = {path: [] for path in paths}
    for seed in map(seeds, range(_DRAWS_FOR_FEW)):
        outputs = tensors(reference.call(twin, reference.draw(seed), seed))
        for path in outputs.keys() & scales.keys():
            scales[path].append(scale_of(outputs[path]))
        del outputs
    return {path: float(np.mean(seen)) for path, seen in scales.items() if seen}


def _random_streams(device: torch.device) -> list[object]:
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[0])
    states = [generator.get_state().numpy().tobytes() for generator in generators]
    numpy: Any = np.random.get_state()
    return [states, random.getstate(), numpy[1].tobytes(), numpy[2]]


def _samples(nest: Any) -> Samples:
    return {i: sample(tensor) for i, tensor in dense_leaves(nest).items()}


def _numbers(nest: Any) -> list[str]:
    return [repr(leaf) for leaf in tree_leaves(nest) if isinstance(leaf, int | float)]


def _differ(first: Inputs, second: Inputs) -> bool:
    """Inputs of any other kind than tensors and plain values are taken to differ."""

    def equal(one: Any, other: Any) -> bool:
        if is_dense(one) and is_dense(other):
            return torch.equal(one, other)
        return isinstance(one, int | float | str | None) and bool(one == other)

    ones, others = tree_leaves(first), tree_leaves(second)
    return len(ones) != len(others) or not all(map(equal, ones, others))
