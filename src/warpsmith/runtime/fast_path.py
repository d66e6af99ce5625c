"""Repeats a call whose tensors look like an earlier call's, with hardly any Python.

A small kernel is done long before Python has checked its arguments, looked up its plan and
allocated its outputs. A fast path borrows what torch.compile's own code uses for that: one C++ test
of all tensors' types, layouts and dispatch state, and an allocation that skips the dispatcher. Both
are private to PyTorch, so where they are missing, every call simply takes the long way.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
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
    """The latest call of one function for each shape of its first tensor, each `options`, and
    each way in which its tensors lie between 16-byte boundaries."""

    def __init__(self) -> None:
        self._known: dict[Hashable, dict[Hashable, _FastPath]] = {}

    def replay(self, tensors: tuple[Tensor, ...], options: object = None) -> list[Tensor] | None:
        """The outputs, or None if the call is not like a recorded one. Any arguments will do."""
        if torch.compiler.is_compiling():
            return None
        try:
            alike = self._known[tensors[0].shape, options, gpu.portable_forced]
        except (KeyError, AttributeError, TypeError, RuntimeError):  # Or no tensor, shape or hash.
            return None
        for fast_path in alike.values():
            if outputs := fast_path.replay(tensors):
                return outputs
        return None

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
        if sorted(expected) == sorted(set(used)):
            if len(self._known) >= _MOST_FAST_PATHS:
                self._known.clear()
            with contextlib.suppress(TypeError):  # Such as a list among the options.
                key = (tensors[0].shape, options, gpu.portable_forced)
                alike = self._known.get(key, {})  # Other threads may be going through it.
                new = _FastPath(loaded, fields, tensors, outputs)
                self._known[key] = alike | {tuple(new.misalignments): new}
        return result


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
        self.misalignments = [0, *(tensor.data_ptr() % VECTOR_BYTES for tensor in tensors)]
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
        if [pointer % VECTOR_BYTES for pointer in pointers] != self.misalignments:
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
