"""The public logsumexp."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpsmith.ops.core.checks import KERNEL_DTYPES, check_floating, check_tensors, from_end
from warpsmith.ops.core.registration import Pass, register
from warpsmith.ops.core.routes import (
    are_finite,
    can_be_fused,
    has_kernels,
    is_differentiated,
    is_plain,
    records_gradient,
    widens_under_autocast,
)
from warpsmith.ops.logsumexp import definition, fusible
from warpsmith.ops.logsumexp.plan import plan_backward, plan_forward, reduced_shape
from warpsmith.runtime.fast_path import FastPaths
from warpsmith.runtime.loaded_plan import planned

_ALIASES = {"input": "x", "axis": "dim", "keepdims": "keepdim"}
_MISSING: Any = ...
_NATIVE = (*KERNEL_DTYPES, torch.float64)

_fast_paths = FastPaths()


def logsumexp(
    x: Tensor = _MISSING,
    dim: int | Sequence[int] = _MISSING,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    **aliases: Any,
) -> Tensor:
    """`torch.logsumexp`, in one pass over `x`. It takes `input=`, `axis=` and `keepdims=` too.

    `dtype` is the result's: with float32, 16-bit input is neither copied nor rounded at the end.
    Where every element is `-inf` the gradient is zero, and not NaN as in PyTorch.

    >>> logsumexp(torch.tensor([20, 30, 100]), 0)
    tensor(100.)
    """
    if aliases or x is _MISSING or dim is _MISSING:
        x, dim, keepdim = _resolve(aliases, x=x, dim=dim, keepdim=keepdim or _MISSING)
    options = (dim, keepdim, dtype)
    if outputs := _fast_paths.replay((x,), options):
        return outputs[0]
    check_tensors(x=x)
    dims, result = dims_from_end(dim, x.ndim), result_dtype(x, dtype)
    if x.ndim and result in (x.dtype, torch.float32) and is_plain(x):
        if not records_gradient(x):
            return _fast_paths.record((x,), options, lambda: _forward(x, dims, keepdim, result))
        if result is torch.float32:
            return _fast_paths.record((x,), options, lambda: _with_gradient(x, dims, keepdim))
        return _with_gradient(x, dims, keepdim).to(result)
    if result is x.dtype and result in _NATIVE and not (has_kernels(x) or is_differentiated(x)):
        out = x.logsumexp(dims, keepdim)
        if result is not torch.float16 or are_finite(out):  # A float16 sum may overflow.
            return out
    if result is torch.float64:
        x = x.double()
    out = unrounded_logsumexp(x, dims, keepdim)
    return out if out.dtype is result else out.to(result)


def _resolve(aliases: dict[str, Any], **given: Any) -> tuple[Any, Any, Any]:
    for alias, value in aliases.items():
        if alias not in _ALIASES:
            raise TypeError(f"logsumexp() got an unexpected keyword argument {alias!r}")
        if given[_ALIASES[alias]] is not _MISSING:
            raise TypeError(f"logsumexp() takes {_ALIASES[alias]} or {alias}, not both")
        given[_ALIASES[alias]] = value
    for name in ("x", "dim"):
        if given[name] is _MISSING:
            raise TypeError(f"logsumexp() needs the argument {name}")
    return given["x"], given["dim"], given["keepdim"] is not _MISSING and given["keepdim"]


def unrounded_logsumexp(x: Tensor, dims: tuple[int, ...], keepdim: bool) -> Tensor:
    """logsumexp in float32 or wider, which is what gradients and further merges need."""
    if x.is_floating_point():
        check_floating("x", x)
    elif not x.is_complex():
        x = x.to(torch.promote_types(torch.get_default_dtype(), torch.float32))
    kernels = x.ndim and has_kernels(x)
    if kernels and not can_be_fused():
        # Under vmap, x does not show that a gradient will be taken.
        trains = records_gradient(x) or torch._C._are_functorch_transforms_active()
        out: Tensor = (_with_gradient if trains else _inference)(x, dims, keepdim)
        return out
    if kernels and records_gradient(x) and x.numel():
        kept = fusible.logsumexp(x.float(), dims)
        return kept if keepdim else kept.squeeze(dims)
    return definition.logsumexp(x, dims, keepdim)


def logsumexp_with_residual(
    x: Tensor, dims: tuple[int, ...], keepdim: bool
) -> tuple[Tensor, Tensor]:
    """`unrounded_logsumexp`, and what even that has rounded away, which carries no gradient."""
    if x.ndim and has_kernels(x):
        out, residual = _training(x, dims, keepdim)
    else:
        out = unrounded_logsumexp(x, dims, keepdim)
        below = x.detach() - out.detach().view(reduced_shape(x.shape, dims, keepdim=True))
        residual = below.logsumexp(dims, keepdim)
    return out, residual.where(out.isfinite(), 0)


def _with_gradient(x: Tensor, dims: tuple[int, ...], keepdim: bool) -> Tensor:
    out: Tensor = _training(x, dims, keepdim)[0]
    return out


def result_dtype(x: Tensor, chosen: torch.dtype | None = None) -> torch.dtype:
    """The chosen dtype, or the one that `torch.logsumexp` gives."""
    if chosen is not None:
        if x.is_complex() or chosen not in (*KERNEL_DTYPES, torch.float64):
            raise TypeError(
                f"dtype must be a floating dtype, and x real, not {chosen} and {x.dtype}"
            )
        return chosen
    dtype = x.dtype
    if dtype.is_floating_point:
        return torch.float32 if widens_under_autocast(x) else dtype
    return dtype if dtype.is_complex else torch.get_default_dtype()


def dims_from_end(dim: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """As in `torch.sum`, no dimension at all stands for every one."""
    if not isinstance(dim, (tuple, list)):
        return (from_end(dim, rank),)  # type: ignore[arg-type]
    dims = tuple([from_end(d, rank) for d in dim or range(rank or 1)])
    if len(set(dims)) < len(dims):
        raise ValueError(f"dim must name each dimension once, not {tuple(dim)}")
    return dims


_prepare_forward = planned(plan_forward)
_prepare_backward = planned(plan_backward)


def _forward(
    x: Tensor, dims: Sequence[int], keepdim: bool, dtype: torch.dtype = torch.float32
) -> Tensor:
    loaded = _prepare_forward((x,), tuple(dims), bool(keepdim), dtype)
    stage = loaded.plan
    out = x.new_empty(stage.shape, dtype=stage.dtype)
    loaded(x, out)
    return out if stage.finishes else _forward(out, dims, keepdim, dtype)


def _forward_with_residual(x: Tensor, dims: Sequence[int], keepdim: bool) -> tuple[Tensor, Tensor]:
    loaded = _prepare_forward((x,), tuple(dims), bool(keepdim), torch.float32, True)
    out = x.new_empty(loaded.plan.shape, dtype=torch.float32)
    residual = torch.empty_like(out)
    loaded(x, out, residual)
    if loaded.plan.finishes:
        if x.is_contiguous():
            # A dense gradient will most likely follow. Its plan takes a quarter of the time now
            # that it would on autograd's thread, whose caches have none of the planner's code.
            _prepare_backward((x, x, out, out, residual), tuple(dims))
        return out, residual
    total = _forward(out, dims, keepdim)
    below = out - total.view(reduced_shape(x.shape, dims, keepdim=True)).nan_to_num(0, 0, 0)
    return total, _forward(below + residual, dims, keepdim).where(total.isfinite(), 0)


def _backward(
    grad: Tensor, result: Tensor, residual: Tensor, x: Tensor, dims: list[int], *_: object
) -> Tensor:
    tensors = (x, torch.empty_like(x), grad, result, residual)
    _prepare_backward(tensors, tuple(dims))(*tensors)
    return tensors[1]


def _backward_after_inference(
    grad: Tensor, x: Tensor, dims: list[int], keepdim: bool, _needs: list[bool]
) -> Tensor:
    """For a call that was traced where no gradient was wanted."""
    return _backward(grad, *_forward_with_residual(x, dims, keepdim), x, dims)


def _allocate(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return x.new_empty(reduced_shape(x.shape, dims, keepdim), dtype=torch.float32)


_SCHEMA: dict[str, Any] = {
    "inputs": "Tensor x",
    "options": "int[] dims, bool keepdim",
    "outputs": ["out"],
}
_inference = register(
    "logsumexp",
    **_SCHEMA,
    forward=Pass(_forward, _allocate, batched=1),
    backward=Pass(_backward_after_inference, lambda _, x, *__: torch.empty_like(x), batched=2),
    definition=definition.logsumexp,
)
_training = register(
    "logsumexp_with_residual",
    **_SCHEMA,
    side_outputs=["residual"],
    kept=["out", "residual"],
    forward=Pass(_forward_with_residual, lambda *a: (_allocate(*a), _allocate(*a)), batched=1),
    backward=Pass(_backward, lambda *arguments: torch.empty_like(arguments[3]), batched=4),
    definition=lambda _out, _residual, *arguments: definition.logsumexp(*arguments),
)
