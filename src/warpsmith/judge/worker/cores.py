"""Finds a quiet core. One that shares its circuits with busy work takes up to twice as long."""

import itertools
import math
import os
from time import perf_counter_ns

_SURVEY_NS = 10_000_000
_PATIENCE_NS = 40_000_000
_QUIET = 1.2  # The clock alone moves a core's speed by less.


class CoreFinder:
    """On a shared host one core in five may be quiet, and only for some milliseconds."""

    def __init__(self) -> None:
        self._best_ns = math.inf

    def move(self) -> None:
        """Leaves this thread on a core about as fast as any has been, if one is found in time.

        Every move begins with a survey, since all cores can be busy throughout an earlier one.
        """
        allowed, start = os.sched_getaffinity(0), perf_counter_ns()
        try:
            for core in itertools.cycle(allowed):
                self._best_ns = min(self._best_ns, ns := _probe(core))
                quiet = ns <= _QUIET * self._best_ns
                if perf_counter_ns() - start > (_SURVEY_NS if quiet else _PATIENCE_NS):
                    break
        finally:
            os.sched_setaffinity(0, allowed)


def _probe(core: int) -> int:
    """The time of a little Python there, once the core has woken up."""
    os.sched_setaffinity(0, {core})
    times = []
    for _ in range(3):
        start = perf_counter_ns()
        for _ in range(5):
            sorted(map(str, range(200)))
        times.append(perf_counter_ns() - start)
    return max(times[1:])
