"""Repeats a call whose tensors look like an earlier call's, with hardly any Python.

A small kernel is done long before Python has checked its arguments, looked up its plan and
allocated its outputs. A fast path borrows what torch.compile's own code uses for that: one C++ test
of all tensors' types, layouts and dispatch state, and an allocation that skips the dispatcher. Both
are private to PyTorch, so where they are missing, every call simply takes the long way.
"""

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

T = TypeVar("T", bound=Tensor | Sequence[Tensor])
Attach = Callable[[tuple[Tensor, ...], list[Tensor]], list[Tensor]]
"""Given a call's tensors and its outputs, puts the outputs into the autograd graph."""

_MOST_KINDS = 1024
_MOST_ALIKE = 16  # Every misalignment of 16-bit rows, with and without gradients.

_native: Any = torch._C
_TensorGuards: Any = getattr(_native._dynamo.guards, "TensorGuards", None)
_empty_strided: Any = getattr(_native._dynamo.guards, "_empty_strided_cuda", None)
_data_ptr = Tensor.data_ptr


class FastPaths:
    """The latest calls of one function, for each shape of its first tensor and each `options`."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[_FastPath, ...]] = {}

    def replay(self, tensors: tuple[Tensor, ...], options: object = None) -> list[Tensor] | None:
        """The outputs, or None if the call is not like a recorded one. Any arguments will do."""
        if torch.compiler.is_compiling():
            return None
        try:
            alike = self._known.get((tensors[0].shape, options, gpu.portable_forced), ())
        except (AttributeError, TypeError, RuntimeError):  # No tensor, no shape or no hash.
            return None
        for fast_path in alike:
            if outputs := fast_path.replay(tensors):
                return outputs
        return None

    def record(self, tensors: tuple[Tensor, ...], options: object, run: Callable[[], T]) -> T:
        """Calls `run`, and keeps a fast path if all it did was one of these:

        - It ran one plan on `tensors` and on the outputs that it returns, in any order. Empty
          outputs need not be among them. It may have called `attached` last.
        - It passed `tensors` to a function that has a fast path, and returned the first of that
          function's outputs. A replay then gives all of them.

        Nothing is kept on a shape's first call, since in many programs it is also the last.
        """
        key = (tensors[0].shape, options, gpu.portable_forced)
        try:
            alike = self._known.get(key)
        except TypeError:  # Such as a list among the options.
            return run()
        if alike is None or not (_TensorGuards and _empty_strided):
            if len(self._known) >= _MOST_KINDS:
                self._known.clear()
            self._known[key] = ()
            return run()
        calls: list[Any] = []
        token = calls_seen.set(calls)
        try:
            result = run()
        finally:
            calls_seen.reset(token)
        outputs: list[Any] = [result] if isinstance(result, Tensor) else list(result)
        if new := _fast_path_of(calls, tensors, outputs):
            self._known[key] = (new, *alike[: _MOST_ALIKE - 1])
            calls = [(new, (*tensors, *outputs))]
        if (outer := calls_seen.get()) is not None:
            outer += calls
        return result


def attached(attach: Attach, tensors: tuple[Tensor, ...], outputs: list[Tensor]) -> list[Tensor]:
    """Calls `attach`, as a fast path that is being recorded will too."""
    if (calls := calls_seen.get()) is not None:
        calls.append((attach, (*tensors, *outputs)))
    return attach(tensors, outputs)


def _fast_path_of(
    calls: list[Any], tensors: tuple[Tensor, ...], outputs: list[Tensor]
) -> "_FastPath | None":
    ours = _ids(*tensors, *outputs)
    match calls:
        case [(_FastPath() as inner, its)]:
            return inner if _ids(*its)[: len(ours)] == ours else None
        case [(LoadedPlan() as loaded, fields)]:
            attach = None
        case [(LoadedPlan() as loaded, fields), (attach, its)] if _ids(*its) == ours:
            if isinstance(attach, LoadedPlan | _FastPath):
                return None
        case _:
            return None
    if sorted(_ids(*tensors, *filter(Tensor.numel, outputs))) != sorted(set(_ids(*fields))):
        return None
    return _FastPath(loaded, fields, tensors, outputs, attach)


def _ids(*tensors: Tensor | None) -> list[int]:
    return [id(tensor) for tensor in tensors if tensor is not None]


class _FastPath:
    def __init__(
        self,
        loaded: LoadedPlan[Any],
        fields: Sequence[Tensor | None],
        tensors: Sequence[Tensor],
        outputs: Sequence[Tensor],
        attach: Attach | None,
    ) -> None:
        guards = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._look_alike = guards.check
        self._attach = attach
        requires_grad = any(tensor.requires_grad for tensor in tensors)
        self._wrong_grad_mode = attach is None if requires_grad else None
        self._misalignments = [tensor.data_ptr() % VECTOR_BYTES for tensor in tensors]
        self._index = loaded.device.index
        self._outputs = [(tuple(out.shape), out.stride(), out.dtype) for out in outputs]
        self._workspace_bytes = loaded.plan.workspace_bytes
        places = {identity: place for place, identity in enumerate(_ids(*tensors, *outputs))}
        self._arrange = operator.itemgetter(-1, *map(places.__getitem__, _ids(*fields)))
        self._layout = pointer_layout((True, *(field is not None for field in fields)))
        self._launch = loaded.launch

    def replay(self, tensors: tuple[Tensor, ...]) -> list[Tensor] | None:
        if (
            not self._look_alike(*tensors)
            or torch.is_grad_enabled() is self._wrong_grad_mode
            or forward_ad._current_level >= 0
            or _native._cuda_getDevice() != self._index
        ):
            return None
        pointers = [*map(_data_ptr, tensors)]
        if [pointer % VECTOR_BYTES for pointer in pointers] != self._misalignments:
            return None
        outputs = [*itertools.starmap(_empty_strided, self._outputs)]
        pointers += map(_data_ptr, outputs)
        stream = _native._cuda_getCurrentRawStream(self._index)
        size = self._workspace_bytes
        pointers.append(size and _native._cuda_cudaCachingAllocator_raw_alloc(size, stream))
        try:
            self._launch(self._layout, self._arrange(pointers), stream)
        finally:
            if size:  # It is next used by later work on the same stream.
                _native._cuda_cudaCachingAllocator_raw_delete(pointers[-1])
        if self._attach:
            outputs = self._attach(tensors, outputs)
        if (calls := calls_seen.get()) is not None:
            calls.append((self, (*tensors, *outputs)))
        return outputs
