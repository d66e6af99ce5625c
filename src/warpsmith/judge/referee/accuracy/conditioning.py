"""How far the reference itself can be trusted: its error against float64, and its conditioning."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch

from warpsmith.judge.model import exceptions
from warpsmith.judge.model.outputs import Index, slices
from warpsmith.judge.process.memory import available_memory
from warpsmith.judge.referee.accuracy.compare import relative_errors
from warpsmith.judge.referee.accuracy.ties import ShuffledTies
from warpsmith.judge.referee.inputs import values
from warpsmith.judge.referee.inputs.nests import Inputs
from warpsmith.judge.referee.reference import Reference, Trial
from warpsmith.judge.verdict import Failure

WIDENING = 4
"""A solution may be this many times as far off as the reference is."""

_SMALL_BYTES = 1 << 27
_FLOAT64_FILL = 1e300

T = TypeVar("T")


@dataclass
class ErrorMetric:
    """Gives each element's error, allowing for what has been learned of the reference."""

    expected: torch.Tensor
    scale: float
    finite_only: bool
    exact: torch.Tensor | None = None
    """The reference in float64. An answer that is near it is right too."""
    default: torch.Tensor | None = None
    """The reference with PyTorch's default use of TF32. So is an answer that is near this."""
    excused: torch.Tensor | None = None
    """For each element that is ill-conditioned, the largest error that is overlooked."""

    def __call__(self, got: torch.Tensor, index: Index) -> torch.Tensor:
        errors = self._errors(got, index)
        for other in self._others():
            errors = errors.minimum(relative_errors(got, other[index], self.scale))
        if self.excused is not None:
            errors.masked_fill_(errors <= self.excused[index], 0)
        return errors

    def distance(self, other: torch.Tensor | None) -> float:
        """The largest error of another run of the reference, where both are finite."""
        if other is None:
            return 0.0
        errors = (self._errors(other[i], i) for i in slices(self.expected.shape))
        return max((float(error.nan_to_num_(posinf=0).max()) for error in errors), default=0.0)

    def exceeds(self, other: torch.Tensor, tolerance: float) -> bool:
        errors = (self._errors(other[i], i) for i in slices(self.expected.shape))
        return any(float(error.max()) > tolerance for error in errors)

    def allow_for(self, probes: Iterable[torch.Tensor], cap: float) -> tuple[float, int]:
        """Excuses the elements that the probes move too far, and counts them.

        Also returns the tolerance that the probes call for, within the cap.
        """
        noise = torch.zeros_like(self.expected, dtype=torch.bfloat16)
        for probe in itertools.chain(self._others(), probes):
            for index in slices(noise.shape) if probe.shape == noise.shape else ():
                moved = WIDENING * self._errors(probe[index].to(noise.device), index)
                noise[index] = noise[index].maximum(moved.bfloat16())
            del probe
        needed, unsteady = 0.0, 0
        for index in slices(noise.shape):
            piece = noise[index]
            needed, unsteady = max(needed, float(piece.max())), unsteady + int((piece > cap).sum())
            # Any number will do there, but NaN or infinity only if a probe gave one too.
            anything = piece.clamp_min(torch.finfo(piece.dtype).max)
            noise[index] = torch.where(piece > cap, anything, 0)
        self.excused = noise
        return min(needed, cap), unsteady

    def _others(self) -> list[torch.Tensor]:
        return [other for other in (self.exact, self.default) if other is not None]

    def _errors(self, got: torch.Tensor, index: Index) -> torch.Tensor:
        errors = relative_errors(got, self.expected[index], self.scale)
        if self.finite_only and math.isinf(errors.max()):
            errors.masked_fill_(~self.expected[index].isfinite(), 0)
        return errors


class ReferenceAccuracy:
    """Runs the reference again, in float64 or on inputs that are moved a little."""

    def __init__(self, reference: Reference, device: torch.device, alone: bool) -> None:
        self._reference = reference
        self._device = device
        self._alone = alone
        self._float64: dict[str, torch.Tensor] | None = None
        self._default: dict[str, torch.Tensor] | None = None
        self._float64_works = True
        self._widens_casts = True
        traits = reference.traits
        self._bytes = traits.input_bytes + traits.output_bytes + traits.weight_bytes
        self.notes: dict[str, str] = {}

    def forget(self) -> None:
        """Ends a trial."""
        self._float64 = self._default = None
        self._widens_casts = True

    def keep_casts(self) -> bool:
        """Leaves the reference's casts to float32 as they are in this trial. False if they were."""
        if changes := self._widens_casts:
            self._widens_casts, self._float64 = False, None
        return changes

    def by_default(self, trial: Trial, path: str, expected: torch.Tensor) -> torch.Tensor | None:
        """The output with cuDNN's TF32, as a user gets it. None if that makes no difference."""
        if self._device.type != "cuda" or not self._reference.has_inexact_default:
            return None
        if self._default is None:
            run = self._reference.again_by_default
            self._default = self._try(lambda: run(trial.make(), trial)) or {}
        output = self._default.get(path)
        if output is None or output.shape != expected.shape:
            return None
        output = output.to(expected.device)
        return None if torch.equal(output, expected) else output

    def float64(
        self, trial: Trial, path: str, expected: torch.Tensor, decisive: bool
    ) -> torch.Tensor | None:
        """The output in float64. For a large problem, only where that could change the verdict."""
        if self._reference.traits.draws_random:
            self._base_only("The reference draws random numbers, which differ in float64")
            return None
        if self._float64 is None and self._float64_works:
            if self._bytes > _SMALL_BYTES and not decisive:
                self._base_only("The float64 run was skipped for the problem's size")
                return None
            if self._device.type == "cpu" and 8 * self._bytes > available_memory():
                self._base_only("The problem does not fit in float64")
                return None
            try:
                self._float64 = self._unless_full(lambda: self._in_float64(trial))
            except Failure:
                if self.keep_casts():
                    return self.float64(trial, path, expected, decisive)
                self._float64_works = False
                self._base_only("The reference does not run in float64")
                return None
            if self._float64 is None:
                self._base_only("The problem does not fit in float64")
                return None
            self.notes.pop("float64", None)
        exact = (self._float64 or {}).get(path)
        if exact is None or exact.shape != expected.shape:
            return None
        return _within_range(exact.to(expected.device), expected)

    def jittered(self, trial: Trial, path: str) -> Iterator[torch.Tensor]:
        """The output on inputs that are moved a little.

        The steps come in opposite pairs, so that one of each crosses a threshold that lies near.
        """
        for draw in range(1 if self._bytes > _SMALL_BYTES else 3):
            for step in (trial.jitter, -trial.jitter):
                output = self.moved(trial, path, step, trial.seed + (draw << 32), wide=False)
                if output is not None:
                    yield output
                del output

    def with_other_ties(self, trial: Trial, path: str) -> Iterator[torch.Tensor]:
        """The output where a top-k, a sort or an argmax breaks its ties in other ways."""

        def run(ties: ShuffledTies) -> dict[str, torch.Tensor]:
            inputs = trial.make()
            with ties:
                return self._reference.again(inputs, trial)

        for seed in (None, trial.seed, trial.seed + 1):
            outputs = self._try(functools.partial(run, ties := ShuffledTies(seed)))
            if not (ties.has_shuffled and outputs and path in outputs):
                return
            yield outputs[path]
            del outputs

    def moved(
        self, trial: Trial, path: str, step: float, seed: int | None, *, wide: bool
    ) -> torch.Tensor | None:
        """The output after a jitter. If `wide`, that is in float64, and moves the weights too."""
        move = functools.partial(values.jitter, step=step, seed=seed)

        def run() -> dict[str, torch.Tensor]:
            if wide:
                return self._in_float64(trial, move)
            return self._reference.again(move(trial.make()), trial)

        return (self._try(run) or {}).get(path)

    def _in_float64(
        self, trial: Trial, move: Callable[[Inputs], object] | None = None
    ) -> dict[str, torch.Tensor]:
        run = self._reference.again_in_float64
        return run(trial.make(), trial, move, widen_casts=self._widens_casts)

    def _try(self, run: Callable[[], T]) -> T | None:
        try:
            return self._unless_full(run)
        except Failure:  # A step may leave the reference's domain.
            return None

    def _base_only(self, reason: str) -> None:
        self.notes.setdefault("float64", f"{reason}, so the base tolerance holds.")

    def _unless_full(self, run: Callable[[], T]) -> T | None:
        """Beside other jobs, running out of memory starts the job again alone."""
        try:
            return run()
        except Exception as error:
            if self._alone and exceptions.is_out_of_memory(error):
                return None
            raise


def _within_range(exact: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """A fill of `finfo(x.dtype).min` is another number in float64, and that is no error."""
    if exact.dtype is torch.float64 and expected.is_floating_point():
        for index in slices(exact.shape):
            size = exact[index].abs()
            if (fill := (size > _FLOAT64_FILL) & size.isfinite()).any():
                exact = exact.contiguous()  # A broadcast view can't be written to.
                exact[index] = torch.where(fill, expected[index].double(), exact[index])
    return exact
