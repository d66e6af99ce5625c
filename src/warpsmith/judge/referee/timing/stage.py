"""The last stage: the solution and the reference are timed, each in a worker of its own."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator

import torch

from warpsmith.common.diagnostics import shorten
from warpsmith.judge.model import loading
from warpsmith.judge.model.calls import Watch
from warpsmith.judge.referee.context import VERSIONS, Context, Retry
from warpsmith.judge.referee.proxies import WorkerProxy
from warpsmith.judge.referee.reference import Reference
from warpsmith.judge.referee.timing import measuring
from warpsmith.judge.referee.timing.calls import TimedCalls
from warpsmith.judge.referee.timing.limit import roofline_us
from warpsmith.judge.referee.trials import Trials
from warpsmith.judge.verdict import JUDGE_VERSION, Failure, Measurement, Status

_SHORT_OF_MEMORY = (
    "A timed model ran short of the GPU's memory and went on, so cuDNN may have taken an algorithm "
    "of another speed. Free that memory, or make the problem smaller."
)


class TimingStage:
    def __init__(self, context: Context, reference: Reference, trials: Trials) -> None:
        self._context = context
        self._caller = context.caller
        self._device = context.device
        self._options = context.job.options
        self._findings = context.findings
        self._reference = reference
        self._trials = trials
        self._measurements: dict[str, Measurement] = {}
        self._gradients = Watch()
        self._shapes: object = None
        self._ready: tuple[TimedCalls, float | None] | None = None

    def time_solution(self, worker: WorkerProxy, gradients: Watch | None) -> None:
        """With `gradients`, the forward and the backward pass together are timed as well."""
        passes = {"solution": self._calls(worker, Watch(), trusted=False)}
        if gradients:
            self._gradients = gradients
            passes["solution+backward"] = self._calls(worker, gradients, trusted=False)
        for calls in passes.values():
            measuring.warm_up(calls)
        self._shapes = self._trials.shapes
        self._prepare_reference(passes["solution"].bytes)
        self._caller.hold("timing")
        self._caller.say("timing the solution")
        self._measurements = dict(zip(passes, self._measure(*passes.values()), strict=True))
        self._findings.fields["kernels"] = self._measurements["solution"].kernels
        traits = self._reference.traits
        varies = traits.answer_can_change or traits.draws_random or traits.keeps_state
        if self._options.strict and not varies:
            self._findings.warnings.append(
                "Every timed call had the same answer, so a cached answer would go unseen. "
                "Draw the inputs at random in get_inputs()."
            )

    def list_kernels(self, worker: WorkerProxy) -> None:
        report = self._calls(worker, Watch(), trusted=False).single("list_kernels")
        self._findings.fields["kernels"] = measuring.read_kernels(report)[0]

    def compare(self) -> str:
        """Times the reference, once the solution's worker is gone. Returns a sentence."""
        eager, fields = self._baseline("eager", Watch()), self._findings.fields
        solution = self._believed(self._measurements["solution"], eager)
        self._check_plausible(solution, eager)
        notes = measuring.left_out("solution", solution), measuring.left_out("reference", eager)
        self._findings.notes += filter(None, notes)
        measurements = {"solution": solution, "eager": eager}
        fields |= {
            "time_us": solution.time_us,
            "wall_time_us": solution.wall_time_us,
            "gpu_time_us": solution.gpu_time_us,
            "bound_by": solution.bound_by,
            "peak_memory_bytes": solution.peak_memory_bytes,
            "reference_time_us": eager.time_us,
            "reference_gpu_time_us": eager.gpu_time_us,
            "reference_bound_by": eager.bound_by,
            "speedup": _speedup(solution, eager),
            "measurements": measurements,
        }
        if eager.limit_us and solution.time_us:
            fields |= {"limit_us": eager.limit_us, "limit_share": eager.limit_us / solution.time_us}
        if self._options.against_compile:
            try:
                compiled = measurements["compiled"] = self._baseline("compiled", Watch())
                fields["compile_time_us"] = compiled.time_us
                fields["speedup_over_compile"] = _speedup(solution, compiled)
            except Failure as failure:
                self._findings.warnings.append(f"No time for torch.compile. {failure.message}")
        if both := self._measurements.get("solution+backward"):
            theirs = self._baseline("eager", self._gradients)
            ours = self._believed(both, theirs)
            measurements |= {"solution+backward": ours, "eager+backward": theirs}
            fields |= {
                "backward_time_us": ours.time_us,
                "reference_backward_time_us": theirs.time_us,
                "backward_speedup": _speedup(ours, theirs),
            }
        return (
            f"{solution.time_us:,.1f} µs against eager's {eager.time_us:,.1f} µs: "
            f"a speedup of {fields['speedup']:.3g}×."
        )

    def _calls(self, worker: WorkerProxy, watch: Watch, *, trusted: bool) -> TimedCalls:
        return TimedCalls(
            self._context, self._reference, self._trials, worker, watch, trusted=trusted
        )

    def _measure(self, *passes: TimedCalls) -> list[Measurement]:
        if not self._options.strict:
            return list(map(measuring.measure_as_kernelbench, passes))
        patient = self._context.attempt.retimed
        hosts = [measuring.time_host(calls, patient=patient) for calls in passes]
        measurements = list(map(measuring.measure, passes, hosts))
        if passes[0].worker.was_short_of_memory:
            self._context.retry_alone()
            if _SHORT_OF_MEMORY not in self._findings.warnings:
                self._findings.warnings.append(_SHORT_OF_MEMORY)
        return measurements

    def _prepare_reference(self, size: int) -> None:
        """Warms up its worker, so that both models are timed moments apart, in one turn on the GPU.

        Under KernelBench's protocol, either model could change the inputs that the other gets.
        """
        size += self._reference.traits.weight_bytes
        has_room = size <= _modest_bytes(self._device) and not self._context.attempt.alone
        if has_room and self._options.strict and not self._stored(self._key("eager", Watch())):
            with self._as_the_references_fault():
                self._ready = self._start_reference("eager", Watch())

    def _baseline(self, contestant: str, watch: Watch) -> Measurement:
        """The reference's timing, from a worker of its own and by the solution's very steps."""
        key, ready, self._ready = self._key(contestant, watch), self._ready, None
        if not ready and (measurement := self._stored(key)):
            return measurement
        with self._as_the_references_fault():
            calls, limit_us = ready or self._start_reference(contestant, watch)
            with calls.worker:
                self._caller.hold("timing")
                if measurement := self._stored(key):  # Another job was quicker.
                    return measurement
                self._caller.say(f"timing the reference ({contestant})")
                measurement = self._measure(calls)[0]
        if not watch.has_gradients:
            measurement = dataclasses.replace(measurement, limit_us=limit_us)
        if not (self._context.attempt.retimed or _SHORT_OF_MEMORY in self._findings.warnings):
            self._caller.channel.report(baseline=key, measurement=dataclasses.asdict(measurement))
        return measurement

    def _start_reference(self, contestant: str, watch: Watch) -> tuple[TimedCalls, float | None]:
        """Returns the calls of a warm worker, and the roofline time."""
        options, reference = self._options, self._reference
        self._caller.hold("checking")
        with contextlib.ExitStack() as on_failure:
            worker = self._context.start_worker(contestant, options.timeout + options.build_timeout)
            on_failure.enter_context(worker)
            worker.start("load", seed=reference.seed, only=reference.constants)
            limit_us = roofline_us(reference) if options.strict else None
            worker.finish()
            worker("place")
            calls = self._calls(worker, watch, trusted=True)
            measuring.warm_up(calls)
            on_failure.pop_all()
        return calls, limit_us

    @contextlib.contextmanager
    def _as_the_references_fault(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            cause = failure.diagnostics[0].message if failure.diagnostics else failure.status.value
            if failure.status is Status.OUT_OF_MEMORY:
                self._context.retry_alone()
            ours = failure.status in (Status.OUT_OF_MEMORY, Status.UNAVAILABLE)
            status = Status.UNAVAILABLE if ours else Status.BAD_PROBLEM
            raise Failure(status, f"The reference can't be timed: {shorten(cause, 300)}") from None

    def _key(self, contestant: str, watch: Watch) -> str:
        options = self._options
        facts = [
            *(JUDGE_VERSION, contestant, watch.has_gradients),
            *(self._shapes, self._reference.traits.form),
            *(self._context.job.problem.text, loading.helpers_digest()),
            *(options.protocol, options.precision, options.tf32),
            *(self._findings.fields["device_name"], self._caller.gpu, VERSIONS),
            [os.environ.get(name) for name in options.env],
        ]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def _stored(self, key: str) -> Measurement | None:
        # A time from a quieter moment would not show what a busy host adds to the messages.
        return None if self._context.attempt.retimed else self._caller.baseline(key)

    def _believed(self, solution: Measurement, eager: Measurement) -> Measurement:
        """The worker's times, unless our own clock has twice seen far longer ones."""
        if not (corrected := measuring.by_our_clock(solution, eager)):
            return solution
        if not self._context.attempt.retimed:
            raise Retry(retimed=True)
        self._findings.warnings.append(
            f"The worker reported {solution.wall_time_us:.0f} µs for a call, far under what "
            "the judge saw from outside in two runs. The times given are the judge's."
        )
        return corrected

    def _check_plausible(self, solution: Measurement, eager: Measurement) -> None:
        warnings, on_gpu = self._findings.warnings, self._device.type == "cuda"
        if on_gpu and not (solution.kernels or eager.kernels) and solution.gpu_time_us != 0:
            warnings.append("The profiler can't run here, so the times given are wall times.")
        try:
            warning = measuring.check_floor(solution, eager, self._reference.traits, self._device)
        except Failure as failure:
            if self._options.strict:
                raise
            warning = failure.message
        warnings += filter(None, [warning])
        busy_us = max((kernel.time_us / kernel.launches for kernel in solution.kernels), default=0)
        if on_gpu and not self._options.strict and busy_us > 2 * solution.time_us:
            warnings.append(
                f"One kernel takes {busy_us:.0f} µs, more than the time given: KernelBench's timer "
                "misses work on other streams. --protocol strict counts it."
            )


def _modest_bytes(device: torch.device) -> int:
    """One more model whose tensors take this much will find room, even beside other jobs."""
    if device.type == "cpu":
        return 1 << 26
    return int(torch.cuda.get_device_properties(device).total_memory) // 32


def _speedup(solution: Measurement, baseline: Measurement) -> float:
    """Between KernelBench's events a view can take no time, and then only wall times compare."""
    if solution.time_us and baseline.time_us:
        return baseline.time_us / solution.time_us
    return baseline.wall_time_us / max(solution.wall_time_us, 1e-3)
