"""Finds a quiet core. One that shares its circuits with busy work takes half as long again."""

import itertools
import os
from time import perf_counter_ns

_SURVEY = 16
_MOST_TRIES = 48
_QUIET = 1.08


class CoreFinder:
    def __init__(self) -> None:
        self._best_ns = 0

    def move(self) -> None:
        """Leaves this thread running on a core that is about as fast as any has been."""
        allowed = os.sched_getaffinity(0)
        cores = itertools.cycle(allowed)
        try:
            self._best_ns = self._best_ns or min(_probe(next(cores)) for _ in range(_SURVEY))
            for core in itertools.islice(cores, _MOST_TRIES):
                self._best_ns = min(self._best_ns, ns := _probe(core))
                if ns <= _QUIET * self._best_ns:
                    return
        finally:
            os.sched_setaffinity(0, allowed)


def _probe(core: int) -> int:
    """The time of a little Python there, once the core has woken up."""
    os.sched_setaffinity(0, {core})
    times = []
    for _ in range(3):
        start = perf_counter_ns()
        sorted(map(str, range(2000)))
        times.append(perf_counter_ns() - start)
    return max(times[1:])
