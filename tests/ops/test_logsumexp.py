import math
from functools import partial

import pytest
import torch

import warpsmith as ws

from . import cases, references
from .cases import along, each, each_dtype, each_with_a_dtype, on, randn
from .checks import assert_accurate, check

INF, NAN = math.inf, math.nan
each_line = each_with_a_dtype("count, length, dim", cases.LINES)


def check_logsumexp(x, dim, keepdim=False, **options):
    __tracebackhide__ = True
    ours, reference = (
        partial(f, dim=dim, keepdim=keepdim) for f in (ws.logsumexp, references.logsumexp)
    )
    check(ours, reference, {"x": x}, logarithms=[0], **options)


@each_with_a_dtype("shape", cases.ROWS)
def test_rows(device, shape, dtype):
    check_logsumexp(randn(shape, dtype, device, 2), 1)


@each_dtype
@each("length", [30522, 65535])
def test_vocabulary_rows_at_every_alignment(device, length, dtype):
    check_logsumexp(randn((9, length), dtype, device, 2), -1)


@on("cuda", "portable")
@each("shape, dtype", [((2**24 + 3,), torch.float32), ((2, 2**22 + 1), torch.bfloat16)])
def test_very_long_rows(device, shape, dtype):
    check_logsumexp(randn(shape, dtype, device), -1)


@each_with_a_dtype("shape, dim", cases.COLUMNS)
def test_outer_and_middle_dimensions(device, shape, dim, dtype):
    check_logsumexp(randn(shape, dtype, device, 2), dim)


@each(
    "layout, keepdim", [(cases.contiguous, False), (cases.transposed, True), (cases.cropped, True)]
)
@each_with_a_dtype("shape, dims", cases.SEVERAL_DIMS)
def test_several_dimensions(device, shape, dims, dtype, layout, keepdim):
    check_logsumexp(layout(randn(shape, dtype, device, 2)), dims, keepdim)


@each("dim", [0, 1, -1, (1,), [0, 1]])
def test_keepdim(device, dim):
    check_logsumexp(randn((4, 10, 32), torch.float32, device), dim, keepdim=True)


@each("layout, cotangent_layout", cases.LAYOUT_PAIRS)
@each_with_a_dtype("shape, dim", cases.VIEWED)
def test_layouts(device, shape, dim, dtype, layout, cotangent_layout):
    x = layout(randn(shape, dtype, device, 2))
    check_logsumexp(x, dim, cotangent_layout=cotangent_layout)


def test_channels_last(device):
    images = randn((2, 32, 9, 11), torch.float32, device)
    for dim in (0, 1, 2, 3, (2, 3)):
        check_logsumexp(images.contiguous(memory_format=torch.channels_last), dim)


def test_overlapping_windows(device):
    check_logsumexp(randn((999,), torch.float32, device).unfold(0, 100, 3), 1)


@each_line
def test_every_element_counts_once(device, count, length, dim, dtype):
    lines = cases.with_outliers(randn((count, length), dtype, device) - 20, 0)
    check_logsumexp(along(lines, dim), dim)


@each_line
def test_maximum_that_keeps_rising_or_falling(device, count, length, dim, dtype):
    lines = torch.linspace(-200, 3, length, device=device).repeat(count, 1).to(dtype)
    lines[::2] = lines[::2].flip(1)
    check_logsumexp(along(lines, dim), dim)


@each_dtype
@each("row, expected", [((-INF, -INF), -INF), ((INF, 0), INF), ((1, NAN), NAN), ((), -INF)])
def test_non_finite_results(device, row, expected, dtype):
    assert_accurate(ws.logsumexp(torch.tensor(row, dtype=dtype, device=device), 0), expected)


@each_line
def test_non_finite_lines(device, count, length, dim, dtype):
    lines = randn((count, length), dtype, device)
    lines[0] = -INF
    lines[1, -1] = INF
    lines[2, length // 2] = NAN
    lines[3, 0], lines[3, -1] = INF, NAN
    lines[4, 0], lines[4, -1] = NAN, INF
    lines[5, 0], lines[5, 1], lines[5, -1] = INF, -INF, INF
    lines[6, :-1], lines[6, -1] = -INF, NAN
    lines[7] = INF
    check_logsumexp(along(lines, dim), dim, backward=False)


@each_line
def test_masked_elements_take_no_gradient(device, count, length, dim, dtype):
    lines = randn((count, length), dtype, device)
    lines[0] = -INF
    lines[1, :-1] = -INF
    lines[2, 1:] = -INF
    lines[3, : length // 2] = -INF
    lines[4, ::2] = -INF
    lines[-1] = -INF
    check_logsumexp(along(lines, dim), dim)


@each_dtype
def test_gradient_is_zero_where_all_are_minus_infinity(device, dtype):
    x = torch.full((2,), -INF, dtype=dtype, device=device, requires_grad=True)
    for create_graph in (False, True):
        (gradient,) = torch.autograd.grad(ws.logsumexp(x, 0), x, create_graph=create_graph)
        assert gradient.tolist() == [0, 0]


@each_line
def test_subnormal_to_huge_values(device, count, length, dim, dtype):
    info = torch.finfo(dtype)
    huge = min(1e30, info.max / 8)
    noise = along(randn((count, length), torch.float32, device), dim)
    for x in (noise * info.tiny / 8, noise * 100, noise * huge, -huge * (1 + noise.abs())):
        check_logsumexp(x.to(dtype), dim, backward=False)


@each_line
def test_lines_masked_with_the_lowest_finite_value(device, count, length, dim, dtype):
    lines = randn((count, length), dtype, device)
    lines[:, : length // 2] = torch.finfo(dtype).min
    check_logsumexp(along(lines, dim), dim)
    lines[0] = torch.finfo(dtype).min
    check_logsumexp(along(lines, dim), dim, backward=False)


@each("offset", [-1000, 1e4])
@each("count, length, dim", cases.LINES[1::2])
def test_far_from_zero(device, count, length, dim, offset):
    check_logsumexp(along(randn((count, length), torch.float32, device) + offset, dim), dim)


def test_sum_beyond_the_range_of_float16(device):
    zeros = torch.zeros(65536, dtype=torch.float16, device=device)
    assert ws.logsumexp(zeros, 0).item() == pytest.approx(11.09, abs=0.005)
    check_logsumexp(zeros, 0)


@on("cpu", "cuda")
@each("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8])
def test_integers_give_floats(device, dtype):
    result = ws.logsumexp(torch.tensor([20, 30, 100], dtype=dtype, device=device), 0)
    assert result.dtype == torch.float32
    assert_accurate(result, 100.0)


@on("cpu", "cuda")
def test_booleans_give_floats(device):
    x = torch.tensor([True, False], device=device)
    torch.testing.assert_close(ws.logsumexp(x, 0), torch.logsumexp(x, 0))


@each_dtype
def test_second_derivative_at_a_tie(device, dtype):
    x = torch.zeros(2, dtype=dtype, device=device)
    hessian = torch.autograd.functional.hessian(partial(ws.logsumexp, dim=0), x)
    eager = torch.autograd.functional.hessian(partial(torch.logsumexp, dim=0), x)
    assert_accurate(hessian, [[0.25, -0.25], [-0.25, 0.25]], eager)


@on("cpu", "cuda")
@each("keepdim", [False, True])
@each("shape, dim", [((0, 5), 1), ((5, 0), 1), ((0,), 0), ((3, 0, 2), 0), ((3, 0, 2), (1, 2))])
def test_empty(device, shape, dim, keepdim):
    check_logsumexp(randn(shape, torch.float16, device), dim, keepdim)


@on("cpu", "cuda")
@each("dim, keepdim", [(0, False), (-1, True)])
def test_zero_dimensional(device, dim, keepdim):
    check_logsumexp(randn((), torch.float32, device), dim, keepdim)


@on("cpu", "cuda")
@each("dtype", [torch.float64, torch.complex128])
def test_double_precision(device, dtype):
    x = torch.randn(3, 5, dtype=dtype, device=device, requires_grad=True)
    torch.testing.assert_close(ws.logsumexp(x, 1), torch.logsumexp(x, 1), rtol=0, atol=1e-12)
    assert torch.autograd.gradcheck(partial(ws.logsumexp, dim=1), x, fast_mode=True)


@on("cpu")
def test_complex64(device):
    x = torch.randn(3, 5, dtype=torch.complex64, device=device) + 200
    torch.testing.assert_close(ws.logsumexp(x, 1), torch.logsumexp(x, 1))


@on("cpu", "cuda")
def test_errors_name_the_argument(device):
    x = torch.ones(3, 4, device=device)
    for dim in (2, -3, (0, 2)):
        with pytest.raises(IndexError, match="dim"):
            ws.logsumexp(x, dim)
    with pytest.raises((IndexError, ValueError), match="dim"):
        ws.logsumexp(x, (1, -1))
