"""The judge as its callers see it."""

import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, MutableMapping
from concurrent.futures import CancelledError
from typing import IO, Any, Self

from warpsmith.common.cancellation import on_cancel, raise_if_cancelled
from warpsmith.common.diagnostics import CompileError, ToolchainError, shorten
from warpsmith.compiler.solution import prebuild
from warpsmith.judge.gpu_lock import Lease
from warpsmith.judge.job import Job, Options, SourceLike, Stage, load_problem, load_solution
from warpsmith.judge.process import sandbox, task
from warpsmith.judge.process.channel import GarbledError
from warpsmith.judge.process.child import Child, Ending, Role
from warpsmith.judge.verdict import Failure, Measurement, Status, Verdict

Progress = Callable[[str], None]

DEFAULTS = Options()


class Judge:
    """Runs jobs, each in fresh processes. Any number of threads may share one judge.

    `baselines` keeps each reference's timing, so that it is timed once for all its solutions.
    Pass a mapping of your own to store or share them; the keys cover all that they depend on.
    """

    def __init__(self, baselines: MutableMapping[str, Measurement] | None = None) -> None:
        self.baselines = {} if baselines is None else baselines
        self._mutex = threading.Lock()
        self._server = _Server()
        self._running: set[Child] = set()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def build(
        self,
        problem: SourceLike,
        solution: SourceLike | None = None,
        options: Options = DEFAULTS,
        progress: Progress | None = None,
    ) -> Verdict:
        """Imports the solution and makes its model. Its builds stay cached for later jobs."""
        return self._run_files(problem, solution, Stage.BUILD, options, progress)

    def check(
        self,
        problem: SourceLike,
        solution: SourceLike | None = None,
        options: Options = DEFAULTS,
        progress: Progress | None = None,
    ) -> Verdict:
        """Builds and checks. Raises `UsageError` for a file that can't be read."""
        return self._run_files(problem, solution, Stage.CHECK, options, progress)

    def evaluate(
        self,
        problem: SourceLike,
        solution: SourceLike | None = None,
        options: Options = DEFAULTS,
        progress: Progress | None = None,
    ) -> Verdict:
        """Builds, checks and times. Raises `UsageError` for a file that can't be read."""
        return self._run_files(problem, solution, Stage.EVAL, options, progress)

    def run(self, job: Job, progress: Progress | None = None) -> Verdict:
        """Gives a verdict whatever the two programs do.

        Raises `CancelledError` if the judge is closed meanwhile.
        """
        started = time.monotonic()
        progress = progress or (lambda _: None)
        job = dataclasses.replace(job, options=job.options.seeded())
        builds = []
        try:
            progress("building")
            builds = _prebuild(job)
            verdict = self._judge(job, progress)
        except Failure as failure:
            verdict = _early_verdict(failure, job.options)
        except OSError as error:  # No room for a process, a descriptor or the lock's file.
            cause = Failure(Status.UNAVAILABLE, f"The judge can't run here: {error}")
            verdict = _early_verdict(cause, job.options)
        return dataclasses.replace(
            verdict,
            # The worker found these in the cache; say what they really cost.
            builds=tuple({build["key"]: build for build in (*verdict.builds, *builds)}.values()),
            seconds=round(time.monotonic() - started, 3),
        )

    def run_task(self, function: str, argument: object, options: Options, timeout: float) -> Any:
        """Calls `module:function` in a fresh process, which has torch and the options' GPU.

        Returns its result, which is JSON. Raises `TaskError` if there is none.
        """
        child = self._start_child("task", options.memory_limit, options)
        try:
            with on_cancel(child.kill):
                return task.run(child, function, argument, timeout)
        except task.TaskError:
            self._raise_if_closed()
            raise
        finally:
            with self._mutex:
                self._running.discard(child)

    def close(self) -> None:
        """Kills the jobs that are running, and the server."""
        with self._mutex:
            self._closed = True
            for referee in self._running:
                referee.kill()
            self._server.stop()

    def _run_files(
        self,
        problem: SourceLike,
        solution: SourceLike | None,
        stage: Stage,
        options: Options,
        progress: Progress | None,
    ) -> Verdict:
        try:
            job = Job(load_problem(problem), load_solution(solution, problem), stage, options)
        except Failure as failure:
            return _early_verdict(failure, options)
        return self.run(job, progress)

    def _judge(self, job: Job, progress: Progress) -> Verdict:
        """A referee may ask for a fresh start: see `Attempt` in referee/context.py."""
        attempt: dict[str, Any] = {}
        while True:
            outcome = self._attempt(job, attempt, progress)
            if "verdict" in outcome:
                return Verdict.from_json(outcome["verdict"])
            attempt = outcome["retry"]

    def _attempt(self, job: Job, attempt: dict[str, Any], progress: Progress) -> dict[str, Any]:
        lease = Lease(attempt.get("alone", False))
        referee = self._start_child("referee", None, job.options)
        try:
            referee.channel.order((job, attempt))
            while True:
                with on_cancel(referee.kill):
                    report = referee.channel.next_report()
                match report:
                    case {"progress": text}:
                        progress(text)
                    case {"gpu": gpu, "use": use}:
                        lease.change(gpu, use, self._waiting(progress))
                        referee.channel.order(None)
                    case {"baseline": key, "measurement": measurement}:
                        self.baselines[key] = Measurement.from_json(measurement)
                    case {"baseline": key}:
                        referee.channel.order(self.baselines.get(key))
                    case outcome:
                        return outcome
        except (EOFError, GarbledError):
            self._raise_if_closed()
            raise self._explain(referee.close(grace=5), job.options) from None
        finally:
            try:
                referee.close()
            finally:
                lease.end()  # Only now is the job's memory back on the GPU.
                with self._mutex:
                    self._running.discard(referee)

    def _start_child(self, role: Role, memory_limit: float | None, options: Options) -> Child:
        environment = sandbox.named_variables(options.env) | _only_gpu(options.device)
        with self._mutex:
            self._raise_if_closed()
            if self._server.process.poll() is not None:
                self._server.stop()
                self._server = _Server()
            requests = self._server.requests
            child = Child(requests, role, requests, memory_limit, environment)
            self._running.add(child)
            return child

    def _waiting(self, progress: Progress) -> Callable[[], None]:
        unsaid = ["waiting for the device"]

        def waiting() -> None:
            self._raise_if_closed()
            if unsaid:
                progress(unsaid.pop())

        return waiting

    def _raise_if_closed(self) -> None:
        raise_if_cancelled()
        if self._closed:
            raise CancelledError("the judge is closed")

    def _explain(self, ending: Ending, options: Options) -> Failure:
        """Why a referee gave no verdict. It runs no code but ours and the problem's."""
        if ending.code is None:
            cause = self._server.last_words() or "it was killed"
            return Failure(Status.UNAVAILABLE, f"The judge's server stopped: {cause}")
        if ending.over_memory or ending.code == -signal.SIGKILL:
            return Failure(Status.UNAVAILABLE, "The problem needs more host memory than there is.")
        if ending.code == -signal.SIGALRM:
            message = f"The problem's own code ran past {options.timeout:g} s. Raise --timeout."
            return Failure(Status.BAD_PROBLEM, message)
        return Failure(Status.BAD_PROBLEM, f"The process that runs the problem {ending}.")


def check(
    problem: SourceLike, solution: SourceLike | None = None, options: Options = DEFAULTS
) -> Verdict:
    """Checks one solution. For several, keep a `Judge`, which stays warm."""
    with Judge() as judge:
        return judge.check(problem, solution, options)


def evaluate(
    problem: SourceLike, solution: SourceLike | None = None, options: Options = DEFAULTS
) -> Verdict:
    """Checks and times one solution. For several, keep a `Judge`, which stays warm."""
    with Judge() as judge:
        return judge.evaluate(problem, solution, options)


def build_ahead(job: Job, arch: str | None = None) -> Verdict:
    """Fills the build cache for a job that runs later, with no judge and none of its code run.

    A failure is the one that the job would get. A pass lists the `builds`, and promises no more.
    """
    try:
        builds = tuple(_prebuild(job, arch))
    except Failure as failure:
        return _early_verdict(failure, job.options)
    return Verdict(status=Status.PASS, message="Its extensions build.", builds=builds)


class _Server:
    """The fork server's process. It imports torch while the first solution builds."""

    def __init__(self) -> None:
        self.requests, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`stop` closes it)
        with far_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "warpsmith.judge.server", str(far_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[far_end.fileno()],
                env=sandbox.environment(),
                start_new_session=True,  # Ctrl-C reaches us alone, and we clean up in order.
            )
        self.stop = weakref.finalize(self, _stop, self.process, self.requests, self._log)

    def last_words(self) -> str:
        lines = os.pread(self._log.fileno(), 1 << 20, 0).decode(errors="replace").splitlines()
        return shorten(lines[-1], 300) if lines else ""


def _stop(process: subprocess.Popen[bytes], requests: socket.socket, log: IO[bytes]) -> None:
    process.kill()
    process.wait()
    requests.close()
    log.close()


def _prebuild(job: Job, arch: str | None = None) -> list[dict[str, Any]]:
    """Builds what can be read from the syntax tree, before any process or GPU is taken."""
    options = job.options
    try:
        job.solution.parse()
        builds = prebuild(job.solution, options.stock_build, arch, options.build_timeout)
    except CompileError as error:
        message = f"The solution does not compile: {error.diagnostics[0].message}"
        raise Failure(Status.COMPILE_ERROR, shorten(message, 300), error.diagnostics) from None
    except TimeoutError:
        message = f"The build ran past {options.build_timeout:g} s. Raise --build-timeout."
        raise Failure(Status.TIMEOUT, message) from None
    except ToolchainError as error:
        raise Failure(Status.UNAVAILABLE, str(error)) from None
    return [dataclasses.asdict(build) for build in builds]


def _early_verdict(failure: Failure, options: Options) -> Verdict:
    return failure.verdict(
        protocol=options.protocol.value, precision=options.precision.value, seed=options.seed
    )


def _only_gpu(device: str | None) -> dict[str, str]:
    """Hides every other GPU, so that a solution's bare `.cuda()` finds the right one."""
    if device == "cpu":
        return {"CUDA_VISIBLE_DEVICES": ""}
    index = int((device or "").partition(":")[2] or 0)
    gpu = str(index)
    with contextlib.suppress(KeyError):
        gpu = "".join(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[index : index + 1])
    return {"CUDA_VISIBLE_DEVICES": gpu}
