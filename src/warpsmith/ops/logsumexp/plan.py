"""Launch plans of logsumexp."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from warpsmith.ops.reduction.heuristics import plan_apply, plan_reduce
from warpsmith.ops.reduction.layout import Axis, Lines, Policy, axes_of, merge_axes, unit_axis
from warpsmith.ops.reduction.staged import plan as staged
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.plan import Plan, View, contiguous_strides, instance

_SOURCE = Path(__file__).with_name("kernels.cu")
_SHORT_RUN_BYTES = 64  # After a shorter one, a further stage would have much left to read.


@dataclass(frozen=True, kw_only=True)
class Stage(Plan):
    """Reduces dimensions that lie along one axis in memory. Any others take a further stage."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    finishes: bool


def reduced_shape(shape: Sequence[int], dims: Sequence[int], keepdim: bool) -> tuple[int, ...]:
    sizes = zip(range(-len(shape), 0), shape, strict=True)
    return tuple(1 if d in dims else size for d, size in sizes if keepdim or d not in dims)


def plan_forward(
    gpu: Gpu,
    x: View,
    dims: tuple[int, ...],
    keepdim: bool,
    dtype: torch.dtype,
    residual: bool = False,
) -> Stage:
    """With `residual`, there is a second result like the first: see kernels.cu."""
    if not all(-len(x.shape) <= dim < 0 for dim in dims):
        raise IndexError(f"dims must count from the end of x, as negative numbers, not {dims}")
    shape = reduced_shape(x.shape, dims, keepdim)
    if 0 in shape:
        return Stage((), shape=shape, dtype=dtype, finishes=True)
    run, *others = sorted(_runs(x, dims), key=lambda run: -_axis(x, run).size)
    plan: Plan | None = None
    if not others:
        plan = plan_reduce(gpu, _cut(x, run, dims, dtype, residual))
    elif len(others) == 1 and _axis(x, run).size * x.dtype.itemsize < _SHORT_RUN_BYTES:
        lines = _cut(x, run, dims, dtype, residual)
        plan = staged.plan_reduce(gpu, lines, layers=_axis(x, others[0], 2 + residual))
    finishes = plan is not None
    if plan is None:
        shape, dtype = reduced_shape(x.shape, run, keepdim=True), torch.float32
        plan = plan_reduce(gpu, _cut(x, run, run, dtype, residual))
    return Stage(plan.launches, plan.workspace_bytes, shape=shape, dtype=dtype, finishes=finishes)


def _cut(
    x: View, run: list[int], reduced: Sequence[int], dtype: torch.dtype, residual: bool
) -> Lines:
    """Lines along `run`, one for each element that is left without the `reduced` dimensions."""
    kept_shape = reduced_shape(x.shape, reduced, keepdim=True)
    across = axes_of(kept_shape, x.strides, *[contiguous_strides(kept_shape)] * (1 + residual))
    policy = Policy(_SOURCE, instance("LogSumExp", x.dtype, dtype, residual), padded=True)
    return Lines.cut(policy, _axis(x, run, 2 + residual), across, [x])


def plan_backward(
    gpu: Gpu, x: View, out: View, grad: View, result: View, residual: View, dims: tuple[int, ...]
) -> Plan:
    if 0 in x.shape:
        return Plan(())
    strides = (_expanded(view, dims, len(x.shape)) for view in (grad, result, residual))
    axes = axes_of(x.shape, x.strides, out.strides, *strides)
    along, *rest = merge_axes((axes[d] for d in dims), by=1) or [unit_axis(5)]
    across = [axes[d] for d in range(-len(axes), 0) if d not in dims] + rest
    policy = Policy(_SOURCE, instance("LogSumExpBackward", x.dtype), heavy=True)
    return plan_apply(gpu, Lines.cut(policy, along, across, [x], [out]))


def _expanded(view: View, dims: tuple[int, ...], rank: int) -> list[int]:
    """The strides of a reduced tensor along x's dimensions, whether it kept them or not."""
    kept = [d for d in range(-rank, 0) if d not in dims or len(view.shape) == rank]
    strides = dict(zip(kept, view.strides, strict=True))
    return [0 if d in dims else strides[d] for d in range(-rank, 0)]


def _runs(x: View, dims: tuple[int, ...]) -> list[list[int]]:
    """Groups `dims` into those that one stride can step through, the densest of each first."""
    if 0 in x.shape:
        return [sorted(dims, key=lambda d: x.shape[d])]
    runs: list[list[int]] = []
    for dim in sorted((d for d in dims if x.shape[d] > 1), key=lambda d: x.strides[d]):
        if runs and x.strides[dim] == x.strides[runs[-1][-1]] * x.shape[runs[-1][-1]]:
            runs[-1].append(dim)
        else:
            runs.append([dim])
    return runs or [list(dims)]


def _axis(x: View, run: list[int], operands: int = 1) -> Axis:
    strides = (x.strides[run[0]], *[0] * (operands - 1))
    return Axis(torch.Size(x.shape[d] for d in run).numel(), strides)
