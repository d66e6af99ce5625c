"""The facts about a GPU that launch plans depend on."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_OLDEST_ARCH = 80
_PORTABLE_SHARED_BYTES = 99 * 1024  # What sm_86 and sm_89 allow, the least of all we support.

portable_forced = os.environ.get("WARPSMITH_PORTABLE", "0") not in ("", "0")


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
    import torch

    facts: Any = torch.cuda.get_device_properties(index)
    arch = 10 * facts.major + facts.minor
    if arch < _OLDEST_ARCH:
        raise RuntimeError(
            f"{facts.name} is sm_{arch}, and Warpsmith's kernels need sm_{_OLDEST_ARCH} or newer: "
            "use a newer GPU, or CPU tensors"
        )
    shared_bytes = facts.shared_memory_per_block_optin
    if portable_forced:
        shared_bytes = min(shared_bytes, _PORTABLE_SHARED_BYTES)
    hopper = arch >= 90 and not portable_forced
    return Gpu(arch, facts.multi_processor_count, shared_bytes, hopper)


@contextlib.contextmanager
def portable(forced: bool = True) -> Iterator[None]:
    """Plan as for a GPU before Hopper. It holds for every thread, and so for backward passes."""
    global portable_forced
    before, portable_forced = portable_forced, forced
    try:
        yield
    finally:
        portable_forced = before
