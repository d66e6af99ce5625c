"""The readout in plain PyTorch.

It searches a slice of nodes at a time, so it never holds all N² messages. Where a gradient is
wanted, that search runs outside autograd and only the winners are differentiated, so nothing on a
masked edge can reach a gradient.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.ops.core.checks import accumulator
from warpsmith.ops.core.routes import records_gradient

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
    layers = (w1, b1, w2)
    if nodes.numel() == 0:
        winners = winning_edges(nodes, pair_feats, edge_mask, *layers)
        maxima = _messages_of(winners, nodes, pair_feats, *layers)
    elif records_gradient(nodes, pair_feats, *layers):
        constants = (tensor.detach() for tensor in layers)
        maxima, winners = _search(nodes.detach(), pair_feats.detach(), edge_mask, *constants)
        again = _messages_of(winners, nodes, pair_feats, *layers)
        maxima = maxima + (again - again.detach())  # The search's bits, with a gradient.
    else:
        maxima, winners = _search(nodes, pair_feats, edge_mask, *layers)
    return _finish(maxima, winners, nodes, b2, norm_weight, norm_bias, eps)


def winning_edges(
    nodes: Tensor, pair_feats: Tensor, edge_mask: Tensor | None, w1: Tensor, b1: Tensor, w2: Tensor
) -> Tensor:
    """For each (graph, node, dimension), the lowest j with the largest message, or -1."""
    if nodes.numel() == 0:
        return nodes.new_empty(nodes.shape, dtype=torch.int64)
    nodes, pair_feats, w1, b1, w2 = (t.detach() for t in (nodes, pair_feats, w1, b1, w2))
    return _search(nodes, pair_feats, edge_mask, w1, b1, w2)[1]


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
    maxima = _messages_of(winners, nodes, pair_feats, w1, b1, w2)
    return _finish(maxima, winners, nodes, b2, norm_weight, norm_bias, eps)


def _messages_of(
    winners: Tensor, nodes: Tensor, pair_feats: Tensor, w1: Tensor, b1: Tensor, w2: Tensor
) -> Tensor:
    """Without b2."""
    graphs, count, dim = nodes.shape
    j, lonely = winners.long().clamp_min(0), winners < 0
    won = j.new_zeros((graphs, count, count)).scatter_add(2, j, (~lonely).long()) > 0
    # A node on no winning edge may be NaN padding, which must not reach the gradient of w1.
    idle = ~(won.any(1) | won.any(2)).unsqueeze(-1)
    own, other, pair_weight = _first_layer(nodes.masked_fill(idle, 0), w1, b1)

    def activations(others: Tensor, pairs: Tensor, unused: Tensor) -> Tensor:
        pairs = pairs.masked_fill(unused[..., None], 0)
        hidden = own[:, :, None] + others + functional.linear(pairs, pair_weight)
        return functional.silu(hidden.masked_fill(unused[..., None], 0))

    if not torch.compiler.is_compiling() and count <= dim:  # Fewer edges than winners.
        of_edges = activations(other[:, None], _wide(pair_feats), ~won)
        return functional.linear(of_edges, _wide(w2)).gather(2, j[:, :, None]).squeeze(2)
    graph = torch.arange(graphs, device=nodes.device)[:, None, None]
    i = torch.arange(count, device=nodes.device)[:, None]
    of_winners = activations(other[graph, j], _wide(pair_feats)[graph, i, j], lonely)
    return (of_winners * _wide(w2)).sum(-1)


def _search(
    nodes: Tensor, pair_feats: Tensor, edge_mask: Tensor | None, w1: Tensor, b1: Tensor, w2: Tensor
) -> tuple[Tensor, Tensor]:
    """The largest messages, without b2, and their edges."""
    graphs, count, dim = nodes.shape
    own, other, pair_weight = _first_layer(nodes, w1, b1)

    def search(rows: slice) -> tuple[Tensor, Tensor]:
        hidden = own[:, rows, None] + other[:, None]
        hidden = hidden + functional.linear(_wide(pair_feats[:, rows]), pair_weight)
        messages = functional.linear(functional.silu(hidden), _wide(w2))
        if edge_mask is None:
            return messages.max(2)
        dead = ~(edge_mask[:, rows, :, None] >= 0.5)
        maxima, winners = messages.masked_fill(dead, -math.inf).max(2)
        return maxima, winners.masked_fill(dead.all(2), -1)

    if torch.compiler.is_compiling():  # A loop would tie the graph to one size.
        return search(slice(None))
    step = max(_SLICE_ELEMENTS // (graphs * count * max(dim, len(b1))), 1)
    maxima, winners = zip(*(search(slice(i, i + step)) for i in range(0, count, step)), strict=True)
    return torch.cat(maxima, dim=1), torch.cat(winners, dim=1)


def _finish(
    maxima: Tensor,
    winners: Tensor,
    nodes: Tensor,
    b2: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    eps: float,
) -> Tensor:
    pooled = (maxima + _wide(b2)).masked_fill(winners < 0, 0)
    shape = nodes.shape[-1:]
    return nodes + functional.layer_norm(pooled, shape, _wide(norm_weight), _wide(norm_bias), eps)


def _first_layer(nodes: Tensor, w1: Tensor, b1: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The hidden layer's terms from node i and from node j, and the weight of the third."""
    dim = nodes.shape[-1]
    nodes, w1 = _wide(nodes), _wide(w1)
    own = functional.linear(nodes, w1[:, :dim], _wide(b1))
    return own, functional.linear(nodes, w1[:, dim : 2 * dim]), w1[:, 2 * dim :]


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(accumulator(tensor.dtype))
