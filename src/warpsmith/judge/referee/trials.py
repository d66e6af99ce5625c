"""One trial: the same inputs go to the reference and to a worker, and the outputs are compared."""

import dataclasses
import functools
import gc
import math
import time
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_leaves_with_path

from warpsmith.common.diagnostics import Diagnostic, shorten
from warpsmith.judge.job import Precision
from warpsmith.judge.model import ipc, loading
from warpsmith.judge.model.ipc import SLICE_ELEMENTS, Region, SharedTensors
from warpsmith.judge.model.outputs import Index, Leaf, tensors
from warpsmith.judge.referee import compare
from warpsmith.judge.referee.compare import Comparison, Tolerance
from warpsmith.judge.referee.conditioning import WIDENING, ErrorMetric, ReferenceAccuracy
from warpsmith.judge.referee.context import Context
from warpsmith.judge.referee.proxies import WorkerProxy, garbled
from warpsmith.judge.referee.reference import LARGE_BYTES, Kind, Reference, Trial
from warpsmith.judge.verdict import Failure, Mismatch, Status
from warpsmith.measure.timing import synchronize

_VARIED_SLACK = 4  # Extreme inputs cost honest approximations a little more.
_RANDOM_HINT = (
    "The reference draws random numbers. A kernel with its own stream of them can't match: "
    "draw them with the same PyTorch calls, in the same order."
)
_KERNELBENCH_RANDOM_HINT = (
    "The reference draws random numbers, and KernelBench gives the solution other ones, so no "
    "solution can match. --protocol strict gives both the same."
)


class Trials:
    """Holds the shared memory, and what the trials of one job have shown so far."""

    def __init__(self, context: Context, reference: Reference, accuracy: ReferenceAccuracy) -> None:
        self._reference = reference
        self._options = context.job.options
        self._device = device = context.device
        self._accuracy = accuracy
        self._window = Region(1, device)
        self._widened: dict[str, float] = {}
        self._fingerprints: dict[int, list[int]] = {}
        self.shared = SharedTensors(device)
        self.tolerance: float | None = None
        self.max_error: float | None = None

    def expect(self, trial: Trial) -> dict[str, Leaf]:
        """Puts the inputs in shared memory, and runs the reference."""
        inputs = trial.make()
        self.shared.put(inputs)
        if self._reference.input_bytes > LARGE_BYTES and not self._reference.writes:
            # A private copy is safer from the worker, but it is one large tensor more.
            inputs = ipc.views(self.shared.layout, self.shared.region.storage)
            # Give its block back now: a small tensor that is cut from it would pin all of it.
            gc.collect()
            self.make_room()
        if self._options.strict:
            self._fingerprints = self.shared.fingerprints()
        return self._reference(inputs, trial.seed)

    def call(
        self, worker: WorkerProxy, seed: int, mode: str, expected: dict[str, Leaf]
    ) -> dict[str, Any]:
        """Calls the worker's model on the shared inputs. `round_trip_us` is by our own clock."""
        values = tensors(expected).values()
        size = max((min(t.numel(), SLICE_ELEMENTS) * t.element_size() for t in values), default=0)
        if size > self._window.handle.size:
            self._window = Region(1 << (size - 1).bit_length(), self._device)
        self.make_room()
        worker.attach("inputs", self.shared.region)
        worker.attach("window", self._window)
        sizes = [tensor.nbytes for tensor in values]
        started = time.perf_counter_ns()
        report = worker("call", layout=self.shared.layout, seed=seed, mode=mode, sizes=sizes)
        round_trip_us = (time.perf_counter_ns() - started) / 1e3
        if not isinstance(report, dict) or not isinstance(report.get("kinds"), dict):
            raise garbled()
        return report | {"round_trip_us": round_trip_us}

    def make_room(self) -> None:
        """Finishes our work on the GPU, and gives back the memory that our allocator has spare."""
        if self._device.type == "cuda":
            synchronize(self._device)
            if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > LARGE_BYTES:
                torch.cuda.empty_cache()

    def run(
        self,
        worker: WorkerProxy,
        trial: Trial,
        mode: str = "check",
        expected: dict[str, Leaf] | None = None,
        *,
        trusted: bool = False,
    ) -> dict[str, Any]:
        """Raises `Failure` at a fault. A `trusted` worker takes the same steps unjudged."""
        expected = self.expect(trial) if expected is None else expected
        # KernelBench seeds once for both calls, so the solution's draws follow the reference's.
        other_stream = not self._options.strict and self._reference.draws_random
        report = self.call(worker, trial.seed + other_stream, mode, expected)
        if self._options.strict:
            self._check_inputs(report)
        self._check_structure(trial, expected, report["kinds"])
        for path, output in tensors(expected).items():
            values = ipc.at_hand(output)
            read = functools.partial(worker.read, path, like=values)
            if not self._options.strict:
                result = self._compare_as_kernelbench(values, read)
            else:
                result = self._compare(trial, path, values, read, trusted)
            if result.wrong and not trusted:
                raise self._wrong_values(trial, path, result)
            if trial.kind is Kind.OWN:
                self.max_error = max(self.max_error or 0.0, result.worst)
        self._accuracy.forget()
        worker("release", trim=mode == "check" and self._reference.output_bytes > LARGE_BYTES)
        return report

    def _check_inputs(self, report: dict[str, Any]) -> None:
        after = self.shared.fingerprints()
        leaves = tree_leaves_with_path(self.shared.layout)
        may_change = {leaves[i][1].start for i in self._reference.writes if i in after}
        for i, (path, leaf) in enumerate(leaves):
            if after.get(i) != self._fingerprints.get(i) and leaf.start not in may_change:
                message = (
                    f"The solution changes inputs{keystr(path)}, which the reference leaves alone. "
                    "Write the result to a new tensor."
                )
                raise Failure(Status.REJECTED, message)
        if report.get("reshaped") and not self._reference.writes:
            message = "The solution changes an input's shape or storage in place. Make a view."
            raise Failure(Status.REJECTED, message)

    def _check_structure(
        self, trial: Trial, expected: dict[str, Leaf], got: dict[str, Any]
    ) -> None:
        if got.keys() != expected.keys():
            wanted, given = (shorten(", ".join(paths), 150) for paths in (expected, got))
            raise self._wrong(trial, f"the solution returns {given}, and the reference {wanted}")
        for path, leaf in expected.items():
            if got[path] != leaf.kind:
                given = shorten(str(got[path]), 150)
                raise self._wrong(trial, f"{path} is {given}, not {leaf.kind}")

    def _compare_as_kernelbench(self, expected: torch.Tensor, read: compare.Read) -> Comparison:
        usual = 1e-4 if self._options.precision is Precision.FP32 else 1e-2
        self.tolerance = self._options.tolerance or usual

        def errors(got: torch.Tensor, index: Index) -> torch.Tensor:
            return compare.kernelbench_errors(got, expected[index])

        return compare.compare(expected, read, errors, self.tolerance)

    def _compare(
        self, trial: Trial, path: str, expected: torch.Tensor, read: compare.Read, trusted: bool
    ) -> Comparison:
        """Compares at the base tolerance, and asks how far the reference holds only if need be."""
        limits = self._limits(trial, expected.dtype)
        tolerance = max(limits.base, self._widened.get(path, 0.0))
        scale = max(
            compare.scale_of(expected),
            compare.least_scale(expected.dtype, limits.base),
            0.0 if trial.kind is Kind.VARIED else self._reference.typical.get(path, 0.0),
        )
        metric = ErrorMetric(expected, scale, finite_only=trial.kind is Kind.VARIED)
        result = compare.compare(expected, read, metric, tolerance)
        first_look = trial.kind is Kind.OWN and path not in self._widened
        if trusted or not (result.wrong or first_look):
            return result

        if limits.base < limits.cap:
            close = result.wrong > 0 and result.worst <= limits.cap
            overflows = trial.kind is Kind.VARIED and expected.element_size() == 2
            metric.exact = self._accuracy.float64(trial, path, expected, close or overflows)
        if trial.kind is Kind.OWN:
            tolerance = self._widen(path, tolerance, metric.own_error(), limits)
            return compare.compare(expected, read, metric, tolerance) if result.wrong else result

        needed, unsteady = metric.allow_for(self._accuracy.jittered(trial, path), limits.cap)
        result = compare.compare(expected, read, metric, max(tolerance, needed))
        # Where the probes upset some elements, the solution's rounding may upset as many others.
        if result.wrong <= unsteady and (math.isfinite(result.worst) or compare.is_exact(expected)):
            return dataclasses.replace(result, wrong=0)
        return result

    def _limits(self, trial: Trial, dtype: torch.dtype) -> Tolerance:
        dtypes = self._reference.dtypes | {dtype, loading.DTYPES[self._options.precision]}
        usual, chosen = compare.tolerance_for(dtypes, self._options.tf32), self._options.tolerance
        if trial.kind is Kind.OWN:
            return usual if chosen is None else Tolerance(chosen, chosen)
        base = chosen or min(_VARIED_SLACK * usual.base, usual.cap)
        return Tolerance(base, max(base, usual.cap))

    def _widen(self, path: str, tolerance: float, error: float, limits: Tolerance) -> float:
        self._widened[path] = min(max(tolerance, WIDENING * error), limits.cap)
        self.tolerance = max(self._widened.values())
        if self._widened[path] > tolerance:
            capped = ", its cap" if self._widened[path] == limits.cap else ""
            self._accuracy.notes[path] = (
                f"The reference's own error against float64 is {error:.2g} in {path}, which widens "
                f"the tolerance to {self._widened[path]:.2g}{capped}."
            )
        return self._widened[path]

    def _wrong_values(self, trial: Trial, path: str, result: Comparison) -> Failure:
        total, pattern = math.prod(result.shape), result.pattern
        element = path + (str(list(result.index)) if result.index else "")
        fault = f"{element} is {result.got}, expected {result.expected}"
        if total > 1:
            verb = "are" if result.wrong > 1 else "is"
            fault += f"; {result.wrong:,} of {total:,} elements {verb} wrong"
        if pattern:
            fault += f" ({pattern})"
        worst = result.index, result.expected, result.got
        mismatch = Mismatch(trial.name, path, *worst, result.wrong, total, pattern)
        return self._wrong(trial, fault, mismatch)

    def _wrong(self, trial: Trial, fault: str, mismatch: Mismatch | None = None) -> Failure:
        status, hint = Status.WRONG, None
        if trial.kind is Kind.VARIED:
            status = Status.FRAGILE
            message = f"Right on the problem's own inputs, but wrong with {trial.name}: {fault}."
        else:
            message = f"Wrong on {trial.name}: {fault}."
        if trial.kind is Kind.TIMED:
            hint = "Inputs change between calls, so each call must do its work afresh."
        if mismatch and self._reference.draws_random:
            message += f" {_RANDOM_HINT if self._options.strict else _KERNELBENCH_RANDOM_HINT}"
        return Failure(status, message, [Diagnostic(None, fault, hint)], mismatch)
