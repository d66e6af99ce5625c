"""The public softmax and log_softmax. Their definitions are PyTorch's own."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from warpsmith.ops.core.checks import (
    KERNEL_DTYPES,
    accumulator,
    check_floating,
    check_tensors,
    from_end,
)
from warpsmith.ops.core.registration import Pass, register
from warpsmith.ops.core.routes import has_kernels, is_plain, widens_under_autocast
from warpsmith.ops.softmax.plan import plan_backward, plan_forward
from warpsmith.runtime.fast_path import FastPaths
from warpsmith.runtime.loaded_plan import planned

_fast_paths = FastPaths()


def softmax(x: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.softmax`, in one pass over `x` where a line fits on chip.

    With `dtype=torch.float32`, 16-bit input is not copied.

    >>> softmax(torch.tensor([1000.0, 1001.0]))
    tensor([0.2689, 0.7311])
    """
    return _normalize(x, dim, dtype, False)


def log_softmax(x: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.log_softmax`: see `softmax`.

    >>> log_softmax(torch.tensor([1000.0, 1001.0]))
    tensor([-1.3133, -0.3133])
    """
    return _normalize(x, dim, dtype, True)


def _normalize(x: Tensor, dim: int, dtype: torch.dtype | None, log: bool) -> Tensor:
    options = (dim, dtype, log)
    if outputs := _fast_paths.replay((x,), options):
        return outputs[0]
    check_tensors(x=x)
    dim, given = from_end(dim, x.ndim), x
    if dtype is None:
        check_floating("x", x)
        dtype = torch.float32 if widens_under_autocast(x) else x.dtype
    elif dtype not in (*KERNEL_DTYPES, torch.float64):
        raise TypeError(f"dtype must be a floating dtype, not {dtype}")
    elif dtype is not torch.float32 or x.dtype not in KERNEL_DTYPES:
        x = x.to(dtype)
    if not (x.ndim and has_kernels(x)):
        return (torch.log_softmax if log else torch.softmax)(x, dim, dtype=dtype)
    run: Callable[[], Tensor] = partial(_operator, x, dim, log, dtype, x.dtype)
    return _fast_paths.record((given,), options, run) if is_plain(given) else run()


_prepare_forward = planned(plan_forward)
_prepare_backward = planned(plan_backward)


def _forward(x: Tensor, dim: int, log: bool, dtype: torch.dtype, _: torch.dtype) -> Tensor:
    y = x.new_empty(x.shape, dtype=dtype)
    _prepare_forward((x, y), dim, log)(x, y)
    return y


def _backward(
    dy: Tensor, y: Tensor, dim: int, log: bool, _: torch.dtype, x_dtype: torch.dtype, _needs: object
) -> Tensor:
    dx = y.new_empty(y.shape, dtype=x_dtype)
    _prepare_backward((y, dy, dx), dim, log)(y, dy, dx)
    return dx


def _gradient(
    dy: Tensor, y: Tensor, dim: int, log: bool, dtype: torch.dtype, x_dtype: torch.dtype
) -> Tensor:
    dy, y = dy.to(accumulator(dtype)), y.to(accumulator(dtype))
    if log:
        return (dy - y.exp() * dy.sum(dim, keepdim=True)).to(x_dtype)
    return (y * (dy - (y * dy).sum(dim, keepdim=True))).to(x_dtype)


_operator = register(
    "softmax",
    inputs="Tensor x",
    options="int dim, bool log, ScalarType dtype, ScalarType x_dtype",
    outputs=["y"],
    kept=["y"],
    forward=Pass(_forward, lambda x, *rest: x.new_empty(x.shape, dtype=rest[2]), batched=1),
    backward=Pass(_backward, lambda _, y, *rest: y.new_empty(y.shape, dtype=rest[3]), batched=2),
    definition=_gradient,
    saves_inputs=False,
)
