"""Makes a model compute in float64."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_RMS_NORMS = (torch.rms_norm, torch.nn.functional.rms_norm)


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
def float64_by_default() -> Iterator[None]:
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(usual)


class WiderCasts(TorchFunctionMode):
    """A model says `x.float()` to get more digits, and in float64 it would get fewer.

    `rms_norm` keeps the epsilon that it has in float32, which is part of the function.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.view:
            dtypes = [new for new in (*args, *kwargs.values()) if isinstance(new, torch.dtype)]
            if dtypes and {args[0].dtype, *dtypes} & {torch.float32, torch.float64}:
                raise TypeError("A float64 has other bits.")
        elif func in _RMS_NORMS:
            named = dict(zip(("input", "normalized_shape", "weight", "eps"), args, strict=False))
            args, kwargs = (), named | kwargs
            if kwargs.get("eps") is None:
                kwargs["eps"] = torch.finfo(torch.float32).eps
        elif func is torch.Tensor.float:
            func = torch.Tensor.double
        return func(*map(_wider, args), **{name: _wider(value) for name, value in kwargs.items()})


def _wider(argument: Any) -> Any:
    return torch.float64 if argument is torch.float32 else argument
