"""Trials on inputs that the problem never draws. The reference decides which of them count."""

import contextlib
from collections.abc import Callable

import torch

from warpsmith.common.diagnostics import shorten
from warpsmith.judge.model import exceptions
from warpsmith.judge.model.calls import Watch
from warpsmith.judge.model.outputs import Leaf, sample, tensors
from warpsmith.judge.referee.accuracy import compare
from warpsmith.judge.referee.checks import Checks, Refusal
from warpsmith.judge.referee.context import Context
from warpsmith.judge.referee.inputs.nests import Inputs
from warpsmith.judge.referee.inputs.shapes import CheckedAttention
from warpsmith.judge.referee.reference import Kind, Reference, Trial
from warpsmith.judge.referee.trials import Report
from warpsmith.judge.verdict import Failure, Status

_SLIPS = ("AttributeError", "NameError", "UnboundLocalError")  # Nobody refuses an input with these.


class Attempts:
    """A trial gives the worker's report, or None if the reference has no answer."""

    def __init__(self, context: Context, reference: Reference, checks: Checks) -> None:
        self._context = context
        self._reference = reference
        self._checks = checks

    def __call__(
        self, name: str, change: Callable[[Inputs], Inputs] = list, watch: Watch | None = None
    ) -> Report | None:
        return self.run(self.trial(name, change, watch))

    def trial(
        self, name: str, change: Callable[[Inputs], Inputs], watch: Watch | None = None
    ) -> Trial:
        seed = self._context.seed_for("call", name)
        return Trial(Kind.VARIED, name, lambda: change(self._checks.draw()), seed, watch or Watch())

    def run(self, trial: Trial, *, is_cut: bool = False) -> Report | None:
        expected = self._expect_cut(trial) if is_cut else self._checks.expect(trial)
        if expected is None:
            return None
        lacks = trial.watch.has_gradients and not self._has_true_gradients(expected)
        if lacks or (is_cut and (self._mixes_samples(expected) or self._resizes(expected))):
            self._reference.undo()
            return None
        try:
            return self._checks.run(trial, expected)
        except Failure as failure:
            if failure.status is not Status.REJECTED:
                raise
            raise self._checks.as_fragile(trial, failure) from None

    def answer(self, trial: Trial) -> dict[tuple[str, torch.Size], torch.Tensor]:
        """Samples of the reference's outputs for a cut. The solution is not called."""
        if outputs := tensors(self._expect_cut(trial) or {}):
            self._reference.undo()
        return {(path, t.shape): sample(t) for path, t in outputs.items()}

    def _expect_cut(self, trial: Trial) -> dict[str, Leaf] | None:
        on_cpu = self._context.device.type == "cpu"
        with CheckedAttention() if on_cpu else contextlib.nullcontext():
            return self._checks.expect(trial)

    def _has_true_gradients(self, expected: dict[str, Leaf]) -> bool:
        """Autograd gives 1/x for log(x) even where that is NaN."""
        outputs = (t for path, t in tensors(expected).items() if path.startswith("output"))
        undefined = not self._reference.traits.gives_nan and any(map(compare.any_nan, outputs))
        return not undefined and any(path.endswith(".grad") for path in expected)

    def _mixes_samples(self, expected: dict[str, Leaf]) -> bool:
        """A `view(-1, width)` may run on another width, by cutting the batch up anew."""
        sizes = {size for shape in self._checks.trials.shapes for size in shape}
        batched, outputs = self._reference.traits.batched, tensors(expected).items()
        return any(path in batched and {*out.shape[:1]} - sizes for path, out in outputs)

    def _resizes(self, expected: dict[str, Leaf]) -> bool:
        """PyTorch resizes a tensor that it is given as `out=`, where a kernel would not."""
        written = (t for path, t in tensors(expected).items() if path.startswith("inputs"))
        return any(tuple(tensor.shape) not in self._checks.trials.shapes for tensor in written)


def cause_of(refusal: Refusal) -> str:
    return shorten(exceptions.headline(refusal.diagnostics[0]), 200)


def is_deliberate(refusal: Refusal) -> bool:
    return not cause_of(refusal).startswith(_SLIPS)
