"""The public edge_mlp."""

import torch
from torch import Tensor

from warpsmith.ops.core.checks import as_number, check_shape
from warpsmith.ops.core.modes import autocast_dtype
from warpsmith.ops.core.routes import can_read_values, has_kernels
from warpsmith.ops.edge_mlp import definition, passes
from warpsmith.ops.edge_mlp.checks import (
    ACTIVATIONS,
    AGGREGATIONS,
    Names,
    check_choice,
    check_edge_index,
    check_layers,
    check_nodes,
    check_range,
)
from warpsmith.ops.edge_mlp.graph import Graph, sort_edges
from warpsmith.ops.edges.plan import Form
from warpsmith.ops.edges.problem import Edges, Inputs

_NAMES = Names()


def edge_mlp(
    nodes: Tensor,
    edges: Tensor | Graph,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    *,
    edge_feats: Tensor | None = None,
    activation: str = "silu",
    aggr: str = "max",
    negative_slope: float = 0.01,
) -> Tensor:
    """One layer of message passing over `nodes` (N, D) and `edge_feats` (E, P):

        message[e] = w2 · activation(w1 · [nodes[i], nodes[j], edge_feats[e]] + b1) + b2
        out[i]     = aggr of message[e] over the edges e from some j to i

    `edges` is a (2, E) tensor of sources and targets, or a `Graph`. `aggr` is max, sum (or add)
    or mean. `activation` is silu, relu, leaky_relu (with `negative_slope`), gelu, gelu_tanh or
    tanh. A node with no edge gives zeros.

    >>> nodes, edges = torch.tensor([[1.0], [2.0], [4.0]]), torch.tensor([[1, 2], [0, 0]])
    >>> w1, w2 = torch.tensor([[-1.0, 1.0]]), torch.ones(1, 1)
    >>> edge_mlp(nodes, edges, w1, None, w2, None, activation="relu", aggr="sum").flatten()
    tensor([4., 0., 0.])
    """
    inputs = Inputs(nodes, edge_feats, w1, b1, w2, b2)
    return apply_layers(inputs, edges, _form(activation, negative_slope), aggr, _NAMES)


def apply_layers(
    inputs: Inputs, edges: Tensor | Graph, form: Form, aggr: str, names: Names
) -> Tensor:
    check_choice("aggr", aggr, AGGREGATIONS)
    aggr, nodes = "sum" if aggr == "add" else aggr, inputs.nodes
    listed, autocast = _checked(inputs, edges, names)
    if not _suits_kernels(inputs):
        return definition.edge_mlp(inputs, listed, form, aggr).to(autocast or nodes.dtype)
    if aggr != "max" and isinstance(edges, Tensor):  # A sum needs a fixed order. A maximum doesn't.
        listed = Edges(*sort_edges(edges, nodes.shape[0]))
    out: Tensor = passes.edge_mlp(*inputs, *listed, *form, aggr, autocast)[0]
    return out


def winning_edges(
    nodes: Tensor,
    edges: Tensor | Graph,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    *,
    edge_feats: Tensor | None = None,
    activation: str = "silu",
    negative_slope: float = 0.01,
    differences: bool = False,
) -> Tensor:
    """The edge (N, D_out) that each maximum, and so its gradient, comes from, as a column of
    `edge_index`; -1 where a node has no edge. With `differences`, w1 is an `EdgeConv`'s."""
    inputs = Inputs(nodes, edge_feats, w1, b1, w2, None)
    form = _form(activation, negative_slope)._replace(differences=differences)
    listed, autocast = _checked(inputs, edges, _NAMES)
    if _suits_kernels(inputs):
        padded = passes.edge_mlp(*inputs, *listed, *form, "max", autocast)[2]
        winners: Tensor = padded[:, : w2.shape[0]].long()
    else:
        winners = definition.winning_edges(inputs, listed, form)
    if listed.order is None or not listed.order.numel():
        return winners
    return listed.order[winners].where(winners >= 0, -1)


def list_edges(name: str, edges: Tensor | Graph, nodes: Tensor) -> Edges:
    """Checks all that can be checked with no wait for a GPU."""
    count = nodes.shape[0]
    if isinstance(edges, Graph):
        if edges.num_nodes != count:
            raise ValueError(f"{name} is a graph of {edges.num_nodes} nodes, but there are {count}")
        listed = Edges(edges.sources, edges.targets, edges.order, edges.offsets)
    else:
        check_edge_index(name, edges)
        if can_read_values(edges) or count == 0:
            check_range(name, edges, count)
        listed = Edges(*edges.unbind())
    if edges.device != nodes.device:
        raise ValueError(f"{name} must be on {nodes.device}, like the nodes, not on {edges.device}")
    return listed


def join_sides(sources: Tensor, targets: Tensor, edges: Tensor | Graph) -> tuple[Tensor, Tensor]:
    """A bipartite graph as an ordinary one, in whose nodes the targets come first."""
    check_nodes("x[0]", sources)
    check_nodes("x[1]", targets)
    check_shape("x[1]", targets, (targets.shape[0], sources.shape[1]), "(N, D)")
    if not isinstance(edges, Tensor):
        raise TypeError(f"a bipartite graph takes a (2, E) tensor, not a {type(edges).__name__}")
    check_edge_index("edge_index", edges)
    count = targets.shape[0]
    if can_read_values(edges):
        check_range("edge_index[0]", edges[0], sources.shape[0])
        check_range("edge_index[1]", edges[1], count)
    inside = (edges[0] >= 0) & (edges[1] < count)
    joined = torch.stack((edges[0] + count, edges[1].where(inside, -1)))
    return torch.cat((targets, sources)), joined


def _form(activation: str, negative_slope: float) -> Form:
    check_choice("activation", activation, ACTIVATIONS)
    return Form(activation, as_number("negative_slope", negative_slope))


def _checked(
    inputs: Inputs, edges: Tensor | Graph, names: Names
) -> tuple[Edges, torch.dtype | None]:
    """The edges, and the dtype that autocast asks for."""
    check_nodes(names.nodes, inputs.nodes)
    listed, autocast = list_edges(names.edges, edges, inputs.nodes), autocast_dtype(inputs.nodes)
    check_layers(*inputs, listed.targets.shape[0], autocast, names)
    return listed, autocast


def _suits_kernels(inputs: Inputs) -> bool:
    """The number of edges has no say, since a trace may not know it."""
    return has_kernels(inputs.nodes) and inputs.nodes.numel() > 0 and inputs.w2.numel() > 0
