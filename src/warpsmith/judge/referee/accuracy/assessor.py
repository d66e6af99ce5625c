"""Holds one output to the tolerance, and allows for what the reference itself can't hold."""

import dataclasses
import itertools
import math

import torch

from warpsmith.judge.job import Precision
from warpsmith.judge.model import loading
from warpsmith.judge.model.outputs import Index
from warpsmith.judge.referee.accuracy import compare, jumps
from warpsmith.judge.referee.accuracy.compare import Comparison, Read, Tolerance
from warpsmith.judge.referee.accuracy.conditioning import WIDENING, ErrorMetric, ReferenceAccuracy
from warpsmith.judge.referee.context import Context
from warpsmith.judge.referee.reference import Kind, Reference, Trial

_VARIED_SLACK = 4  # Extreme inputs cost honest approximations a little more.
_TF32_STEP = 2**-10


class Assessor:
    """Remembers how far each output's tolerance has been widened."""

    def __init__(self, context: Context, reference: Reference) -> None:
        self._traits = reference.traits
        self._options = context.job.options
        alone = context.attempt.alone or context.device.type == "cpu"
        self.accuracy = ReferenceAccuracy(reference, context.device, alone)
        self._widened: dict[str, float] = {}
        self.tolerance: float | None = None

    def compare(
        self, trial: Trial, path: str, expected: torch.Tensor, read: Read, *, trusted: bool
    ) -> Comparison:
        """Compares at the base tolerance, and asks how far the reference holds only if need be."""
        if not self._options.strict:
            return self._compare_as_kernelbench(expected, read)
        limits = self._limits(trial, expected.dtype)
        tolerance = max(limits.base, self._widened.get(path, 0.0))
        scale = max(
            compare.scale_of(expected),
            compare.least_scale(expected.dtype, limits.base),
            0.0 if trial.kind is Kind.VARIED else self._traits.typical.get(path, 0.0),
        )
        metric = ErrorMetric(expected, scale, finite_only=trial.kind is Kind.VARIED)
        result = compare.compare(expected, read, metric, tolerance)
        first_look = trial.kind is Kind.OWN and path not in self._widened
        if trusted or not (result.wrong or first_look):
            return result

        if (
            result.wrong
            and (default := self.accuracy.by_default(trial, path, expected)) is not None
        ):
            metric.default = default
            cap = compare.FLOAT16.cap if self._options.tolerance is None else 0.0
            cause = "PyTorch's error with its default TF32 in cuDNN"
            tolerance = self._widen(trial, path, tolerance, metric.distance(default), cap, cause)
            if not (result := compare.compare(expected, read, metric, tolerance)).wrong:
                return result

        if limits.base < limits.cap:
            decisive = result.wrong > 0 and (
                result.worst <= limits.cap or trial.kind is Kind.VARIED
            )
            metric.exact = self.accuracy.float64(trial, path, expected, decisive)
            # So far off, it may be another function: in float32 a mask of -1e9 swallows the scores.
            if metric.distance(metric.exact) > limits.cap and self.accuracy.keep_casts():
                metric.exact = None  # There may be no room for both.
                metric.exact = self.accuracy.float64(trial, path, expected, decisive)
        unsteady = 0
        if trial.kind is Kind.OWN:
            error, cause = (
                metric.distance(metric.exact),
                "The reference's own error against float64",
            )
            tolerance = self._widen(trial, path, tolerance, error, limits.cap, cause)
        else:
            probes = self.accuracy.jittered(trial, path)
            if trial.kind is Kind.VARIED:
                probes = itertools.chain(probes, self.accuracy.with_other_ties(trial, path))
            needed, unsteady = metric.allow_for(probes, limits.cap)
            tolerance = max(tolerance, needed)
        if result.wrong:
            result = compare.compare(expected, read, metric, tolerance)
        # Where the probes upset some elements, the solution's rounding may upset as many others.
        if result.wrong <= unsteady and (math.isfinite(result.worst) or compare.is_exact(expected)):
            return dataclasses.replace(result, wrong=0)
        if result.wrong <= jumps.MOST_FAULTS and not (result.nans or expected.is_complex()):
            faults = jumps.Faults.find(expected, read, metric, tolerance)
            if self._lie_at_jumps(trial, path, faults, metric, tolerance):
                note = f"Elements of {path} at a rounding step or a tie may land on either side."
                self.accuracy.notes["jumps"] = note
                return dataclasses.replace(result, wrong=0, worst=faults.worst_of_the_rest)
        return result

    def _lie_at_jumps(
        self, trial: Trial, path: str, faults: jumps.Faults, metric: ErrorMetric, tolerance: float
    ) -> bool:
        def within(step: float, centre: torch.Tensor | None) -> bool:
            def probe(share: float, seed: int | None) -> torch.Tensor | None:
                return self.accuracy.moved(trial, path, share * step, seed, wide=centre is not None)

            middle = metric.expected if centre is None else centre
            return faults.lie_at_jumps(middle, probe, trial.seed, tolerance, metric.scale)

        if within(trial.jitter / 4, metric.exact):
            return True
        # With 10 bits or fewer the reference's own rounding crosses jumps, and takes larger steps.
        narrow = self._usual(metric.expected.dtype) != compare.FLOAT32
        rounds = narrow and metric.exact is not None and metric.exceeds(metric.exact, tolerance)
        return (rounds or metric.default is not None) and within(_TF32_STEP, None)

    def _compare_as_kernelbench(self, expected: torch.Tensor, read: Read) -> Comparison:
        usual = 1e-4 if self._options.precision is Precision.FP32 else 1e-2
        self.tolerance = self._options.tolerance or usual

        def errors(got: torch.Tensor, index: Index) -> torch.Tensor:
            return compare.kernelbench_errors(got, expected[index])

        return compare.compare(expected, read, errors, self.tolerance)

    def _usual(self, dtype: torch.dtype) -> Tolerance:
        dtypes = {tensor.dtype for tensor in self._traits.stand_ins.values()}
        dtypes |= {dtype, loading.DTYPES[self._options.precision]}
        return compare.tolerance_for(dtypes, self._options.tf32)

    def _limits(self, trial: Trial, dtype: torch.dtype) -> Tolerance:
        usual, chosen = self._usual(dtype), self._options.tolerance
        if trial.kind is Kind.OWN:
            return usual if chosen is None else Tolerance(chosen, chosen)
        base = chosen or min(_VARIED_SLACK * usual.base, usual.cap)
        if trial.coarse:
            base = max(base, usual.cap / 2)
        return Tolerance(base, max(base, usual.cap))

    def _widen(
        self, trial: Trial, path: str, tolerance: float, error: float, cap: float, cause: str
    ) -> float:
        """What the problem's own inputs call for holds for the rest of the job."""
        widened = max(tolerance, min(WIDENING * error, cap))
        if trial.kind is Kind.OWN:
            self._widened[path] = widened
            self.tolerance = max(self._widened.values())
            if widened > tolerance:
                self.accuracy.notes[path] = (
                    f"{cause} is {error:.2g} in {path}, which widens the tolerance to "
                    f"{widened:.2g}{', its cap' if widened == cap else ''}."
                )
        return widened
