"""Corners of autograd on the kernels' route, against the PyTorch path in float64."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import warpsmith as ws

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("emulated")]

OPERATORS = [lambda x: ws.l1_normalize(x, 1), lambda x: ws.logsumexp(x, 1)]


def assert_as_in_float64(compute, *inputs):
    got, expected = compute(*inputs), compute(*(tensor.double() for tensor in inputs))
    assert (got.double() - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("operator", OPERATORS)
def test_an_incoming_gradient_keeps_its_tangent(operator):
    def tangent_of_gradient(x):
        out = operator(x.requires_grad_())
        with forward_ad.dual_level():
            seed = forward_ad.make_dual(out.detach().cos(), out.detach().sin())
            return forward_ad.unpack_dual(torch.autograd.grad(out, x, seed)[0]).tangent

    assert_as_in_float64(tangent_of_gradient, torch.randn(9, 64))


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_second_derivative_under_hooks_on_saved_tensors(operator):
    def second_derivative(x):
        with torch.autograd.graph.save_on_cpu():
            out = checkpoint(operator, x.requires_grad_(), use_reentrant=False)
            (gradient,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
            return torch.autograd.grad(gradient.square().sum(), x)[0]

    assert_as_in_float64(second_derivative, torch.randn(9, 64))


@pytest.mark.parametrize("operator", OPERATORS)
def test_functionalize(operator):
    assert_as_in_float64(torch.func.functionalize(operator), torch.randn(9, 64))


def test_vmap_over_no_parameters():
    log_prob = torch.vmap(ws.mixture_log_prob, (None, 0, None, None))
    out = log_prob(torch.randn(5, 4), torch.rand(0, 2), torch.randn(2, 4), torch.ones(2, 4))
    assert out.shape == (0, 5)


@pytest.mark.parametrize("shape", [(9, 64), (1, 270001)])
@pytest.mark.parametrize(("scale", "grad_scale"), [(1e30, 2.0**24), (1e-36, 1e-7)])
def test_the_gradient_of_l1_normalize_at_the_ends_of_the_range(shape, scale, grad_scale):
    def gradient(x, seed):
        return torch.autograd.grad(ws.l1_normalize(x.requires_grad_()), x, seed)[0]

    x = scale * torch.randn(shape)
    assert_as_in_float64(gradient, x, grad_scale * x.sign() * torch.rand(shape))
