"""Launch plans of softmax and log_softmax."""

from pathlib import Path

from warpsmith.ops.reduction.heuristics import plan_along
from warpsmith.ops.reduction.layout import Policy
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.plan import Plan, View, instance

_SOURCE = Path(__file__).with_name("kernels.cu")


def plan_forward(gpu: Gpu, x: View, y: View, dim: int, log: bool) -> Plan:
    policy = Policy(_SOURCE, instance("Softmax", x.dtype, y.dtype, log), padded=True)
    return plan_along(gpu, policy, dim, [x], y)


def plan_backward(gpu: Gpu, y: View, dy: View, dx: View, dim: int, log: bool) -> Plan:
    name = instance("SoftmaxBackward", dx.dtype, y.dtype, log)
    return plan_along(gpu, Policy(_SOURCE, name, state_bytes=4, padded=True), dim, [y, dy], dx)
