"""`EdgeConv` and `edge_mlp` beside PyTorch Geometric."""

import copy
import io

import pytest
import torch
from torch import nn

import warpsmith as ws

from ..cases import each, on
from ..checks import assert_accurate, assert_alike, cotangents_for
from .graphs import hubs, uniform

pytestmark = on("cpu", "cuda")
each_aggr = each("aggr", ["max", "add", "mean"])
NODES, DIM = 30, 6
GRAPHS = {
    "directed": lambda: uniform(NODES, 100),
    "repeated": lambda: uniform(NODES, 40).repeat(1, 2),
    "hubs": lambda: hubs(NODES, 500),
    "no_edges": lambda: torch.empty(2, 0, dtype=torch.int64),
}


@pytest.fixture(scope="module")
def pyg():
    return pytest.importorskip("torch_geometric")


def mlp(*middle, inputs=2 * DIM, bias=True):
    middle = middle or [nn.SiLU()]
    return nn.Sequential(nn.Linear(inputs, 40, bias), *middle, nn.Linear(40, 9, bias))


def results(layer, *arguments, dtype=torch.float32):
    """The output, and the gradients of the floating arguments and of the parameters."""

    def leaf(x):
        floating = isinstance(x, torch.Tensor) and x.is_floating_point()
        return x.detach().to(dtype).requires_grad_() if floating else x

    arguments = torch.utils._pytree.tree_map(leaf, arguments)
    leaves = [x for x in torch.utils._pytree.tree_leaves(arguments) if x.requires_grad]
    out = layer(*arguments)
    return out, *torch.autograd.grad(out, [*leaves, *layer.parameters()], cotangents_for(out))


def assert_like_pyg(ours, theirs, *arguments):
    __tracebackhide__ = True
    exact = results(copy.deepcopy(theirs).double(), *arguments, dtype=torch.float64)
    for found in zip(results(ours, *arguments), exact, results(theirs, *arguments), strict=True):
        assert_accurate(*found, floor=0.1)


def both_layers(pyg, network, aggr, device):
    theirs = pyg.nn.EdgeConv(network, aggr).to(device)
    ours = ws.nn.EdgeConv(copy.deepcopy(network), aggr)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@each_aggr
@each("graph", list(GRAPHS))
def test_edge_conv_is_pygs(pyg, device, graph, aggr):
    x, edges = torch.randn(NODES, DIM, device=device), GRAPHS[graph]().to(device)
    assert_like_pyg(*both_layers(pyg, mlp(), aggr, device), x, edges)


@each_aggr
@each("graph", list(GRAPHS))
def test_edge_mlp_is_a_message_passing_layer(pyg, device, graph, aggr):
    from warpsmith.bench.operators.pyg import EdgeFeatureConv

    class Ours(EdgeFeatureConv):
        def forward(self, x, edges, features):
            return ws.edge_mlp(x, edges, *self.parameters(), edge_feats=features, aggr=aggr)

    network, edges = mlp(inputs=2 * DIM + 3).to(device), GRAPHS[graph]().to(device)
    x, features = torch.randn(NODES, DIM, device=device), torch.randn(edges.shape[1], 3).to(device)
    assert_like_pyg(Ours(network, aggr), EdgeFeatureConv(network, aggr), x, edges, features)


NETWORKS = {
    "relu": (lambda: mlp(nn.ReLU(inplace=True), bias=False), "fused"),
    "leaky": (lambda: mlp(nn.LeakyReLU(0.2)), "fused"),
    "gelu": (lambda: mlp(nn.GELU()), "fused"),
    "gelu_tanh": (lambda: mlp(nn.GELU("tanh")), "fused"),
    "tanh": (lambda: mlp(nn.Tanh()), "fused"),
    "elu": (lambda: mlp(nn.ELU()), "plain PyTorch because of nn[1], which is a ELU"),
    "batch_norm": (lambda: mlp(nn.BatchNorm1d(40), nn.SiLU(), bias=False), "plain PyTorch"),
    "linear": (lambda: nn.Linear(2 * DIM, 9), "plain PyTorch"),
}


@each_aggr
@each("name", list(NETWORKS))
def test_any_network_is_taken(pyg, device, name, aggr):
    make, path = NETWORKS[name]
    ours, theirs = both_layers(pyg, make(), aggr, device)
    assert path in repr(ours)
    x, edges = torch.randn(NODES, DIM, device=device), uniform(NODES, 100).to(device)
    assert_like_pyg(ours, theirs, x, edges)
    assert_alike(ours(x, ws.Graph.from_edge_index(edges, NODES)), theirs(x, edges))
    assert_alike(ours(x, pyg.EdgeIndex(edges)), theirs(x, edges))


def test_a_hooked_layer_is_called(device):
    layer, calls = ws.nn.EdgeConv(mlp()).to(device), []
    layer.nn[2].register_forward_hook(lambda *_: calls.append(1))
    layer(torch.randn(NODES, DIM, device=device), uniform(NODES, 9).to(device))
    assert calls
    assert "nn[2], which has a hook" in repr(layer)


def test_a_seed_gives_pygs_parameters(pyg, device):
    states = []
    for kind in (ws.nn.EdgeConv, pyg.nn.EdgeConv):
        torch.manual_seed(1)
        states.append(kind(mlp().to(device)).state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@each_aggr
def test_bipartite(pyg, device, aggr):
    x = torch.randn(NODES, DIM, device=device), torch.randn(7, DIM, device=device)
    edges = torch.stack([torch.randint(NODES, (50,)), torch.randint(6, (50,))]).to(device)
    ours, theirs = both_layers(pyg, mlp(), aggr, device)
    assert_like_pyg(ours, theirs, x, edges)
    edges[1, 0] = 7
    if device == "cpu":
        with pytest.raises(IndexError, match="7 nodes"):
            ours(x, edges)
    else:
        assert ours(x, edges).isnan().all()


def test_near_points_keep_their_differences_under_autocast(device):
    layer = ws.nn.EdgeConv(mlp(bias=False), "mean").to(device)
    with torch.no_grad():
        layer.nn[0].weight[:, :DIM] = 0
    x, edges = 1 + torch.randn(NODES, DIM, device=device) / 100, uniform(NODES, 99).to(device)
    with torch.autocast(device, torch.bfloat16):
        out = layer(x, edges)
    assert_accurate(out, layer.double()(x.double(), edges))


def test_wrong_arguments_are_named(device):
    with pytest.raises(ValueError, match="aggr"):
        ws.nn.EdgeConv(mlp(), "mul")
    with pytest.raises(ValueError, match="nn takes 12 features, but x has 5"):
        ws.nn.EdgeConv(mlp())(torch.ones(3, 5, device=device), uniform(3, 3).to(device))
    layer, x = ws.nn.EdgeConv(mlp()).to(device), torch.ones(3, DIM, device=device)
    with pytest.raises(TypeError, match=r"nn\[0\]\.weight must be torch.float16 to go with x"):
        layer(x.half(), uniform(3, 3).to(device))


@pytest.mark.slow
@pytest.mark.xdist_group("dynamo")
def test_one_compiled_graph_serves_every_batch(device):
    layer = ws.nn.EdgeConv(mlp(), "mean").to(device)

    def twice(x, edges):
        return layer(x, edges) + layer(x, ws.Graph.from_edge_index(edges, x.shape[0]))

    torch.compiler.reset()
    compiled = torch.compile(twice, fullgraph=True, dynamic=True, backend="aot_eager")
    for count, stance in ((NODES, "default"), (51, "fail_on_recompile")):
        x = torch.randn(count, DIM, device=device, requires_grad=True)
        edges = uniform(count, 3 * count).to(device)
        with torch.compiler.set_stance(stance):
            outs = compiled(x, edges), twice(x, edges)
        assert_alike(*((out, *torch.autograd.grad(out.square().sum(), x)) for out in outs))


@pytest.mark.slow
@pytest.mark.xdist_group("export")
def test_a_program_that_takes_a_graph_survives_saving(device):
    layer, file = ws.nn.EdgeConv(mlp(), "mean").to(device), io.BytesIO()
    x = torch.randn(NODES, DIM, device=device)
    graphs = [ws.Graph.from_edge_index(uniform(NODES, 99).to(device), NODES) for _ in range(2)]
    torch.export.save(torch.export.export(layer, (x, graphs[0])), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_alike(loaded(x, graphs[1]), layer(x, graphs[1]))


@each_aggr
def test_a_compiled_layer_takes_edges_that_the_data_selects(device, aggr):
    layer, x = ws.nn.EdgeConv(mlp(), aggr).to(device), torch.randn(NODES, DIM, device=device)

    def without_loops(x, edges):
        return layer(x, edges[:, edges[0] != edges[1]])

    compiled = torch.compile(without_loops, fullgraph=True, backend="aot_eager")
    for edges in (uniform(NODES, 60).to(device), torch.ones(2, 60, device=device).long()):
        assert_alike(compiled(x, edges), without_loops(x, edges))


def test_a_subclass_runs_once_on_a_pair_and_cannot_define_a_message(device):
    class Halved(ws.nn.EdgeConv):
        def forward(self, x, edge_index):
            return super().forward(x, edge_index) / 2

    layer, x = Halved(mlp()).to(device), torch.randn(NODES, DIM, device=device)
    edges = uniform(NODES, 60).to(device)
    assert_alike(layer((x, x), edges), layer(x, edges))
    with pytest.raises(TypeError, match="message would never be called"):
        type("Other", (ws.nn.EdgeConv,), {"message": None})


def test_a_plain_network_sees_a_graphs_edges_in_their_given_order(device):
    x, edges = torch.randn(NODES, DIM, device=device), uniform(NODES, 60).to(device)
    scales, graph = torch.randn(60, 1, device=device), ws.Graph.from_edge_index(edges, NODES)
    layer = ws.nn.EdgeConv(lambda rows: rows * scales, "sum")
    assert_alike(layer(x, graph), layer(x, edges))
    with pytest.raises(TypeError):
        graph.to(torch.float16)
