"""The public l1_normalize."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from warpsmith.ops.core.checks import as_number, check_floating, check_tensors, from_end
from warpsmith.ops.core.registration import Pass, register
from warpsmith.ops.core.routes import has_kernels, is_plain
from warpsmith.ops.l1_normalize import definition
from warpsmith.ops.l1_normalize.plan import plan_l1
from warpsmith.runtime.fast_path import FastPaths
from warpsmith.runtime.loaded_plan import planned

# A gradient that lies across such rows is copied first. Read in place, it would leave the cache
# before the next row came for the rest of its sectors.
_LONG_ROW = 2**17

_fast_paths = FastPaths()


def l1_normalize(x: Tensor, dim: int = 1, *, reduction: str = "mean", eps: float = 0.0) -> Tensor:
    """`x / max(mean(|x|, dim), eps)`.

    The default divides by the mean magnitude, where `F.normalize(x, p=1)` divides by the sum: pass
    `reduction="sum"` for that. A line of zeros gives NaN unless `eps` is positive.

    >>> l1_normalize(torch.tensor([[1.0, -3.0]]))
    tensor([[ 0.5000, -1.5000]])
    """
    options = (dim, reduction, eps)
    if outputs := _fast_paths.replay((x,), options):
        return outputs[0]
    check_tensors(x=x)
    check_options(reduction, eps)
    dim = from_end(dim, x.ndim)
    if x.ndim and has_kernels(x):
        run: Callable[[], Tensor] = partial(_operator, x, dim, reduction, float(eps))
        return _fast_paths.record((x,), options, run) if is_plain(x) else run()
    if not x.is_complex():
        check_floating("x", x)
    return definition.l1_normalize(x, dim, reduction=reduction, eps=eps)


def check_options(reduction: str, eps: float) -> None:
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}")
    if not as_number("eps", eps) >= 0:
        raise ValueError(f"eps must be 0 or more, not {eps}")


_prepare = planned(plan_l1)


def _run(x: Tensor, grad: Tensor | None, dim: int, reduction: str, eps: float) -> Tensor:
    out = torch.empty_like(x)
    if grad is not None and x.shape[dim] > _LONG_ROW and out.stride(dim) == 1 < grad.stride(dim):
        grad = torch.empty_like(x).copy_(grad)
    launch = _prepare((x, grad, out), dim, reduction == "mean", eps)
    launch(x, out) if grad is None else launch(x, grad, out)
    return out


def _forward(x: Tensor, dim: int, reduction: str, eps: float) -> Tensor:
    return _run(x, None, dim, reduction, eps)


_operator = register(
    "l1_normalize",
    inputs="Tensor x",
    options="int dim, str reduction, float eps",
    outputs=["out"],
    forward=Pass(_forward, lambda x, *_: torch.empty_like(x), batched=1),
    backward=Pass(
        lambda grad, x, dim, reduction, eps, _: _run(x, grad, dim, reduction, eps),
        lambda grad, x, *_: torch.empty_like(x),
        batched=2,
    ),
    definition=lambda x, dim, reduction, eps: definition.l1_normalize(
        x, dim, reduction=reduction, eps=eps
    ),
)
