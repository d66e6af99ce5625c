"""Launch plans of logsumexp."""

import math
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
    sizes = enumerate(shape, -len(shape))
    return tuple([1 if d in dims else size for d, size in sizes if keepdim or d not in dims])


def plan_forward(
    gpu: Gpu,
    x: View,
    dims: tuple[int, ...],
    keepdim: bool,
    dtype: torch.dtype,
    residual: bool = False,
) -> Stage:
    """With `residual`, there is a second result like the first: see kernels.cu."""
    if not set(range(-len(x.shape), 0)).issuperset(dims):
        raise IndexError(f"dims must count from the end of x, as negative numbers, not {dims}")
    shape = reduced_shape(x.shape, dims, keepdim)
    if 0 in shape:
        return Stage((), shape=shape, dtype=dtype, finishes=True)
    run, *others = _runs(x, dims)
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
    reduced = sorted([dim + len(x.shape) for dim in dims])
    strides = [_expanded(view, reduced, len(x.shape)) for view in (grad, result, residual)]
    axes = axes_of(x.shape, x.strides, out.strides, *strides)
    along, *rest = merge_axes(map(axes.__getitem__, dims), by=1) or [unit_axis(5)]
    across = [axis for dim, axis in enumerate(axes) if dim not in reduced] + rest
    policy = Policy(_SOURCE, instance("LogSumExpBackward", x.dtype), heavy=True)
    return plan_apply(gpu, Lines.cut(policy, along, across, [x], [out]))


def _expanded(view: View, reduced: list[int], rank: int) -> list[int]:
    """The strides of a reduced tensor along x's dimensions, whether it kept them or not."""
    strides, kept = list(view.strides), len(view.shape) == rank
    for dim in reduced:
        strides[dim : dim + kept] = [0]
    return strides


def _runs(x: View, dims: tuple[int, ...]) -> list[list[int]]:
    """Groups `dims` into those that one stride can step through, the longest group first, and
    the densest dimension of each."""
    if len(dims) == 1:
        return [list(dims)]
    if 0 in x.shape:
        return [sorted(dims, key=lambda d: x.shape[d])]
    runs: list[list[int]] = []
    for dim in sorted((d for d in dims if x.shape[d] > 1), key=lambda d: x.strides[d]):
        if runs and x.strides[dim] == x.strides[runs[-1][-1]] * x.shape[runs[-1][-1]]:
            runs[-1].append(dim)
        else:
            runs.append([dim])
    return sorted(runs, key=lambda run: -_axis(x, run).size) or [list(dims)]


def _axis(x: View, run: list[int], operands: int = 1) -> Axis:
    strides = (x.strides[run[0]],) + (0,) * (operands - 1)
    return Axis(math.prod(map(x.shape.__getitem__, run)), strides)
