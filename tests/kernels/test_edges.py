"""The kernels on edge lists, forward and backward, against float64."""

import copy

import pytest
import torch
from ops import cases
from ops.cases import each
from ops.checks import assert_accurate
from ops.graphs.graphs import check_edge_mlp, hubs, neighbours, uniform
from ops.graphs.test_edge_conv import mlp, results

import warpsmith as ws
from warpsmith.ops.edge_mlp import function
from warpsmith.ops.edges import problem
from warpsmith.runtime import portable

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("emulated")]

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
NARROW, WIDE = (11, 70, 5, 3, 40, 20), (9, 45, 36, 35, 33, 130)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """Buffers start as NaN, a list takes several chunks, and no index is checked beforehand."""
    empty = problem.Problem.empty

    def poisoned(*arguments, **options):
        tensor = empty(*arguments, **options)
        tensor.untyped_storage().fill_(0xFF)
        return tensor

    monkeypatch.setattr(problem.Problem, "empty", poisoned)
    monkeypatch.setattr(problem, "CHUNK_BYTES", 10_000)
    monkeypatch.setattr(function, "can_read_values", lambda _: False)


@each(
    "sizes, dtype, graph, aggr, activation, kernel",
    [
        (NARROW, F32, uniform, "max", "silu", "maximize_runs"),
        ((37, 301, 5, 3, 40, 20), F32, hubs, "mean", "silu", "finish_sums"),
        ((7, 41, 3, 20, 32, 70), BF16, neighbours, "max", "leaky_relu", "finish_maxima"),
        ((5, 2001, 4, 0, 9, 3), F16, hubs, "sum", "gelu_tanh", "sum_runs"),
        (WIDE, F32, uniform, "max", "gelu", "expand_runs"),
    ],
)
def test_values_and_gradients(sizes, dtype, graph, aggr, activation, kernel, emulated):
    inputs = cases.edge_mlp_inputs(sizes, dtype, "cpu")
    check_edge_mlp(inputs, graph(*sizes[:2]), aggr, as_graph=True, activation=activation)
    assert {kernel, "differentiate_runs"} <= emulated


def test_unsorted_strided_edges_before_hopper_with_no_bias():
    inputs = cases.edge_mlp_inputs(NARROW, F32, "cpu")
    inputs = {name: cases.stepped(t) for name, t in inputs.items() if name not in ("b1", "b2")}
    with portable():
        check_edge_mlp(inputs, cases.transposed(uniform(*NARROW[:2]).int()), "max")


def test_a_hub_that_sends_keeps_its_small_gradients(emulated):
    """In float32, each of the small ones would vanish beside the first."""
    edges = torch.zeros(2, 8192, dtype=torch.int64)
    edges[1, 1:] = 1
    nodes, w1 = torch.ones(2, 1, requires_grad=True), torch.tensor([[0.0, 1.0]] * 7)
    w2 = torch.arange(7.0)[None]
    out = ws.edge_mlp(nodes, edges, w1, None, w2, None, activation="relu", aggr="mean")
    (grad,) = torch.autograd.grad(out, nodes, torch.tensor([[1.0], [1e-4]]))
    assert_accurate(grad, [[21 * 1.0001], [0.0]])
    assert "drain_hubs" in emulated


def test_edge_conv_takes_differences():
    mlp = torch.nn.Sequential(torch.nn.Linear(10, 40), torch.nn.SiLU(), torch.nn.Linear(40, 20))
    layer, x, edges = ws.nn.EdgeConv(mlp, "sum"), torch.randn(150, 5), uniform(150, 99)
    found = results(layer, x, edges)
    for pair in zip(found, results(layer.double(), x, edges, dtype=torch.float64), strict=True):
        assert_accurate(*pair)


@each("aggr", ["max", "sum"])
def test_deterministic_gradients(aggr):
    torch.use_deterministic_algorithms(True)
    try:
        inputs = cases.edge_mlp_inputs(NARROW, F32, "cpu")
        check_edge_mlp(inputs, uniform(*NARROW[:2]), aggr, as_graph=True)
    finally:
        torch.use_deterministic_algorithms(False)


@each("aggr", ["max", "sum"])
@each("side, index", [(0, 11), (1, -1), (1, 2**30)])
def test_an_index_out_of_range_gives_nan(aggr, side, index):
    inputs, edges = cases.edge_mlp_inputs(NARROW, F32, "cpu"), uniform(*NARROW[:2]).int()
    edges[side, 33] = index
    assert ws.edge_mlp(edges=edges, aggr=aggr, **inputs).isnan().all()


def test_differences_of_nearby_nodes_keep_their_bits():
    network = mlp(inputs=80, bias=False)
    layer = ws.nn.EdgeConv(network, "mean").bfloat16()
    network[0].weight.data[:, 40:] *= 30
    x, edges = (torch.randn(40) + 0.03 * torch.randn(12, 40)).bfloat16(), uniform(12, 50)
    exact = copy.deepcopy(layer).double()(x.double(), edges)
    assert (layer(x, edges) - exact).norm() < 0.01 * exact.norm()


def test_a_float16_sum_has_finite_gradients_at_a_hub():
    layer, x = ws.nn.EdgeConv(mlp(inputs=6, bias=False), "sum"), 0.02 * torch.randn(1101, 3)
    edges = torch.stack([torch.arange(1, 1101), torch.zeros(1100, dtype=torch.int64)])
    gradients = []
    for dtype in (F16, torch.float64):
        leaf = x.half().to(dtype).requires_grad_()
        (64 * layer.half().to(dtype)(leaf, edges).double()).sum().backward()
        gradients.append(leaf.grad.double())
    assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[1].norm()


@each("aggr", ["max", "sum"])
def test_the_operator_takes_a_graph_with_no_edges(aggr):
    out, *gradients = results(ws.nn.EdgeConv(mlp(), aggr), torch.randn(5, 6), uniform(5, 0))
    assert out.shape == (5, 9)
    assert not any(tensor.any() for tensor in (out, *gradients))
