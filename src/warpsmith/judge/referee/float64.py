"""Makes a model compute in float64, whatever dtypes its code names."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def widen(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def widen_weights(model: Any) -> None:
    if isinstance(model, torch.nn.Module):
        model._apply(widen)
        for module in model.modules():  # Tensors that were never registered.
            loose = {k: v for k, v in vars(module).items() if isinstance(v, torch.Tensor)}
            vars(module).update({name: widen(value) for name, value in loose.items()})


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _WiderCasts():
            yield
    finally:
        torch.set_default_dtype(usual)


class _WiderCasts(TorchFunctionMode):
    """A model says `x.float()` to get more digits, and here it would get fewer."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.view and torch.dtype in map(type, (*args, *kwargs.values())):
            bits = args[0].float() if args[0].dtype is torch.float64 else args[0]
            return widen(func(bits, *args[1:], **kwargs))
        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(_wider, args), **{name: _wider(value) for name, value in kwargs.items()})


def _wider(argument: Any) -> Any:
    return torch.float64 if argument is torch.float32 else argument
