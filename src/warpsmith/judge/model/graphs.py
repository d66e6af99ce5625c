"""The tensors that a model holds with an autograd graph behind them, such as an RNN's state."""

import copy
import inspect
from typing import Any

import torch
from torch.nn.parameter import UninitializedBuffer
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_any_only, tree_map_only


def detach_in(model: Any) -> None:
    seen = set[int]()
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        _detached(vars(module), seen)


def _detached(value: Any, seen: set[int]) -> Any:
    """Lists, dicts and objects are changed in place, since modules may share them."""
    if isinstance(value, list | dict):
        if id(value) not in seen:
            seen.add(id(value))
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if (new := _detached(item, seen)) is not item:
                    value[key] = new
    elif tree_any_only(torch.Tensor, lambda tensor: not tensor.is_leaf, value):
        return tree_map_only(torch.Tensor, lambda t: t if t.is_leaf else t.detach(), value)
    elif hasattr(value, "__dict__") and not (callable(value) or inspect.ismodule(value)):
        _detached(vars(value), seen)
    return value


class _AnyTensor(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            tensor, memo = args
            if type(tensor) is UninitializedBuffer:
                return UninitializedBuffer(device=tensor.device, dtype=tensor.dtype)  # type: ignore[call-arg]
            if not tensor.is_leaf:
                return copy.deepcopy(tensor.detach(), memo)
        return func(*args, **(kwargs or {}))


def copy_of(model: Any, memo: dict[int, Any] | None = None) -> Any:
    """A deep copy with no graphs. PyTorch's own refuses those, and a lazy module's buffers."""
    with _AnyTensor():
        return copy.deepcopy(model, memo)
