"""Copies of a model that share no state with it."""

import copy
import inspect
from types import CellType, FunctionType
from typing import Any

import torch
from torch.nn.parameter import UninitializedBuffer
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


def copy_of(model: Any, memo: dict[int, Any] | None = None) -> Any:
    """A deep copy with no graphs. PyTorch's own refuses those, and a lazy module's buffers.

    It would also leave hooks and lambdas that use `self` bound to the original.
    """
    closures = _closures_over(getattr(model, "__self__", model))
    memo = (memo or {}) | {id(old): _unbound(old) for old in closures}
    with _AnyTensor():
        twin = copy.deepcopy(model, memo)
    for old in closures:
        for cell, value in zip(memo[id(old)].__closure__, _captured(old), strict=True):
            cell.cell_contents = memo.get(id(value), value)
    return twin


class _AnyTensor(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            tensor, memo = args
            if type(tensor) is UninitializedBuffer:
                return UninitializedBuffer(device=tensor.device, dtype=tensor.dtype)  # type: ignore[call-arg]
            if not tensor.is_leaf:
                return copy.deepcopy(tensor.detach(), memo)
        return func(*args, **(kwargs or {}))


def _closures_over(model: Any) -> set[FunctionType]:
    """The functions that its modules hold, and that have captured some part of it."""
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    held = [value for module in modules for value in vars(module).values()]
    parts = set(map(id, modules + held))
    return {
        leaf
        for leaf in tree_leaves(held)
        if inspect.isfunction(leaf) and not parts.isdisjoint(map(id, _captured(leaf)))
    }


def _captured(function: FunctionType) -> list[Any]:
    unset = CellType()
    return [None if cell == unset else cell.cell_contents for cell in function.__closure__ or ()]


def _unbound(old: FunctionType) -> FunctionType:
    cells = tuple(CellType() for _ in old.__closure__ or ())
    new = FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, cells)
    new.__kwdefaults__ = old.__kwdefaults__
    vars(new).update(vars(old))
    return new
