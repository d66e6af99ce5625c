"""Edge lists, and the comparison of `edge_mlp` on them with float64."""

from functools import partial

import torch

import warpsmith as ws
from warpsmith.ops.edge_mlp.function import winning_edges

from .. import references
from ..checks import assert_accurate, cast, check


def uniform(nodes, edges):
    """In no order, with repeats and self-loops. A fifth of the nodes receive nothing."""
    receivers = torch.randperm(nodes)[: nodes - nodes // 5]
    return torch.stack(
        [torch.randint(nodes, (edges,)), receivers[torch.randint(len(receivers), (edges,))]]
    )


def neighbours(nodes, edges):
    """Sorted and of even degree, as from a search for nearest neighbours."""
    return torch.stack([torch.randint(nodes, (edges,)), torch.arange(edges) * nodes // edges])


def hubs(nodes, edges):
    """Two nodes side by side receive most edges, and another sends many."""
    index = uniform(nodes, edges)
    draw = torch.rand(edges)
    index[1, draw < 0.5], index[1, draw > 0.7], index[0, ::3] = nodes // 2, nodes // 2 - 1, 0
    return index


def on_edges(function, edges, names, **options):
    """`function` of the named tensors alone. The others are None."""

    def call(*tensors):
        given = dict.fromkeys(("b1", "b2")) | dict(zip(names, tensors, strict=True))
        return function(edges=edges, **given, **options)

    return call


def checked_winners(inputs, edges, given_edges, **options):
    """The operator's own winners, once they are known to be the node's edges at its maximum."""
    __tracebackhide__ = True
    layers = {"b1": None} | {name: tensor for name, tensor in inputs.items() if name != "b2"}
    winners = winning_edges(edges=given_edges, **layers, **options)
    ids = torch.arange(len(winners), device=winners.device)[:, None]
    receives = torch.isin(ids, edges[1])
    assert torch.where(receives, (winners >= 0) & (edges[1, winners] == ids), winners == -1).all()
    reference = partial(on_edges, references.edge_mlp, edges, list(inputs), **options)
    exact = cast(inputs, torch.float64).values()
    eager = reference()(*inputs.values())
    assert_accurate(reference(winners=winners)(*exact).to(eager.dtype), reference()(*exact), eager)
    return winners


def check_edge_mlp(inputs, edges, aggr, *, as_graph=False, activation="silu", **options):
    __tracebackhide__ = True
    edges, names = edges.to(inputs["nodes"].device), list(inputs)
    given = ws.Graph.from_edge_index(edges, len(inputs["nodes"])) if as_graph else edges
    reference = partial(on_edges, references.edge_mlp, edges, names, activation=activation)
    if aggr == "max" and options.get("backward", True):
        # Rounding can turn a near tie, so both sides follow the same winners.
        winners = checked_winners(inputs, edges, given, activation=activation)
        options["gradient_reference"] = reference(winners=winners)
    ours = on_edges(ws.edge_mlp, given, names, activation=activation, aggr=aggr)
    check(ours, reference(aggr=aggr), inputs, **options)
