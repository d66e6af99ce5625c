"""A GPU's limits, asked of a child process so that the caller holds no CUDA context."""

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from warpsmith.judge.api import Judge
from warpsmith.judge.gpu_lock import Lease, Use
from warpsmith.judge.job import Options
from warpsmith.judge.profile.launch import Launch


@dataclass(frozen=True, kw_only=True)
class Specs:
    name: str
    arch: str
    multiprocessors: int
    memory_bytes: int
    l2_bytes: int
    driver: str | None
    peak_gbps: float
    """The memory's nominal bandwidth: its clock times its width."""
    shared_bytes_per_block: int
    shared_bytes_per_sm: int
    registers_per_sm: int
    threads_per_sm: int
    blocks_per_sm: int

    def occupancy(self, launch: Launch) -> float:
        """The most of an SM's warp slots that the launch can fill, by its size and resources."""
        threads = 32 * math.ceil(launch.threads / 32)
        registers = 8 * math.ceil(launch.registers / 8) * threads
        resident = min(
            self.blocks_per_sm,
            self.threads_per_sm // threads,
            self.registers_per_sm // max(registers, 1),
            self.shared_bytes_per_sm // (launch.shared_bytes + 1024),  # The driver takes 1 KiB.
            math.ceil(launch.blocks / self.multiprocessors),
        )
        return max(resident, 1) * threads / self.threads_per_sm


def find_specs(judge: Judge, options: Options) -> Specs | str:
    """The options' GPU, or why there is none. Raises `TaskError`."""
    found = judge.run_task(f"{__name__}:_specs", options.device, options, options.build_timeout)
    return found if isinstance(found, str) else Specs(**found)


def find_roofline(judge: Judge, options: Options) -> dict[str, float]:
    """The fields of `measure.Roofline`, measured with no job on the GPU. Raises `TaskError`."""
    return dict(judge.run_task(f"{__name__}:_roofline", None, options, options.build_timeout))


def find_empty_kernel_us(judge: Judge, options: Options) -> float | None:
    """How long the profiler sees a kernel run that does nothing. Raises `TaskError`."""
    seconds = options.build_timeout
    return judge.run_task(f"{__name__}:_empty_kernel_us", None, options, seconds) or None


@contextlib.contextmanager
def holding(use: Use) -> Iterator[None]:
    """Takes this process's GPU as a job would."""
    import torch

    lease = Lease(alone=False)
    try:
        lease.change(str(torch.cuda.get_device_properties(0).uuid), use, lambda: None)
        yield
    finally:
        lease.end()


def _specs(device: str | None) -> dict[str, Any] | str:
    import torch

    from warpsmith.measure.device import describe_gpu, gpu_attribute, nominal_bandwidth, why_no_gpu

    if not torch.cuda.is_available():
        return "the CPU was chosen" if device == "cpu" else why_no_gpu()
    gpu = torch.device("cuda", 0)
    return dataclasses.asdict(describe_gpu(gpu)) | {
        "peak_gbps": nominal_bandwidth(gpu),
        "shared_bytes_per_block": gpu_attribute(gpu, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        "shared_bytes_per_sm": gpu_attribute(gpu, "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        "registers_per_sm": gpu_attribute(gpu, "MAX_REGISTERS_PER_MULTIPROCESSOR"),
        "threads_per_sm": gpu_attribute(gpu, "MAX_THREADS_PER_MULTIPROCESSOR"),
        "blocks_per_sm": gpu_attribute(gpu, "MAX_BLOCKS_PER_MULTIPROCESSOR"),
    }


def _roofline(_: None) -> dict[str, float]:
    import torch

    from warpsmith.measure.roofline import measure_roofline

    with holding("timing"):
        return dataclasses.asdict(measure_roofline(torch.device("cuda", 0)))


def _empty_kernel_us(_: None) -> float:
    import torch

    from warpsmith.measure.activity import trace

    with holding("timing"):
        launches = trace(lambda: [torch.cuda._sleep(0) for _ in range(20)], torch.device("cuda", 0))
    return statistics.median([launch.duration_us for launch in launches] or [0.0])
