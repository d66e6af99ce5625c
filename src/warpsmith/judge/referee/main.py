"""The process that gives the verdict. It runs the problem's code, and never the solution's.

A job goes through build_stage.py, checks.py, timing/stage.py and, on request, further/ and
sanitizer.py. Each raises `Failure` at the first fault, and a job that gets through is a `pass`.
"""

import functools
import os
import socket
from typing import Any

import torch

from warpsmith.common.diagnostics import Diagnostic
from warpsmith.judge.job import FurtherCheck, Stage
from warpsmith.judge.model import exceptions, loading
from warpsmith.judge.model.calls import Watch
from warpsmith.judge.model.weights import clones, weights
from warpsmith.judge.process.channel import Channel
from warpsmith.judge.referee.build_stage import VARIED_WEIGHTS, BuildStage, listed
from warpsmith.judge.referee.checks import OWN, Checks
from warpsmith.judge.referee.constants import retry_with_fewer
from warpsmith.judge.referee.context import VERSIONS, Attempt, Context, Retry
from warpsmith.judge.referee.further.kinds import FurtherChecks
from warpsmith.judge.referee.proxies import Caller, WorkerProxy
from warpsmith.judge.referee.reference import Reference
from warpsmith.judge.referee.sanitizer import Sanitizer
from warpsmith.judge.referee.study import study
from warpsmith.judge.referee.timing.stage import TimingStage
from warpsmith.judge.verdict import Failure, Status, Verdict

_DEGENERATE = (
    "The problem is degenerate: its output was the same for every input, so a speedup says nothing."
)
_SAME_ON_OWN_INPUTS = (
    "The problem's own inputs all gave the same output, so a solution could skip its work on them."
)


def main(channel: Channel, server: socket.socket) -> None:
    (job, attempt), _ = channel.next_order()
    try:
        context = Context(Caller(channel, server), job, Attempt(**attempt))
        channel.report(verdict=Referee(context).verdict().to_json())
    except Retry as retry:
        channel.report(retry=attempt | retry.changes)


class Referee:
    def __init__(self, context: Context) -> None:
        assert context.job.options.seed is not None
        self._context = context
        self._options = context.job.options
        self._seed = context.job.options.seed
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
                lead = exceptions.machine_fault(error) or "The judge failed"
                fault = Failure(Status.UNAVAILABLE, f"{lead}: {cause}")
        else:
            return Verdict(status=Status.PASS, message=message, **self._facts())
        return fault.verdict(**self._facts())

    def _judge(self) -> str:
        context, fields = self._context, self._context.findings.fields
        reference, sanitizer = self._start_reference(), Sanitizer(context)
        worker = context.start_worker("solution", self._options.timeout)
        try:
            build = BuildStage(context, reference, worker)
            build.run()
            if context.job.stage is Stage.BUILD:
                return "The solution builds, and its model can be made."
            checks = self._checks = self._prepare_checks(reference, worker)
            build.settle_weights(checks.own)
            if reference.varied_weights:
                checks.passed.append(VARIED_WEIGHTS)
            further = FurtherChecks(context, reference, checks)
            further.run(FurtherCheck.BUFFERS, FurtherCheck.GRADIENTS)
            # An extreme input could leave its mark on a model's state, so there they come last.
            if not reference.traits.keeps_state:
                checks.varied()
            timing = TimingStage(context, reference, checks.trials)
            if context.job.stage is Stage.EVAL:
                timing.time_solution(worker, self._timed_gradients(further))
            elif self._options.require_kernel or sanitizer.wanted:
                timing.list_kernels(worker)
            # After the timing, since other shapes can make a solution compile itself anew.
            self._try_other_inputs(reference, checks, further)
            self._insist_on_a_kernel()
            build.list_builds()  # Some build in their first call.
            if sanitizer.wanted:
                sanitizer.cut_inputs(reference, checks, further)
        except Failure as failure:
            if failure.mismatch and (
                exceptions.was_short_of_memory(context.device) or worker.was_short_of_memory
            ):
                context.retry_alone()
            raise
        finally:
            # Before the reference is timed, so that nothing of the solution can slow it.
            fields |= {"built": worker.imported, "output": worker.close()}
        untested = further.untested + self._sanitize(sanitizer, further)
        if self._options.strict and FurtherCheck.GRADIENTS not in further.passed:
            self._warn_of_clones(reference)
        sentences = [_right_on(len(checks.passed) - 1, further.passed)]
        checks.passed += (kind.value for kind in further.passed)
        if context.job.stage is Stage.EVAL:
            sentences.append(timing.compare())
        every_input_is_fixed = reference.traits.fixed == reference.traits.stand_ins.keys()
        if checks.degenerate:
            sentences.append(_DEGENERATE)
        elif checks.same_on_own_inputs and not every_input_is_fixed:
            context.findings.warnings.append(_SAME_ON_OWN_INPUTS)
        fields |= {"untested": tuple(untested), "degenerate": checks.degenerate}
        return " ".join(sentences)

    def _start_reference(self) -> Reference:
        context, options = self._context, self._options
        context.choose_device()
        loading.set_tf32(options)
        context.findings.notes += (
            f"--env names {name}, which is not set."
            for name in options.env
            if name not in os.environ
        )
        weight_seed = context.seed_for("weights") if options.strict else self._seed
        reference = context.start_reference(weight_seed)
        if options.strict and not options.tf32:
            reference.forgo_tf32()
        torch.set_grad_enabled(False)
        return reference

    def _try_other_inputs(
        self, reference: Reference, checks: Checks, further: FurtherChecks
    ) -> None:
        cuts_last = self._context.attempt.cuts_last
        if not cuts_last:
            further.run(FurtherCheck.SHAPES)
        further.run(FurtherCheck.LAYOUTS, FurtherCheck.INTEGERS)
        if reference.traits.keeps_state:
            checks.varied()
            # An odd batch can leave a queue's pointer where no full batch fits.
            if FurtherCheck.SHAPES in further.passed and not checks.reference_still_runs():
                raise Retry(cuts_last=True)
        if cuts_last:
            further.run(FurtherCheck.SHAPES)

    def _timed_gradients(self, further: FurtherChecks) -> Watch | None:
        if not self._options.backward:
            return None
        if FurtherCheck.GRADIENTS not in further.passed:
            self._context.findings.notes.append("There is no backward pass to time.")
            return None
        return further.every_gradient

    def _warn_of_clones(self, reference: Reference) -> None:
        tensors = weights(reference.model).items()
        if names := clones({n: t for n, t in tensors if n not in reference.varied_weights}):
            self._context.findings.warnings.append(
                f"The reference starts {listed(names)} as copies of other weights, so a solution "
                "that takes one for another passes too. Give each layer values of its own."
            )

    def _insist_on_a_kernel(self) -> None:
        fields = self._context.findings.fields
        if self._options.require_kernel and not any(kernel.own for kernel in fields["kernels"]):
            message = (
                "The solution launches no kernel of its own, and --require-kernel asks for one."
            )
            raise Failure(Status.REJECTED, message)

    def _sanitize(self, sanitizer: Sanitizer, further: FurtherChecks) -> list[str]:
        """Returns what this leaves untested."""
        if self._options.requires(FurtherCheck.SANITIZER) and self._context.device.type == "cpu":
            sanitizer.give_up("it needs a GPU")
        if sanitizer.wanted and sanitizer.run():
            further.passed.append(FurtherCheck.SANITIZER)
            return []
        return [FurtherCheck.SANITIZER.value] if sanitizer.applies else []

    def _prepare_checks(self, reference: Reference, worker: WorkerProxy) -> Checks:
        context, findings, traits = self._context, self._context.findings, reference.traits
        context.caller.hold("checking")
        context.caller.say(f"checking with seed {self._seed}")
        worker.start("place")  # The two CUDA contexts start side by side.
        self._taken_share = _taken_share(context.device)
        reference.place()
        try:
            study(reference, functools.partial(context.seed_for, "study"))
        except Failure:
            if not reference.varied_weights:
                raise
            retry_with_fewer(context, reference)
        if traits.gives_nan and reference.varied_weights:
            retry_with_fewer(context, reference)
        if context.attempt.constants is not None:
            names = listed(context.attempt.kept)
            untried = f"other values in {names}" if names else VARIED_WEIGHTS
            findings.notes.append(f"Not tried with {untried}: the reference is undefined there.")
        if traits.ignores_seed:
            findings.notes.append(
                "get_inputs() gives other values for the same seed, so --seed can't repeat this "
                "run. Draw them from the default generators of PyTorch or NumPy, and fill all "
                "that torch.empty makes."
            )
        findings.fields |= {"input_bytes": traits.input_bytes, "output_bytes": traits.output_bytes}
        checks = Checks(context, reference, worker)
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
            "overrides": tuple(self._options.overrides),
            "versions": VERSIONS,
        }


def _right_on(varied: int, further: list[FurtherCheck]) -> str:
    kinds = f" and on {varied} varied kind{'s' * (varied > 1)}" if varied else ""
    more = f" It also passed these checks: {', '.join(further)}." if further else ""
    return f"Right on {OWN}{kinds}.{more}"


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
