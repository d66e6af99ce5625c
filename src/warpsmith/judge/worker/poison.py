"""Makes new memory start as NaN, so that an element which a kernel skips can't be right by luck.

Filling the free memory before a call is not enough. An allocator hands out again what the call has
just freed, and a temporary may have left the right answer there. So each allocation is filled.
"""

import contextlib
import ctypes
import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch._C._dynamo import eval_frame

from warpsmith.judge.model.ipc import NAN_BYTE
from warpsmith.judge.worker.guards import Guards

_M_PERTURB = -6
_FILL_WITH_NAN = 0x100  # glibc fills new blocks with the low byte's complement.
_OPT_IN = "TESTING_ONLY_GenericMode"  # A dispatch key that PyTorch itself never sets.
_OPT_IN_KEY = torch._C._dispatch_key_parse(_OPT_IN)

mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)


@contextlib.contextmanager
def poisoned_memory(device: torch.device, sizes: list[int], guards: Guards) -> Iterator[None]:
    """`sizes` are those of the expected outputs, in bytes."""
    if device.type == "cuda":
        # Code from torch.compile goes past the operators, but may get these blocks for its outputs.
        blocks = [torch.full((n,), NAN_BYTE, dtype=torch.uint8, device=device) for n in sizes]
        torch.cuda.synchronize(device)
        del blocks
        with poisoned_operators("CUDA", guards):
            yield
        return
    # Threads of a parallel loop allocate while an extension that waits for them holds the GIL. So
    # only this thread may enter our operators, and malloc fills the memory of the others.
    mallopt(_M_PERTURB, _FILL_WITH_NAN)
    try:
        with (
            poisoned_operators(_opt_in_key(), guards),
            torch._C._IncludeDispatchKeyGuard(_OPT_IN_KEY),
        ):
            yield
    finally:
        mallopt(_M_PERTURB, 0)


@contextlib.contextmanager
def poisoned_operators(key: str, guards: Guards | None = None) -> Iterator[None]:
    """Wraps the kernels behind `empty_like`, `new_empty` and their kin, for Python and C++ alike.

    A dispatch mode or PyTorch's deterministic mode would do that too, but under either a model
    runs other code than it does when it is timed.
    """
    wrappers = {"empty.memory_format": _allocate, "empty_strided": _allocate, "resize_": _resize}
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # Of replacing a kernel.
            for name, wrapper in wrappers.items():
                _hide_from_compile(wrapper)
                bound = functools.partial(wrapper, _kernel(name, key), guards or Guards(()))
                library.impl(name, bound, key, with_keyset=True)
        yield


@functools.cache
def _opt_in_key() -> str:
    """A dispatch key that changes nothing, but for the operators that are given a kernel."""
    _libraries.append(torch.library.Library("_", "IMPL"))
    _libraries[-1].fallback(torch.library.fallthrough_kernel, _OPT_IN)
    return _OPT_IN


_libraries: list[torch.library.Library] = []


def _kernel(name: str, key: str) -> Any:
    """What the operator does without us, as a function of the dispatch keys and its arguments."""
    if key != _OPT_IN:
        return torch.library.get_kernel(f"aten::{name}", key).call_boxed
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    return lambda keys, *args, **kwargs: operator.redispatch(
        keys.remove(_OPT_IN_KEY), *args, **kwargs
    )


def _hide_from_compile(function: Any) -> None:
    """As `torch.compiler.disable` does, without the seconds that its import takes."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def _allocate(kernel: Any, guards: Guards, keys: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    tensor: torch.Tensor = kernel(keys, *args, **kwargs)
    if _can_fill(tensor):
        guards.surround(tensor)
        _fill(tensor, 0)
    return tensor


def _resize(kernel: Any, guards: Guards, keys: Any, tensor: Any, shape: Any, **kwargs: Any) -> Any:
    if not _can_fill(tensor):
        return kernel(keys, tensor, shape, **kwargs)
    guards.release(tensor, math.prod(shape))
    kept = tensor.untyped_storage().nbytes()
    _fill(kernel(keys, tensor, shape, **kwargs), kept)
    return tensor


def _can_fill(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or tensor.is_meta or not torch._C._has_storage(tensor):
        return False
    # A graph would replay the fill in the timed calls.
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _fill(tensor: torch.Tensor, start: int) -> None:
    storage = tensor.untyped_storage()
    if storage.nbytes() > start:
        storage[start:].fill_(NAN_BYTE)
        if tensor.is_cuda:  # The solution may write to it on another stream.
            torch.cuda.current_stream().synchronize()
