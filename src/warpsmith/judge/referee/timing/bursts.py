"""The host's time for a call, from bursts of calls on a machine that other work disturbs."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence

_QUIET = 1.15  # How far an undisturbed burst may be behind the second quickest.
_EVEN = 1.2  # How far an even burst's mean may be above its quickest call.
_COLD_START_US = 1000  # How much of a burst's first call may be put down to cold caches,
_COLD_START_CALLS = 50  # and how many later calls' worth, lest the first do all their work.
_SHARED_CORE = 3  # A busy neighbour slows a run of calls by less than this factor,
_LONE_CALL = 1.5  # and one call alone by less than this one.
_INTERRUPT_US = 50  # An interrupt adds less than this.


class Burst:
    """The times of two or more calls, less what cold caches may have cost the first."""

    def __init__(self, calls_us: Sequence[float]) -> None:
        first, *rest = calls_us
        later_us = statistics.fmean(rest)
        cold_us = min(_COLD_START_US, _COLD_START_CALLS * later_us)
        self.calls_us = [max(first - cold_us, min(first, later_us)), *rest]

    @property
    def mean_us(self) -> float:
        return statistics.fmean(self.calls_us)

    @property
    def quickest_us(self) -> float:
        """The mean of its quickest stretch of calls after the first, a quarter of it long."""
        calls, length = self.calls_us[1:], math.ceil(len(self.calls_us) / 4)
        return min(statistics.fmean(calls[i : i + length]) for i in range(len(calls) - length + 1))

    @property
    def is_even(self) -> bool:
        """Whether its calls take much the same time once the caches have warmed up."""
        calls = self.calls_us[len(self.calls_us) // 4 :]
        return statistics.fmean(calls) <= _EVEN * min(calls)

    def undisturbed_us(self, usual_us: float) -> Iterator[float]:
        """Its calls, with those that other work can have slowed at `usual_us`."""
        calls = self.calls_us
        for before, us, after in zip([math.inf, *calls], calls, [*calls[1:], 0], strict=False):
            slowed_us = min(_SHARED_CORE * usual_us, _LONE_CALL * max(before, after))
            yield us if us > slowed_us + _INTERRUPT_US else min(us, usual_us)


def per_call_us(bursts: Sequence[Burst]) -> float:
    """A call's time, from three or more bursts.

    Stalls that are the model's own recur, where the machine's do not. So those that two in three
    pairs of successive bursts have are a floor.
    """
    usual_us = _usual_us(bursts)
    means = [statistics.fmean(burst.undisturbed_us(usual_us)) for burst in bursts]
    pairs = sorted(map(statistics.fmean, itertools.pairwise([*means, means[0]])))
    return max(usual_us, pairs[(len(pairs) - 1) // 3])


def _usual_us(bursts: Sequence[Burst]) -> float:
    """Other work only ever adds to a time, so the quickest calls tell the most.

    But the other model may not have the luck of one burst, so a time must be reached twice. If no
    burst is even, it is the model whose calls differ, and all of them count.
    """
    if not any(burst.is_even for burst in bursts):
        means = sorted(burst.mean_us for burst in bursts)
        return means[max(1, len(means) // 4)]
    quickest = sorted(burst.quickest_us for burst in bursts)
    return statistics.median_high(us for us in quickest if us <= _QUIET * quickest[1])
