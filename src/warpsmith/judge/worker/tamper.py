"""Notices a solution that replaces the clocks, the profiler or the worker's own code."""

import sys
import time
from collections.abc import Iterator

import torch

from warpsmith.judge.verdict import Failure, Status

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "clock_gettime")
_OURS = ("warpsmith.judge.", "warpsmith.measure.")


class Seal:
    """Remembers the functions that timing depends on."""

    def __init__(self) -> None:
        self._functions = [(owner, name, vars(owner).get(name)) for owner, name in _guarded()]

    def inspect(self) -> None:
        for owner, name, function in self._functions:
            if vars(owner).get(name) is not function:
                where = f"{getattr(owner, '__name__', owner)}.{name}"
                message = f"The solution replaces {where}. It must leave the judge's tools alone."
                raise Failure(Status.REJECTED, message)


def _guarded() -> Iterator[tuple[object, str]]:
    for clock in _CLOCKS:
        yield from ((time, clock), (time, f"{clock}_ns"))
    yield from ((torch.cuda, name) for name in ("synchronize", "Event", "_sleep"))
    yield from ((torch.cuda.Event, name) for name in ("record", "synchronize", "elapsed_time"))
    yield torch._C, "_cuda_synchronize"
    profiler = torch.autograd.profiler
    yield from ((profiler, name) for name in ("profile", "_enable_profiler", "_disable_profiler"))
    yield from _callables(profiler.profile)
    for name, module in list(sys.modules.items()):
        if name.startswith(_OURS):
            yield from _callables(module)
            for value in vars(module).values():
                if isinstance(value, type) and value.__module__ == name:
                    yield from _callables(value)


def _callables(owner: object) -> Iterator[tuple[object, str]]:
    return ((owner, name) for name, value in vars(owner).items() if callable(value))
