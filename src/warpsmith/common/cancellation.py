"""Stops a call from another thread, with the processes that it started."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextvars import ContextVar, copy_context
from typing import TypeVar

T = TypeVar("T")

_current: ContextVar["Cancellation | None"] = ContextVar("cancellation", default=None)


class Cancellation:
    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._cancelled = False
        self._kills: list[Callable[[], None]] = []

    def run(self, call: Callable[[], T]) -> T:
        """Raises `CancelledError` if `cancel` comes while the call has work left."""
        context = copy_context()
        context.run(_current.set, self)
        return context.run(call)

    def cancel(self) -> None:
        with self._mutex:
            self._cancelled = True
            for kill in self._kills:
                kill()


def raise_if_cancelled() -> None:
    if (cancellation := _current.get()) and cancellation._cancelled:
        raise CancelledError("the call was cancelled")


@contextlib.contextmanager
def on_cancel(kill: Callable[[], None]) -> Iterator[None]:
    """`kill` must end the block soon. What the block makes of its dead process is then ignored."""
    cancellation = _current.get() or Cancellation()
    with cancellation._mutex:
        raise_if_cancelled()
        cancellation._kills.append(kill)
    try:
        yield
    finally:
        with cancellation._mutex:
            cancellation._kills.remove(kill)
        raise_if_cancelled()
