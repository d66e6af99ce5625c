"""The kernels' forward and backward passes, and their registration with PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpsmith.ops.core.modes import without_autocast
from warpsmith.ops.core.registration import Pass, gradients_like, register
from warpsmith.ops.pairwise_readout import definition, listed
from warpsmith.ops.pairwise_readout.plan import (
    Inputs,
    lists_backward,
    lists_forward,
    plan_backward,
    plan_forward,
)
from warpsmith.runtime.loaded_plan import planned

_prepare_forward = planned(plan_forward)
_prepare_backward = planned(plan_backward)


def infer(inputs: tuple[Any, ...], eps: float, autocast: torch.dtype | None) -> Tensor:
    """The forward pass where no gradient can follow, which need not track the winners."""
    if lists_forward(inputs[0].shape, inputs[5].shape, autocast or inputs[0].dtype):
        return listed.forward(inputs, eps, autocast, False)[0]
    launch = _prepare_forward(inputs, eps, autocast, False)
    out = _allocate_out(inputs[0], autocast)
    launch(*inputs, out)
    return out


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *inputs, eps, autocast, track = arguments
    if lists_forward(inputs[0].shape, inputs[5].shape, autocast or inputs[0].dtype):
        return listed.forward(inputs, eps, autocast, track)
    launch = _prepare_forward(tuple(inputs), eps, autocast, track)
    outputs = _allocate(*arguments)
    launch(*inputs, *outputs)
    return outputs


def _allocate_out(nodes: Tensor, autocast: torch.dtype | None) -> Tensor:
    """Under autocast, LayerNorm and so the plain module give float32."""
    return nodes.new_empty(nodes.shape, dtype=torch.float32 if autocast else nodes.dtype)


def _allocate(nodes: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, autocast, track = others
    shape = nodes.shape if track else (0,)
    pooled = nodes.new_empty(shape, dtype=torch.float32)
    return _allocate_out(nodes, autocast), pooled, nodes.new_empty(shape, dtype=torch.int32)


def _backward(grad: Tensor, pooled: Tensor, winners: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """The edges are our kernels' work. The dense products for each node are cuBLAS's."""
    *inputs, eps, autocast, track, needs = arguments
    if not track:  # The call was traced where no gradient was wanted.
        _, pooled, winners = _forward(*arguments[:-2], True)
    nodes, _, edge_mask, _, _, w2, _, norm_weight, _ = inputs
    dim = nodes.shape[2]
    grad, winners = grad.reshape(-1, dim).float(), winners.contiguous().view(-1, dim)
    grad_pooled, grad_norm_weight, grad_norm_bias = _through_norm(
        grad, pooled.reshape(-1, dim), norm_weight.float(), eps
    )
    wanted = {name for name, needed in zip(Inputs._fields, needs, strict=True) if needed}
    by_edges = lists_backward(nodes.shape, w2.shape, autocast or nodes.dtype)
    through = listed.backward if by_edges else _through_winners
    with without_autocast(nodes):
        found = through(inputs, autocast, winners, grad_pooled, grad, wanted)
    found |= {"norm_weight": grad_norm_weight, "norm_bias": grad_norm_bias}
    if "edge_mask" in wanted:
        found["edge_mask"] = edge_mask.new_zeros(edge_mask.shape)
    return tuple(
        found[name].view(tensor.shape).to(tensor.dtype) if name in wanted else nodes.new_empty(0)
        for name, tensor in zip(Inputs._fields, inputs, strict=True)
    )


def _through_winners(
    inputs: Sequence[Any],
    autocast: torch.dtype | None,
    winners: Tensor,
    grad_pooled: Tensor,
    grad: Tensor,
    wanted: set[str],
) -> dict[str, Any]:
    """Work for each node and dimension, whatever the graph."""
    nodes, pair_feats, _, w1, _, w2, *_ = inputs
    (dim, hidden), pair_dim = w2.shape, pair_feats.shape[3]
    deterministic, wants_pairs = (
        torch.are_deterministic_algorithms_enabled(),
        "pair_feats" in wanted,
    )
    launch = _prepare_backward(tuple(inputs), autocast, wants_pairs and pair_dim > 0, deterministic)
    plan = launch.plan
    copies = grad.new_zeros((plan.copies, len(grad), 2, plan.width))
    partials = grad.new_zeros((plan.partials, dim + plan.splits * pair_dim, plan.width))
    grad_pairs = pair_feats.new_zeros(pair_feats.shape) if wants_pairs else None
    launch(*inputs, winners, grad_pooled, copies, partials, grad_pairs)

    grad_projected = (copies.sum(0) if deterministic else copies[0])[..., :hidden].flatten(1)
    grad_w2, grad_pair_weights = partials[..., :hidden].sum(0).tensor_split([dim])
    found = {"pair_feats": grad_pairs}
    if "nodes" in wanted:
        node_weight = torch.cat((w1[:, :dim], w1[:, dim : 2 * dim])).float()
        found["nodes"] = torch.addmm(grad, grad_projected, node_weight)
    if "w1" in wanted:
        # A node on no winning edge may be NaN padding. On one, its gradient is NaN already.
        rows = nodes.reshape(-1, dim).float().nan_to_num(0.0, 0.0, 0.0)
        of_pairs = grad_pair_weights.view(plan.splits, pair_dim, hidden).sum(0).T
        found["w1"] = torch.cat((*(grad_projected.T @ rows).tensor_split(2), of_pairs), dim=1)
    if "b1" in wanted:
        found["b1"] = grad_projected[:, :hidden].sum(0)
    if "w2" in wanted:
        found["w2"] = grad_w2.clone()
    if "b2" in wanted:
        found["b2"] = grad_pooled.masked_fill(winners < 0, 0).sum(0)
    return found


def _through_norm(grad: Tensor, pooled: Tensor, weight: Tensor, eps: float) -> Sequence[Tensor]:
    """The gradients of layer_norm's input, weight and bias."""
    shape = weight.shape
    _, mean, inverse_std = torch.native_layer_norm(pooled, shape, None, None, eps)
    gradients: Sequence[Tensor] = torch.ops.aten.native_layer_norm_backward(
        grad.contiguous(), pooled, shape, mean, inverse_std, weight, weight, [True] * 3
    )
    return gradients


def _definition(_pooled: Tensor, winners: Tensor, *arguments: Any) -> Tensor:
    nodes, pair_feats, edge_mask, *rest, autocast, track = arguments
    if not track:
        winners = definition.winning_edges(nodes, pair_feats, edge_mask, *rest[:3])
    out = definition.along_winners(winners, nodes, pair_feats, *rest)
    return out if autocast else out.to(nodes.dtype)


pairwise_readout = register(
    "pairwise_readout",
    inputs="Tensor nodes, Tensor pair_feats, Tensor? edge_mask, Tensor w1, Tensor b1, Tensor w2, "
    "Tensor b2, Tensor norm_weight, Tensor norm_bias",
    options="float eps, ScalarType? autocast, bool track_winners",
    outputs=["out"],
    side_outputs=["pooled", "winners"],
    kept=["pooled", "winners"],
    forward=Pass(_forward, _allocate),
    backward=Pass(_backward, lambda *arguments: gradients_like(arguments[3:12], arguments[-1])),
    definition=_definition,
)
