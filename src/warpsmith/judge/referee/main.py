"""The process that gives the verdict. It runs the problem's code, and never the solution's."""

import dataclasses
import functools
import hashlib
import json
import platform
import socket
from typing import Any

import torch

from warpsmith.common.diagnostics import Diagnostic, shorten
from warpsmith.judge.job import Job, Stage
from warpsmith.judge.model import exceptions, loading
from warpsmith.judge.model.ipc import SharedTensors
from warpsmith.judge.process.channel import Channel
from warpsmith.judge.referee import timing
from warpsmith.judge.referee.checks import OWN, Checks, Retry, seed_for
from warpsmith.judge.referee.conditioning import ReferenceAccuracy
from warpsmith.judge.referee.proxies import Caller, WorkerProxy, garbled
from warpsmith.judge.referee.reference import Reference
from warpsmith.judge.referee.trials import Trials
from warpsmith.judge.verdict import JUDGE_VERSION, Failure, Measurement, Status, Verdict
from warpsmith.measure.device import DeviceError, choose_device, software_versions, why_no_gpu

_VERSIONS = software_versions()


def main(channel: Channel, server: socket.socket) -> None:
    (job, attempt), _ = channel.next_order()
    try:
        verdict = Referee(Caller(channel, server), job, **attempt).verdict()
        channel.report(verdict=verdict.to_json())
    except Retry as retry:
        channel.report(retry=attempt | retry.changes)


class Referee:
    def __init__(self, caller: Caller, job: Job, alone: bool, skip: list[str]) -> None:
        """`alone` and `skip` are what earlier tries at the job have asked for, by `Retry`."""
        assert job.options.seed is not None
        self._caller = caller
        self._job = job
        self._options = job.options
        self._seed = job.options.seed
        self._weight_seed = seed_for(self._seed, "weights") if job.options.strict else self._seed
        self._skip = skip
        self._device = torch.device("cpu")
        self._taken_share: float | None = None
        self._known: dict[str, Any] = {}
        self._notes: list[str] = []
        self._warnings: list[str] = []
        self._replaced_weights: object = None
        self._checks: Checks | None = None
        self._doubts: ReferenceAccuracy | None = None
        self._alone = alone

    def verdict(self) -> Verdict:
        try:
            message = self._judge()
        except Failure as failure:
            no_room = failure.status is Status.OUT_OF_MEMORY
            fault = self._out_of_memory(failure) if no_room else failure
        except Exception as error:
            if exceptions.is_out_of_memory(error):
                message = f"The problem does not fit in the memory that is free on {self._device}."
                fault = self._out_of_memory(Failure(Status.UNAVAILABLE, message))
            else:
                cause = exceptions.headline(exceptions.diagnose(error, self._job.problem))
                fault = Failure(Status.UNAVAILABLE, f"The judge failed: {cause}")
        else:
            return Verdict(status=Status.PASS, message=message, **self._facts())
        return fault.verdict(**self._facts())

    def _judge(self) -> str:
        self._choose_device()
        loading.set_tf32(self._options)
        self._reference = Reference(self._job, self._device, self._weight_seed)
        torch.set_grad_enabled(False)
        worker = self._start_worker("solution", self._options.timeout)
        try:
            self._load(worker)
            if self._job.stage is Stage.BUILD:
                return "The solution builds, and its model can be made."
            measurement = self._examine(worker)
            self._list_builds(worker)  # Some build in their first call.
        finally:
            # Before the reference is timed, so that nothing of the solution can slow it.
            self._known |= {"built": worker.imported, "output": worker.close()}
        varied = len(self._facts()["checked"]) - 1
        kinds = f"{varied} varied kind{'s' if varied > 1 else ''}"
        right = f"Right on {OWN}" + (f" and on {kinds}." if varied else ".")
        return right if measurement is None else f"{right} {self._compare_times(measurement)}"

    def _choose_device(self) -> None:
        try:
            self._device = choose_device(
                self._options.device and self._options.device.split(":")[0]
            )
        except DeviceError:
            message = f"Can't use {self._options.device}: {why_no_gpu()}. Use --device cpu."
            raise Failure(Status.UNAVAILABLE, message) from None
        name, label = f"{platform.machine()} CPU", "cpu"
        if self._device.type == "cuda":
            gpu = torch.cuda.get_device_properties(self._device)
            name, label = gpu.name, self._options.device or "cuda"
            self._caller.gpu = str(gpu.uuid)
        self._known |= {"device": label, "device_name": name}

    def _start_worker(self, contestant: str, seconds: float) -> WorkerProxy:
        return WorkerProxy(self._caller, self._job, contestant, self._device, seconds)

    def _load(self, worker: WorkerProxy) -> None:
        """Both models are made side by side, on the CPU, before the GPU is taken."""
        self._notes += worker.gaps
        worker.start("load", seed=self._weight_seed)
        if self._reference.has_tensor_arguments:
            self._caller.hold("checking")
        self._reference.construct()
        worker.finish()
        builds = self._list_builds(worker)
        if self._job.stage is Stage.BUILD:
            return
        if self._device.type == "cpu" and any(build.get("kernels") for build in builds):
            message = "The solution has CUDA kernels, and this job has no GPU."
            raise Failure(Status.UNAVAILABLE, message)
        weights = loading.weights(self._reference.model)
        if weights and self._options.strict:
            shelf = SharedTensors(torch.device("cpu"))
            shelf.put(weights)
            self._replaced_weights = worker(
                "take_weights", shelf.region.fds, handle=shelf.region.handle, layout=shelf.layout
            )

    def _list_builds(self, worker: WorkerProxy) -> list[dict[str, Any]]:
        builds = worker("list_builds")
        if not isinstance(builds, list) or not all(
            isinstance(build, dict) and isinstance(build.get("key"), str) for build in builds
        ):
            raise garbled()
        self._known["builds"] = tuple(builds)
        return builds

    def _examine(self, worker: WorkerProxy) -> Measurement | None:
        """Checks the solution, and times it if the job asks for that."""
        self._caller.hold("checking")
        self._caller.say(f"checking with seed {self._seed}")
        worker.start("place")  # The two CUDA contexts start side by side.
        self._taken_share = _taken_share(self._device)
        reference = self._reference
        reference.place()
        reference.study(functools.partial(seed_for, self._seed, "study"))
        if reference.ignores_seed:
            self._notes.append(
                "get_inputs() gives other values for the same seed, so --seed can't repeat this "
                "run. Draw them from the default generators of PyTorch or NumPy."
            )
        self._known |= {
            "input_bytes": reference.input_bytes,
            "output_bytes": reference.output_bytes,
        }
        alone = self._alone or self._device.type == "cpu"
        self._doubts = ReferenceAccuracy(reference, self._device, alone)
        trials = Trials(reference, self._options, self._device, self._doubts)
        checks = self._checks = Checks(reference, trials, self._options, self._device, self._skip)
        trials.make_room()
        worker.finish()
        try:
            checks.own(worker)
        except Failure as failure:
            if failure.mismatch and self._replaced_weights:
                self._notes.append(
                    f"The reference's values replaced {shorten(str(self._replaced_weights), 150)}, "
                    "which ModelNew had made differently. If __init__ folds or rearranges a "
                    "weight, make the layers in Model's order and give the result a new name."
                )
            raise
        # An extreme input could leave its mark on a model's state, so there they come last.
        if not reference.keeps_state:
            checks.varied(worker)
        measurement = None
        if self._job.stage is Stage.EVAL:
            step = checks.timed_step(worker, trusted=False)
            timing.warm_up(step)
            self._caller.hold("timing")
            self._caller.say("timing the solution")
            measurement = self._measure(worker, trials, step)
            self._known["kernels"] = measurement.kernels
            varies = reference.answer_can_change or reference.draws_random or reference.keeps_state
            if self._options.strict and not varies:
                self._warnings.append(
                    "Every timed call had the same answer, so a cached answer would go unseen. "
                    "Draw the inputs at random in get_inputs()."
                )
        elif self._options.require_kernel:
            self._known["kernels"] = timing.census(checks.timed_step(worker, trusted=False))[0]
        if reference.keeps_state:
            checks.varied(worker)
        if self._options.require_kernel and not any(k.own for k in self._known["kernels"]):
            message = (
                "The solution launches no kernel of its own, and --require-kernel asks for one."
            )
            raise Failure(Status.REJECTED, message)
        return measurement

    def _measure(self, worker: WorkerProxy, trials: Trials, step: timing.Step) -> Measurement:
        if self._options.strict:
            return timing.measure(worker, step, self._device)
        return timing.measure_as_kernelbench(worker, step, trials.shelf.layout)

    def _baseline(self, contestant: str) -> Measurement:
        """The reference's timing, from a worker of its own and by the solution's very steps."""
        assert self._checks is not None
        options = self._options
        facts = [
            *(JUDGE_VERSION, contestant, self._reference.input_bytes),
            *(self._job.problem.text, loading.helpers_digest()),
            *(options.protocol, options.precision, options.tf32),
            *(self._known["device_name"], self._caller.gpu, _VERSIONS),
        ]
        key = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
        if measurement := self._caller.baseline(key):
            return measurement
        self._caller.hold("checking")
        seconds = options.timeout + options.build_timeout
        try:
            with self._start_worker(contestant, seconds) as worker:
                worker("load", seed=self._weight_seed)
                worker("place")
                step = self._checks.timed_step(worker, trusted=True)
                timing.warm_up(step)
                self._caller.hold("timing")
                if measurement := self._caller.baseline(key):  # Another job was quicker.
                    return measurement
                self._caller.say(f"timing the reference ({contestant})")
                measurement = self._measure(worker, self._checks.trials, step)
        except Failure as failure:
            cause = failure.diagnostics[0].message if failure.diagnostics else failure.status.value
            no_room = failure.status is Status.OUT_OF_MEMORY
            if no_room:
                self._retry_alone()
            status = Status.UNAVAILABLE if no_room else Status.BAD_PROBLEM
            raise Failure(status, f"The reference can't be timed: {shorten(cause, 300)}") from None
        self._caller.channel.report(baseline=key, measurement=dataclasses.asdict(measurement))
        return measurement

    def _compare_times(self, solution: Measurement) -> str:
        eager = self._baseline("eager")
        if self._device.type == "cuda" and solution.time_us and not solution.kernels:
            self._warnings.append("The profiler can't run here, so the times given are wall times.")
        if corrected := timing.by_our_clock(solution, eager):
            self._warnings.append(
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
        self._warnings += filter(None, [warning])
        busy_us = max((kernel.time_us / kernel.launches for kernel in solution.kernels), default=0)
        if (
            not self._options.strict
            and self._device.type == "cuda"
            and busy_us > 2 * solution.time_us
        ):
            self._warnings.append(
                f"One kernel takes {busy_us:.0f} µs, more than the time given: KernelBench's timer "
                "misses work on other streams. --protocol strict counts it."
            )
        measurements = {"solution": solution, "eager": eager}
        self._known |= {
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
                self._known["compile_time_us"] = compiled.time_us
                self._known["speedup_over_compile"] = _speedup(solution, compiled)
            except Failure as failure:
                self._warnings.append(f"No time for torch.compile. {failure.message}")
        return (
            f"{solution.time_us:,.1f} µs against eager's {eager.time_us:,.1f} µs: "
            f"a speedup of {self._known['speedup']:.3g}×."
        )

    def _retry_alone(self) -> None:
        """Returns only if no other job can have been in the way."""
        if self._device.type == "cuda" and not self._alone:
            raise Retry(alone=True)

    def _out_of_memory(self, failure: Failure) -> Failure:
        self._retry_alone()
        taken = _taken_share(self._device) if self._taken_share is None else self._taken_share
        if taken > 0.5:
            cause = f"Other programs hold {taken:.0%} of the GPU's memory."
            return Failure(Status.UNAVAILABLE, f"{cause} {failure.message}")
        return failure

    def _facts(self) -> dict[str, Any]:
        """What is known so far, as fields of the verdict."""
        facts, notes, warnings = dict(self._known), list(self._notes), list(self._warnings)
        if self._checks and self._doubts:
            notes += [*self._checks.notes, *self._doubts.notes.values()]
            warnings += self._checks.warnings
            facts["checked"] = tuple(self._checks.passed)
            facts["tolerance"] = self._checks.trials.tolerance
            facts["max_error"] = self._checks.trials.max_error
        return facts | {
            "protocol": self._options.protocol.value,
            "precision": self._options.precision.value,
            "seed": self._seed,
            "versions": _VERSIONS,
            "notes": tuple(notes),
            "warnings": tuple(Diagnostic(None, warning) for warning in warnings),
        }


def _taken_share(device: torch.device) -> float:
    """How much of a GPU's memory is in use."""
    if device.type != "cuda":
        return 0.0
    try:
        free, total = torch.cuda.mem_get_info()
    except RuntimeError as error:
        if exceptions.is_out_of_memory(error):  # There is no room even for a context.
            return 1.0
        raise
    return 1 - free / total


def _speedup(solution: Measurement, baseline: Measurement) -> float:
    """A model that returns a view gives the GPU no work, and then only wall times compare."""
    if solution.time_us and baseline.time_us:
        return baseline.time_us / solution.time_us
    return baseline.wall_time_us / max(solution.wall_time_us, 1e-3)
