"""The fast route against the stock one: the same results, errors, warnings and docstrings."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from warpsmith.compiler import load_inline

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


def matrix(dtype=torch.float32):
    return torch.randn(2, 3, generator=torch.Generator().manual_seed(5)).to(dtype)


def after(call, x):
    return call(x), x


def gradient(m):
    x = matrix().requires_grad_()
    m.maybe(x).sum().backward()
    return x.grad


CALLS = {
    "pointers": lambda m: m.twice(matrix()),
    "check with a message": lambda m: m.twice(torch.ones(3)),
    "check without one": lambda m: m.twice(matrix().t()),
    "pointer of the wrong type": lambda m: m.twice(matrix(torch.float64)),
    "not a tensor": lambda m: m.twice(None),
    "too many arguments": lambda m: m.twice(matrix(), 1),
    "unknown keyword": lambda m: m.twice(x=matrix()),
    "a parameter": lambda m: m.twice(torch.nn.Parameter(matrix())),
    "dispatch on double": lambda m: m.dispatched(matrix(torch.float64).t()),
    "dispatch on bfloat16": lambda m: m.dispatched(matrix(torch.bfloat16)),
    "dispatch on int": lambda m: m.dispatched(matrix(torch.int32)),
    "operators": lambda m: m.operators(matrix()),
    "operators on integers": lambda m: m.operators(matrix(torch.int64)),
    "scalars": lambda m: m.plain(1, -2.1, True, "é", (3, 4), 5, 2**40),
    "converted scalars": lambda m: m.plain(
        np.int64(1), 2, 0, b"x", range(2), True, torch.tensor(1)
    ),
    "a float for an int": lambda m: m.plain(1.5, 2.0, True, "", [], 0, 0),
    "an int too large": lambda m: m.plain(2**31, 2.0, True, "", [], 0, 0),
    "a negative size": lambda m: m.plain(1, 2.0, True, "", [], 0, -1),
    "a string for a vector": lambda m: m.plain(1, 2.0, True, "", "12", 0, 0),
    "defaults": lambda m: (m.maybe(), m.maybe(matrix()), m.maybe(scale=None, x=matrix())),
    "sizes and dtypes": lambda m: m.make(torch.Size([2, 1]), 2.5, torch.half, torch.device("cpu")),
    "nesting": lambda m: m.nested([(matrix(), 2), [matrix(), 3]]),
    "a tuple too long": lambda m: m.nested([(matrix(), 2, 3)]),
    "in place": lambda m: after(m.in_place, matrix()),
    "identity": lambda m: m.same(x := matrix()) is x,
    "undefined": lambda m: m.undefined(),
    "item": lambda m: m.narrow_item(torch.tensor(7.9)),
    "item overflows": lambda m: m.narrow_item(torch.tensor(2**40)),
    "overloads": lambda m: [m.which(x) for x in (1.0, 1, matrix())],
    "no overload": lambda m: m.which("x"),
    "autograd": gradient,
    "docstrings": lambda m: [m.__doc__, *(f.__doc__ for f in vars(m).values() if callable(f))],
    **{f"failure {i}": lambda m, i=i: m.fail(i, matrix()) for i in range(9)},
    **{f"bare failure {i}": lambda m, i=i: m.fail_bare(i, matrix()) for i in range(8)},
}

CUDA_CALLS = {
    "on a side stream": lambda m: on_side_stream(m.scale, matrix().cuda()),
    "half": lambda m: m.scale(matrix(torch.half).cuda().t()),
    "on the CPU": lambda m: m.scale(matrix()),
    "the stream": lambda m: on_side_stream(lambda _: m.stream() == current_stream(), None),
    "the GPU": lambda m: m.multiprocessors(),
    "a bad launch": lambda m: m.bad_launch(),
}


def current_stream():
    return torch.cuda.current_stream().cuda_stream


def on_side_stream(call, x):
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        result = call(x)
    torch.cuda.synchronize()
    return result


def describe(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, value.stride(), value.requires_grad, value.tolist()
    if isinstance(value, list | tuple):
        return type(value), [describe(item) for item in value]
    return type(value), value


def outcome(call, module):
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = describe(call(module))
        except Exception as error:
            result = type(error), str(error)
    return result, [str(warning.message) for warning in caught]


def both_routes(*args, **kwargs):
    modules = [load_inline(*args, **kwargs, stock_build=stock) for stock in (False, True)]
    assert [module.__warpsmith_build__.route for module in modules] == ["fast", "stock"]
    return modules


@pytest.fixture(scope="module")
def modules(cxx):
    return both_routes("parity", (HERE / "parity.cpp").read_text())


@pytest.fixture(scope="module")
def cuda_modules(nvcc):
    declarations = "at::Tensor scale(at::Tensor); long stream(); int multiprocessors();"
    return both_routes(
        "parity",
        [declarations, "void bad_launch();"],
        (HERE / "parity.cu").read_text(),
        functions=["scale", "stream", "multiprocessors", "bad_launch"],
    )


@pytest.mark.parametrize("name", CALLS)
def test_same_outcome(modules, name):
    fast, stock = (outcome(CALLS[name], module) for module in modules)
    assert fast == stock


def test_the_outcomes_are_the_right_ones(modules):
    fast, _ = modules
    assert torch.equal(fast.twice(matrix()), 2 * matrix())
    assert len(fast.operators(matrix())) == 26
    with pytest.raises(
        RuntimeError, match=r"expected a matrix, got \[3\] of float \(Float\) on cpu"
    ):
        fast.twice(torch.ones(3))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CUDA_CALLS)
def test_same_outcome_on_the_gpu(cuda_modules, name):
    fast, stock = (outcome(CUDA_CALLS[name], module) for module in cuda_modules)
    assert fast == stock


@pytest.mark.gpu
def test_the_kernel_runs_on_the_current_stream(cuda_modules):
    fast, _ = cuda_modules
    x = torch.randn(5, 7, device="cuda")
    assert torch.equal(on_side_stream(fast.scale, x), 3 * x)
    assert on_side_stream(lambda _: fast.stream() == current_stream() != 0, None)
