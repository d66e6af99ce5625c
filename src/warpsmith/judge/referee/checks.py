"""The checks that every job gets: the problem's own inputs, and other values in them."""

import functools

import torch

from warpsmith.judge.model.outputs import Leaf, tensors
from warpsmith.judge.referee.accuracy import compare
from warpsmith.judge.referee.accuracy.constancy import Constancy
from warpsmith.judge.referee.context import Context
from warpsmith.judge.referee.inputs.nests import Inputs
from warpsmith.judge.referee.inputs.values import VARIATIONS, Variation, targets_in
from warpsmith.judge.referee.proxies import WorkerProxy
from warpsmith.judge.referee.reference import Kind, Reference, Trial
from warpsmith.judge.referee.trials import Report, Trials
from warpsmith.judge.verdict import Failure, Status

OWN = "the problem's own inputs"
OWN_TRIALS = 3
KERNELBENCH_TRIALS = 5
MOST_SINGLE_INPUTS = 4

_NO_FINITE_VALUE = "The reference gives no finite value, so a pass says little."


class Refusal(Failure):
    """The solution raised an error, and can be called again."""


class Checks:
    """Each check raises `Failure` at the first fault."""

    def __init__(self, context: Context, reference: Reference, worker: WorkerProxy) -> None:
        self._context = context
        self._reference = reference
        self._worker = worker
        self._options = context.job.options
        self._findings = context.findings
        self._constancy = Constancy()
        self.trials = Trials(context, reference)
        self.passed: list[str] = []
        self.same_on_own_inputs = False

    @property
    def degenerate(self) -> bool:
        return self._options.strict and self._constancy.holds

    def report(self) -> None:
        """Adds what the trials have shown to the findings."""
        self._findings.notes += self.trials.assessor.accuracy.notes.values()
        self._findings.fields |= {
            "checked": tuple(self.passed),
            "tolerance": self.trials.assessor.tolerance,
            "largest_error": self.trials.largest_error,
            "max_error": self.trials.max_error,
        }

    def own(self) -> None:
        seed_for, strict = self._context.seed_for, self._options.strict
        if strict:
            seeds = [seed_for("inputs", number) for number in range(OWN_TRIALS)]
        else:
            generator = torch.Generator().manual_seed(self._options.seed or 0)
            draws = range(KERNELBENCH_TRIALS)
            seeds = [int(torch.randint(2**32 - 1, (1,), generator=generator)) for _ in draws]
        self._constancy, exactly = Constancy(), Constancy()
        for number, seed in enumerate(seeds):
            call_seed = seed_for("call", number) if strict else seed
            trial = Trial(Kind.OWN, OWN, functools.partial(self._reference.draw, seed), call_seed)
            expected = self.trials.expect(trial)
            if not (number or _any_finite(expected) or _NO_FINITE_VALUE in self._findings.warnings):
                self._findings.warnings.append(_NO_FINITE_VALUE)
            if strict:
                self._constancy.see(tensors(expected), compare.FLOAT32.base)
                exactly.see(tensors(expected), 0)
            self.trials.run(self._worker, trial, expected=expected)
            del expected
        self.passed, self.same_on_own_inputs = [OWN], strict and exactly.holds

    def varied(self) -> None:
        if not self._options.strict:
            return
        inputs = self.draw()
        targets_of = functools.cache(lambda applies: targets_in(inputs, applies))
        plans = [(variation, targets_of(variation.applies)) for variation in VARIATIONS]
        inputs.clear()
        for variation, targets in plans:
            if not targets or self._vary(variation, targets, variation.name):
                continue
            # One input may be bound to its domain, like a variance, while the others are free.
            if not [
                i
                for i in singles(targets)
                if self._vary(variation, [i], f"{variation.name} in input {i}")
            ]:
                self._findings.notes.append(
                    f"Not tried with {variation.name}: the reference is undefined there."
                )

    def draw(self) -> Inputs:
        """The inputs from which all others are made."""
        return self._reference.draw(self._context.seed_for("varied"))

    def expect(self, trial: Trial) -> dict[str, Leaf] | None:
        """None if the reference fails or gives nothing finite, so that there is no test."""
        if trial.name in self._context.attempt.skip:
            return None
        try:
            if _any_finite(expected := self.trials.expect(trial)):
                return expected
        except Failure:
            self._retry_if_gpu_is_lost(trial.name)
        self._reference.undo()
        return None

    def reference_still_runs(self) -> bool:
        trial = Trial(Kind.OWN, OWN, self.draw, self._context.seed_for("last call"))
        if runs := self.expect(trial) is not None:
            self._reference.undo()
        return runs

    def run(self, trial: Trial, expected: dict[str, Leaf], mode: str = "check") -> Report:
        """A solution that crashes on inputs which the problem never draws is `fragile`."""
        try:
            return self.trials.run(self._worker, trial, mode, expected)
        except Failure as failure:
            if failure.status is not Status.RUNTIME_ERROR:
                raise
            raise self.as_fragile(trial, failure) from None
        except RuntimeError:
            self._retry_if_gpu_is_lost(trial.name)
            raise

    def as_fragile(self, trial: Trial, failure: Failure) -> Failure:
        shapes = self.trials.describe_shapes()
        message = f"Right on {OWN}, but not with {trial.name}.{shapes} {failure.message}"
        raised = failure.status is Status.RUNTIME_ERROR and failure.diagnostics
        if raised and self._worker.is_usable():
            self._reference.undo()
            return Refusal(Status.FRAGILE, message, failure.diagnostics)
        return Failure(Status.FRAGILE, message, failure.diagnostics)

    def _vary(self, variation: Variation, targets: list[int], name: str) -> bool:
        def make() -> Inputs:
            return variation.apply(self.draw(), targets)

        seed = self._context.seed_for("call", name)
        trial = Trial(
            Kind.VARIED, name, make, seed, jitter=variation.jitter, coarse=variation.coarse
        )
        if (expected := self.expect(trial)) is None:
            return False
        if not variation.coarse:  # After a large offset, rounding alone changes an output.
            self._constancy.see(tensors(expected), compare.FLOAT32.cap)
        try:
            self.run(trial, expected)
        except Failure as failure:
            if failure.mismatch and not self._reference.traits.keeps_state:
                self._own_again()
            raise
        self.passed.append(name)
        return True

    def _own_again(self) -> None:
        """A solution that has stopped working is wrong, whichever inputs happened to show it."""
        seed = self._context.seed_for("again")
        make = functools.partial(self._reference.draw, seed)
        trial = Trial(
            Kind.TIMED, f"{OWN} in a later call", make, self._context.seed_for("last call")
        )
        self.trials.run(self._worker, trial)

    def _retry_if_gpu_is_lost(self, name: str) -> None:
        """An assertion in one of the reference's kernels leaves the CUDA context unusable."""
        try:
            torch.zeros(1, device=self._context.device).item()
        except RuntimeError:
            self._context.retry_without(name)


def singles(targets: list[int]) -> list[int]:
    """The inputs to change one at a time, after all have been changed together."""
    return targets[:MOST_SINGLE_INPUTS] if len(targets) > 1 else []


def _any_finite(leaves: dict[str, Leaf]) -> bool:
    return any(map(compare.any_finite, tensors(leaves).values()))
