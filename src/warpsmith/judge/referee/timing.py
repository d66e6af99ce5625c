"""The referee's side of timing: how many calls, and which times can't be true."""

import dataclasses
import math
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from warpsmith.common.diagnostics import shorten
from warpsmith.judge.referee.proxies import WorkerProxy, garbled
from warpsmith.judge.referee.reference import Reference
from warpsmith.judge.verdict import Failure, Kernel, Measurement, Status
from warpsmith.measure.device import gpu_attribute, nominal_bandwidth
from warpsmith.measure.timing import Timing

Step = Callable[[str], dict[str, Any]]
"""Makes one call in the given mode, and returns the worker's report of it."""

_WARM_UP_CALLS = 2
_L2_SPEEDUP = 4  # No GPU's L2 cache is more than this many times as fast as its memory.
_HOST_BYTES_PER_US_AND_CORE = 200_000


def warm_up(step: Step) -> None:
    _repeat(step, least=1, enough=_WARM_UP_CALLS, most=_WARM_UP_CALLS)


def measure(worker: WorkerProxy, step: Step, device: torch.device) -> Measurement:
    """Wall times come first, since the profiler slows every launch once it has been attached."""
    on_gpu = device.type == "cuda"
    reports = _repeat(step, 3, 5, 30) if on_gpu else _repeat(step, 5, 15, 50)
    wall = spans = _times([report.get("wall_us") for report in reports])
    trips = (report["round_trip_us"] for report in reports)
    overhead = min(trip - us for trip, us in zip(trips, wall.samples_us, strict=True))
    if on_gpu:
        worker("start_trace")
        traced = _times([report.get("wall_us") for report in _repeat(step, 5, 11, 100)])
        if samples := worker("stop_trace"):  # None where the profiler may not run.
            spans = _times(samples)
            _reject_late_work(spans, traced)
    # The profiler widens the gaps between launches, but no span is longer than its call.
    return _measurement(step, min(spans.median_us, wall.median_us), spans, wall, overhead)


def measure_as_kernelbench(worker: WorkerProxy, step: Step, layout: Any) -> Measurement:
    """The mean of 100 calls on the same inputs."""
    wall = _times([report.get("wall_us") for report in _repeat(step, 3, 5, 20)])
    events = _times(worker("time_as_kernelbench", layout=layout))
    return _measurement(step, statistics.fmean(events.samples_us), events, wall, 0.0)


def _measurement(
    step: Step, us: float, times: Timing, wall: Timing, overhead: float
) -> Measurement:
    kernels, peak = list_kernels(step)
    return Measurement(
        time_us=round(us, 3),
        spread=round(times.spread, 4),
        wall_time_us=round(wall.median_us, 3),
        wall_spread=round(wall.spread, 4),
        calls=len(times.samples_us),
        peak_memory_bytes=peak,
        kernels=kernels,
        overhead_us=round(overhead, 3),
    )


def list_kernels(step: Step) -> tuple[tuple[Kernel, ...], int]:
    """The kernels of one call, and its peak memory."""
    report = step("list_kernels")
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
    if unexplained < max(2000.0, 2 * eager.overhead_us, 0.25 * solution.wall_time_us):
        return None
    wall_us = round(solution.wall_time_us + unexplained, 3)
    return dataclasses.replace(solution, time_us=wall_us, wall_time_us=wall_us)


def check_floor(
    solution: Measurement, eager: Measurement, reference: Reference, device: torch.device
) -> str | None:
    """Rejects a time too short to write the output, and warns of one too short to read the inputs.

    A floor that the reference itself goes under says nothing: it does not touch all those bytes.
    """
    write_us = least_time_us(reference.output_bytes, device)
    if solution.time_us < write_us <= eager.time_us:
        message = (
            f"{solution.time_us:.3g} µs is too short to write {_size(reference.output_bytes)} of "
            f"output, which takes at least {write_us:.3g} µs here. Every call must do its work."
        )
        raise Failure(Status.REJECTED, message)
    read_us = least_time_us(reference.input_bytes, device, cached=False)
    if solution.time_us < read_us <= eager.time_us:
        return (
            f"{solution.time_us:.3g} µs is too short to read {_size(reference.input_bytes)} of "
            f"inputs, which takes at least {read_us:.3g} µs here. Make sure that none is skipped."
        )
    return None


def least_time_us(size: int, device: torch.device, *, cached: bool = True) -> float:
    """By the hardware's nominal peak, which no kernel reaches. Writes may end in the L2 cache."""
    if device.type == "cpu":
        return size / (_HOST_BYTES_PER_US_AND_CORE * len(os.sched_getaffinity(0)))
    bytes_per_us = 1e3 * nominal_bandwidth(device)
    through_memory = size - gpu_attribute(device, "L2_CACHE_SIZE") if cached else size
    return max(through_memory, size / _L2_SPEEDUP) / bytes_per_us if bytes_per_us else 0.0


def _repeat(step: Step, least: int, enough: int, most: int) -> list[dict[str, Any]]:
    """`least` calls come what may, `enough` within 5 s, and `most` within 0.3 s."""
    reports: list[dict[str, Any]] = []
    started = time.monotonic()
    while len(reports) < most:
        allowed = math.inf if len(reports) < least else 5.0 if len(reports) < enough else 0.3
        if time.monotonic() - started > allowed:
            break
        reports.append(step("time"))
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
