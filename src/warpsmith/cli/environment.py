"""This machine's GPU and toolchain, and what is missing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import util

import torch

from warpsmith.common.diagnostics import ToolchainError
from warpsmith.compiler.toolchain.discovery import find_cxx, find_tool
from warpsmith.measure import device as devices
from warpsmith.measure.roofline import Roofline, measure_roofline
from warpsmith.runtime import cache_root, nvrtc


@dataclass(frozen=True)
class Tool:
    name: str
    needed_for: str
    found: str | None
    """Its place or version, or None if it is missing."""
    hint: str | None


@dataclass(frozen=True)
class Machine:
    """As `warpsmith gpu --json` prints it. `card` is the GPU, or `no_card` says why not."""

    device: str
    card: devices.GpuProperties | None
    no_card: str | None
    free_bytes: int | None
    ceilings: Roofline | None
    versions: dict[str, str | None]
    tools: list[Tool]
    cache: str


def describe_machine(device: str | None = None, *, roofline: bool = False) -> Machine:
    """With `roofline`, it also measures the GPU's roofline, if there is a GPU."""
    where = devices.choose_device(device)
    on_gpu = where.type == "cuda"
    no_card = "the CPU was chosen" if torch.cuda.is_available() else devices.why_no_gpu()
    return Machine(
        device=str(where),
        card=devices.describe_gpu(where) if on_gpu else None,
        no_card=None if on_gpu else no_card,
        free_bytes=torch.cuda.mem_get_info(where)[0] if on_gpu else None,
        ceilings=measure_roofline(where) if on_gpu and roofline else None,
        versions=devices.software_versions(),
        tools=[_look_for(*tool) for tool in _TOOLS],
        cache=str(cache_root()),
    )


def _look_for(name: str, needed_for: str, find: Callable[[], str]) -> Tool:
    try:
        return Tool(name, needed_for, find(), None)
    except ToolchainError as error:
        return Tool(name, needed_for, None, str(error))


def _find_nvrtc() -> str:
    try:
        return nvrtc.find_library()._name
    except nvrtc.KernelBuildError as error:
        raise ToolchainError(str(error).rpartition(": ")[2]) from None


def _find_in_toolkit(name: str) -> str:
    """For the programs that the `nvcc` extra does not bring."""
    try:
        return find_tool(name)
    except ToolchainError:
        raise ToolchainError(f"{name} comes with the CUDA toolkit") from None


def _find_triton() -> str:
    spec = util.find_spec("triton")
    if spec is None:
        raise ToolchainError("pip install triton")
    return str(spec.origin)


_TOOLS: tuple[tuple[str, str, Callable[[], str]], ...] = (
    ("NVRTC", "the operators", _find_nvrtc),
    ("nvcc", "load_inline solutions", partial(find_tool, "nvcc")),
    ("C++", "load_inline solutions", lambda: find_cxx()[1].partition("\n")[0]),
    ("cuobjdump", "disassembly", partial(find_tool, "cuobjdump")),
    ("nvdisasm", "disassembly", partial(find_tool, "nvdisasm")),
    ("ncu", "the counters of a profile", partial(_find_in_toolkit, "ncu")),
    ("sanitizer", "--also sanitizer", partial(_find_in_toolkit, "compute-sanitizer")),
    ("Triton", "Triton solutions, and torch.compile on a GPU", _find_triton),
)
