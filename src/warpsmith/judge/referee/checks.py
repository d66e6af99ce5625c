"""The second stage: the problem's own inputs, varied ones, and those of the timed calls."""

import functools
import hashlib
import itertools
from typing import Any

import torch

from warpsmith.judge.model.outputs import tensors
from warpsmith.judge.referee import compare, timing, variations
from warpsmith.judge.referee.conditioning import ReferenceAccuracy
from warpsmith.judge.referee.context import Context, Retry
from warpsmith.judge.referee.proxies import WorkerProxy
from warpsmith.judge.referee.reference import Inputs, Kind, Reference, Trial
from warpsmith.judge.referee.trials import Trials
from warpsmith.judge.referee.variations import VARIATIONS, Variation
from warpsmith.judge.verdict import Failure, Status

OWN = "the problem's own inputs"
OWN_TRIALS = 3
KERNELBENCH_TRIALS = 5

_MOST_SINGLE_INPUTS = 4


def seed_for(seed: int, *purpose: object) -> int:
    """Hashed, so that the seeds which a worker is told say nothing of the inputs to come."""
    return int.from_bytes(hashlib.sha256(repr((seed, *purpose)).encode()).digest()[:7])


class Checks:
    """Each check raises `Failure` at the first fault."""

    def __init__(self, context: Context, reference: Reference, skip: list[str]) -> None:
        """`skip` names the variations that broke the reference's CUDA context in earlier tries."""
        options, device = context.job.options, context.device
        assert options.seed is not None
        self._reference = reference
        self._options = options
        self._seed = options.seed
        self._device = device
        self._findings = context.findings
        self._skip = skip
        self._accuracy = ReferenceAccuracy(reference, device, context.alone or device.type == "cpu")
        self.trials = Trials(context, reference, self._accuracy)
        self.passed: list[str] = []

    def report(self) -> None:
        """Adds what the trials have shown to the findings."""
        self._findings.notes += self._accuracy.notes.values()
        self._findings.fields |= {
            "checked": tuple(self.passed),
            "tolerance": self.trials.tolerance,
            "max_error": self.trials.max_error,
        }

    def own(self, worker: WorkerProxy) -> None:
        if self._options.strict:
            seeds = [seed_for(self._seed, "inputs", number) for number in range(OWN_TRIALS)]
        else:
            generator = torch.Generator().manual_seed(self._seed)
            draws = range(KERNELBENCH_TRIALS)
            seeds = [int(torch.randint(2**32 - 1, (1,), generator=generator)) for _ in draws]
        for number, seed in enumerate(seeds):
            call_seed = seed_for(self._seed, "call", number) if self._options.strict else seed
            trial = Trial(Kind.OWN, OWN, functools.partial(self._reference.draw, seed), call_seed)
            expected = self.trials.expect(trial)
            if number == 0 and not any(map(compare.any_finite, tensors(expected).values())):
                self._findings.warnings.append(
                    "The reference gives no finite value, so a pass says little."
                )
            self.trials.run(worker, trial, expected=expected)
            del expected
        self.passed.append(OWN)

    def varied(self, worker: WorkerProxy) -> None:
        if not self._options.strict:
            return
        seed = seed_for(self._seed, "varied")
        inputs = self._reference.draw(seed)
        plans = [(variation, variation.targets(inputs)) for variation in VARIATIONS]
        del inputs
        for variation, targets in plans:
            if not targets or self._vary(worker, variation, targets, variation.name):
                continue
            # One input may be bound to its domain, like a variance, while the others are free.
            singles = targets[:_MOST_SINGLE_INPUTS] if len(targets) > 1 else []
            names = {i: f"{variation.name} in input {i}" for i in singles}
            if not [i for i in singles if self._vary(worker, variation, [i], names[i])]:
                self._findings.notes.append(
                    f"Not tried with {variation.name}: the reference is undefined there."
                )

    def _vary(
        self, worker: WorkerProxy, variation: Variation, targets: list[int], name: str
    ) -> bool:
        """False if the reference fails or gives nothing finite, so that there is no test."""
        if name in self._skip:
            return False

        def make() -> Inputs:
            return variation.apply(self._reference.draw(seed_for(self._seed, "varied")), targets)

        trial = Trial(Kind.VARIED, name, make, seed_for(self._seed, "call", name))
        try:
            expected = self.trials.expect(trial)
        except Failure:
            expected = {}
            self._retry_if_gpu_is_lost(name)
        if not any(map(compare.any_finite, tensors(expected).values())):
            self._reference.undo()
            return False
        try:
            self.trials.run(worker, trial, expected=expected)
        except Failure as failure:
            if failure.status is not Status.RUNTIME_ERROR:
                raise
            message = f"Right on {OWN}, but not with {name}. {failure.message}"
            raise Failure(Status.FRAGILE, message, failure.diagnostics) from None
        except RuntimeError:
            self._retry_if_gpu_is_lost(name)
            raise
        self.passed.append(name)
        return True

    def _retry_if_gpu_is_lost(self, name: str) -> None:
        """An assertion in one of the reference's kernels leaves the CUDA context unusable."""
        try:
            torch.zeros(1, device=self._device).item()
        except RuntimeError:
            raise Retry(skip=[*self._skip, name]) from None

    def timed_step(self, worker: WorkerProxy, *, trusted: bool) -> timing.Step:
        """Under `strict` each call gets new inputs, and its outputs are checked."""
        reference, numbers = self._reference, itertools.count()

        def checked(mode: str) -> dict[str, Any]:
            number = next(numbers)
            seed = seed_for(self._seed, "timed", number)
            trial = Trial(
                Kind.TIMED,
                f"the inputs of timed call {number + 1}",
                lambda: variations.refresh(reference.draw(seed), reference.fixed, seed),
                seed_for(self._seed, "timed call", number),
            )
            return self.trials.run(worker, trial, mode, trusted=trusted)

        def unchecked(mode: str) -> dict[str, Any]:
            report = self.trials.call(worker, self._seed, mode, {})
            worker("release", trim=False)
            return report

        if self._options.strict:
            return checked
        self.trials.shared.put(reference.draw(self._seed))
        return unchecked
