"""The tensors that a model holds with an autograd graph behind them, such as an RNN's state."""

import inspect
from typing import Any

import torch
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
