"""A new policy struct must work under every plan that takes it, with no change to the kernels."""

from pathlib import Path

import pytest
import torch

from warpsmith.ops.reduction.heuristics import plan_reduce_and_apply
from warpsmith.ops.reduction.layout import Lines, Policy, axes_of, per_column, per_line
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.loaded_plan import planned
from warpsmith.runtime.nvrtc import KernelBuildError, compile_kernel
from warpsmith.runtime.plan import View, instance

pytestmark = pytest.mark.slow

F32, BF16 = torch.float32, torch.bfloat16
SOURCE = Path(__file__).with_name("rms_norm.cu")
H100 = Gpu(arch=90, sms=132, shared_bytes=227 * 1024, hopper=True)


def plan_rms_norm(gpu, x, y, scale, mean_index, weight, shift, source=SOURCE, state_bytes=20):
    """Along the middle of three dimensions."""
    results = per_line(scale, 1, 3), per_line(mean_index, 1, 3)
    lookups = per_column(weight, 1, 3), per_line(shift, 1, 3)
    outer, along, inner = axes_of(x.shape, x.strides, y.strides, *results, *lookups)
    policy = Policy(source, instance("RmsNorm", x.dtype, y.dtype), state_bytes=state_bytes)
    return plan_reduce_and_apply(gpu, Lines.cut(policy, along, [outer, inner], [x], [y]))


@pytest.mark.parametrize(
    ("shape", "dtype", "out_dtype", "skipped", "kernel"),
    [
        ((3001, 3, 1), BF16, F32, 0, "per_thread"),
        ((5, 133, 1), BF16, F32, 0, "resident"),
        ((2, 40001, 1), F32, F32, 0, "resident"),  # In a cluster.
        ((3, 9, 24), F32, BF16, 0, "resident"),  # A vector spans four columns.
        ((301, 61, 7), F32, F32, 0, "staged"),
        ((3, 20011, 3), F32, F32, 0, "merge"),
        ((2, 300001, 1), F32, F32, 0, "apply"),
        ((3, 300000, 1), BF16, BF16, 1, "resident"),  # Shifted into vectors.
        ((2, 600000, 1), BF16, BF16, 1, "staged"),
    ],
)
def test_rms_norm(shape, dtype, out_dtype, skipped, kernel, emulated):
    outer, length, inner = shape
    x = torch.randn(outer, skipped + length, inner).to(dtype)[:, skipped:]
    weight = torch.randn(2 * length)[::2]
    shift = torch.randint(-3, 4, (inner, outer), dtype=torch.int32).T
    y = torch.full(shape, torch.nan, dtype=out_dtype)
    scale, mean_index = torch.full((2, outer, inner), torch.nan)
    tensors = (x, y, scale, mean_index, weight, shift)
    planned(plan_rms_norm)(tensors)(*tensors)
    assert kernel in emulated

    shifted = x.double() + shift[:, None]
    expected = shifted.square().mean(1).rsqrt()
    torch.testing.assert_close(scale, expected.float(), rtol=1e-5, atol=0)
    torch.testing.assert_close(
        mean_index, torch.full_like(scale, (length - 1) / 2), rtol=1e-5, atol=0
    )
    torch.testing.assert_close(y, (shifted * expected[:, None] * weight[:, None]).to(out_dtype))


def first_kernel(**policy):
    meta = torch.device("meta")
    x, line = View((64, 512, 1), (512, 1, 1), F32, meta), View((64, 1), (1, 1), F32, meta)
    views = (x, x, line, line, View((512,), (1,), F32, meta), line)
    return plan_rms_norm(H100, *views, **policy).launches[0].kernel


def test_a_state_that_outgrows_its_room_does_not_build():
    with pytest.raises(KernelBuildError, match="state_bytes"):
        compile_kernel(first_kernel(state_bytes=16), H100.arch)


def test_a_policy_may_be_text():
    text = SOURCE.read_text().replace("../../src/warpsmith/ops/reduction/", "")
    one, other = (
        compile_kernel(first_kernel(source=source), H100.arch)
        for source in (text, text.replace("rsqrtf", "sqrtf"))
    )
    assert one.cubin != other.cubin
