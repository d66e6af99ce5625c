import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import warpsmith as ws
from warpsmith.runtime import driver, gpu

from . import cases, references
from .cases import along, each, each_dtype, each_with_a_dtype, on, randn
from .checks import assert_accurate, check

each_line = each_with_a_dtype("count, length, dim", cases.LINES)


def check_l1(x, dim, reduction="mean", eps=0.0, **options):
    __tracebackhide__ = True
    if x.numel() and x.shape[dim] == 1:  # The gradient's two terms, of size 1/|x|, cancel.
        options["gradient_floor"] = x.double().reciprocal().norm().item()
    keywords = {"dim": dim, "reduction": reduction, "eps": eps}
    ours, reference = (partial(f, **keywords) for f in (ws.l1_normalize, references.l1_normalize))
    check(ours, reference, {"x": x}, **options)


@each_with_a_dtype("shape", cases.ROWS)
def test_rows(device, shape, dtype):
    check_l1(randn(shape, dtype, device), 1)


@each_dtype
@each("length", [30522, 65535])
def test_vocabulary_rows_at_every_alignment(device, length, dtype):
    check_l1(randn((9, length), dtype, device), -1)


@on("cuda", "portable")
@each("shape, dtype", [((2**24 + 3,), torch.float32), ((2, 2**22 + 1), torch.bfloat16)])
def test_rows_too_long_for_the_chip(device, shape, dtype):
    check_l1(randn(shape, dtype, device), -1)


@each_with_a_dtype("shape, dim", cases.COLUMNS)
def test_outer_and_middle_dimensions(device, shape, dim, dtype):
    check_l1(randn(shape, dtype, device), dim)


@each("layout, cotangent_layout", cases.LAYOUT_PAIRS)
@each_with_a_dtype("shape, dim", cases.VIEWED)
def test_layouts(device, shape, dim, dtype, layout, cotangent_layout):
    check_l1(layout(randn(shape, dtype, device)), dim, cotangent_layout=cotangent_layout)


@on("cuda")
def test_a_gradient_that_lies_across_long_rows(device):
    check_l1(randn((3, 2**18 + 5), torch.float32, device), 1, cotangent_layout=cases.transposed)


def test_channels_last(device):
    images = randn((2, 32, 9, 11), torch.float32, device)
    for dim in range(4):
        check_l1(images.contiguous(memory_format=torch.channels_last), dim)


def test_overlapping_windows(device):
    check_l1(randn((999,), torch.float32, device).unfold(0, 100, 3), 1)


@each_line
def test_every_element_counts_once(device, count, length, dim, dtype):
    lines = cases.with_outliers(randn((count, length), dtype, device, 1e-2), -length / 100)
    check_l1(along(lines, dim), dim)


@each_line
def test_sum_reduction(device, count, length, dim, dtype):
    check_l1(along(randn((count, length), dtype, device, 0.1), dim), dim, "sum")


def test_sum_reduction_is_pytorchs_normalize(device):
    x = randn((9, 256), torch.float32, device)
    x[3] = 0
    expected = F.normalize(x.double(), p=1, dim=1, eps=1e-12)
    assert_accurate(ws.l1_normalize(x, reduction="sum", eps=1e-12), expected)


def test_default_is_the_mean_over_dimension_one(device):
    x = torch.tensor([[[1.0], [-3.0]]], device=device)
    assert_accurate(ws.l1_normalize(x), [[[0.5], [-1.5]]])


@each("reduction", ["mean", "sum"])
@each_line
def test_eps_clamps_the_small_lines_alone(device, count, length, dim, dtype, reduction):
    lines = randn((count, length), dtype, device)
    lines[::2] *= 0.02
    check_l1(along(lines, dim), dim, reduction, eps=0.1 * (length if reduction == "sum" else 1))


@each("eps", [0.0, 1e-12])
@each_line
def test_zero_and_non_finite_lines(device, count, length, dim, dtype, eps):
    lines = randn((count, length), dtype, device)
    lines[1] = 0
    lines[3, -1] = math.inf
    lines[5, length // 2] = math.nan
    lines[7, 0] = -math.inf
    check_l1(along(lines, dim), dim, eps=eps, backward=False)


@each_dtype
def test_zero_row(device, dtype):
    x = torch.zeros(9, 256, dtype=dtype, device=device)
    assert ws.l1_normalize(x).isnan().all()
    assert (ws.l1_normalize(x, eps=1e-12) == 0).all()
    check_l1(x, 1, eps=1e-12)


@each_line
def test_gradient_at_zero_elements(device, count, length, dim, dtype):
    lines = randn((count, length), dtype, device)
    lines[:, 2:] = 0
    lines[:, -1] = -0.0
    check_l1(along(lines, dim), dim, "sum")


@each_line
def test_subnormal_to_huge_lines(device, count, length, dim, dtype):
    info = torch.finfo(dtype)
    smallest = info.tiny * info.eps
    scales = [smallest, 20 * smallest, info.tiny, info.tiny**0.5, 1, min(1e30, info.max / 8)]
    scales = torch.tensor(scales, dtype=torch.float64, device=device).repeat(count)[:count, None]
    lines = (randn((count, length), torch.float64, device) * scales).to(dtype)
    check_l1(along(lines, dim), dim, backward=False)


@each("scale", [1e-30, 1e30])
@each("count, length, dim", cases.LINES[1::2])
def test_gradient_where_the_squared_norm_leaves_float32(device, count, length, dim, scale):
    check_l1(along(randn((count, length), torch.float32, device, scale), dim), dim)


def test_float16_sum_beyond_its_range(device):
    check_l1(randn((9, 4099), torch.float16, device, 1e3), 1, "sum", backward=False)


@on("cpu", "cuda")
@each("shape, dim", [((0, 5), 1), ((5, 0), 1), ((0,), 0), ((3, 0, 2), 0), ((3, 4, 0), 1)])
def test_empty(device, shape, dim):
    check_l1(randn(shape, torch.float16, device), dim)


@on("cpu", "cuda")
def test_zero_dimensional(device):
    assert_accurate(ws.l1_normalize(torch.tensor(-3.0, device=device), 0), -1.0)


@on("cpu", "cuda")
@each("dtype", [torch.float64, torch.complex128])
def test_double_precision(device, dtype):
    x = torch.randn(3, 5, dtype=dtype, device=device, requires_grad=True)
    torch.testing.assert_close(ws.l1_normalize(x), references.l1_normalize(x), rtol=1e-12, atol=0)
    assert torch.autograd.gradcheck(ws.l1_normalize, x, fast_mode=True)


@on("cpu", "cuda")
def test_complex64(device):
    x = torch.randn(3, 5, dtype=torch.complex64, device=device)
    torch.testing.assert_close(ws.l1_normalize(x), references.l1_normalize(x))


@on("cpu", "cuda")
def test_errors_name_the_argument(device):
    x = torch.ones(3, 4, device=device)
    for dim in (2, -3):
        with pytest.raises(IndexError, match="dim"):
            ws.l1_normalize(x, dim)
    with pytest.raises(ValueError, match="reduction"):
        ws.l1_normalize(x, reduction="max")
    with pytest.raises(TypeError, match=r"\bx\b"):
        ws.l1_normalize(x.long())


@pytest.mark.gpu
@pytest.mark.usefixtures("fresh_plans")
def test_a_process_with_fewer_sms_than_the_gpu_reports(monkeypatch):
    facts, launcher, loaded = gpu.describe_gpu(0), driver.Launcher, []
    monkeypatch.setattr(gpu, "describe_gpu", lambda _: replace(facts, sms=4 * facts.sms))
    monkeypatch.setattr(driver, "Launcher", lambda *plan: loaded.append(plan[0]) or launcher(*plan))
    check_l1(randn((4, 1 << 24), torch.float32, "cuda"), 1)
    assert [launches[-1].cooperative for launches in loaded[:2]] == [True, False]
