"""Repeats a call whose tensors look like an earlier call's, with hardly any Python.

A small kernel is done long before Python has checked its arguments, looked up its plan and
allocated its outputs. A fast path borrows what torch.compile's own code uses for that: one C++ test
of all tensors' types, layouts and dispatch state, and an allocation that skips the dispatcher. Both
are private to PyTorch, so where they are missing, every call simply takes the long way.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from warpsmith.runtime import gpu
from warpsmith.runtime.loaded_plan import LoadedPlan, calls_seen, pointer_layout
from warpsmith.runtime.plan import VECTOR_BYTES

T = TypeVar("T", bound=Tensor | tuple[Tensor, ...])

_MOST_FAST_PATHS = 256

_native: Any = torch._C
_TensorGuards: Any = getattr(_native._dynamo.guards, "TensorGuards", None)
_empty_strided: Any = getattr(_native._dynamo.guards, "_empty_strided_cuda", None)


class FastPaths:
    """The latest call of one function for each shape of its first tensor and each `options`."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _FastPath] = {}

    def replay(self, tensors: tuple[Tensor, ...], options: object = None) -> list[Tensor] | None:
        """The outputs, or None if the call is not like a recorded one. Any arguments will do."""
        if torch.compiler.is_compiling():
            return None
        try:
            fast_path = self._known.get((tensors[0].shape, options, gpu.portable_forced))
        except (AttributeError, TypeError, RuntimeError):  # No tensor, no shape or no hash.
            return None
        return None if fast_path is None else fast_path.replay(tensors)

    def record(self, tensors: tuple[Tensor, ...], options: object, run: Callable[[], T]) -> T:
        """Calls `run`, and keeps a fast path if all it did was to run one plan on `tensors` and
        on the outputs that it returns, in any order. Empty outputs need not be among them."""
        calls: list[Any] = []
        token = calls_seen.set(calls)
        try:
            result = run()
        finally:
            calls_seen.reset(token)
        if len(calls) != 1 or not (_TensorGuards and _empty_strided):
            return result
        ((loaded, fields),) = calls
        outputs = (result,) if isinstance(result, Tensor) else result
        used = [id(field) for field in fields if field is not None]
        expected = [id(tensor) for tensor in (*tensors, *filter(Tensor.numel, outputs))]
        once_each = sorted(expected) == sorted(set(used))
        if once_each and not _misaligned(map(Tensor.data_ptr, tensors)):
            if len(self._known) >= _MOST_FAST_PATHS:
                self._known.clear()
            with contextlib.suppress(TypeError):  # Such as a list among the options.
                key = (tensors[0].shape, options, gpu.portable_forced)
                self._known[key] = _FastPath(loaded, fields, tensors, outputs)
        return result


def _misaligned(pointers: Iterable[int]) -> int:
    return functools.reduce(operator.or_, pointers) % VECTOR_BYTES


class _FastPath:
    def __init__(
        self,
        loaded: LoadedPlan[Any],
        fields: Sequence[Tensor | None],
        tensors: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        guards = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._look_alike = guards.check
        self._would_record = any(tensor.requires_grad for tensor in tensors)
        self._index = loaded.device.index
        self._outputs = [(tuple(out.shape), out.stride(), out.dtype) for out in outputs]
        self._workspace_bytes = loaded.plan.workspace_bytes
        places = {id(tensor): place for place, tensor in enumerate((*tensors, *outputs), 1)}
        self._arrange = operator.itemgetter(0, *(places[id(f)] for f in fields if f is not None))
        self._layout = pointer_layout((True, *(field is not None for field in fields)))
        self._launch = loaded.launch

    def replay(self, tensors: tuple[Tensor, ...]) -> list[Tensor] | None:
        if (
            not self._look_alike(*tensors)
            or (self._would_record and torch.is_grad_enabled())
            or forward_ad._current_level >= 0
            or _native._cuda_getDevice() != self._index
        ):
            return None
        pointers = [0, *map(Tensor.data_ptr, tensors)]
        if _misaligned(pointers):
            return None
        outputs = list(itertools.starmap(_empty_strided, self._outputs))
        pointers += map(Tensor.data_ptr, outputs)
        stream = _native._cuda_getCurrentRawStream(self._index)
        if self._workspace_bytes:
            pointers[0] = _native._cuda_cudaCachingAllocator_raw_alloc(
                self._workspace_bytes, stream
            )
        try:
            self._launch(self._layout, self._arrange(pointers), stream)
        finally:
            if self._workspace_bytes:  # It is next used by later work on the same stream.
                _native._cuda_cudaCachingAllocator_raw_delete(pointers[0])
        return outputs
