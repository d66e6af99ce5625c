"""The process that gives the verdict. It runs the problem's code, and never the solution's.

A job has three stages: build_stage.py, checks.py and timing_stage.py. Each raises `Failure` at the
first fault, and a job that gets through those that it asked for is a `pass`.
"""

import functools
import socket
from typing import Any

import torch

from warpsmith.common.diagnostics import Diagnostic
from warpsmith.judge.job import Stage
from warpsmith.judge.model import exceptions, loading
from warpsmith.judge.process.channel import Channel
from warpsmith.judge.referee.build_stage import BuildStage
from warpsmith.judge.referee.checks import OWN, Checks, seed_for
from warpsmith.judge.referee.context import VERSIONS, Context, Retry
from warpsmith.judge.referee.proxies import Caller, WorkerProxy
from warpsmith.judge.referee.reference import Reference
from warpsmith.judge.referee.timing_stage import TimingStage
from warpsmith.judge.verdict import Failure, Status, Verdict


def main(channel: Channel, server: socket.socket) -> None:
    (job, attempt), _ = channel.next_order()
    try:
        context = Context(Caller(channel, server), job, attempt["alone"])
        channel.report(verdict=Referee(context, attempt["skip"]).verdict().to_json())
    except Retry as retry:
        channel.report(retry=attempt | retry.changes)


class Referee:
    def __init__(self, context: Context, skip: list[str]) -> None:
        """`skip` names the variations that broke the reference's CUDA context in earlier tries."""
        assert context.job.options.seed is not None
        self._context = context
        self._options = context.job.options
        self._seed = context.job.options.seed
        self._skip = skip
        self._taken_share = 0.0
        self._checks: Checks | None = None

    def verdict(self) -> Verdict:
        try:
            message = self._judge()
        except Failure as failure:
            no_room = failure.status is Status.OUT_OF_MEMORY
            fault = self._out_of_memory(failure) if no_room else failure
        except Exception as error:
            if exceptions.is_out_of_memory(error):
                message = f"The problem does not fit in the free memory of {self._context.device}."
                fault = self._out_of_memory(Failure(Status.UNAVAILABLE, message))
            else:
                cause = exceptions.headline(exceptions.diagnose(error, self._context.job.problem))
                fault = Failure(Status.UNAVAILABLE, f"The judge failed: {cause}")
        else:
            return Verdict(status=Status.PASS, message=message, **self._facts())
        return fault.verdict(**self._facts())

    def _judge(self) -> str:
        context, options, fields = self._context, self._options, self._context.findings.fields
        context.choose_device()
        loading.set_tf32(options)
        weight_seed = seed_for(self._seed, "weights") if options.strict else self._seed
        reference = Reference(context.job, context.device, weight_seed)
        torch.set_grad_enabled(False)
        worker, measurement = context.start_worker("solution", options.timeout), None
        try:
            build = BuildStage(context, reference, worker)
            build.run()
            if context.job.stage is Stage.BUILD:
                return "The solution builds, and its model can be made."
            checks = self._checks = self._prepare_checks(reference, worker)
            try:
                checks.own(worker)
            except Failure as failure:
                if failure.mismatch:
                    build.explain_mismatch()
                raise
            # An extreme input could leave its mark on a model's state, so there they come last.
            if not reference.keeps_state:
                checks.varied(worker)
            timing = TimingStage(context, reference, checks)
            if context.job.stage is Stage.EVAL:
                measurement = timing.time_solution(worker)
            elif options.require_kernel:
                timing.list_kernels(worker)
            if reference.keeps_state:
                checks.varied(worker)
            if options.require_kernel and not any(kernel.own for kernel in fields["kernels"]):
                message = (
                    "The solution launches no kernel of its own, and --require-kernel asks for one."
                )
                raise Failure(Status.REJECTED, message)
            build.list_builds()  # Some build in their first call.
        finally:
            # Before the reference is timed, so that nothing of the solution can slow it.
            fields |= {"built": worker.imported, "output": worker.close()}
        varied = len(checks.passed) - 1
        kinds = f"{varied} varied kind{'s' if varied > 1 else ''}"
        right = f"Right on {OWN}" + (f" and on {kinds}." if varied else ".")
        return right if measurement is None else f"{right} {timing.compare(measurement)}"

    def _prepare_checks(self, reference: Reference, worker: WorkerProxy) -> Checks:
        context, findings = self._context, self._context.findings
        context.caller.hold("checking")
        context.caller.say(f"checking with seed {self._seed}")
        worker.start("place")  # The two CUDA contexts start side by side.
        self._taken_share = _taken_share(context.device)
        reference.place()
        reference.study(functools.partial(seed_for, self._seed, "study"))
        if reference.ignores_seed:
            findings.notes.append(
                "get_inputs() gives other values for the same seed, so --seed can't repeat this "
                "run. Draw them from the default generators of PyTorch or NumPy."
            )
        findings.fields["input_bytes"] = reference.input_bytes
        findings.fields["output_bytes"] = reference.output_bytes
        checks = Checks(context, reference, self._skip)
        checks.trials.make_room()
        worker.finish()
        return checks

    def _out_of_memory(self, failure: Failure) -> Failure:
        self._context.retry_alone()
        taken = self._taken_share or _taken_share(self._context.device)
        if taken > 0.5:
            cause = f"Other programs hold {taken:.0%} of the GPU's memory."
            return Failure(Status.UNAVAILABLE, f"{cause} {failure.message}")
        return failure

    def _facts(self) -> dict[str, Any]:
        """What is known so far, as fields of the verdict."""
        if self._checks:
            self._checks.report()
        findings = self._context.findings
        return findings.fields | {
            "notes": tuple(findings.notes),
            "warnings": tuple(Diagnostic(None, warning) for warning in findings.warnings),
            "protocol": self._options.protocol.value,
            "precision": self._options.precision.value,
            "seed": self._seed,
            "versions": VERSIONS,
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
