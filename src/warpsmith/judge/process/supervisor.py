"""The parent of one referee or worker: it enforces the limits, and leaves nothing behind.

It runs no code of a problem or a solution, so it is there to clean up whatever they do.
"""

import contextlib
import os
import resource
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn

import psutil

from warpsmith.judge.process import memory, sandbox
from warpsmith.judge.process.channel import Channel

Entry = Callable[[Channel, socket.socket], None]

OUTPUT_BYTES = 4000
_POLL_SECONDS = 0.05
_TRACKER_SECONDS = 5.0
_RESCAN_SECONDS = 1.0  # Finding the descendants reads all of /proc.


def guard(
    entry: Entry,
    memory_limit: float | None,
    control: socket.socket,
    channel: socket.socket,
    extra: socket.socket,
) -> None:
    """Runs `entry` in a child until it ends or `control` closes, then reports how it ended."""
    os.setsid()
    sandbox.adopt_orphans()
    scratch = tempfile.mkdtemp(prefix="warpsmith-job-")
    output, output_end = os.pipe()
    oom_kills = memory.oom_kills()
    pid = os.fork()
    if pid == 0:
        control.close()
        os.close(output)
        _run(entry, Channel(channel), extra, scratch, output_end)
    channel.close()
    os.close(output_end)
    watch = _Watch(pid, output, memory_limit or memory.total_memory() // 2)
    try:
        watch.until_end(control)
    finally:
        watch.kill_all()
        shutil.rmtree(scratch, ignore_errors=True)
    full = watch.code == -signal.SIGKILL and memory.oom_kills() > oom_kills
    with contextlib.suppress(EOFError):
        Channel(control).report(
            code=watch.code, over_memory=watch.over_memory, machine_full=full, output=watch.tail()
        )


def _run(entry: Entry, channel: Channel, extra: socket.socket, scratch: str, out: int) -> NoReturn:
    try:
        os.setsid()
        sandbox.die_with_parent()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # If the machine runs out of memory, this goes first.
            Path("/proc/self/oom_score_adj").write_text("1000")
        os.dup2(out, 1)
        os.dup2(out, 2)
        os.close(out)
        os.chdir(scratch)
        os.environ["TMPDIR"] = tempfile.tempdir = scratch
        sys.argv = ["warpsmith"]
        entry(channel, extra)
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


class _Watch:
    def __init__(self, pid: int, output: int, memory_limit: float) -> None:
        self.code: int | None = None
        self.over_memory = False
        self._pid = pid
        self._output = output
        self._output_open = True
        self._tail = b""
        self._memory_limit = memory_limit
        os.set_blocking(output, False)

    def until_end(self, control: socket.socket) -> None:
        family = [psutil.Process(self._pid)]
        next_look, next_scan = 0.0, time.monotonic() + _RESCAN_SECONDS
        while not self.over_memory:
            poller = select.poll()
            for fd in (control.fileno(), self._output)[: 1 + self._output_open]:
                poller.register(fd, select.POLLIN)
            ready = dict(poller.poll(1000 * _POLL_SECONDS))
            self._drain()
            if control.fileno() in ready or (self._reap(os.WNOHANG) and self.code is not None):
                return
            now = time.monotonic()
            if now > next_scan:
                family, next_scan = _descendants(), now + _RESCAN_SECONDS
            if now > next_look:
                self.over_memory = _memory(family, self._memory_limit) > self._memory_limit
                next_look = now + _POLL_SECONDS

    def kill_all(self) -> None:
        """An orphan becomes our child, so there is nobody left once we have no children."""
        self._let_trackers_finish()
        if self.code is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)
        while True:
            _kill(_descendants())
            if not self._reap(0):
                return

    def tail(self) -> str:
        self._drain()
        return self._tail.decode(errors="replace")

    def _let_trackers_finish(self) -> None:
        """Once its users are dead, `multiprocessing`'s tracker removes their files in /dev/shm."""
        deadline = time.monotonic() + _TRACKER_SECONDS
        while time.monotonic() < deadline:
            family = _descendants()
            if not (trackers := set(filter(_is_tracker, family))):
                return
            _kill(set(family) - trackers)
            time.sleep(_POLL_SECONDS)

    def _reap(self, flags: int) -> bool:
        """Collects one dead child. False if there are no children."""
        try:
            pid, status = os.waitpid(-1, flags)
        except ChildProcessError:
            return False
        if pid == self._pid:
            self.code = os.waitstatus_to_exitcode(status)
        return True

    def _drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._output, 1 << 20)
            self._output_open = bool(data)
            self._tail = (self._tail + data)[-OUTPUT_BYTES:]


def _descendants() -> list[psutil.Process]:
    return list(psutil.Process().children(recursive=True))


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _is_tracker(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return any("resource_tracker import main" in word for word in process.cmdline())
    return False


def _memory(family: list[psutil.Process], limit: float) -> int:
    """Resident bytes. Counting shared pages once is slow, so it is done only past the limit."""
    resident = proportional = 0
    for process in family:
        with contextlib.suppress(psutil.Error):
            resident += process.memory_info().rss
    if resident <= limit or len(family) == 1:
        return resident
    for process in family:
        with contextlib.suppress(psutil.Error):
            proportional += process.memory_full_info().pss
    return proportional
