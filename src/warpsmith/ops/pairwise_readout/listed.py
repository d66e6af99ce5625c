"""The readout on the kernels for edge lists, for wide layers on small graphs. Every pair of nodes
is listed, a masked one with an index that those kernels pass over."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.ops.core.modes import without_autocast
from warpsmith.ops.edges.backward import Backward
from warpsmith.ops.edges.forward import maxima
from warpsmith.ops.edges.plan import Form
from warpsmith.ops.edges.problem import Edges, Inputs, Problem
from warpsmith.ops.pairwise_readout.checks import check_readout
from warpsmith.runtime.loaded_plan import calls_seen

_NAMES = ("nodes", "pair_feats", "w1", "b1", "w2", "b2")


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    """No fast path can repeat these passes, and recording one would keep every chunk alive."""
    token = calls_seen.set(None)
    try:
        yield
    finally:
        calls_seen.reset(token)


@_unrecorded()
def forward(
    inputs: Sequence[Any], eps: float, autocast: torch.dtype | None, track: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the pooled values and the winners. The last two are empty without `track`."""
    nodes, pair_feats, edge_mask, w1, b1, w2, b2, weight, bias = inputs
    check_readout(nodes, pair_feats, edge_mask, w1, b1, w2, b2, weight, bias, autocast)
    _, count, dim = nodes.shape
    with without_autocast(nodes):
        pooled, places = maxima(_listed(inputs, autocast)[0], allows_strays=True)
        pooled = pooled.float().view(nodes.shape)
        out = functional.layer_norm(pooled, (dim,), weight.float(), bias.float(), eps).add_(nodes)
    out = out if autocast else out.to(nodes.dtype)
    if not track:
        return out, pooled.new_empty(0), places.new_empty(0)
    places = places[:, :dim]
    return out, pooled, places.fmod(count).where(places >= 0, -1).view(nodes.shape)


@_unrecorded()
def backward(
    inputs: Sequence[Any],
    autocast: torch.dtype | None,
    winners: Tensor,
    grad_pooled: Tensor,
    grad: Tensor,
    wanted: set[str],
) -> dict[str, Any]:
    problem, ids = _listed(inputs, autocast, grad_pooled)
    _, count, dim = inputs[0].shape
    places = winners.add(ids.view(-1, 1), alpha=count).masked_fill_(winners < 0, -1)
    if padding := problem.widths.out - dim:
        places = functional.pad(places, (0, padding))
    gradients = Backward(problem, [name in wanted for name in _NAMES], None).of_maxima(places)
    found: dict[str, Any] = dict(zip(_NAMES, gradients, strict=True))
    if "nodes" in wanted:
        found["nodes"] += grad
    return found


def _listed(
    inputs: Sequence[Any], autocast: torch.dtype | None, grad: Tensor | None = None
) -> tuple[Problem, Tensor]:
    """And the nodes' numbers."""
    nodes, pair_feats, edge_mask, *layers, _, _ = inputs
    graphs, count, _ = nodes.shape
    ids = torch.arange(graphs * count, dtype=torch.int32, device=nodes.device)
    sources, targets = torch.broadcast_tensors(ids.view(-1, 1, count), ids.view(-1, count, 1))
    if edge_mask is not None:
        targets = targets.where(
            edge_mask if edge_mask.dtype == torch.bool else edge_mask >= 0.5, -1
        )
    flat = Inputs(nodes.flatten(0, 1), pair_feats.flatten(0, 2), *layers)
    edges = Edges(sources.flatten(), targets.flatten())
    return Problem(flat, edges, Form("silu"), autocast or nodes.dtype, grad), ids
