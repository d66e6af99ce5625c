"""How far the reference itself can be trusted: its error against float64, and its conditioning."""

from collections.abc import Callable
from typing import TypeVar

import psutil
import torch

from warpsmith.judge import faults, variations
from warpsmith.judge.compare import is_exact, relative_errors
from warpsmith.judge.outputs import slices
from warpsmith.judge.reference import Reference, Trial
from warpsmith.judge.verdict import Failure

WIDENING = 4
"""A solution may be this many times as far off as the reference is."""

_SMALL_BYTES = 1 << 27

T = TypeVar("T")


class Doubts:
    """Runs the reference again, in float64 or on inputs that are moved a little."""

    def __init__(self, reference: Reference, device: torch.device, alone: bool) -> None:
        self._reference = reference
        self._device = device
        self._alone = alone
        self._float64: dict[str, torch.Tensor] | None = None
        self._float64_works = True
        self._bytes = reference.input_bytes + reference.output_bytes + reference.weight_bytes
        self.notes: dict[str, str] = {}

    def forget(self) -> None:
        """Ends a trial."""
        self._float64 = None

    def float64(
        self, trial: Trial, path: str, expected: torch.Tensor, *, decisive: bool
    ) -> torch.Tensor | None:
        """The output in float64. For a large problem, only where that could change the verdict."""
        if self._reference.draws_random:
            self._base_only("The reference draws random numbers, which differ in float64")
            return None
        if self._float64 is None and self._float64_works:
            if self._bytes > _SMALL_BYTES and not decisive:
                self._base_only("The problem is too large to run in float64 without need")
                return None
            if self._device.type == "cpu" and 8 * self._bytes > psutil.virtual_memory().available:
                self._base_only("The problem does not fit in float64")
                return None
            try:
                self._float64 = self._unless_full(
                    lambda: self._reference.again_in_float64(trial.make(), trial.seed)
                )
            except Failure:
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
        return exact.to(expected.device)

    def noise(
        self,
        trial: Trial,
        path: str,
        expected: torch.Tensor,
        exact: torch.Tensor | None,
        scale: float,
    ) -> torch.Tensor:
        """For each element, the most that float64 or a small change of the inputs moves it."""
        noise = torch.zeros(expected.shape, dtype=torch.bfloat16, device=expected.device)

        def fold(probe: torch.Tensor | None) -> None:
            if probe is not None and probe.shape == expected.shape:
                for index in slices(expected.shape):
                    moved = relative_errors(probe[index].to(noise.device), expected[index], scale)
                    noise[index] = torch.maximum(noise[index], moved.bfloat16())

        def jittered(draw: int, sign: int) -> torch.Tensor | None:
            inputs = variations.jitter(trial.make(), trial.seed + (draw << 32), sign)
            return self._reference.again(inputs, trial.seed).get(path)

        fold(exact)
        # Opposite steps, so that one of each pair crosses a threshold that lies near.
        for draw in range(1 if self._bytes > _SMALL_BYTES else 3):
            for sign in (1, -1):
                try:
                    fold(self._unless_full(lambda: jittered(draw, sign)))  # noqa: B023
                except Failure:  # The step left the reference's domain.
                    continue
        return noise

    def _base_only(self, reason: str) -> None:
        self.notes.setdefault("float64", f"{reason}, so the base tolerance holds.")

    def _unless_full(self, run: Callable[[], T]) -> T | None:
        """Beside other jobs, running out of memory starts the job again alone."""
        try:
            return run()
        except Exception as error:
            if self._alone and faults.is_out_of_memory(error):
                return None
            raise


def own_error(expected: torch.Tensor, exact: torch.Tensor, scale: float) -> float:
    """The reference's largest error, among the elements where both are finite."""
    errors = (relative_errors(exact[i], expected[i], scale) for i in slices(expected.shape))
    return max((float(error.nan_to_num_(posinf=0).max()) for error in errors), default=0.0)


def summarize(noise: torch.Tensor, expected: torch.Tensor, cap: float) -> tuple[float, int]:
    """The tolerance that the noise calls for, and how many elements it takes past the cap."""
    peak, unsteady = 0.0, 0
    for index in slices(noise.shape):
        needed = WIDENING * noise[index].float()
        if not is_exact(expected):
            needed.masked_fill_(~expected[index].isfinite(), 0)
        unsteady += int((needed > cap).sum())
        peak = max(peak, float(needed.max()))
    return peak, unsteady
