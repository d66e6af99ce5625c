"""The facts about a GPU that launch plans depend on."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_OLDEST_ARCH = 80
_PORTABLE_SHARED_BYTES = 99 * 1024  # What sm_86 and sm_89 allow, the least of all we support.

portable_forced = os.environ.get("WARPSMITH_PORTABLE", "0") not in ("", "0")
_warned: list[str] = []


@dataclass(frozen=True)
class Gpu:
    arch: int
    """The compute capability, as in `sm_90`."""
    sms: int
    shared_bytes: int
    """The most shared memory that one block may ask for."""
    hopper: bool
    """Whether plans may use what sm_90 added, such as thread-block clusters."""


def describe_gpu(index: int) -> Gpu:
    return _describe(index, portable_forced)


@functools.cache
def _describe(index: int, portable_forced: bool) -> Gpu:
    import torch

    facts: Any = torch.cuda.get_device_properties(index)
    arch = 10 * facts.major + facts.minor
    if arch < _OLDEST_ARCH:
        raise RuntimeError(f"Warpsmith's kernels can't run here: {_obstacle(index)}")
    shared_bytes = facts.shared_memory_per_block_optin
    if portable_forced:
        shared_bytes = min(shared_bytes, _PORTABLE_SHARED_BYTES)
    hopper = arch >= 90 and not portable_forced
    return Gpu(arch, facts.multi_processor_count, shared_bytes, hopper)


def runs_kernels(index: int) -> bool:
    """Whether the kernels can run on this GPU. The first time that they can't, it warns."""
    obstacle = _obstacle(index)
    if obstacle and not _warned:
        _warned.append(obstacle)
        warnings.warn(f"Warpsmith's operators run as plain PyTorch: {obstacle}.", stacklevel=2)
    return obstacle is None


# What torch.compiler.assume_constant_result does, without the second that Dynamo takes to import.
runs_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _obstacle(index: int) -> str | None:
    import torch

    if torch.version.hip:
        return "this PyTorch is built for ROCm, and the kernels need CUDA"
    if sys.platform != "linux":
        return "the kernels need Linux"
    if index >= torch.cuda.device_count():  # A fake tensor, traced for another machine.
        return None
    facts: Any = torch.cuda.get_device_properties(index)
    if (arch := 10 * facts.major + facts.minor) < _OLDEST_ARCH:
        return f"{facts.name} is sm_{arch}, and the kernels need sm_{_OLDEST_ARCH} or newer"
    return None


@contextlib.contextmanager
def portable(forced: bool = True) -> Iterator[None]:
    """Plan as for a GPU before Hopper. It holds for every thread, and so for backward passes."""
    global portable_forced
    before, portable_forced = portable_forced, forced
    try:
        yield
    finally:
        portable_forced = before
