"""Launch plans of l1_normalize."""

from pathlib import Path

from warpsmith.ops.reduction.heuristics import plan_reduce_and_apply
from warpsmith.ops.reduction.layout import Axis, Lines, Policy
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.plan import Plan, View, instance

_SOURCE = Path(__file__).with_name("kernels.cu")


def plan_l1(
    gpu: Gpu, x: View, grad: View | None, out: View, dim: int, mean: bool, eps: float
) -> Plan:
    """The forward pass, or the backward pass if there is a `grad`."""
    if 0 in x.shape:
        return Plan(())
    grad_strides = grad.strides if grad else (0,) * len(x.shape)
    axes = list(map(Axis, x.shape, x.strides, grad_strides, out.strides))
    along = axes.pop(dim)
    name = instance("L1", x.dtype, grad is not None)
    weight = 1 / along.size if mean else 1.0
    operator = Policy(_SOURCE, name, weight, eps, state_bytes=8 if grad else 4)
    views = {"x": x, "out": out} | ({"grad": grad} if grad else {})
    return plan_reduce_and_apply(gpu, Lines.cut(operator, along, axes, **views))
