"""Autograd, `torch.func` and autocast."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import warpsmith as ws

from .. import references
from ..cases import OPERATORS, each, each_dtype, each_operator, on, randn
from ..checks import (
    as_tuple,
    assert_accurate,
    assert_alike,
    cast,
    cotangents_for,
    forward_backward,
    same_bits,
    track,
)

pytestmark = on("cpu", "cuda")


def loss_of(function):
    """Not linear, so that the incoming gradient has a derivative, and no output dominates."""
    return lambda *tensors: sum(output.asinh().sum() for output in as_tuple(function(*tensors)))


def assert_derivatives_match(derive, operator, inputs):
    """Holds `derive(function, inputs)`, a sequence of tensors, to the error bound."""
    __tracebackhide__ = True
    ours, eager = derive(operator.function, inputs), derive(operator.reference, inputs)
    exact = derive(operator.reference, cast(inputs, torch.float64))
    for results in zip(ours, exact, eager, strict=True):
        assert_accurate(*results, tolerance=3e-5, floor=0.1)


@each_operator
def test_each_input_alone_gets_its_gradient(device, operator):
    inputs = operator.inputs(device)
    names = list(track(inputs)[1])
    together = forward_backward(operator.function, inputs)[-len(names) :]
    for name, expected in zip(names, together, strict=True):
        tracked, leaves = track(inputs, [name])
        outputs = as_tuple(operator.function(*tracked.values()))
        pairs = zip(outputs, cotangents_for(outputs), strict=True)
        sum((output * cotangent).sum() for output, cotangent in pairs).backward()
        assert_alike(leaves[name].grad, expected)


@each_operator
def test_backward_twice_through_one_graph(device, operator):
    inputs, leaves = track(operator.inputs(device))
    loss = loss_of(operator.function)(*inputs.values())
    first = torch.autograd.grad(loss, list(leaves.values()), retain_graph=True)
    assert_alike(torch.autograd.grad(loss, list(leaves.values())), first)


@each_operator
def test_input_changed_before_backward_gives_no_wrong_gradient(device, operator):
    inputs = operator.inputs(device)
    tracked, leaves = track(inputs)
    leaves = list(leaves.values())
    expected = torch.autograd.grad(loss_of(operator.function)(*tracked.values()), leaves)
    loss = loss_of(operator.function)(*tracked.values())
    with torch.no_grad():
        leaves[0].mul_(2)
    try:
        gradients = torch.autograd.grad(loss, leaves)
    except RuntimeError as error:
        assert "inplace operation" in str(error)
    else:
        assert_alike(gradients, expected)


@each_operator
def test_second_derivatives(device, operator):
    def hessian_vector_product(function, inputs):
        inputs, leaves = track(inputs)
        leaves = list(leaves.values())
        first = torch.autograd.grad(loss_of(function)(*inputs.values()), leaves, create_graph=True)
        return *first, *torch.autograd.grad(first, leaves, cotangents_for(first))

    assert_derivatives_match(hessian_vector_product, operator, operator.inputs(device))


def test_second_derivative_of_logsumexp_beside_a_masked_row(device):
    x = torch.tensor([[0.0, 0.0], [-torch.inf, -torch.inf]], device=device)
    hessian = torch.autograd.functional.hessian(lambda x: ws.logsumexp(x, 1).sum(), x)
    expected = torch.zeros(4, 4)
    expected[:2, :2] = torch.tensor([[0.25, -0.25], [-0.25, 0.25]])
    assert_accurate(hessian.reshape(4, 4), expected)


def test_second_derivatives_ignore_nan_that_has_no_effect(device):
    readout = OPERATORS["pairwise_readout"].inputs(device)
    readout["edge_mask"][:, 0] = 0
    readout["pair_feats"][readout["edge_mask"] == 0] = torch.nan
    weighted = OPERATORS["self_normalize"].inputs(device)
    weighted["log_weights"][::2], weighted["values"][::2] = -torch.inf, torch.nan
    for function, inputs in ((ws.pairwise_readout, readout), (ws.self_normalize, weighted)):
        inputs, leaves = track(inputs)
        leaves = list(leaves.values())
        first = torch.autograd.grad(loss_of(function)(*inputs.values()), leaves, create_graph=True)
        second = torch.autograd.grad(first, leaves, cotangents_for(first))
        assert all(gradient.isfinite().all() for gradient in (*first, *second))


@each_operator
def test_forward_mode(device, operator):
    def tangents(function, inputs):
        names = list(track(inputs)[1])
        directions = cotangents_for(inputs[name] for name in names)
        with forward_ad.dual_level():
            duals = map(forward_ad.make_dual, (inputs[name] for name in names), directions)
            outputs = function(*(inputs | dict(zip(names, duals, strict=True))).values())
            return [forward_ad.unpack_dual(output).tangent for output in as_tuple(outputs)]

    assert_derivatives_match(tangents, operator, operator.inputs(device))


@each_operator
def test_func_grad(device, operator):
    def gradients(function, inputs):
        argnums = tuple(index for index, name in enumerate(inputs) if name != "edge_mask")
        return torch.func.grad(loss_of(function), argnums)(*inputs.values())

    assert_derivatives_match(gradients, operator, operator.inputs(device))


@each_operator
def test_func_jvp_of_grad(device, operator):
    def hessian_vector_product(function, inputs):
        first, *rest = inputs.values()
        gradient = torch.func.grad(lambda x: loss_of(function)(x, *rest))
        return torch.func.jvp(gradient, (first,), tuple(cotangents_for(first)))

    assert_derivatives_match(hessian_vector_product, operator, operator.inputs(device))


@each_operator
def test_batched_incoming_gradients(device, operator):
    """What `jacobian(vectorize=True)` relies on."""

    def gradients(function, inputs):
        inputs, leaves = track(inputs)
        output = as_tuple(function(*inputs.values()))[0]
        batch = cotangents_for(output.expand(3, *output.shape))
        return torch.autograd.grad(output, list(leaves.values()), batch, is_grads_batched=True)

    assert_derivatives_match(gradients, operator, operator.inputs(device))


@each("mapped", ["first", "last", "all"])
@each_operator
def test_vmap_is_a_loop(device, operator, mapped):
    draws = [operator.inputs(device) for _ in range(3)]
    names = list(draws[0])
    chosen = {"first": names[:1], "last": names[-1:], "all": names}[mapped]
    if len(names) > 2:  # Keep each target near its proposal.
        draws = [
            {k: v if k == "edge_mask" else (1 + i / 50) * v for k, v in draws[0].items()}
            for i in range(3)
        ]
    inputs = draws[0] | {name: torch.stack([draw[name] for draw in draws], 1) for name in chosen}
    in_dims = tuple(1 if name in chosen else None for name in names)

    def loop(*tensors):
        given = list(zip(tensors, in_dims, strict=True))
        calls = ([t.select(1, i) if dim else t for t, dim in given] for i in range(3))
        results = [as_tuple(operator.function(*call)) for call in calls]
        return [torch.stack(column) for column in zip(*results, strict=True)]

    vmapped = torch.vmap(operator.function, in_dims)
    assert_alike(vmapped(*inputs.values()), loop(*inputs.values()))
    assert_alike(forward_backward(vmapped, inputs), forward_backward(loop, inputs))


@each_operator
def test_per_sample_gradients(device, operator):
    def gradients(function, inputs):
        first, *rest = inputs.values()
        gradient = torch.func.grad(loss_of(function), tuple({0, len(rest)}))
        in_dims = (0, *[None] * len(rest))
        return torch.vmap(gradient, in_dims)(torch.stack([first, first.flip(0)]), *rest)

    assert_derivatives_match(gradients, operator, operator.inputs(device))


@each("reentrant", [False, True])
@each_operator
def test_activation_checkpointing(device, operator, reentrant):
    def gradients(function, inputs):
        inputs, leaves = track(inputs)
        function(*inputs.values()).backward()
        return [leaf.grad for leaf in leaves.values()]

    inputs, loss = operator.inputs(device), loss_of(operator.function)
    checkpointed = partial(checkpoint, loss, use_reentrant=reentrant)
    assert_alike(gradients(checkpointed, inputs), gradients(loss, inputs))


@each("mode", [torch.no_grad, torch.inference_mode])
@each_operator
def test_no_graph_is_built_when_none_is_wanted(device, operator, mode):
    inputs = operator.inputs(device)
    expected = as_tuple(operator.function(*inputs.values()))
    tracked, _ = track(inputs)
    with mode():
        made_inside = {name: tensor.clone() for name, tensor in inputs.items()}
        results = [as_tuple(operator.function(*given.values())) for given in (tracked, made_inside)]
    for outputs in (*results, expected):
        assert not any(output.requires_grad for output in outputs)
        assert all(map(same_bits, outputs, expected))


@each_operator
def test_training_after_inference_mode(device, operator):
    """Nothing that a call under inference mode keeps may be an inference tensor."""
    inputs = operator.inputs(device, size=13)
    with torch.inference_mode():
        expected = as_tuple(operator.function(*inputs.values()))
    assert_alike(forward_backward(operator.function, inputs)[: len(expected)], expected)


@each_operator
def test_results_may_be_changed_in_place(device, operator):
    inputs, _ = track(operator.inputs(device))
    outputs = as_tuple(operator.function(*inputs.values()))
    expected = [output + 1 for output in outputs]
    assert_alike([output.add_(1) for output in outputs], expected)


@each("dtype", [torch.bfloat16, torch.float16])
@each("activations_are_cast", [False, True])
def test_readout_under_autocast(device, dtype, activations_are_cast):
    inputs = OPERATORS["pairwise_readout"].inputs(device, size=21)
    inputs["edge_mask"] = torch.eye(21, device=device).roll(1, 0).repeat(2, 1, 1)  # No near ties.
    if activations_are_cast:
        inputs["nodes"] = inputs["nodes"].to(dtype)
    autocast = torch.autocast(device, dtype)
    ours = forward_backward(autocast(ws.pairwise_readout), inputs)
    eager = forward_backward(autocast(references.pairwise_readout), inputs)
    exact = forward_backward(references.pairwise_readout, cast(inputs, torch.float64))
    for results in zip(ours, exact, eager, strict=True):
        assert_accurate(*results)
    assert ours[0].dtype in (dtype, eager[0].dtype)
    assert not torch.allclose(ours[0].double(), exact[0], rtol=0, atol=2e-5), "computed in float32"
    with torch.no_grad():
        assert same_bits(autocast(ws.pairwise_readout)(**inputs), ours[0])


@each_dtype
def test_logsumexp_under_autocast_returns_what_pytorch_does(device, dtype):
    inputs = {"x": randn((9, 256), dtype, device)}
    autocast = torch.autocast(device, torch.bfloat16)
    ours, eager = (
        forward_backward(autocast(partial(f, dim=1)), inputs)
        for f in (ws.logsumexp, torch.logsumexp)
    )
    exact = forward_backward(partial(torch.logsumexp, dim=1), cast(inputs, torch.float64))
    assert [t.dtype for t in ours] == [t.dtype for t in eager]
    for results in zip(ours, exact, eager, strict=True):
        assert_accurate(*results)


@each("name", ["l1_normalize", "importance_sampling", "mixture_log_prob", "self_normalize"])
def test_autocast_costs_the_others_no_precision(device, name):
    function, inputs = OPERATORS[name].function, OPERATORS[name].inputs(device)
    expected = forward_backward(function, inputs)
    with torch.autocast(device, torch.bfloat16):
        assert_alike(forward_backward(function, inputs), expected)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@each_operator
def test_anomaly_detection_finds_nothing(device, operator):
    with torch.autograd.detect_anomaly():
        results = forward_backward(operator.function, operator.inputs(device))
    assert all(result.isfinite().all() for result in results)
