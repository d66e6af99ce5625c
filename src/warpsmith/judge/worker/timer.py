"""The worker's side of timing: one call or one burst at a time, as the referee orders."""

import bisect
import contextlib
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from time import perf_counter_ns
from typing import Any

import torch
from torch.autograd.profiler import profile

from warpsmith.judge.verdict import Kernel
from warpsmith.judge.worker.cores import CoreFinder
from warpsmith.measure.activity import (
    Activity,
    busy_us,
    gpu_activities,
    peak_memory,
    raw_events,
    span_us,
)
from warpsmith.measure.device import cuda_check
from warpsmith.measure.timing import CacheFlusher, synchronize

Call = Callable[[], Any]

# A kernel that starts right after other work on the GPU takes up to 5% longer, and unevenly so.
_SETTLE_NS = 5_000_000
# After the referee's work on a CPU its idle threads spin, on cores that the model's threads need.
_OPENMP_SPIN_NS = 30_000_000
_MARKER = "spin_kernel"  # What `torch.cuda._sleep` launches.
# Kernels that are not the solution's own though no ATen operator launched them: those in a CUDA
# graph, those of a library that it calls directly, and those that torch.compile wrote.
_NOT_OWN = re.compile(
    r"^Mem(cpy|set)|^memcpy\d|\bat::(native|cuda)::|at_cuda_detail::|pytorch_flash::|^fmha_cutlass"
    r"|cudnn|cublas|^nvjet_|_xmma_|cutlass::Kernel2?<cutlass_\d|^(void )?gemv\w*_kernel\w*<"
    r"|^(ampere|turing|volta|maxwell)_[a-z0-9_]*gemm|^triton_(poi|red|per|tem|for|spl)_fused"
)


class Timer:
    """Times calls from a cold L2 cache, up to the end of their work on every stream.

    The judge's own work on the GPU goes to a private stream. All else in a trace is the model's,
    even if it came after the call had returned.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._flush: CacheFlusher | None = None
        self._stream: torch.cuda.Stream | None = None
        self._profile: profile | None = None
        self._cores = CoreFinder()
        if device.type == "cuda":
            from cuda.bindings import driver

            synchronize(device)
            non_blocking = 1
            stream = cuda_check(driver.cuStreamCreate(non_blocking))
            self._stream = torch.cuda.ExternalStream(int(stream))

    @contextlib.contextmanager
    def off_the_record(self) -> Iterator[None]:
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            yield
        synchronize(self._device)

    def time(self, call: Call) -> tuple[Any, float, float]:
        """The result, and the µs until the call returns and until the GPU is idle."""
        self._cool_down()
        if self._profile is not None:
            _spin(_SETTLE_NS)
        start = perf_counter_ns()
        result = call()
        returned = perf_counter_ns()
        synchronize(self._device)
        return result, (returned - start) / 1e3, (perf_counter_ns() - start) / 1e3

    def burst(
        self, calls: Sequence[Call], after: Callable[[int, Any], None]
    ) -> tuple[list[Any], list[float]]:
        """Calls back to back, as a program does: the results, and each one's host µs."""
        results, host_us = [], []
        if self._stream is None:
            _spin(_OPENMP_SPIN_NS)
        self._cores.move()
        for number, call in enumerate(calls):
            start = perf_counter_ns()
            result = call()
            host_us.append((perf_counter_ns() - start) / 1e3)
            results.append(result)
            after(number, result)
        synchronize(self._device)
        return results, host_us

    def start_trace(self) -> None:
        self._cool_down()
        self._profile = profile(use_device="cuda", use_cpu=False, use_kineto=True)
        self._profile.__enter__()

    def stop_trace(self) -> dict[str, list[float]]:
        """For each call since `start_trace`: how long its work took, and how long that spanned."""
        assert self._profile is not None
        self._profile.__exit__(None, None, None)
        calls = _split_calls(gpu_activities(self._profile))
        self._profile = None
        return {"busy_us": list(map(busy_us, calls)), "span_us": list(map(span_us, calls))}

    def list_kernels(
        self, call: Call, extensions: Collection[str]
    ) -> tuple[Any, list[Kernel], int]:
        """The result of one call, what it launched, and the most bytes that it held."""
        if self._stream is None:
            return _list_host_kernels(call, extensions)
        self._cool_down()
        with profile(use_device="cuda", use_kineto=True) as recording:
            result, peak = peak_memory(call, self._device)
        events = raw_events(recording)
        aten = {e.correlation_id() for e in events if e.name().startswith("aten::")} - {0}
        launches = [
            (a.name, a.duration_us, a.operator not in aten and not _NOT_OWN.search(a.name))
            for a in gpu_activities(recording)
        ]
        return result, _tally(launches), peak

    def kernelbench(self, call: Call) -> list[float]:
        """KernelBench's timing: 100 calls between events on the current stream, in µs."""
        for _ in range(3):
            call()
            synchronize(self._device)
        if self._stream is None:
            return [self.time(call)[2] for _ in range(101)][1:]
        torch.cuda.empty_cache()
        samples = []
        for _ in range(101):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.empty(32 << 20, dtype=torch.int64, device=self._device).fill_(42)
            start.record()
            call()
            end.record()
            synchronize(self._device)
            samples.append(1e3 * start.elapsed_time(end))
        return samples[1:]

    def _cool_down(self) -> None:
        if self._stream is not None:
            with self.off_the_record():
                self._flush = self._flush or CacheFlusher(self._device)
                self._flush()
                torch.cuda._sleep(1)


def _spin(nanoseconds: int) -> None:
    """Unlike a sleep, this leaves the host's caches and clock as a busy caller would."""
    end = perf_counter_ns() + nanoseconds
    while perf_counter_ns() < end:
        pass


def _split_calls(activities: list[Activity]) -> list[list[Activity]]:
    """Each call follows a marker on the judge's stream, and the trace's first marker is one."""
    ours = next((a.stream for a in activities if _MARKER in a.name), None)
    starts = [a.start_us for a in activities if a.stream == ours and _MARKER in a.name]
    calls: list[list[Activity]] = [[] for _ in starts]
    for activity in activities:
        if activity.stream != ours and calls:
            calls[max(0, bisect.bisect(starts, activity.start_us) - 1)].append(activity)
    return calls


def _list_host_kernels(call: Call, extensions: Collection[str]) -> tuple[Any, list[Kernel], int]:
    """On a CPU the kernels are the outermost operators, and the functions of built extensions."""
    launches: list[tuple[str, float, bool]] = []
    starts: list[int] = []

    def watch(_: object, event: str, function: Any) -> None:
        if event[:2] == "c_" and str(function.__module__).rpartition(".")[2] in extensions:
            if event == "c_call":
                starts.append(perf_counter_ns())
            else:
                launches.append((function.__name__, (perf_counter_ns() - starts.pop()) / 1e3, True))

    with profile(use_kineto=True, profile_memory=True) as recording:
        sys.setprofile(watch if extensions else None)
        try:
            result = call()
        finally:
            sys.setprofile(None)
    held = peak = busy_until = 0
    for event in sorted(raw_events(recording), key=lambda e: (e.start_ns(), -e.duration_ns())):
        if event.name() == "[memory]":
            held += event.nbytes()
            peak = max(peak, held)
        elif "::" in event.name() and event.start_ns() >= busy_until:
            busy_until = event.start_ns() + event.duration_ns()
            own = bool(extensions) and not event.name().startswith("aten::")
            launches.append((event.name(), event.duration_ns() / 1e3, own))
    return result, _tally(launches), peak


def _tally(launches: list[tuple[str, float, bool]]) -> list[Kernel]:
    times: defaultdict[tuple[str, bool], list[float]] = defaultdict(list)
    for name, time_us, own in launches:
        times[name, own].append(time_us)
    kernels = [Kernel(name, len(us), round(sum(us), 3), own) for (name, own), us in times.items()]
    return sorted(kernels, key=lambda kernel: -kernel.time_us)
