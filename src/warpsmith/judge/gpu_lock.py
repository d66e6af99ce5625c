"""Shares a GPU between checks, and gives it to a timed job alone, across processes and users."""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

_POLL_SECONDS = 0.01

Use = Literal["none", "checking", "timing"]


class Lease:
    """One job's claims on a GPU: on its memory from first to last, and on its time by turns."""

    def __init__(self, alone: bool) -> None:
        """With `alone`, no other job has memory on the GPU meanwhile."""
        self._alone = alone
        self._memory: ReadersWriterLock | None = None
        self._time = ReadersWriterLock()

    def change(self, gpu: str, use: Use, waiting: Callable[[], None]) -> None:
        """Calls `waiting` often while it waits, which may raise to stop."""
        self._time.release()
        if use == "none":
            return
        if self._memory is None:
            self._memory = ReadersWriterLock()
            self._memory.acquire(f"{gpu}-memory", self._alone, waiting)
        self._time.acquire(f"{gpu}-time", use == "timing", waiting)

    def end(self) -> None:
        self._time.release()
        if self._memory is not None:
            self._memory.release()


class ReadersWriterLock:
    """Made of `flock`s, which the kernel releases if their holder dies.

    Writers go first: they all hold a gate, which a reader must find free. So a batch falls into
    rounds, with many checks side by side and then their timings one by one.
    """

    def __init__(self) -> None:
        self._held = contextlib.ExitStack()

    def acquire(self, name: str, alone: bool, waiting: Callable[[], None]) -> None:
        if alone:
            _lock(self._held, f"{name}.gate", fcntl.LOCK_SH, waiting)
            _lock(self._held, f"{name}.lock", fcntl.LOCK_EX, waiting)
            return
        with contextlib.ExitStack() as gate:
            _lock(gate, f"{name}.gate", fcntl.LOCK_EX, waiting)
            _lock(self._held, f"{name}.lock", fcntl.LOCK_SH, waiting)

    def release(self) -> None:
        self._held.close()


def _lock(stack: contextlib.ExitStack, name: str, mode: int, waiting: Callable[[], None]) -> None:
    fd = _open(_folder() / f"warpsmith-{name}")
    stack.callback(os.close, fd)
    stack.callback(fcntl.flock, fd, fcntl.LOCK_UN)  # A fork of ours may share the descriptor.
    while True:
        try:
            return fcntl.flock(fd, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            waiting()
            time.sleep(_POLL_SECONDS)


def _folder() -> Path:
    """The same for every user of the machine, whatever their TMPDIR."""
    if chosen := os.environ.get("WARPSMITH_LOCK_DIR"):
        Path(chosen).mkdir(parents=True, exist_ok=True)
        return Path(chosen)
    return Path("/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir())


def _open(path: Path) -> int:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    os.fchmod(fd, 0o444)
    return fd
