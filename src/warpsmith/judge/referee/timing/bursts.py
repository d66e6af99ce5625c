"""The host's time for a call, from bursts of calls on a machine that other work disturbs."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from warpsmith.judge.verdict import Measurement

_QUIET = 1.1  # How far an undisturbed burst may be behind the quickest.
_COLD_START_US = 1000  # How much of a burst's first call may be put down to cold caches.
_SHARED_CORE = 3  # A busy neighbour slows a call by less than this factor,
_INTERRUPT_US = 50  # and an interrupt adds less than this.
_CLOCK_RANGE = 1.1


class Burst(NamedTuple):
    calls_us: Sequence[float]
    probe_us: float
    """The time of a fixed piece of Python on the same core, just before."""

    @property
    def warm_us(self) -> list[float]:
        """The calls, less what cold caches may have cost the first."""
        first, *rest = self.calls_us
        return [max(first - _COLD_START_US, min(self.calls_us)), *rest]

    @property
    def quickest_us(self) -> float:
        """The mean of its quickest stretch of calls, a quarter of the burst long."""
        calls, length = self.warm_us, max(2, len(self.calls_us) // 4)
        return min(statistics.fmean(calls[i : i + length]) for i in range(len(calls) - length + 1))

    def with_stalls_us(self, usual_us: float) -> float:
        """Its mean, if the calls that other work can have slowed had taken `usual_us`."""
        stall_us = _SHARED_CORE * usual_us + _INTERRUPT_US
        return statistics.fmean(us if us > stall_us else min(us, usual_us) for us in self.warm_us)


def per_call(bursts: Sequence[Burst]) -> tuple[float, float]:
    """A call's µs and the probe's, from the quiet bursts: other work only ever adds to a time.

    That would hide a call that is slow now and then. Its stalls recur, where the machine's do not,
    so the two successive bursts with the fewest are a floor.
    """
    quickest_us = min(burst.quickest_us for burst in bursts)
    quiet = [burst for burst in bursts if burst.quickest_us <= _QUIET * quickest_us]
    usual_us = statistics.median(burst.quickest_us for burst in quiet)
    pairs = itertools.pairwise(burst.with_stalls_us(usual_us) for burst in bursts)
    floor_us = min(map(statistics.fmean, pairs))
    return max(usual_us, floor_us), statistics.median(burst.probe_us for burst in quiet)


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
