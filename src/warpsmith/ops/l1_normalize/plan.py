"""Launch plans of l1_normalize."""

from pathlib import Path

from warpsmith.ops.reduction.heuristics import plan_along
from warpsmith.ops.reduction.layout import Policy
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.plan import Plan, View, instance

_SOURCE = Path(__file__).with_name("kernels.cu")


def plan_l1(
    gpu: Gpu, x: View, grad: View | None, out: View, dim: int, mean: bool, eps: float
) -> Plan:
    """The forward pass, or the backward pass if there is a `grad`."""
    inputs = (x, grad) if grad else (x,)
    name = instance("L1", x.dtype, grad is not None)
    scalars = (1 / max(x.shape[dim], 1) if mean else 1.0, eps)
    policy = Policy(_SOURCE, name, scalars, state_bytes=4 * len(inputs), padded=True)
    return plan_along(gpu, policy, dim, inputs, out)
