import doctest
import math
import pickle

import pytest
import torch

import warpsmith as ws
from warpsmith.ops.edge_mlp import definition
from warpsmith.ops.edge_mlp.function import winning_edges
from warpsmith.ops.edges import problem

from .. import cases, references
from ..cases import each, each_with_a_dtype, edge_mlp_inputs, on
from ..checks import assert_accurate, assert_alike, cast, forward_backward, same_bits
from ..integration.test_execution import deterministic_algorithms, extra_memory
from .graphs import check_edge_mlp, hubs, neighbours, on_edges, uniform

F32, BF16 = torch.float32, torch.bfloat16
# N, E, D, P, H, D_out.
SMALL = (21, 150, 24, 5, 40, 20)
WIDE = (50, 333, 36, 35, 70, 130)
SIZES = [
    (1, 1, 1, 0, 1, 1),
    (2, 700, 3, 1, 3, 7),
    (300, 40, 7, 0, 65, 33),
    (257, 2049, 64, 0, 64, 64),
    (99, 1001, 33, 16, 128, 128),
    (65, 500, 130, 32, 97, 70),
    (128, 384, 256, 16, 512, 256),
    (31, 200, 20, 130, 33, 16),
    (9, 77, 520, 70, 1030, 521),
    (40, 300, 5, 20, 64, 100),
]
each_aggr = each("aggr", ["max", "sum", "mean"])
each_kernel = each("aggr", ["max", "mean"])
each_width = each("sizes", [SMALL, WIDE])


def small_problem(device, sizes=SMALL, dtype=F32):
    return edge_mlp_inputs(sizes, dtype, device), uniform(*sizes[:2]).to(device)


@each_aggr
@each_with_a_dtype("sizes", SIZES)
def test_shapes(device, sizes, dtype, aggr):
    check_edge_mlp(*small_problem(device, sizes, dtype), aggr)


@each_kernel
@each_with_a_dtype("activation", list(references.ACTIVATIONS))
def test_activations(device, activation, dtype, aggr):
    inputs, edges = small_problem(device, dtype=dtype)
    check_edge_mlp(inputs, edges, aggr, activation=activation)
    inputs["w1"] *= 100
    check_edge_mlp(inputs, edges, aggr, activation=activation, backward=False)


@each_aggr
@each_width
@each("graph", [uniform, neighbours, hubs])
def test_graphs(device, graph, sizes, aggr):
    check_edge_mlp(edge_mlp_inputs(sizes, F32, device), graph(*sizes[:2]), aggr, as_graph=True)


@on("cuda", "portable")
@each_aggr
@each("graph", [neighbours, hubs])
def test_millions_of_edges(device, graph, aggr):
    sizes = (50_001, 2_100_003, 24, 5, 40, 20)
    check_edge_mlp(edge_mlp_inputs(sizes, F32, device), graph(*sizes[:2]), aggr)


@each_kernel
@each_width
def test_many_chunks(device, sizes, aggr, monkeypatch):
    monkeypatch.setattr(problem, "CHUNK_BYTES", 30_000)
    monkeypatch.setattr(definition, "_SLICE_ELEMENTS", 1)
    inputs, edges = small_problem(device, sizes)
    check_edge_mlp(inputs, edges, aggr)
    with deterministic_algorithms():
        check_edge_mlp(inputs, edges, aggr, as_graph=True)


@each_aggr
def test_no_bias_and_no_features(device, aggr):
    inputs, edges = small_problem(device, (21, 150, 24, 0, 40, 20))
    check_edge_mlp({name: inputs[name] for name in ("nodes", "w1", "w2")}, edges, aggr)


@each_kernel
@each("layout", cases.VIEWS)
@each("sizes", [(21, 150, 24, 8, 64, 32), WIDE])
def test_layouts(device, sizes, layout, aggr):
    inputs, edges = small_problem(device, sizes, BF16)
    views = {name: layout(tensor) for name, tensor in inputs.items()}
    check_edge_mlp(views, layout(edges.int()), aggr, cotangent_layout=layout)


@each_kernel
def test_expanded_inputs(device, aggr):
    inputs, edges = small_problem(device)
    inputs["edge_feats"] = cases.expanded(inputs["edge_feats"])
    check_edge_mlp(inputs, edges, aggr, cotangent_layout=cases.constant)


@each_width
def test_all_messages_negative(device, sizes):
    """A padded edge of zeros, or a maximum that starts from zero, would win."""
    inputs, edges = small_problem(device, sizes)
    inputs["w2"], inputs["b2"] = -inputs["w2"].abs(), inputs["b2"] - 3
    inputs["b1"] += 3
    check_edge_mlp(inputs, edges, "max")


@each_width
def test_the_first_of_tied_edges_wins(device, sizes):
    inputs, edges = small_problem(device, sizes)
    edges, inputs["edge_feats"] = edges.repeat(1, 3), inputs["edge_feats"].repeat(3, 1)
    del inputs["b2"]
    for given in (edges, ws.Graph.from_edge_index(edges, sizes[0])):
        assert winning_edges(edges=given, **inputs).max() < sizes[1]


@on("cuda", "portable")
def test_a_maximum_has_the_same_bits_in_any_order(device):
    inputs, edges = small_problem(device)
    order = torch.randperm(SMALL[1], device=device)
    shuffled = inputs | {"edge_feats": inputs["edge_feats"][order]}
    out = ws.edge_mlp(edges=edges, **inputs)
    assert same_bits(ws.edge_mlp(edges=edges[:, order], **shuffled), out)


@each_aggr
@each_width
def test_nan_spoils_the_nodes_that_it_reaches_alone(device, sizes, aggr):
    inputs, edges = small_problem(device, sizes)
    inputs["edge_feats"][7, -1] = inputs["nodes"][3, 0] = math.nan
    check_edge_mlp(inputs, edges, aggr, backward=False, activation="relu")


@each_kernel
@each_width
def test_a_node_on_no_edge_may_hold_nan(device, sizes, aggr):
    inputs, edges = small_problem(device, sizes)
    inputs["nodes"][0] = math.nan
    check_edge_mlp(inputs, edges.clamp_min(1), aggr)


@on("cpu", "cuda")
@each_aggr
@each("sizes", [(5, 0, 3, 2, 4, 6), (0, 0, 3, 2, 4, 6), (5, 9, 0, 2, 4, 6), (5, 9, 3, 2, 0, 6)])
def test_empty(device, sizes, aggr):
    inputs = edge_mlp_inputs(sizes, F32, device)
    edges = torch.randint(4, (2, sizes[1]), device=device)
    ours, plain = (
        forward_backward(on_edges(function, edges, inputs, aggr=aggr), inputs)
        for function in (ws.edge_mlp, references.edge_mlp)
    )
    torch.testing.assert_close(ours[0], plain[0])
    torch.testing.assert_close(ours[-1], plain[-1])
    assert [t.shape for t in ours] == [t.shape for t in plain]


@on("cpu", "cuda")
@each_aggr
def test_float64(device, aggr):
    check_edge_mlp(*small_problem(device, dtype=torch.float64), aggr, tolerance=1e-11)


@on("cpu", "cuda")
@each_aggr
@each_width
@each("dtype", [BF16, torch.float16])
def test_autocast(device, dtype, sizes, aggr):
    inputs, edges = small_problem(device, sizes)
    autocast, options = torch.autocast(device, dtype), {"aggr": aggr}
    ours = forward_backward(autocast(on_edges(ws.edge_mlp, edges, inputs, **options)), inputs)
    if aggr == "max":
        layers = {name: tensor for name, tensor in inputs.items() if name != "b2"}
        options["winners"] = autocast(winning_edges)(edges=edges, **layers)
    reference = on_edges(references.edge_mlp, edges, inputs, **options)
    eager = forward_backward(autocast(reference), inputs)
    exact = forward_backward(reference, cast(inputs, torch.float64))
    assert [t.dtype for t in ours] == [t.dtype for t in eager]
    for results in zip(ours, exact, eager, strict=True):
        assert_accurate(*results)


@on("cuda")
@each_kernel
@each("pair_dim, out_dim", [(4, 128), (40, 256)])
def test_nothing_is_stored_for_each_edge(device, pair_dim, out_dim, aggr):
    sizes = (4096, 2**20, 16, pair_dim, 256, out_dim)
    inputs, edges = small_problem(device, sizes)
    call = on_edges(ws.edge_mlp, edges, inputs, aggr=aggr)
    assert extra_memory(lambda: forward_backward(call, inputs)) < sizes[1] * 4 * 256 / 8


def test_the_pytorch_path_saves_nothing_for_each_edge(monkeypatch):
    monkeypatch.setattr(definition, "_SLICE_ELEMENTS", 1)
    inputs, edges = small_problem("cpu", (30, 300, 2, 0, 64, 2))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ws.edge_mlp(edges=edges, aggr="sum", **inputs | {"w1": inputs["w1"].requires_grad_()})
    assert 0 < sum(t.numel() for t in saved) < 300 * 64 / 2


@on("cuda")
@each_kernel
def test_another_graph_needs_no_new_plan(device, aggr):
    def step(nodes, edges):
        inputs, edges = small_problem(device, (nodes, edges, *SMALL[2:]))
        forward_backward(on_edges(ws.edge_mlp, edges, inputs, aggr=aggr), inputs)
        return problem.plans_for.cache_info().misses

    assert step(20, 100) == step(3000, 70_001)


@each_kernel
@each_width
@each("side, index", [(0, 50), (1, 50), (0, -1), (1, 2**32)])
def test_an_index_out_of_range(device, side, index, sizes, aggr):
    inputs, edges = small_problem(device, sizes)
    edges[side, 5] = index
    with pytest.raises(IndexError, match=f"index {index}, but there are {sizes[0]} nodes"):
        ws.Graph.from_edge_index(edges, sizes[0])
    call = on_edges(ws.edge_mlp, edges, inputs, aggr=aggr)
    if device == "cpu":
        with pytest.raises(IndexError, match="edges"):
            call(*inputs.values())
    else:
        assert forward_backward(call, inputs)[0].isnan().all()


@on("cpu", "cuda")
@pytest.mark.parametrize(
    "name, value, error",
    [
        ("nodes", torch.ones(1, 21, 24), ValueError),
        ("edges", torch.ones(150, 2).long(), ValueError),
        ("edges", torch.ones(2, 150), TypeError),
        ("edges", torch.ones(2, 150).long().to_sparse(), TypeError),
        ("edges", [[0], [1]], TypeError),
        ("edges", ws.Graph.from_edge_index(torch.ones(2, 150).long(), 20), ValueError),
        ("edge_feats", torch.ones(149, 5), ValueError),
        ("edge_feats", torch.ones(150), ValueError),
        ("w1", torch.ones(40, 48), ValueError),
        ("b1", torch.ones(40).half(), TypeError),
        ("w2", torch.ones(40, 20), ValueError),
        ("w2", None, TypeError),
        ("b2", torch.ones(24), ValueError),
        ("aggr", "min", ValueError),
        ("activation", "elu", ValueError),
        ("negative_slope", "0.2", TypeError),
    ],
)
def test_a_wrong_argument_is_named(device, name, value, error):
    inputs, edges = small_problem(device)
    value = value.to(device) if hasattr(value, "to") else value
    with pytest.raises(error, match=name):
        ws.edge_mlp(**inputs | {"edges": edges, name: value})


@on("cpu", "cuda")
def test_a_graph_can_be_moved_and_saved(device, tmp_path):
    inputs, edges = small_problem(device)
    graph = ws.Graph.from_edge_index(edges.cpu(), SMALL[0])
    assert repr(graph) == "Graph(num_nodes=21, num_edges=150)"
    torch.save(graph, tmp_path / "graph.pt")
    for copy in (torch.load(tmp_path / "graph.pt"), pickle.loads(pickle.dumps(graph))):
        out = ws.edge_mlp(edges=copy.to(device), aggr="add", **inputs)
        assert_alike(out, references.edge_mlp(edges=edges, aggr="sum", **inputs))


def test_the_example_in_the_docstring_runs():
    (examples,) = doctest.DocTestFinder().find(ws.edge_mlp)
    assert doctest.DocTestRunner().run(examples) == (0, 3)
