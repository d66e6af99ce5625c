"""A new policy struct must work under every plan, with no change to `core`."""

from pathlib import Path

import pytest
import torch

from warpsmith.ops.reduction.heuristics import plan_reduce_and_apply
from warpsmith.ops.reduction.layout import Axis, Lines, Policy
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.loaded_plan import planned
from warpsmith.runtime.nvrtc import KernelBuildError, compile_kernel
from warpsmith.runtime.plan import View, instance

pytestmark = pytest.mark.slow


def plan_softmax(gpu, x, out, state_bytes=8):
    """Along the middle of three dimensions."""
    outer, along, inner = map(Axis, x.shape, x.strides, (0, 0, 0), out.strides)
    source = Path(__file__).with_name("softmax.cu")
    operator = Policy(source, instance("Softmax", x.dtype), state_bytes=state_bytes)
    return plan_reduce_and_apply(gpu, Lines.cut(operator, along, [outer, inner], x=x, out=out))


@pytest.mark.parametrize(
    ("shape", "dtype", "kernel"),
    [
        ((3001, 3, 1), torch.float32, "per_thread"),
        ((5, 133, 1), torch.float32, "resident"),
        ((2, 40001, 1), torch.float32, "resident"),  # In a cluster.
        ((301, 61, 7), torch.float32, "staged"),
        ((3, 20011, 3), torch.float32, "cooperative"),
        ((2, 40009, 3), torch.bfloat16, "cooperative"),
        ((1, 1001, 2101), torch.float32, "cooperative"),
        ((2, 800001, 1), torch.float32, "apply"),
    ],
)
def test_softmax(shape, dtype, kernel, emulated):
    # So far below zero that a single zero taken for padding would outweigh its line.
    x = (torch.randn(shape) - 20).to(dtype)
    out = torch.full_like(x, torch.nan)
    planned(plan_softmax)((x, out))(x, None, out)
    assert kernel in emulated
    tolerance = 1e-4 if dtype == torch.float32 else 1e-2
    torch.testing.assert_close(out.double(), x.double().softmax(1), rtol=tolerance, atol=0)


def test_a_state_that_outgrows_its_room_does_not_build():
    h100 = Gpu(arch=90, sms=132, shared_bytes=227 * 1024, hopper=True)
    x = View((64, 1 << 20, 1), (1 << 20, 1, 1), torch.float32, torch.device("meta"), 0)
    launch = plan_softmax(h100, x, x, state_bytes=4).launches[-1]
    with pytest.raises(KernelBuildError, match="state_bytes"):
        compile_kernel(launch.kernel, h100.arch)
