"""The referee's side of timing: how many calls, and which times can't be true."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from warpsmith.common.diagnostics import shorten
from warpsmith.judge.referee.proxies import garbled
from warpsmith.judge.referee.reference import Traits
from warpsmith.judge.referee.timing.bursts import Burst, per_call_us
from warpsmith.judge.referee.timing.calls import TimedCalls
from warpsmith.judge.referee.timing.limit import least_time_us
from warpsmith.judge.referee.trials import Report
from warpsmith.judge.verdict import Failure, Kernel, Measurement, Status
from warpsmith.measure.timing import Timing

_WARM_UP_CALLS = 2
_BURST_CALLS = 16
_ENOUGH_BURSTS = 8  # Each call is checked, and a batch's other jobs wait meanwhile.
_BURST_US = 20_000
_BURST_BYTES = {"cuda": 1 << 30, "cpu": 1 << 26}
_SLOW_CALL_US = {"cuda": 500_000, "cpu": 50_000}  # Bursts of longer calls would take too long.
_TRACE_US = 500_000  # Long calls hardly differ on the GPU, and a long trace is slow to read.
_WAKING_US = 30  # What the wait for an idle GPU costs by itself.
_WARMING_US = 30  # What the early calls of a burst can add to its mean.
_SLACK_US = 2000.0  # Less can't be told from the noise of the messages around a call.


@dataclasses.dataclass(frozen=True)
class HostTimes:
    wall: Timing
    """Single calls from cold caches, until the GPU is idle."""
    warm: Timing
    """The host's time for each burst's median call."""
    warm_us: float
    overhead_us: float
    calls: int
    burst_mean_us: float | None = None


def warm_up(calls: TimedCalls) -> None:
    _repeat(calls.warm, least=1, enough=_WARM_UP_CALLS, most=_WARM_UP_CALLS)


def time_host(calls: TimedCalls, *, patient: bool) -> HostTimes:
    """This must come first, since the profiler slows every launch once it has been attached."""
    on_gpu = calls.device.type == "cuda"
    counts = (10, 30, 50) if patient else (3, 3, 8) if on_gpu else (5, 9, 15)
    reports = _repeat(calls.single, *counts)
    wall = _times([report.get("wall_us") for report in reports])
    cold = Timing(tuple(_times(report.get("host_us")).median_us for report in reports))
    trips = (report["round_trip_us"] for report in reports)
    overhead = min(trip - us for trip, us in zip(trips, wall.samples_us, strict=True))

    room = _BURST_BYTES[calls.device.type] // max(calls.bytes, 1)
    gpu_binds = on_gpu and wall.median_us > 2 * cold.median_us + _WAKING_US
    if gpu_binds or not room or cold.median_us > _SLOW_CALL_US[calls.device.type]:
        return HostTimes(wall, cold, cold.median_us, overhead, len(reports))
    size = max(2, min(_BURST_CALLS, room, int(_BURST_US / max(cold.median_us, 1))))
    reports = _repeat(lambda: calls.burst(size), 3, _ENOUGH_BURSTS, 12)
    samples = [_times(report.get("host_us")).samples_us for report in reports]
    if any(len(each) != size for each in samples):
        raise garbled()
    bursts = list(map(Burst, samples))
    # No cache explains a larger gain over single calls.
    warm_us = max(per_call_us(bursts), min(cold.samples_us) / 2 - _SLACK_US)
    warm = Timing(tuple(map(statistics.median, samples)))
    mean_us = round(statistics.fmean(burst.mean_us for burst in bursts), 3)
    return HostTimes(wall, warm, warm_us, overhead, size * len(bursts), mean_us)


def measure(calls: TimedCalls, host: HostTimes) -> Measurement:
    measurement = _measurement(host.warm_us, host.warm, host.wall, host.overhead_us, host.calls)
    if calls.device.type == "cuda":
        most = max(3, min(50, int(_TRACE_US / max(host.wall.median_us, 1))))
        calls.worker("start_trace")
        traced = _times([report.get("wall_us") for report in _repeat(calls.single, 5, 9, most)])
        trace, busy = calls.worker("stop_trace"), host.wall
        if not isinstance(trace, dict):
            raise garbled()
        if trace.get("busy_us"):  # It is empty where the profiler may not run.
            busy = _times(trace["busy_us"])
            _reject_late_work(_times(trace.get("span_us")), traced)
        gpu_us = min(busy.median_us, host.wall.median_us)
        if gpu_us >= host.warm_us:
            measurement = _measurement(
                gpu_us, busy, host.wall, host.overhead_us, len(busy.samples_us)
            )
        measurement = dataclasses.replace(
            measurement, host_time_us=round(host.warm_us, 3), gpu_time_us=round(gpu_us, 3)
        )
    return _with_kernels(dataclasses.replace(measurement, burst_mean_us=host.burst_mean_us), calls)


def measure_as_kernelbench(calls: TimedCalls) -> Measurement:
    """The mean of 100 calls on the same inputs."""
    wall = _times([report.get("wall_us") for report in _repeat(calls.single, 3, 5, 20)])
    events = _times(calls.worker("time_as_kernelbench", layout=calls.layout))
    mean_us = statistics.fmean(events.samples_us)
    return _with_kernels(_measurement(mean_us, events, wall, 0.0, len(events.samples_us)), calls)


def _measurement(
    us: float, times: Timing, wall: Timing, overhead: float, calls: int
) -> Measurement:
    return Measurement(
        time_us=round(us, 3),
        spread=round(times.spread, 4),
        wall_time_us=round(wall.median_us, 3),
        wall_spread=round(wall.spread, 4),
        calls=calls,
        peak_memory_bytes=0,
        kernels=(),
        overhead_us=round(overhead, 3),
    )


def _with_kernels(measurement: Measurement, calls: TimedCalls) -> Measurement:
    kernels, peak = read_kernels(calls.single("list_kernels"))
    return dataclasses.replace(measurement, kernels=kernels, peak_memory_bytes=peak)


def read_kernels(report: Report) -> tuple[tuple[Kernel, ...], int]:
    """The kernels of one call, and its peak memory."""
    try:
        kernels = tuple(
            Kernel(
                shorten(str(k["name"]), 300), int(k["launches"]), _us(k["time_us"]), bool(k["own"])
            )
            for k in report["kernels"][:200]
        )
        return kernels, int(report["peak"])
    except (KeyError, TypeError, ValueError, OverflowError):
        raise garbled() from None


def by_our_clock(solution: Measurement, eager: Measurement) -> Measurement | None:
    """The times as the referee saw them, if even the quickest call took far longer than reported.

    The reference's worker shows what the messages around a call cost.
    """
    unexplained = solution.overhead_us - eager.overhead_us
    if unexplained < max(_SLACK_US, 2 * eager.overhead_us, 0.25 * solution.wall_time_us):
        return None
    wall_us = round(solution.wall_time_us + unexplained, 3)
    host_us = solution.host_time_us and wall_us
    return dataclasses.replace(
        solution, time_us=wall_us, wall_time_us=wall_us, host_time_us=host_us
    )


def left_out(whose: str, measurement: Measurement) -> str | None:
    """A note if the time leaves out more than a busy core explains. The cause can't be told."""
    mean_us = measurement.burst_mean_us
    if mean_us is None or mean_us <= 2 * measurement.time_us + _WARMING_US:
        return None
    return (
        f"The {whose}'s calls took {mean_us:,.1f} µs on average, since a few were very slow. Its "
        "time leaves those out as the machine's doing. If it does extra work now and then, the "
        "average is its true cost."
    )


def check_floor(
    solution: Measurement, eager: Measurement, traits: Traits, device: torch.device
) -> str | None:
    """Rejects a time too short to write the output, and warns of one too short to read the inputs.

    A floor that the reference itself goes under says nothing: it does not touch all those bytes.
    """
    ours, theirs = (
        m.time_us if m.gpu_time_us is None else m.gpu_time_us for m in (solution, eager)
    )
    write_us = least_time_us(traits.output_bytes, device)
    if ours < write_us <= theirs:
        message = (
            f"{ours:.3g} µs is too short to write {_size(traits.output_bytes)} of "
            f"output, which takes at least {write_us:.3g} µs here. Every call must do its work."
        )
        raise Failure(Status.REJECTED, message)
    read_us = least_time_us(traits.input_bytes, device, cached=False)
    if ours < read_us <= theirs:
        return (
            f"{ours:.3g} µs is too short to read {_size(traits.input_bytes)} of "
            f"inputs, which takes at least {read_us:.3g} µs here. Make sure that none is skipped."
        )
    return None


def _repeat(step: Callable[[], Report], least: int, enough: int, most: int) -> list[Report]:
    """Up to `most` calls: `least` come what may, `enough` within 5 s, and the rest in 0.3 s."""
    reports: list[Report] = []
    started = time.monotonic()
    while len(reports) < most:
        allowed = math.inf if len(reports) < least else 5.0 if len(reports) < enough else 0.3
        if time.monotonic() - started > allowed:
            break
        reports.append(step())
    return reports


def _reject_late_work(spans: Timing, wall: Timing) -> None:
    if spans.median_us > 1.2 * wall.median_us + 50:
        message = (
            f"The solution's work on the GPU spans {spans.median_us:.0f} µs of a call that took "
            f"{wall.median_us:.0f} µs: it launches some outside forward, hidden from the timer."
        )
        raise Failure(Status.REJECTED, message)


def _times(samples: Any) -> Timing:
    if not isinstance(samples, list) or not samples:
        raise garbled()
    return Timing(tuple(map(_us, samples)))


def _us(value: Any) -> float:
    if not isinstance(value, int | float) or not 0 <= value < 1e15:
        raise garbled()
    return float(value)


def _size(size: int) -> str:
    return f"{size / 2**20:.3g} MiB" if size >= 2**20 else f"{size:,} bytes"
