"""The judge's checks, for a test suite."""

import contextlib
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.modules.batchnorm import _NormBase

from warpsmith.common.diagnostics import first_few
from warpsmith.judge import FurtherCheck, Options, Status, in_process
from warpsmith.judge.model.weights import can_tell, constant_in, is_learned, weights
from warpsmith.judge.referee.inputs import values
from warpsmith.judge.referee.inputs.nests import dense_leaves
from warpsmith.judge.verdict import Failure

__all__ = ["assert_matches"]


def assert_matches(
    candidate: Callable[..., Any],
    reference: Callable[..., Any],
    *inputs: Any,
    also: Iterable[str] = (),
    seed: int | None = None,
    tolerance: float | None = None,
) -> None:
    """Raises `AssertionError` unless `candidate(*inputs)` does what `reference(*inputs)` does.

    Both are functions or modules. They are compared as `warpsmith check` compares them: on these
    inputs and on varied ones, with new memory filled with NaN, and with the further checks that
    `also` names. A candidate module gets the reference's `state_dict`, where the names agree.
    That happens on copies: the inputs, the modules and the random generators stay as they were.

    >>> assert_matches(lambda x: x + x, lambda x: 2 * x, torch.randn(8, 8), also="shapes")
    """
    __tracebackhide__ = True  # For pytest.
    options = Options(also=also, seed=seed, tolerance=tolerance).seeded()
    if options.requires(FurtherCheck.SANITIZER):
        raise ValueError("the sanitizer needs a process of its own: use `warpsmith check`")
    for name, value in (("candidate", candidate), ("reference", reference)):
        if not callable(value):
            raise TypeError(f"{name} must be a function or a module, not {type(value).__name__}")
    case = in_process.Case(candidate, reference, list(inputs))
    with _state_kept(in_process.device_of(case)):
        verdict = in_process.check(case, options)
    if not verdict.passed:
        hints = "".join(f" {fault.hint}" for fault in verdict.diagnostics[:1] if fault.hint)
        message = f"{verdict.status}: {verdict.message}{hints}\nseed={options.seed} repeats this."
        cause = case.reference_error if verdict.status is Status.BAD_PROBLEM else case.error
        raise AssertionError(message) from None if isinstance(cause, Failure) else cause
    for message in (*(w.message for w in verdict.warnings), *_blind_spots(case, options)):
        warnings.warn(message, stacklevel=2)


def _blind_spots(case: in_process.Case, options: Options) -> Iterator[str]:
    ours, theirs = weights(case.candidate), weights(case.reference)
    for name, buffer in ours.items():
        other = theirs.get(name, buffer)
        is_buffer = not isinstance(buffer, torch.nn.Parameter) and buffer.shape == other.shape
        differs = is_buffer and not torch.allclose(buffer, other.to(buffer), equal_nan=True)
        if differs and name in case.reference.state_dict():
            yield f"The candidate's buffer {name} differs, and was replaced by the reference's."
    may_fold = in_process.may_fold(case)
    constants = [
        name
        for name, t in theirs.items()
        if (may_fold if is_learned(name, t) else isinstance(t, torch.nn.Parameter))
        if not _is_unread(case.reference, name)
        if can_tell(t) and constant_in(t.detach()) is not None
    ]
    if constants:
        yield (
            f"The reference holds one constant throughout {first_few(constants, 3)}, so a "
            "candidate that ignores such a weight passes too. Give it random values first."
        )
    given = (tensor.detach() for tensor in dense_leaves(case.inputs).values())
    floats = [t for t in given if t.numel() and (t.is_floating_point() or t.is_complex())]
    if all(map(values.holds_labels, floats)) and any(constant_in(t) is None for t in floats):
        yield "The inputs hold whole numbers alone, which are not varied. Pass random values."
    trained = any(tensor.requires_grad for tensor in ours.values())
    if trained and not theirs and options.requires(FurtherCheck.GRADIENTS):
        yield "The gradients of the candidate's parameters are not checked: the reference has none."


def _is_unread(model: Any, name: str) -> bool:
    """In training, a norm only writes its running statistics."""
    owner, _, attribute = name.rpartition(".")
    module = model.get_submodule(owner)
    return isinstance(module, _NormBase) and module.training and attribute.startswith("running_")


@contextlib.contextmanager
def _state_kept(device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        gpus = [torch.cuda.current_device()] if torch.cuda.is_available() else []
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
        yield
