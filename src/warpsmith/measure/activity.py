"""What a call does on the GPU: its kernels on every stream, and the memory that it takes."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

T = TypeVar("T")


@dataclass(frozen=True)
class Activity:
    """One kernel, copy or memset."""

    name: str
    stream: int
    start_us: float
    duration_us: float

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us


def trace(call: Callable[[], object], device: torch.device) -> list[Activity]:
    """Runs `call` once and lists its work on the GPU in order of start, whatever the stream.

    The profiler stays attached to the process and makes later launches a little slower, so take
    wall times first.
    """
    torch.cuda.synchronize(device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*Profiler clears events")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            call()
            torch.cuda.synchronize(device)
    activities = [
        Activity(
            event.name,
            event.device_resource_id,
            event.time_range.start,
            event.time_range.elapsed_us(),
        )
        for event in profile.events() or ()
        if event.device_type.name == "CUDA" and not event.is_user_annotation
    ]
    return sorted(activities, key=lambda activity: activity.start_us)


def span_us(activities: Sequence[Activity]) -> float:
    """From the start of the first activity to the end of the last; 0 if there is none."""
    if not activities:
        return 0.0
    return max(a.end_us for a in activities) - min(a.start_us for a in activities)


def peak_memory(call: Callable[[], T], device: torch.device) -> tuple[T, int]:
    """Runs `call` once. Returns its result, and the most bytes that PyTorch held for it at once."""
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    result = call()
    torch.cuda.synchronize(device)
    return result, torch.cuda.max_memory_allocated(device) - before
