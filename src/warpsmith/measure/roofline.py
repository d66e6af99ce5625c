"""The most that a GPU can do, measured with the timer that times everything else."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from warpsmith.measure.device import nominal_fma_rate
from warpsmith.measure.timing import time_device


@dataclass(frozen=True)
class Roofline:
    """Memory bandwidth in GB/s, and matrix-product rates in TFLOP/s.

    `fma_tflops` alone is not measured: it is the float32 lanes times the clock, which a kernel can
    come closer to than a float32 matrix product does.
    """

    copy_gbps: float
    fma_tflops: float
    fp32_tflops: float
    tf32_tflops: float
    fp16_tflops: float
    bf16_tflops: float


def measure_roofline(device: torch.device) -> Roofline:
    """Measures the roofline of a CUDA device, in about a second."""
    first_copy = copy_bandwidth(device)  # Now and then it is a seventh too slow, so there are two.
    return Roofline(
        fma_tflops=nominal_fma_rate(device),
        fp32_tflops=matmul_rate(device, torch.float32),
        tf32_tflops=matmul_rate(device, torch.float32, tf32=True),
        fp16_tflops=matmul_rate(device, torch.float16),
        bf16_tflops=matmul_rate(device, torch.bfloat16),
        copy_gbps=max(first_copy, copy_bandwidth(device)),
    )


def copy_bandwidth(device: torch.device) -> float:
    """GB/s of a large copy within the device, counting the bytes read and the bytes written."""
    size = 1 << 26
    if device.type == "cuda":
        size = min(1 << 31, torch.cuda.mem_get_info(device)[0] // 4)
    source = torch.randn(size // 4, device=device)
    target = torch.empty_like(source)
    timing = time_device(lambda: target.copy_(source), device, min_repeats=10)
    return 2 * source.nbytes / timing.median_us / 1e3


def matmul_rate(device: torch.device, dtype: torch.dtype, *, tf32: bool = False) -> float:
    """TFLOP/s of a large square matrix product on random data (zeros would run faster)."""
    n = 8192 if device.type == "cuda" else 512
    a, b = torch.randn(2, n, n, device=device, dtype=dtype)
    with float32_products("high" if tf32 else "highest"):
        timing = time_device(lambda: a @ b.T, device, budget_s=0.03)
    return 2 * n**3 / timing.median_us / 1e6


@contextmanager
def float32_products(precision: str) -> Iterator[None]:
    """Sets `torch.set_float32_matmul_precision` for the length of a block."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
