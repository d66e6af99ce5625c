"""The readout in plain PyTorch.

It finds each maximum's edge first, a slice of nodes at a time and outside autograd, and then
differentiates through the winners alone. So it never holds all N² messages, and nothing on a
masked edge can reach a gradient.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.ops.core.checks import accumulator

_SLICE_ELEMENTS = 2**22


def pairwise_readout(
    nodes: Tensor,
    pair_feats: Tensor,
    edge_mask: Tensor | None,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    b2: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    eps: float = 1e-5,
) -> Tensor:
    """The result is float32 for 16-bit inputs."""
    winners = winning_edges(nodes, pair_feats, edge_mask, w1, b1, w2)
    return along_winners(winners, nodes, pair_feats, w1, b1, w2, b2, norm_weight, norm_bias, eps)


def winning_edges(
    nodes: Tensor, pair_feats: Tensor, edge_mask: Tensor | None, w1: Tensor, b1: Tensor, w2: Tensor
) -> Tensor:
    """For each (graph, node, dimension), the lowest j with the largest message, or -1."""
    graphs, count, dim = nodes.shape
    if nodes.numel() == 0:
        return nodes.new_empty(nodes.shape, dtype=torch.int64)
    nodes, pair_feats, w1, b1, w2 = (t.detach() for t in (nodes, pair_feats, w1, b1, w2))
    own, other, pair_weight = _first_layer(nodes, w1, b1)

    def search(rows: slice) -> Tensor:
        hidden = own[:, rows, None] + other[:, None]
        hidden = hidden + functional.linear(_wide(pair_feats[:, rows]), pair_weight)
        messages = functional.linear(functional.silu(hidden), _wide(w2))
        if edge_mask is None:
            return messages.argmax(2)
        dead = ~(edge_mask[:, rows, :, None] >= 0.5)
        return messages.masked_fill(dead, -math.inf).argmax(2).masked_fill(dead.all(2), -1)

    if torch.compiler.is_compiling():  # A loop would tie the graph to one size.
        return search(slice(None))
    step = max(_SLICE_ELEMENTS // (graphs * count * max(dim, len(b1))), 1)
    return torch.cat([search(slice(i, i + step)) for i in range(0, count, step)], dim=1)


def along_winners(
    winners: Tensor,
    nodes: Tensor,
    pair_feats: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    b2: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    eps: float,
) -> Tensor:
    """The readout, with each maximum taken from the edge that `winners` names."""
    graphs, count, dim = nodes.shape
    graph = torch.arange(graphs, device=nodes.device)[:, None, None]
    i = torch.arange(count, device=nodes.device)[:, None]
    j, lonely = winners.long().clamp_min(0), winners < 0
    # A node on no winning edge may be NaN padding, which must not reach the gradient of w1.
    wins = torch.zeros_like(j[..., 0]).scatter_add(1, j.flatten(1), (~lonely).flatten(1).long())
    idle = (wins == 0).unsqueeze(-1) & lonely
    own, other, pair_weight = _first_layer(nodes.masked_fill(idle, 0), w1, b1)
    pairs = _wide(pair_feats)[graph, i, j].masked_fill(lonely[..., None], 0)
    hidden = own[:, :, None] + other[graph, j] + functional.linear(pairs, pair_weight)
    activations = functional.silu(hidden.masked_fill(lonely[..., None], 0))
    pooled = ((activations * _wide(w2)).sum(-1) + _wide(b2)).masked_fill(lonely, 0)
    normal = functional.layer_norm(pooled, (dim,), _wide(norm_weight), _wide(norm_bias), eps)
    return nodes + normal


def _first_layer(nodes: Tensor, w1: Tensor, b1: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The hidden layer's terms from node i and from node j, and the weight of the third."""
    dim = nodes.shape[-1]
    nodes, w1 = _wide(nodes), _wide(w1)
    own = functional.linear(nodes, w1[:, :dim], _wide(b1))
    return own, functional.linear(nodes, w1[:, dim : 2 * dim]), w1[:, 2 * dim :]


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(accumulator(tensor.dtype))
