"""A model's weights by name, and other values for those that start as constants.

A norm's weight of ones, or a gate of zeros, lets a solution pass that never reads it. Such weights
are changed while a model is being made, so that a solution which folds or packs them once sees the
new values. Those depend only on a weight's size and constant, and so not on its name or its place.
"""

import contextlib
import math
import random
import re
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.nn.modules import module as hooks
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from warpsmith.judge.model.ipc import is_dense

Constant = tuple[int, float]
"""A weight's number of elements, and the value of each."""

_FILLS = (torch.Tensor.fill_, torch.Tensor.zero_, torch.nn.init.constant_)
_STATISTIC = re.compile("mean|var|running")
_LARGE = 1 << 20  # A larger new parameter is nearly always `empty`, whose fresh pages are zeros.


def weights(model: Any) -> dict[str, torch.Tensor]:
    """Parameters and then buffers, by name."""
    if not isinstance(model, torch.nn.Module):
        return {}
    parameters, buffers = model.named_parameters, model.named_buffers
    return {
        name: tensor
        for name, tensor in (*parameters(remove_duplicate=False), *buffers(remove_duplicate=False))
        if not is_lazy(tensor) and tensor.layout is torch.strided
    }


def state(model: Any) -> dict[str, torch.Tensor]:
    """The weights, and the tensors that modules hold as plain attributes."""
    modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    return weights(model) | {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in modules
        for name, value in vars(module).items()
        if is_dense(value)
    }


class ConstantWeights(TorchFunctionMode):
    """Varies the trainable parameters and the running statistics that are made as constants."""

    def __init__(self, seed: int, only: Collection[Constant] | None = None) -> None:
        super().__init__()
        self._seed = seed
        self._only = only
        self._watched: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._varied: list[tuple[torch.Tensor, Constant, float]] = []

    def vary_in(self, construct: Callable[[], Any]) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(hooks.register_module_parameter_registration_hook(self._register))
            stack.enter_context(hooks.register_module_buffer_registration_hook(self._register))
            with self:
                model = construct()
        for name, tensor in weights(model).items():
            if _is_learned(name, tensor) and tensor.numel() > 1:
                self._vary(tensor)
        return model

    @property
    def constants(self) -> set[Constant]:
        """Those that were varied, and were not overwritten afterwards."""
        return {constant for _, constant in self._lasting()}

    def names_in(self, model: Any) -> list[str]:
        places = {tensor.data_ptr() for tensor, _ in self._lasting()}
        return [name for name, tensor in weights(model).items() if tensor.data_ptr() in places]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        watched = func in _FILLS and is_dense(result) and result.untyped_storage() in self._watched
        if watched and result.nbytes == result.untyped_storage().nbytes():  # Not a padding row.
            self._vary(result)
        return result

    def _register(self, module: object, name: str, tensor: torch.Tensor | None) -> None:
        if tensor is None or not _is_learned(name, tensor):
            return
        if tensor.untyped_storage() not in self._watched:
            self._watched.add(tensor.untyped_storage())
            if tensor.numel() <= _LARGE:
                self._vary(tensor)

    def _vary(self, tensor: torch.Tensor) -> None:
        values = tensor.detach()
        constant = (values.numel(), value := _first(values))
        if not math.isfinite(value) or not (self._only is None or constant in self._only):
            return
        if float(values[(-1,) * values.dim()]) == value and bool((values == value).all()):
            values.copy_(self._uneven(values.shape, value))
            self._varied.append((tensor, constant, _first(values)))

    def _uneven(self, shape: torch.Size, value: float) -> torch.Tensor:
        """Of the constant's sign and no larger, unless that is small enough to hide a branch."""
        seed = random.Random(repr((self._seed, shape.numel(), value))).getrandbits(62)
        draws = torch.rand(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
        if value:
            return math.copysign(max(abs(value), 0.5), value) * (0.5 + draws / 2)
        fan_in = shape.numel() // next((size for size in shape if size > 1), 1)
        return torch.where(draws < 0.5, draws - 1, draws) / (2 * math.sqrt(fan_in))

    def _lasting(self) -> Iterator[tuple[torch.Tensor, Constant]]:
        for tensor, constant, first in self._varied:
            if math.isclose(
                _first(tensor.detach()), first, rel_tol=2**-8
            ):  # It may have been cast.
                yield tensor, constant


def _is_learned(name: str, tensor: torch.Tensor) -> bool:
    """Any other constant may be part of the model's definition, as a box filter is."""
    if is_lazy(tensor) or not is_dense(tensor) or tensor.is_meta or 0 in tensor.stride():
        return False
    learned = tensor.requires_grad or _STATISTIC.search(name.rpartition(".")[2])
    return bool(learned and tensor.is_floating_point() and tensor.numel())


def _first(tensor: torch.Tensor) -> float:
    return float(tensor[(0,) * tensor.dim()])
