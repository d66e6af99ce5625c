"""From tensors to a plan that is ready to run, remembered by the tensors' layouts."""

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from warpsmith.runtime import card
from warpsmith.runtime.plan import VECTOR_BYTES, Plan, View

P = TypeVar("P", bound=Plan)

_REMEMBERED_PLANS = 2048


class Program(Generic[P]):
    """A plan whose kernels are loaded on one card."""

    def __init__(self, plan: P, facts: card.Card, device: torch.device) -> None:
        from warpsmith.runtime.driver import Launcher  # CPU users never load the bindings.

        self.plan = plan
        self._device = device
        self._launch = Launcher(plan.launches, facts, device.index)

    def __call__(self, *tensors: Tensor | None) -> None:
        """Launches on the current stream. `tensors` follow the workspace in the kernels' `Tensors`,
        and any fields after them are null."""
        workspace = None
        if size := self.plan.workspace_bytes:
            # One for each call: PyTorch's allocator then keeps streams and CUDA graphs apart.
            workspace = torch.empty(size, dtype=torch.uint8, device=self._device)
        self._launch([0 if t is None else t.data_ptr() for t in (workspace, *tensors)])


def planned(planner: Callable[..., P]) -> Callable[..., Program[P]]:
    """Turns `planner(card, *views, *options)` into `prepare(tensors, *options)`."""

    @functools.lru_cache(_REMEMBERED_PLANS)
    def load(layouts: tuple[Any, ...], options: tuple[Any, ...], _portable: bool) -> Program[P]:
        views = [layout and View(*layout) for layout in layouts]
        device = views[0].device
        facts = card.describe_card(device.index)
        return Program(planner(facts, *views, *options), facts, device)

    def prepare(tensors: tuple[Tensor | None, ...], *options: object) -> Program[P]:
        layouts = [
            t
            if t is None
            else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % VECTOR_BYTES)
            for t in tensors
        ]
        return load(tuple(layouts), options, card.portable_forced)

    return prepare
