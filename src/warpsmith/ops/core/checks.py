"""Checks of arguments, whose errors name the argument and what it should be."""

import numbers
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from warpsmith.runtime.plan import View

Described = Tensor | View
"""Checks take either, so that a call with a remembered plan need not repeat them."""

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def check_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def as_number(name: str, value: float) -> float:
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def check_floating(name: str, tensor: Described) -> None:
    check_dtype(name, tensor, (*KERNEL_DTYPES, torch.float64))


def check_dtype(
    name: str, tensor: Described, allowed: Sequence[torch.dtype], why: str = ""
) -> None:
    if tensor.dtype not in allowed:
        choices = " or ".join(dict.fromkeys(map(str, allowed)))
        raise TypeError(f"{name} must be {choices}{why}, not {tensor.dtype}")


def check_device(name: str, tensor: Described, like_name: str, like: Described) -> None:
    if tensor.device != like.device:
        raise ValueError(
            f"{name} must be on {like.device}, like {like_name}, not on {tensor.device}"
        )


def check_rank(name: str, tensor: Described, rank: int, symbols: str) -> None:
    if len(tensor.shape) != rank:
        raise ValueError(f"{name} must have shape {symbols}, not {tuple(tensor.shape)}")


def check_shape(name: str, tensor: Described, shape: tuple[int, ...], symbols: str) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {symbols} = {shape}, not {tuple(tensor.shape)}")


def from_end(dim: int, rank: int) -> int:
    """`dim` as a negative number, which keeps its meaning when vmap adds a dimension in front."""
    if type(dim) is not int:
        if isinstance(dim, bool) or not hasattr(dim, "__index__"):
            raise TypeError(f"dim must be an int, not {type(dim).__name__}")
        dim = operator.index(dim)
    rank = rank or 1
    if not -rank <= dim < rank:
        raise IndexError(f"dim must be in [{-rank}, {rank - 1}] for this x, not {dim}")
    return dim - rank if dim >= 0 else dim


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums of `dtype` are kept in."""
    return torch.promote_types(dtype, torch.float32)


def widened(tensor: Tensor) -> Tensor:
    """In the dtype of its sums."""
    if tensor.dtype is torch.float32:
        return tensor
    return tensor.to(accumulator(tensor.dtype))
