"""Launch plans of softmax and log_softmax."""

from pathlib import Path

from warpsmith.ops.reduction.heuristics import plan_reduce_and_apply
from warpsmith.ops.reduction.layout import Lines, Policy, axes_of
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.plan import Plan, View, instance

_SOURCE = Path(__file__).with_name("kernels.cu")


def plan_forward(gpu: Gpu, x: View, y: View, dim: int, log: bool) -> Plan:
    policy = Policy(_SOURCE, instance("Softmax", x.dtype, y.dtype, log), padded=True)
    return _plan(gpu, policy, dim, [x], y)


def plan_backward(gpu: Gpu, y: View, dy: View, dx: View, dim: int, log: bool) -> Plan:
    name = instance("SoftmaxBackward", dx.dtype, y.dtype, log)
    return _plan(gpu, Policy(_SOURCE, name, state_bytes=4, padded=True), dim, [y, dy], dx)


def _plan(gpu: Gpu, policy: Policy, dim: int, inputs: list[View], out: View) -> Plan:
    if 0 in out.shape:
        return Plan(())
    axes = axes_of(out.shape, *(view.strides for view in (*inputs, out)))
    along = axes.pop(dim)
    return plan_reduce_and_apply(gpu, Lines.cut(policy, along, axes, inputs, [out]))
