"""Launch plans of logsumexp."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from warpsmith.ops.reduction.heuristics import plan_apply, plan_reduce
from warpsmith.ops.reduction.layout import Axis, Lines, Policy, merge_axes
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
    gpu: Gpu, x: View, dims: tuple[int, ...], keepdim: bool, dtype: torch.dtype
) -> Stage:
    if not all(-len(x.shape) <= dim < 0 for dim in dims):
        raise IndexError(f"dims must count from the end of x, as negative numbers, not {dims}")
    shape = reduced_shape(x.shape, dims, keepdim)
    if 0 in shape:
        return Stage((), shape=shape, dtype=dtype, finishes=True)
    run, *others = sorted(_runs(x, dims), key=lambda run: -_axis(x, run).size)
    plan: Plan | None = None
    if not others:
        plan = plan_reduce(gpu, _cut(x, run, dims, dtype))
    elif len(others) == 1 and _axis(x, run).size * x.dtype.itemsize < _SHORT_RUN_BYTES:
        plan = staged.plan_reduce(gpu, _cut(x, run, dims, dtype), layers=_axis(x, others[0]))
    finishes = plan is not None
    if plan is None:
        shape, dtype = reduced_shape(x.shape, run, keepdim=True), torch.float32
        plan = plan_reduce(gpu, _cut(x, run, run, dtype))
    return Stage(plan.launches, plan.workspace_bytes, shape=shape, dtype=dtype, finishes=finishes)


def _cut(x: View, run: list[int], reduced: Sequence[int], dtype: torch.dtype) -> Lines:
    """Lines along `run`, one for each element that is left without the `reduced` dimensions."""
    kept_shape = reduced_shape(x.shape, reduced, keepdim=True)
    across = [
        Axis(size, x=stride, line=line)
        for size, stride, line in zip(
            kept_shape, x.strides, contiguous_strides(kept_shape), strict=True
        )
    ]
    operator = Policy(_SOURCE, instance("LogSumExp", x.dtype, dtype))
    return Lines.cut(operator, _axis(x, run), across, x=x)


def plan_backward(
    gpu: Gpu, x: View, grad: View, out: View, result: View, dims: tuple[int, ...]
) -> Plan:
    """`grad` and `result` are expanded to the shape of x."""
    if 0 in x.shape:
        return Plan(())
    axes = list(map(Axis, x.shape, x.strides, grad.strides, out.strides, result.strides))
    along, *others = merge_axes((axes[d] for d in dims), "out") or [Axis(1)]
    across = [axes[d] for d in range(-len(axes), 0) if d not in dims] + others
    operator = Policy(_SOURCE, instance("LogSumExpBackward", x.dtype))
    return plan_apply(gpu, Lines.cut(operator, along, across, x=x, out=out))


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


def _axis(x: View, run: list[int]) -> Axis:
    return Axis(torch.Size(x.shape[d] for d in run).numel(), x=x.strides[run[0]])
