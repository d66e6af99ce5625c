"""The last stage: the solution and the reference are timed, each in a worker of its own."""

import dataclasses
import hashlib
import json

from warpsmith.common.diagnostics import shorten
from warpsmith.judge.model import loading
from warpsmith.judge.referee import timing
from warpsmith.judge.referee.checks import Checks
from warpsmith.judge.referee.context import VERSIONS, Context
from warpsmith.judge.referee.proxies import WorkerProxy
from warpsmith.judge.referee.reference import Reference
from warpsmith.judge.verdict import JUDGE_VERSION, Failure, Measurement, Status


class TimingStage:
    def __init__(self, context: Context, reference: Reference, checks: Checks) -> None:
        self._context = context
        self._caller = context.caller
        self._device = context.device
        self._options = context.job.options
        self._findings = context.findings
        self._reference = reference
        self._checks = checks

    def time_solution(self, worker: WorkerProxy) -> Measurement:
        reference = self._reference
        step = self._checks.timed_step(worker, trusted=False)
        timing.warm_up(step)
        self._caller.hold("timing")
        self._caller.say("timing the solution")
        measurement = self._measure(worker, step)
        self._findings.fields["kernels"] = measurement.kernels
        varies = reference.answer_can_change or reference.draws_random or reference.keeps_state
        if self._options.strict and not varies:
            self._findings.warnings.append(
                "Every timed call had the same answer, so a cached answer would go unseen. "
                "Draw the inputs at random in get_inputs()."
            )
        return measurement

    def list_kernels(self, worker: WorkerProxy) -> None:
        step = self._checks.timed_step(worker, trusted=False)
        self._findings.fields["kernels"] = timing.list_kernels(step)[0]

    def _measure(self, worker: WorkerProxy, step: timing.Step) -> Measurement:
        if self._options.strict:
            return timing.measure(worker, step, self._device)
        return timing.measure_as_kernelbench(worker, step, self._checks.trials.shared.layout)

    def _baseline(self, contestant: str) -> Measurement:
        """The reference's timing, from a worker of its own and by the solution's very steps."""
        options = self._options
        facts = [
            *(JUDGE_VERSION, contestant, self._reference.input_bytes),
            *(self._context.job.problem.text, loading.helpers_digest()),
            *(options.protocol, options.precision, options.tf32),
            *(self._findings.fields["device_name"], self._caller.gpu, VERSIONS),
        ]
        key = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
        if measurement := self._caller.baseline(key):
            return measurement
        self._caller.hold("checking")
        seconds = options.timeout + options.build_timeout
        try:
            with self._context.start_worker(contestant, seconds) as worker:
                worker("load", seed=self._reference.seed)
                worker("place")
                step = self._checks.timed_step(worker, trusted=True)
                timing.warm_up(step)
                self._caller.hold("timing")
                if measurement := self._caller.baseline(key):  # Another job was quicker.
                    return measurement
                self._caller.say(f"timing the reference ({contestant})")
                measurement = self._measure(worker, step)
        except Failure as failure:
            cause = failure.diagnostics[0].message if failure.diagnostics else failure.status.value
            no_room = failure.status is Status.OUT_OF_MEMORY
            if no_room:
                self._context.retry_alone()
            status = Status.UNAVAILABLE if no_room else Status.BAD_PROBLEM
            raise Failure(status, f"The reference can't be timed: {shorten(cause, 300)}") from None
        self._caller.channel.report(baseline=key, measurement=dataclasses.asdict(measurement))
        return measurement

    def compare(self, solution: Measurement) -> str:
        """Times the reference, once the solution's worker is gone. Returns a sentence."""
        eager = self._baseline("eager")
        if self._device.type == "cuda" and solution.time_us and not solution.kernels:
            self._findings.warnings.append(
                "The profiler can't run here, so the times given are wall times."
            )
        if corrected := timing.by_our_clock(solution, eager):
            self._findings.warnings.append(
                f"The worker reported {solution.wall_time_us:.0f} µs for a call, far under what "
                "the judge saw from outside. The times given are the judge's."
            )
            solution = corrected
        try:
            warning = timing.check_floor(solution, eager, self._reference, self._device)
        except Failure as failure:
            if self._options.strict:
                raise
            warning = failure.message
        self._findings.warnings += filter(None, [warning])
        busy_us = max((kernel.time_us / kernel.launches for kernel in solution.kernels), default=0)
        by_events = not self._options.strict and self._device.type == "cuda"
        if by_events and busy_us > 2 * solution.time_us:
            self._findings.warnings.append(
                f"One kernel takes {busy_us:.0f} µs, more than the time given: KernelBench's timer "
                "misses work on other streams. --protocol strict counts it."
            )
        measurements = {"solution": solution, "eager": eager}
        self._findings.fields |= {
            "time_us": solution.time_us,
            "wall_time_us": solution.wall_time_us,
            "peak_memory_bytes": solution.peak_memory_bytes,
            "reference_time_us": eager.time_us,
            "speedup": _speedup(solution, eager),
            "measurements": measurements,
        }
        if self._options.against_compile:
            try:
                compiled = measurements["compiled"] = self._baseline("compiled")
                self._findings.fields["compile_time_us"] = compiled.time_us
                self._findings.fields["speedup_over_compile"] = _speedup(solution, compiled)
            except Failure as failure:
                self._findings.warnings.append(f"No time for torch.compile. {failure.message}")
        return (
            f"{solution.time_us:,.1f} µs against eager's {eager.time_us:,.1f} µs: "
            f"a speedup of {self._findings.fields['speedup']:.3g}×."
        )


def _speedup(solution: Measurement, baseline: Measurement) -> float:
    """A model that returns a view gives the GPU no work, and then only wall times compare."""
    if solution.time_us and baseline.time_us:
        return baseline.time_us / solution.time_us
    return baseline.wall_time_us / max(solution.wall_time_us, 1e-3)
