"""Makes new memory start as NaN, so that an element which a kernel skips can't be right by luck.

Filling the free memory before a call is not enough. An allocator hands out again what the call has
just freed, and a temporary may have left the right answer there. So each allocation is filled.
"""

import contextlib
import ctypes
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch._C._dynamo import eval_frame

_NAN_BYTE = 0xFF  # NaN in every float dtype, and -1 in the signed integers.
_M_PERTURB = -6
_FILL_WITH_NAN = 0x100  # glibc fills new blocks with the low byte's complement.

mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)


@contextlib.contextmanager
def poisoned_memory(device: torch.device, sizes: list[int]) -> Iterator[None]:
    """`sizes` are those of the expected outputs, in bytes."""
    if device.type == "cuda":
        # Code from torch.compile goes past the operators, but may get these blocks for its outputs.
        blocks = [torch.full((n,), _NAN_BYTE, dtype=torch.uint8, device=device) for n in sizes]
        torch.cuda.synchronize(device)
        del blocks
        with poisoned_operators("CUDA"):
            yield
        return
    # The operators won't do here: threads of a parallel loop allocate while an extension that
    # waits for them holds the GIL.
    mallopt(_M_PERTURB, _FILL_WITH_NAN)
    try:
        yield
    finally:
        mallopt(_M_PERTURB, 0)


@contextlib.contextmanager
def poisoned_operators(backend: str) -> Iterator[None]:
    """Wraps the kernels behind `empty_like`, `new_empty` and their kin, for Python and C++ alike.

    A dispatch mode or PyTorch's deterministic mode would do that too, but under either a model
    runs other code than it does when it is timed.
    """
    wrappers = {"empty.memory_format": _allocate, "empty_strided": _allocate, "resize_": _resize}
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # Of replacing a kernel.
            for name, wrapper in wrappers.items():
                _hide_from_compile(wrapper)
                kernel = torch.library.get_kernel(f"aten::{name}", backend)
                library.impl(name, functools.partial(wrapper, kernel), backend, with_keyset=True)
        yield


def _hide_from_compile(function: Any) -> None:
    """As `torch.compiler.disable` does, without the seconds that its import takes."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def _allocate(kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    return _fill(kernel.call_boxed(keys, *args, **kwargs), 0)


def _resize(kernel: Any, keys: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    kept = tensor.untyped_storage().nbytes()
    return _fill(kernel.call_boxed(keys, tensor, *args, **kwargs), kept)


def _fill(tensor: torch.Tensor, start: int) -> torch.Tensor:
    storage = tensor.untyped_storage()
    # A graph would replay the fill in the timed calls.
    if storage.nbytes() <= start or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return tensor
    storage[start:].fill_(_NAN_BYTE)
    if tensor.is_cuda:  # The solution may write to it on another stream.
        torch.cuda.current_stream().synchronize()
    return tensor
