"""The judge's checks, for a test suite."""

import contextlib
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from warpsmith.judge import FurtherCheck, Options, in_process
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
    `also` names. The inputs, the modules and the random generators stay as they were.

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
        raise AssertionError(message) from None if isinstance(case.error, Failure) else case.error
    for warning in verdict.warnings:
        warnings.warn(warning.message, stacklevel=2)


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
