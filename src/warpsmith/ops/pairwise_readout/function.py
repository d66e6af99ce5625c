"""The public pairwise_readout."""

import torch
from torch import Tensor

from warpsmith.ops.core.checks import KERNEL_DTYPES, check_rank, check_tensors
from warpsmith.ops.core.modes import autocast_dtype
from warpsmith.ops.core.routes import has_kernels, is_plain, records_gradient
from warpsmith.ops.pairwise_readout import definition, passes
from warpsmith.ops.pairwise_readout.checks import check_readout
from warpsmith.runtime.fast_path import FastPaths

_MASK_DTYPES = (torch.bool, *KERNEL_DTYPES)
_fast_paths = FastPaths()


def pairwise_readout(
    nodes: Tensor,
    pair_feats: Tensor | None,
    edge_mask: Tensor | None,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    b2: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    eps: float = 1e-5,
) -> Tensor:
    """A dense scene-graph readout of `nodes` (B, N, D) and `pair_feats` (B, N, N, P):

        message[i, j] = w2 · silu(w1 · [nodes[i], nodes[j], pair_feats[i, j]] + b1) + b2
        pooled[i]     = max of message[i, j] over the j with edge_mask[i, j] >= 0.5
        out[i]        = nodes[i] + layer_norm(pooled[i])

    `edge_mask` broadcasts to (B, N, N), and is float, bool, or None for every edge. `pair_feats`
    may be None if P is 0. A node with no edge pools to zeros.
    """
    if pair_feats is None:
        pair_feats = no_pair_features(nodes)
    weights = (w1, b1, w2, b2, norm_weight, norm_bias)
    masks = () if edge_mask is None else (edge_mask,)
    tensors = (nodes, pair_feats, *masks, *weights)
    autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
    key = (eps, autocast, len(masks))
    if outputs := _fast_paths.replay(tensors, key):
        return outputs[0]
    if (full_mask := broadcast_mask(edge_mask, nodes)) is not edge_mask:
        return pairwise_readout(nodes, pair_feats, full_mask, *weights, eps)
    if is_plain(*tensors) and nodes.numel():  # Planning checks the arguments.
        inputs = (nodes, pair_feats, _readable(edge_mask), *weights)
        if records_gradient(*tensors):
            out: Tensor = passes.pairwise_readout(*inputs, float(eps), autocast, True)[0]
            return out
        return _fast_paths.record(tensors, key, lambda: passes.infer(inputs, float(eps), autocast))

    check_tensors(nodes=nodes, pair_feats=pair_feats, w1=w1, b1=b1, w2=w2, b2=b2)
    check_tensors(norm_weight=norm_weight, norm_bias=norm_bias)
    if edge_mask is not None:
        check_tensors(edge_mask=edge_mask)
    autocast = autocast_dtype(nodes)
    check_readout(nodes, pair_feats, edge_mask, *weights, autocast)
    if has_kernels(nodes) and nodes.numel():
        inputs = (nodes, pair_feats, _readable(edge_mask), *weights)
        out, _, _ = passes.pairwise_readout(*inputs, float(eps), autocast, torch.is_grad_enabled())
    else:
        out = definition.pairwise_readout(nodes, pair_feats, edge_mask, *weights, eps)
    return out if autocast and nodes.is_cuda else out.to(nodes.dtype)


def winning_edges(
    nodes: Tensor,
    pair_feats: Tensor | None,
    edge_mask: Tensor | None,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    b2: Tensor,
) -> Tensor:
    """The j (B, N, D) of the edge that each maximum, and so its gradient, comes from; -1 where a
    node has no edge."""
    pair_feats = no_pair_features(nodes) if pair_feats is None else pair_feats
    edge_mask = broadcast_mask(edge_mask, nodes)
    if not has_kernels(nodes):
        return definition.winning_edges(nodes, pair_feats, edge_mask, w1, b1, w2).int()
    inputs = (nodes, pair_feats, _readable(edge_mask), w1, b1, w2, b2, b2, b2)
    winners: Tensor = passes.pairwise_readout(*inputs, 1.0, autocast_dtype(nodes), True)[2]
    return winners


def no_pair_features(nodes: Tensor) -> Tensor:
    check_tensors(nodes=nodes)
    check_rank("nodes", nodes, 3, "(B, N, D)")
    return nodes.new_empty((*nodes.shape[:2], nodes.shape[1], 0))


def broadcast_mask(edge_mask: Tensor | None, nodes: Tensor) -> Tensor | None:
    """The same object, unless it is smaller than (B, N, N) and broadcasts to that."""
    if not (isinstance(edge_mask, Tensor) and isinstance(nodes, Tensor) and nodes.ndim == 3):
        return edge_mask
    shape = (*nodes.shape[:2], nodes.shape[1])
    if edge_mask.shape == shape or edge_mask.ndim > 3:
        return edge_mask
    pairs = zip(reversed(edge_mask.shape), reversed(shape), strict=False)
    return edge_mask.expand(shape) if all(m in (1, n) for m, n in pairs) else edge_mask


def _readable(edge_mask: Tensor | None) -> Tensor | None:
    """The mask as the kernel takes it. It is a step function, and gets no gradient."""
    if edge_mask is None:
        return None
    if edge_mask.dtype not in _MASK_DTYPES and not edge_mask.is_complex():
        return edge_mask >= 0.5
    return edge_mask.detach() if edge_mask.requires_grad else edge_mask
