"""Both passes of a training step repeat from their fast paths, on new tensors."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from ops.cases import OPERATORS
from ops.checks import assert_alike, cast, forward_backward

import warpsmith as ws
from warpsmith.ops.core import routes
from warpsmith.ops.importance_sampling import function as importance_sampling
from warpsmith.ops.l1_normalize import function as l1_normalize
from warpsmith.ops.logsumexp import function as logsumexp
from warpsmith.ops.softmax import function as softmax
from warpsmith.ops.token_log_probs import linear
from warpsmith.runtime import fast_path
from warpsmith.runtime.loaded_plan import LoadedPlan

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("direct")]


@pytest.fixture(autouse=True)
def public_fast_paths(direct, monkeypatch):
    for module in (l1_normalize, logsumexp, softmax, importance_sampling):
        monkeypatch.setattr(module, "is_plain", routes.is_plain)


ONE_PLAN = ["l1_normalize", "logsumexp", "softmax", "token_log_probs", "self_normalize"]


@pytest.mark.parametrize("name", ONE_PLAN)
def test_a_third_step_needs_no_plan(name, monkeypatch):
    operator = OPERATORS[name]
    for _ in range(2):
        forward_backward(operator.function, operator.inputs("cpu"))
    monkeypatch.setattr(LoadedPlan, "__call__", None)
    inputs = operator.inputs("cpu")
    exact = forward_backward(operator.reference, cast(inputs, torch.float64))
    assert_alike(forward_backward(operator.function, inputs), [t.float() for t in exact])


def test_gradients_of_other_outputs_get_another_path():
    logits, labels = torch.randn(9, 256, requires_grad=True), torch.arange(9)
    for used in (0, 1, 2) * 3:
        got, exact = (ws.token_log_probs(x, labels)[used] for x in (logits, logits.double()))
        assert_alike(*(torch.autograd.grad(out, logits, torch.ones(9)) for out in (got, exact)))


def test_a_second_derivative_after_plain_steps():
    def gradient(x, **how):
        return torch.autograd.grad(ws.logsumexp(x, 1), x, torch.ones(9).to(x), **how)[0]

    def second(x):
        return torch.autograd.grad(gradient(x, create_graph=True).square().sum(), x)[0].float()

    x = torch.randn(9, 256, requires_grad=True)
    gradient(x), gradient(x)
    assert_alike(second(x), second(x.double()))


def test_a_shape_that_comes_once_costs_no_recording(monkeypatch):
    monkeypatch.setattr(fast_path, "_FastPath", None)
    for rows in (9, 10):
        x = torch.randn(rows, 256, requires_grad=True)
        assert_alike(*torch.autograd.grad(ws.logsumexp(x, 1).sum(), x), x.softmax(1).detach())


def test_layouts_and_grad_modes_of_one_shape_keep_their_paths(monkeypatch):
    def check_all():
        x = torch.randn(256, 256, requires_grad=True)
        for view in (x, x.T):
            with torch.no_grad():
                assert not ws.logsumexp(view, 1).requires_grad
            assert not ws.logsumexp(view.detach(), 1).requires_grad
            (gradient,) = torch.autograd.grad(ws.logsumexp(view, 1), view, torch.ones(256))
            assert_alike(gradient, view.softmax(1).detach())

    check_all(), check_all()
    monkeypatch.setattr(LoadedPlan, "__call__", None)
    check_all()


@pytest.fixture
def trained():
    """An input whose step has its fast paths."""
    x = torch.randn(9, 256, requires_grad=True)
    for _ in range(2):
        torch.autograd.grad(ws.logsumexp(x, 1), x, torch.ones(9))
    return x


def test_a_fast_path_keeps_no_tensor_alive(trained):
    x = trained.detach().clone().requires_grad_()
    out = ws.logsumexp(x, 1)
    references = [weakref.ref(x), weakref.ref(out)]
    del x, out
    assert [reference() for reference in references] == [None, None]


def test_a_replayed_step_notices_an_input_changed_in_place(trained):
    out = ws.logsumexp(trained, 1)
    trained.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_gradients_with_no_memory_of_their_own(trained):
    out = ws.logsumexp(trained, 1)
    seeds = torch.randn(3, 9)
    (batched,) = torch.autograd.grad(out, trained, seeds, is_grads_batched=True, retain_graph=True)
    assert_alike(batched, seeds[..., None] * trained.softmax(1).detach())
    assert not torch.autograd.grad(out, trained, torch._efficientzerotensor(9))[0].any()


def test_an_absent_tensor_keeps_its_place(monkeypatch):
    def check_both():
        logits, labels = torch.randn(9, 256, requires_grad=True), torch.arange(9)
        for weight in (None, torch.rand(256)):
            losses = (f(logits, labels, weight) for f in (ws.cross_entropy, F.cross_entropy))
            assert_alike(*(torch.autograd.grad(loss, logits) for loss in losses))

    check_both(), check_both()
    monkeypatch.setattr(LoadedPlan, "__call__", None)
    check_both()


def test_each_alignment_has_its_own_path(monkeypatch):
    def check_rows():
        logits, labels = torch.randn(4, 1001), torch.randint(1001, (4,))
        for row in zip(logits, labels, strict=True):
            exact = ws.token_log_probs(row[0].double(), row[1])
            assert_alike(ws.token_log_probs(*row), [t.float() for t in exact])

    check_rows(), check_rows()
    monkeypatch.setattr(LoadedPlan, "__call__", None)
    check_rows()


def test_no_chunk_of_the_linear_head_outlives_its_turn(monkeypatch):
    def noting(*arguments):
        alive.append(sum(chunk() is not None for chunk in chunks))
        chunks.append(weakref.ref((gradient := slice_gradient(*arguments)).untyped_storage()))
        return gradient

    chunks, alive, slice_gradient = [], [], linear.slice_gradient
    monkeypatch.setattr(linear, "slice_gradient", noting)
    monkeypatch.setattr(linear, "CHUNK_BYTES", {"cpu": 1, "cuda": 1})
    hidden, weight = torch.randn(9, 8, requires_grad=True), torch.randn(1024, 8)
    ws.linear_token_log_probs(hidden, weight, torch.arange(9)).log_prob.sum().backward()
    assert alive == [0] * 4
