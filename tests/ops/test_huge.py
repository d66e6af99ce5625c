"""Inputs of more than 2³¹ elements, checked in slices at both ends."""

import math
from functools import partial

import pytest
import torch

import warpsmith as ws

from . import cases, references
from .cases import each
from .checks import assert_accurate, cast, forward_backward

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("huge")]

DTYPE = torch.bfloat16
ROWS = 2**23 + 16
ENDS = (slice(None, 24), slice(-24, None))


@pytest.fixture(autouse=True)
def room():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def randn(*shape):
    return torch.randn(shape, dtype=DTYPE, device="cuda")


def assert_slice_is_right(results, reference, inputs, cotangents, names=None):
    __tracebackhide__ = True
    exact = forward_backward(reference, cast(inputs, torch.float64), cotangents, names)
    eager = forward_backward(reference, inputs, cotangents, names)
    for compared in zip(results, exact, eager, strict=True):
        assert_accurate(*compared)


@each("shape, dim", [((ROWS, 256), 1), ((32800, 65535), 1), ((256, ROWS), 0)])
@each("name", ["l1_normalize", "logsumexp"])
def test_many_lines(name, shape, dim):
    keywords = {"dim": dim} | ({"keepdim": True} if name == "logsumexp" else {})
    ours, reference = (partial(getattr(module, name), **keywords) for module in (ws, references))
    x = randn(*shape).requires_grad_()
    out = ours(x)
    cotangent = torch.randn_like(out)
    (gradient,) = torch.autograd.grad(out, x, cotangent)
    for end in ENDS:
        lines = (end,) if dim == 1 else (slice(None), end)
        results = out[lines], gradient[lines]
        assert_slice_is_right(results, reference, {"x": x[lines]}, [cotangent[lines]])


def test_one_line():
    x = torch.zeros(2**31 + 1001, dtype=DTYPE, device="cuda")
    ends = 20 + randn(48)
    x[:24], x[-24:] = ends[:24], ends[24:]
    total = ends.double().exp().sum() + len(x) - 48
    assert_accurate(ws.logsumexp(x, 0), total.log())
    out = ws.l1_normalize(x, 0, reduction="sum")
    assert_accurate(torch.cat([out[end] for end in ENDS]), ends.double() / ends.double().sum())


@each("dim", [0, 1])
def test_small_view_with_strides_past_32_bits(dim):
    x = torch.empty(3, 2**30 + 2**20, dtype=DTYPE, device="cuda")[:, :256].normal_()
    for name in ("l1_normalize", "logsumexp"):
        ours, reference = (partial(getattr(module, name), dim=dim) for module in (ws, references))
        cotangents = [torch.randn_like(reference(x))]
        results = forward_backward(ours, {"x": x}, cotangents)
        assert_slice_is_right(results, reference, {"x": x}, cotangents)


@each("name", ["importance_sampling", "self_normalize"])
def test_estimate_that_rests_on_the_last_samples(name):
    count, operator = 2**27 + 450, cases.OPERATORS[name]
    tail = operator.inputs("cuda", DTYPE)
    if name == "importance_sampling":
        tail["mix_stds"] = tail["q_std"].repeat(3, 1) * 0.8  # Far out, p is nothing beside q.
    fillers = {"samples": 100, "values": 100, "log_weights": -1000}
    inputs = dict(tail)
    for key in fillers.keys() & tail.keys():
        inputs[key] = tail[key].new_full((count, *tail[key].shape[1:]), fillers[key])
        inputs[key][-450:] = tail[key]
    names = [key for key in tail if key in fillers]
    results = forward_backward(operator.function, inputs, names=names)
    exact = list(forward_backward(operator.reference, cast(tail, torch.float64), names=names))
    exact[2] = exact[2] + math.log(450 / count)
    for result, expected in zip(results[:3], exact[:3], strict=True):
        assert_accurate(result, expected, tolerance=3e-5)
    for gradient, expected in zip(results[3:], exact[3:], strict=True):
        assert_accurate(gradient[-450:], expected)
        assert not gradient[:450].any()


def test_log_prob():
    inputs = cases.OPERATORS["mixture_log_prob"].inputs("cuda") | {"samples": randn(2**27 + 99, 16)}
    cotangent = torch.randn(len(inputs["samples"]), device="cuda")
    log_p, gradient = forward_backward(ws.mixture_log_prob, inputs, [cotangent], ["samples"])
    for end in ENDS:
        part = inputs | {"samples": inputs["samples"][end]}
        results = log_p[end], gradient[end]
        assert_slice_is_right(
            results, references.mixture_log_prob, part, [cotangent[end]], ["samples"]
        )


def test_readout():
    batch, nodes = 2**11 + 2, 256
    inputs = cases.readout_inputs((1, nodes, 96, 16, 192), DTYPE, "cuda")
    one_edge_each = torch.eye(nodes, dtype=torch.bool, device="cuda").roll(1, 0)  # No near ties.
    graphs = {
        "nodes": randn(batch, nodes, 96),
        "pair_feats": randn(batch, nodes, nodes, 16),
        "edge_mask": one_edge_each.expand(batch, -1, -1),
    }
    cotangent, names = randn(batch, nodes, 96), ["nodes", "pair_feats"]
    results = forward_backward(ws.pairwise_readout, inputs | graphs, [cotangent], names)
    for end in (slice(1), slice(-1, None)):
        part = inputs | {name: tensor[end] for name, tensor in graphs.items()}
        sliced = [result[end] for result in results]
        assert_slice_is_right(sliced, references.pairwise_readout, part, [cotangent[end]], names)
