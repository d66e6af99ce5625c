"""Timers: a call's time on the device, and its time as a Python loop sees it."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch

Call = Callable[[], object]

_SPIN_CYCLES_PER_US = 2000  # At least a microsecond on any GPU that clocks under 2 GHz.
_MIN_HEAD_START_US = 200.0
_MAX_HEAD_START_US = 20_000.0
_BATCH_SECONDS = 0.005


@dataclass(frozen=True)
class Timing:
    """The samples of one measurement, in microseconds."""

    samples_us: tuple[float, ...]

    @property
    def median_us(self) -> float:
        return statistics.median(self.samples_us)

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        if len(self.samples_us) < 2 or self.median_us == 0:
            return 0.0
        low, _, high = statistics.quantiles(self.samples_us, n=4, method="inclusive")
        return (high - low) / self.median_us


def synchronize(device: torch.device) -> None:
    """Waits for the work on every stream of `device`."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class CacheFlusher:
    """Empties a GPU's L2 cache by reading a buffer four times its size.

    Writing the buffer would fill the cache with dirty lines, and the next kernel would pay for
    writing them back.
    """

    def __init__(self, device: torch.device) -> None:
        cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        self._buffer = torch.zeros(cache_bytes, dtype=torch.float32, device=device)

    def __call__(self) -> None:
        self._buffer.sum()


def time_device(
    call: Call,
    device: torch.device,
    *,
    setup: Call = lambda: None,
    budget_s: float = 0.1,
    min_repeats: int = 3,
    max_repeats: int = 30,
) -> Timing:
    """Times the work that `call` puts on the current stream, starting from a cold L2 cache.

    The GPU spins while the host queues the call, so the time holds no launch gaps, unless the
    call itself waits for the GPU. One warm-up call comes first. Calls are then repeated until
    `budget_s` is spent, within the two bounds. On a CPU this is the wall time of single calls.
    `setup` runs before each call, untimed.
    """
    setup()
    call()
    synchronize(device)
    timer = _EventTimer(device) if device.type == "cuda" else _time_on_host
    samples: list[float] = []
    deadline = time.perf_counter() + budget_s
    while len(samples) < min_repeats or (
        len(samples) < max_repeats and time.perf_counter() < deadline
    ):
        samples.append(timer(setup, call))
    return Timing(tuple(samples))


def time_loop(call: Call, device: torch.device, *, batches: int = 15) -> Timing:
    """Wall time for each call in a Python loop. A sample is the mean of one finished batch."""

    def batch_us(calls: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize(device)
        return (time.perf_counter() - start) * 1e6 / calls

    batch_us(3)
    calls = max(1, round(_BATCH_SECONDS * 1e6 / batch_us(10)))
    return Timing(tuple(batch_us(calls) for _ in range(batches)))


def time_steps(calls: Iterable[Call], device: torch.device) -> Timing:
    """Wall time of each call, from an idle GPU to an idle GPU. None is repeated or warmed up."""

    def finish(call: Call) -> None:
        call()
        synchronize(device)

    idle = partial(synchronize, device)
    return Timing(tuple(_time_on_host(idle, partial(finish, call)) for call in calls))


def _time_on_host(setup: Call, call: Call) -> float:
    setup()
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


class _EventTimer:
    """Times single calls between CUDA events, and learns what head start the host needs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._flush = CacheFlusher(device)
        self._head_start_us = _MIN_HEAD_START_US

    def __call__(self, setup: Call, call: Call) -> float:
        with torch.cuda.device(self._device):
            while True:
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                setup()
                torch.cuda._sleep(int(self._head_start_us * _SPIN_CYCLES_PER_US))
                queue_start = time.perf_counter()
                self._flush()
                start.record()
                call()
                end.record()
                host_was_late = start.query()
                queue_us = (time.perf_counter() - queue_start) * 1e6
                end.synchronize()
                if not host_was_late or self._head_start_us >= _MAX_HEAD_START_US:
                    return float(start.elapsed_time(end)) * 1e3
                needed_us = 2 * max(queue_us, self._head_start_us)
                self._head_start_us = min(needed_us, _MAX_HEAD_START_US)
