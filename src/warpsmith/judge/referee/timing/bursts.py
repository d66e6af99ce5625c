"""The host's time for a call, from bursts of calls on a machine that other work disturbs."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from warpsmith.judge.verdict import Measurement

_QUIET = 1.1  # How far an undisturbed burst may be behind the quickest.
_EVEN = 1.2  # How far an even burst's mean may be above its quickest call.
_COLD_START_US = 1000  # How much of a burst's first call may be put down to cold caches.
_SHARED_CORE = 3  # A busy neighbour slows a call by less than this factor,
_INTERRUPT_US = 50  # and an interrupt adds less than this.
_CLOCK_RANGE = 1.1  # The most that a probe may change a time, since a solution can slow its own.


class Burst(NamedTuple):
    calls_us: Sequence[float]
    probe_us: float
    """The time of a fixed piece of Python on a quiet core, as a rule its own and just before."""

    @property
    def warm_us(self) -> list[float]:
        """The calls, less what cold caches may have cost the first."""
        first, *rest = self.calls_us
        return [max(first - _COLD_START_US, min(first, statistics.fmean(rest))), *rest]

    @property
    def quickest_us(self) -> float:
        """The mean of its quickest stretch of calls after the first, a quarter of it long."""
        calls, length = self.calls_us[1:], math.ceil(len(self.calls_us) / 4)
        return min(statistics.fmean(calls[i : i + length]) for i in range(len(calls) - length + 1))

    @property
    def is_even(self) -> bool:
        """Whether its calls take much the same time once the caches have warmed up."""
        calls = self.warm_us[len(self.calls_us) // 4 :]
        return statistics.fmean(calls) <= _EVEN * min(calls)

    def with_stalls_us(self, usual_us: float) -> float:
        """Its mean, if the calls that other work can have slowed had taken `usual_us`."""
        stall_us = _SHARED_CORE * usual_us + _INTERRUPT_US
        return statistics.fmean(us if us > stall_us else min(us, usual_us) for us in self.warm_us)


def per_call(bursts: Sequence[Burst]) -> tuple[float, float]:
    """A call's µs and the probe's.

    Stalls that are the model's own recur, where the machine's do not, so the two successive
    bursts with the fewest are a floor.
    """
    usual_us, probe_us = _usual(bursts)
    pairs = itertools.pairwise(burst.with_stalls_us(usual_us) for burst in bursts)
    return max(usual_us, min(map(statistics.fmean, pairs))), probe_us


def _usual(bursts: Sequence[Burst]) -> tuple[float, float]:
    """Other work only ever adds to a time, so the quickest calls tell the most.

    But a busy core slows a whole burst as often as a part of one. If no burst is even, it is the
    model whose calls differ, and all of them count.
    """
    if any(burst.is_even for burst in bursts):
        quickest_us = min(burst.quickest_us for burst in bursts)
        bursts = [burst for burst in bursts if burst.quickest_us <= _QUIET * quickest_us]
        usual_us = statistics.median(burst.quickest_us for burst in bursts)
    else:
        usual_us = sorted(statistics.fmean(burst.warm_us) for burst in bursts)[len(bursts) // 4]
    return usual_us, statistics.median(burst.probe_us for burst in bursts)


def at_clock_of(reference: Measurement, model: Measurement) -> Measurement:
    """The model's times if the processor had run as fast as it did for the reference.

    Its clock follows the load on the whole host. Time that may have gone in waiting for the GPU
    does not, so only the rest is scaled.
    """
    host_us, gpu_us = model.host_time_us, model.gpu_time_us or 0
    if not (reference.probe_us and model.probe_us and host_us and host_us > gpu_us):
        return model
    scale = min(max(reference.probe_us / model.probe_us, 1 / _CLOCK_RANGE), _CLOCK_RANGE)
    host_us = round(gpu_us + scale * (host_us - gpu_us), 3)
    return dataclasses.replace(model, time_us=host_us, host_time_us=host_us)
