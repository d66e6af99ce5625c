"""A call that looks like an earlier one skips the checks, and must still notice what changed."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import warpsmith as ws
from warpsmith.runtime.loaded_plan import LoadedPlan

pytestmark = pytest.mark.gpu


def assert_right(x, dim=1):
    expected = x.double().logsumexp(dim).to(x.dtype)
    torch.testing.assert_close(ws.logsumexp(x, dim), expected)


@pytest.fixture
def x():
    x = torch.randn(64, 64, device="cuda")
    for _ in range(2):  # The first call of a shape leaves no fast path.
        ws.logsumexp(x, 1)
    return x


def test_a_repeated_call_needs_no_plan_and_gets_a_new_output(x, monkeypatch):
    monkeypatch.setattr(LoadedPlan, "__call__", None)
    first, second = ws.logsumexp(x, 1), ws.logsumexp(x + 1, 1)
    torch.testing.assert_close(first, x.logsumexp(1))
    torch.testing.assert_close(second, first + 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.T,
        lambda x: x.half(),
        lambda x: x.double(),
        lambda x: x.cpu(),
        lambda x: torch._neg_view(x),
        lambda x: torch.cat((x.new_zeros(1), x.flatten()))[1:].view_as(x),
    ],
)
def test_another_tensor_of_the_same_shape(x, change):
    assert_right(change(x))


def test_another_dimension(x):
    assert_right(x, 0)


def test_a_gradient_is_recorded_after_a_call_without_one(x):
    x.requires_grad_()
    for _ in range(4):
        with torch.no_grad():
            assert not ws.logsumexp(x, 1).requires_grad
        (gradient,) = torch.autograd.grad(ws.logsumexp(x, 1).sum(), x)
        torch.testing.assert_close(gradient, x.softmax(1))


def test_autocast_turned_on(x):
    x = x.half()
    for _ in range(2):
        assert ws.logsumexp(x, 1).dtype == torch.float16
    with torch.autocast("cuda"):
        assert ws.logsumexp(x, 1).dtype == torch.logsumexp(x, 1).dtype


def test_a_dispatch_mode_sees_the_call(x):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **(keywords or {}))

    with Watch():
        ws.logsumexp(x, 1)
    assert torch.ops.warpsmith.logsumexp.default in seen


def test_a_workspace_is_given_back():
    x = torch.randn(2, 2**20, device="cuda")
    assert_right(x)
    assert_right(x)
    before = torch.cuda.memory_allocated()
    assert_right(x)
    assert torch.cuda.memory_allocated() == before
