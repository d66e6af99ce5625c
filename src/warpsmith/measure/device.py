"""Choosing a device, and the facts that belong beside a figure measured on it."""

import platform
import re
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import torch

from warpsmith import __version__

# For one multiprocessor and cycle, in 16 bits. Those of other architectures do 1,024.
_TENSOR_CORE_FLOPS = {(8, 0): 2048, (9, 0): 4096, (10, 0): 8192, (10, 3): 8192}


class DeviceError(ValueError):
    """The name is not a device's."""


class DeviceUnavailableError(DeviceError):
    """This machine has no such device."""


@dataclass(frozen=True)
class GpuProperties:
    name: str
    arch: str
    multiprocessors: int
    memory_bytes: int
    l2_bytes: int
    driver: str | None


def choose_device(name: str | None = None) -> torch.device:
    """The device called `cpu`, `cuda` or `cuda:N`. With no name, a GPU if there is one."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    if match is None:
        raise DeviceError(f"{name!r} is not a device: use cpu, cuda or cuda:N")
    if not torch.cuda.is_available():
        raise DeviceUnavailableError(f"{why_no_gpu()}: use --device cpu")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise DeviceUnavailableError(f"there is no {name}: the last GPU here is cuda:{count - 1}")
    return torch.device("cuda", index)


def why_no_gpu() -> str:
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} is built without CUDA"
    return "PyTorch sees no NVIDIA GPU"


def describe_gpu(device: torch.device) -> GpuProperties:
    properties = torch.cuda.get_device_properties(device)
    return GpuProperties(
        name=properties.name,
        arch=f"sm_{properties.major}{properties.minor}",
        multiprocessors=properties.multi_processor_count,
        memory_bytes=properties.total_memory,
        l2_bytes=properties.L2_cache_size,
        driver=driver_version(),
    )


def cuda_check(result: tuple[Any, ...]) -> Any:
    """The value of a `cuda.bindings` call."""
    status, *values = result
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise torch.OutOfMemoryError("CUDA out of memory")
    if status.name != "CUDA_SUCCESS":
        raise OSError(f"the CUDA driver gave {status.name}")
    return values[0]


def gpu_attribute(device: torch.device, name: str) -> int:
    """The driver's `CU_DEVICE_ATTRIBUTE_<name>`."""
    from cuda.bindings import driver

    torch.cuda.init()
    key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(cuda_check(driver.cuDeviceGetAttribute(key, device.index or 0)))


def nominal_bandwidth(device: torch.device) -> float:
    """GB/s by the memory's clock and width, which no kernel reaches."""
    clock_khz = gpu_attribute(device, "MEMORY_CLOCK_RATE")
    return 2 * clock_khz * gpu_attribute(device, "GLOBAL_MEMORY_BUS_WIDTH") / 8e6


def nominal_fma_rate(device: torch.device) -> float:
    """TFLOP/s with every float32 lane doing one fused multiply-add in every cycle."""
    gpu = torch.cuda.get_device_properties(device)
    lanes = 64 if (gpu.major, gpu.minor) <= (8, 0) else 128
    return float(2 * lanes * gpu.multi_processor_count * gpu_attribute(device, "CLOCK_RATE") / 1e9)


def nominal_matrix_rate(device: torch.device, element_size: int) -> float:
    """TFLOP/s of the tensor cores on dense matrices. With elements of 4 bytes that is TF32."""
    gpu = torch.cuda.get_device_properties(device)
    per_cycle = _TENSOR_CORE_FLOPS.get((gpu.major, gpu.minor), 1024) * 2 / element_size
    return float(per_cycle * gpu.multi_processor_count * gpu_attribute(device, "CLOCK_RATE") / 1e9)


def driver_version() -> str | None:
    """The NVIDIA driver's version, or None where there is no driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None


def software_versions() -> dict[str, str | None]:
    """The versions that a measurement depends on; None for what is not installed."""
    cuda_12 = (torch.version.cuda or "").startswith("12.")
    return {
        "warpsmith": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "nvrtc": _installed_version("nvidia-cuda-nvrtc" + "-cu12" * cuda_12),
        "triton": _installed_version("triton"),
    }


def _installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
