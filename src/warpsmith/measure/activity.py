"""What a call does on the GPU: its kernels on every stream, and the memory that it takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.autograd.profiler import profile

T = TypeVar("T")


@dataclass(frozen=True)
class Activity:
    """One kernel, copy or memset."""

    name: str
    stream: int
    start_us: float
    duration_us: float
    operator: int = 0
    """The correlation id of the PyTorch operator that launched it, if one did."""

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us


def trace(call: Callable[[], object], device: torch.device) -> list[Activity]:
    """Runs `call` once and lists its work on the GPU in order of start, whatever the stream.

    The profiler stays attached to the process and makes later launches a little slower, so take
    wall times first.
    """
    torch.cuda.synchronize(device)
    with profile(use_device="cuda", use_cpu=False, use_kineto=True) as recording:
        call()
        torch.cuda.synchronize(device)
    return gpu_activities(recording)


def raw_events(recording: profile) -> list[Any]:
    """Building PyTorch's tree of the events would take seconds for a large model."""
    return list(recording.kineto_results.events())  # type: ignore[union-attr]


def gpu_activities(recording: profile) -> list[Activity]:
    """A finished recording's work on the GPU, in order of start."""
    events = raw_events(recording)
    events = [e for e in events if e.device_type().name == "CUDA" and not e.is_user_annotation()]
    events.sort(key=lambda event: event.start_ns())
    origin = events[0].start_ns() if events else 0  # A float can't hold the epoch in nanoseconds.
    return [
        Activity(
            event.name(),
            event.device_resource_id(),
            (event.start_ns() - origin) / 1e3,
            event.duration_ns() / 1e3,
            event.linked_correlation_id(),
        )
        for event in events
    ]


def span_us(activities: Sequence[Activity]) -> float:
    """From the start of the first activity to the end of the last; 0 if there is none."""
    if not activities:
        return 0.0
    return max(a.end_us for a in activities) - min(a.start_us for a in activities)


def busy_us(activities: Sequence[Activity]) -> float:
    """The span less the gaps, which a host that runs ahead would close. Takes them in order.

    The host can't run ahead of a copy that it waits for, so the gap after such a copy counts.
    """
    total, until, host_waits = 0.0, float("-inf"), False
    for activity in activities:
        start = until if host_waits else max(until, activity.start_us)
        total += max(0.0, activity.end_us - start)
        until, host_waits = max(until, activity.end_us), "Memcpy DtoH" in activity.name
    return total


def peak_memory(call: Callable[[], T], device: torch.device) -> tuple[T, int]:
    """Runs `call` once. Returns its result, and the most bytes that PyTorch held for it at once."""
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    result = call()
    torch.cuda.synchronize(device)
    return result, torch.cuda.max_memory_allocated(device) - before
