"""From tensors to a plan that is ready to run, remembered by the tensors' layouts."""

import functools
import struct
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from warpsmith.runtime import gpu
from warpsmith.runtime.plan import MOST_POINTERS, VECTOR_BYTES, Plan, View

P = TypeVar("P", bound=Plan)
Launching = Callable[[struct.Struct, Sequence[int], int], None]

calls_seen: ContextVar[list[Any] | None] = ContextVar("calls_seen", default=None)
"""Where loaded plans note their calls, while a fast path is being recorded."""


class LoadedPlan(Generic[P]):
    """A plan whose kernels are loaded on one GPU."""

    def __init__(self, plan: P, facts: gpu.Gpu, device: torch.device) -> None:
        from warpsmith.runtime.driver import Launcher  # CPU users never load the bindings.

        self.plan = plan
        self.device = device
        self.launch: Launching = Launcher(plan.launches, facts, device.index)
        if other := plan.fallback:  # Its kernels are compiled only once they are needed.
            fallback = functools.cache(lambda: LoadedPlan(other, facts, device))
            self.launch = _with_fallback(self.launch, fallback)

    def __call__(self, *tensors: Tensor | None) -> None:
        """Launches on the current stream. `tensors` follow the workspace in the kernels' `Tensors`,
        and any fields after them are null."""
        if (calls := calls_seen.get()) is not None:
            calls.append((self, tensors))
        workspace = None
        if size := self.plan.workspace_bytes:
            # One for each call: PyTorch's allocator then keeps streams and CUDA graphs apart.
            workspace = torch.empty(size, dtype=torch.uint8, device=self.device)
        fields = (workspace, *tensors)
        layout = pointer_layout(tuple([t is not None for t in fields]))
        self.launch(layout, [t.data_ptr() for t in fields if t is not None], _stream(self.device))


def _with_fallback(launch: Launching, fallback: Callable[[], LoadedPlan[Plan]]) -> Launching:
    """Each call tries again, since a program may enter and leave a green context."""
    from warpsmith.runtime.driver import LaunchRefusedError

    def either(layout: struct.Struct, pointers: Sequence[int], stream: int) -> None:
        try:
            launch(layout, pointers, stream)
        except LaunchRefusedError:
            other = fallback()
            size = other.plan.workspace_bytes
            workspace = torch.empty(size, dtype=torch.uint8, device=other.device)
            other.launch(layout, [workspace.data_ptr(), *pointers[1:]], stream)

    return either


@functools.cache
def pointer_layout(present: tuple[bool, ...]) -> struct.Struct:
    """Packs the pointers that are present, and makes all others null."""
    fields = "".join("Q" if field else "8x" for field in present)
    return struct.Struct(f"{fields}{8 * (MOST_POINTERS - len(present))}x")


def _stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


@functools.lru_cache(8192)
def load_plan(planner: Any, layouts: Any, options: Any, _portable: bool) -> LoadedPlan[Any]:
    views = [layout and View(*layout) for layout in layouts]
    facts = gpu.describe_gpu(views[0].device.index)
    return LoadedPlan(planner(facts, *views, *options), facts, views[0].device)


def planned(planner: Callable[..., P]) -> Callable[..., LoadedPlan[P]]:
    """Turns `planner(gpu, *views, *options)` into `prepare(tensors, *options)`."""

    def prepare(tensors: tuple[Tensor | None, ...], *options: object) -> LoadedPlan[P]:
        layouts = [
            t
            if t is None
            else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % VECTOR_BYTES)
            for t in tensors
        ]
        return load_plan(planner, tuple(layouts), options, gpu.portable_forced)

    return prepare
