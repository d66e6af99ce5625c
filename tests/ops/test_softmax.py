"""softmax and log_softmax against float64."""

import math
import weakref
from functools import partial

import pytest
import torch

import warpsmith as ws

from . import cases
from .cases import each, each_with_a_dtype, on, randn
from .checks import assert_accurate, check

both = each("name", ["softmax", "log_softmax"])
SHAPES = [
    ((70001, 3), 1),
    ((301, 100), 1),
    ((67, 4096), 1),
    ((9, 32768), 1),
    ((9, 50257), -1),
    ((5, 151936), 1),
    ((3, 2**20 + 1), 1),
    ((300, 264), 0),
    ((1001, 61, 37), 1),
    ((20011, 64), 0),
    ((2, 4, 33, 129), 3),
]


def check_softmax(name, x, dim, dtype=None, **how):
    __tracebackhide__ = True

    def reference(x):
        return getattr(torch, name)(x, dim, dtype=None if x.dtype is torch.float64 else dtype)

    ours = partial(getattr(ws, name), dim=dim, dtype=dtype)
    check(ours, reference, {"x": x}, dtype=dtype, logarithms=[0] * ("log" in name), **how)


@on("cuda")
@both
@each_with_a_dtype("shape, dim", SHAPES)
def test_shapes(device, name, shape, dim, dtype):
    # So far below zero that a single zero taken for padding would outweigh its line.
    check_softmax(name, (randn(shape, torch.float32, device, 3) - 20).to(dtype), dim)


@on("portable")
@each_with_a_dtype("shape", [(9, 50257), (40, 262144)])
def test_long_rows_without_clusters(device, shape, dtype):
    check_softmax("softmax", randn(shape, dtype, device, 3), 1)


@on("cpu", "cuda")
@each_with_a_dtype("layout, gradient_layout", cases.LAYOUT_PAIRS[:9:2])
def test_layouts(device, layout, gradient_layout, dtype):
    x = layout(randn((37, 1030), dtype, device, 3))
    check_softmax("softmax", x, 1, cotangent_layout=gradient_layout)
    assert ws.softmax(x).is_contiguous()


@on("cuda")
@both
@each_with_a_dtype("shape", [(9, 33, 50257), (5, 17, 250002)])
def test_all_tokens_but_the_last(device, name, shape, dtype):
    check_softmax(name, (randn(shape, torch.float32, device, 3) - 20).to(dtype)[:, :-1], -1)


@on("cpu", "cuda")
@each("name, shape, dim", [("softmax", (9, 5001), 1), ("log_softmax", (40, 264), 0)])
def test_float32_from_16_bits(device, name, shape, dim):
    check_softmax(name, randn(shape, torch.bfloat16, device, 3), dim, torch.float32)


@on("cpu", "cuda")
@each(
    "given, dtype",
    [(torch.float32, torch.bfloat16), (torch.int64, torch.float32), (torch.float16, torch.float64)],
)
def test_other_dtypes_cast_the_input_first(device, given, dtype):
    x = randn((9, 256), given, device, 9)
    torch.testing.assert_close(ws.softmax(x, dtype=dtype), torch.softmax(x, -1, dtype=dtype))


@on("cpu", "cuda")
@both
@each("offset", [-1e9, 1e4, 3e38])
def test_a_shift_changes_nothing(device, name, offset):
    x = randn((9, 256), torch.float32, device) + offset
    assert_accurate(getattr(ws, name)(x), getattr(torch, name)(x.double() - x[:, :1], -1))


@on("cpu", "cuda")
@both
def test_infinities_and_nan_are_as_in_pytorch(device, name):
    x = randn((4, 256), torch.float32, device)
    x[0], x[1, ::2], x[2, 7], x[3, 7] = -math.inf, -math.inf, math.inf, math.nan
    check_softmax(name, x, 1)


@on("cpu", "cuda")
@each("shape", [(), (0, 5), (5, 0), (1,)])
def test_scalars_and_empty_tensors(device, shape):
    x = torch.randn(shape, device=device, requires_grad=True)
    ws.softmax(x).sum().backward()
    assert torch.equal(ws.softmax(x), x.softmax(-1))
    assert not x.grad.any()


@on("cpu", "cuda")
def test_only_the_result_is_kept_for_the_backward_pass(device):
    x = randn((9, 256), torch.float32, device).requires_grad_() + 1
    storage = weakref.ref(x.untyped_storage())
    y = ws.softmax(x)
    del x
    assert y.grad_fn
    assert storage() is None


@on("cpu", "cuda")
def test_autocast_gives_pytorchs_dtype(device):
    x = randn((9, 256), torch.bfloat16, device)
    assert ws.softmax(x).dtype is torch.bfloat16
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(ws.softmax(x), torch.softmax(x, -1))


@pytest.mark.parametrize(
    ("x", "options", "error", "named"),
    [
        ([1.0], {}, TypeError, "x must be a tensor"),
        (torch.ones(3, dtype=torch.int64), {}, TypeError, "x must be torch.float32"),
        (torch.ones(3), {"dtype": torch.int32}, TypeError, "dtype must"),
        (torch.ones(3), {"dim": 1}, IndexError, "dim must"),
        (torch.ones(3), {"dim": None}, TypeError, "dim must"),
    ],
)
def test_bad_arguments_are_named(x, options, error, named):
    with pytest.raises(error, match=named):
        ws.softmax(x, **options)
