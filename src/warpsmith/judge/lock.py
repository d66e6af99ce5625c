"""Shares a card between checks, and gives it to a timed job alone, across processes and users."""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

_POLL_SECONDS = 0.01


class CardLock:
    """A readers-writer lock on `flock`, which the kernel releases if its holder dies.

    Everyone enters through a gate and holds it while waiting, so a stream of checks can't starve
    a timed job.
    """

    def __init__(self) -> None:
        self._held = contextlib.ExitStack()

    def acquire(self, card: str, *, alone: bool, waiting: Callable[[], None]) -> None:
        """Gives up any hold first. Calls `waiting` often meanwhile, which may raise to stop."""
        self.release()
        with contextlib.ExitStack() as gate:
            _lock(gate, f"{card}.gate", fcntl.LOCK_EX, waiting)
            _lock(self._held, f"{card}.lock", fcntl.LOCK_EX if alone else fcntl.LOCK_SH, waiting)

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
