"""The referee's handles on the other processes: the caller above it, and a worker below."""

import contextlib
import re
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch

from warpsmith.common.diagnostics import shorten
from warpsmith.judge.gpu_lock import Use
from warpsmith.judge.job import Job
from warpsmith.judge.model.ipc import Region, window
from warpsmith.judge.model.outputs import Index
from warpsmith.judge.process import sandbox
from warpsmith.judge.process.channel import Channel, GarbledError
from warpsmith.judge.process.child import Child, Role
from warpsmith.judge.verdict import Failure, Measurement, Status, Verdict

# A worker may confess to these, and can claim nothing else.
_CONFESSIONS = {
    Status.COMPILE_ERROR,
    Status.RUNTIME_ERROR,
    Status.OUT_OF_MEMORY,
    Status.REJECTED,
    Status.UNAVAILABLE,
}
# Most checks end within this. Shorter turns would stop a round while others are still starting.
_TURN_SECONDS = 8
# What PyTorch's profiler prints as it starts and stops.
_PROFILER_LOG = re.compile(r"(USDT|STAGE):\d{4}-\d\d-\d\d \S+ \d+:\d+ \w+\.cpp:\d+\] .*\n?")


class Caller:
    """The process that asked for the job. It holds the GPU's lock for us."""

    def __init__(self, channel: Channel, server: socket.socket) -> None:
        self.channel = channel
        self.server = server
        self.gpu = "cpu"
        self.use: Use = "none"
        self._since = 0.0

    def say(self, progress: str) -> None:
        self.channel.report(progress=progress)

    def hold(self, use: Use) -> None:
        """Waits until the GPU is free for this use. Checks share a CPU with no lock at all."""
        if use != self.use:
            unlocked = use == "checking" and self.gpu == "cpu"
            self.channel.report(gpu=self.gpu, use="none" if unlocked else use)
            self.channel.next_order()
            self.use, self._since = use, time.monotonic()

    def give_way(self) -> None:
        """Lets the timings that wait for the GPU go first, so that a long check stalls no batch."""
        if self.use == "checking" and time.monotonic() - self._since > _TURN_SECONDS:
            self.hold("none")
            self.hold("checking")

    def start_child(self, role: Role, job: Job) -> Child:
        # With no network, Hugging Face's libraries would retry for long before using their cache.
        environment = {"HF_HUB_OFFLINE": "1"}
        environment |= sandbox.named_variables([*job.options.env, "CUDA_VISIBLE_DEVICES"])
        return Child(self.server, role, self.channel.socket, job.options.memory_limit, environment)

    def baseline(self, key: str) -> Measurement | None:
        self.channel.report(baseline=key)
        measurement: Measurement | None = self.channel.next_order()[0]
        return measurement


class WorkerProxy:
    """A worker. Whatever goes wrong there comes out as a `Failure`."""

    was_short_of_memory = False

    def __init__(
        self, caller: Caller, job: Job, contestant: str, device: torch.device, seconds: float
    ) -> None:
        self._caller = caller
        self._limits = {"running": seconds, "building": job.options.build_timeout}
        self._left = dict(self._limits)
        self._activity = "running"
        self._use_before_build: Use = "none"
        self._attached: dict[str, Region] = {}
        self.imported = False
        self._child = caller.start_child("worker", job)
        self._child.channel.order((job, contestant, str(device)))
        self.gaps: list[str] = self._child.channel.next_report()["gaps"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def seconds_left(self) -> float:
        return self._left["running"]

    @contextlib.contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Meanwhile it has only this many of the seconds that are left."""
        held_back = self.seconds_left - seconds
        self._left["running"] -= held_back
        try:
            yield
        finally:
            self._left["running"] += held_back

    def close(self) -> str:
        """Kills the worker, and returns the end of what it printed."""
        return _PROFILER_LOG.sub("", self._child.close().output)

    def __call__(self, order: str, fds: Sequence[int] = (), /, **arguments: Any) -> Any:
        self.start(order, fds, **arguments)
        return self.finish()

    def start(self, order: str, fds: Sequence[int] = (), /, **arguments: Any) -> None:
        self._talk(lambda left: self._child.channel.order((order, arguments), fds, left))

    def finish(self) -> Any:
        while True:
            match self._talk(self._child.channel.next_report):
                case {"result": result}:
                    return result
                case {"event": str(event)}:
                    self._handle(event)
                    self._talk(lambda left: self._child.channel.order(None, (), left))
                case report:
                    raise self._confession(report)

    def is_usable(self) -> bool:
        """Whether it has survived its last error, and its CUDA context has too."""
        try:
            self("synchronize")
        except (Failure, OSError, ValueError):
            return False
        return True

    def attach(self, name: str, region: Region) -> None:
        if self._attached.get(name) is not region:
            self("attach", region.fds, name=name, handle=region.handle)
            self._attached[name] = region

    def read(self, call: int, path: str, index: Index, like: torch.Tensor) -> torch.Tensor:
        """A slice of an output of the last order's calls. It lasts until the next is read."""
        if self._attached["window"].storage.is_cuda:
            torch.cuda.synchronize()  # Our kernels may still be reading the slice before.
        self("read", call=call, path=path, index=index)
        shape = [cut.stop - cut.start for cut in index]
        return window(self._attached["window"].storage, like.dtype, shape).to(like.device)

    def _handle(self, event: str) -> None:
        if event == "imported":
            self.imported = True
        elif event == "gpu" and self._caller.use == "none":
            self._caller.hold("checking")
        elif event == "building":
            self._activity, self._use_before_build = "building", self._caller.use
            self._caller.hold("none")
        elif event == "built":
            self._activity = "running"
            self._caller.hold(self._use_before_build)

    def _talk(self, exchange: Callable[[float], Any]) -> Any:
        """Only the time that we spend waiting for the worker counts against it."""
        started = time.monotonic()
        try:
            return exchange(self._left[self._activity])
        except TimeoutError:
            limit = self._limits[self._activity]
            if self._activity == "building":
                message = f"The build ran past {limit:g} s. Raise --build-timeout."
            else:
                message = f"The solution ran past {limit:g} s. If it is only slow, raise --timeout."
            raise Failure(Status.TIMEOUT, message) from None
        except GarbledError:
            raise garbled() from None
        except EOFError:
            raise self._death() from None
        finally:
            self._left[self._activity] -= time.monotonic() - started

    def _death(self) -> Failure:
        ending = self._child.close(grace=10)
        if ending.over_memory:
            message = "The solution took more host memory than a worker may. See --memory-limit."
            return Failure(Status.OUT_OF_MEMORY, message)
        if ending.machine_full:
            message = "This machine ran out of memory, and killed the solution within its limit."
            return Failure(Status.UNAVAILABLE, message)
        last = self.close().strip().rpartition("\n")[2]
        said = f" It last printed: {shorten(last, 300)}" if last else ""
        return Failure(Status.RUNTIME_ERROR, f"The solution's process {ending}.{said}")

    def _confession(self, report: dict[str, Any]) -> Failure:
        try:
            verdict = Verdict.from_json(report["failure"])
            if verdict.status in _CONFESSIONS:
                message = shorten(verdict.message, 1000)
                return Failure(verdict.status, message, verdict.diagnostics[:20])
        except (KeyError, TypeError, ValueError, AttributeError):
            pass
        return garbled()


def garbled() -> Failure:
    return Failure(Status.REJECTED, "The solution interferes with the judge's messages.")
