"""A new policy struct must work under every plan, with no change to `core`."""

from pathlib import Path

import pytest
import torch

from warpsmith.ops.core.line_plans import plan_reduce_and_apply
from warpsmith.ops.core.lines import Axis, Lines, Operator
from warpsmith.runtime.plan import instance
from warpsmith.runtime.program import planned


def plan_softmax(card, x, out):
    """Along the middle of three dimensions."""
    numbering = (x.shape[2], 0, 1)
    outer, along, inner = map(Axis, x.shape, x.strides, (0, 0, 0), out.strides, numbering)
    operator = Operator(Path(__file__).with_name("softmax.cu"), instance("Softmax", x.dtype))
    return plan_reduce_and_apply(card, Lines.cut(operator, along, [outer, inner], x=x, out=out))


@pytest.mark.parametrize(
    ("shape", "dtype", "kernel"),
    [
        ((3001, 3, 1), torch.float32, "short_lines"),
        ((5, 133, 1), torch.float32, "resident"),
        ((301, 61, 7), torch.float32, "staged"),
        ((3, 20011, 3), torch.float32, "in_crews"),
        ((2, 40009, 3), torch.bfloat16, "in_crews"),
        ((1, 1001, 2101), torch.float32, "in_crews"),
        ((1, 800001, 1), torch.float32, "apply"),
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
