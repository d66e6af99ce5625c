"""The kernels' forward and backward passes, and their registration with PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpsmith.ops.core.registration import Pass, gradients_like, register
from warpsmith.ops.pairwise_readout import definition
from warpsmith.ops.pairwise_readout.plan import Inputs, plan_backward, plan_forward
from warpsmith.runtime.loaded_plan import planned

_prepare_forward = planned(plan_forward)
_prepare_backward = planned(plan_backward)


def infer(inputs: tuple[Any, ...], eps: float, autocast: torch.dtype | None) -> Tensor:
    """The forward pass where no gradient can follow, which need not track the winners."""
    launch = _prepare_forward(inputs, eps, autocast, False)
    out = _allocate_out(inputs[0], autocast)
    launch(*inputs, out)
    return out


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *inputs, eps, autocast, track = arguments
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
    nodes, pair_feats, edge_mask, w1, _, w2, _, norm_weight, _ = inputs
    dim, hidden = w2.shape
    grad, winners = grad.reshape(-1, dim).float(), winners.contiguous().view(-1, dim)
    grad_pooled, grad_norm_weight, grad_norm_bias = _through_norm(
        grad, pooled.reshape(-1, dim), norm_weight.float(), eps
    )

    pair_dim = pair_feats.shape[3]
    deterministic = torch.are_deterministic_algorithms_enabled()
    launch = _prepare_backward(tuple(inputs), autocast, needs[1] and pair_dim > 0, deterministic)
    plan = launch.plan
    copies = grad.new_zeros((plan.copies, len(grad), 2, plan.width))
    partials = grad.new_zeros((plan.partials, dim + plan.splits * pair_dim, plan.width))
    grad_pairs = pair_feats.new_zeros(pair_feats.shape) if needs[1] else None
    launch(*inputs, winners, grad_pooled, copies, partials, grad_pairs)

    grad_projected = (copies.sum(0) if deterministic else copies[0])[..., :hidden].flatten(1)
    grad_w2, grad_pair_weights = partials[..., :hidden].sum(0).tensor_split([dim])
    wanted = {name for name, needed in zip(Inputs._fields, needs, strict=True) if needed}
    found: dict[str, Any] = {
        "pair_feats": grad_pairs,
        "norm_weight": grad_norm_weight,
        "norm_bias": grad_norm_bias,
    }
    with torch.autocast("cuda", enabled=False):
        if "nodes" in wanted:
            node_weight = torch.cat((w1[:, :dim], w1[:, dim : 2 * dim])).float()
            found["nodes"] = torch.addmm(grad, grad_projected, node_weight).view(nodes.shape)
        if "w1" in wanted:
            # A node on no winning edge may be NaN padding. On one, its gradient is NaN already.
            rows = nodes.reshape(-1, dim).float().nan_to_num(0.0, 0.0, 0.0)
            of_pairs = grad_pair_weights.view(plan.splits, pair_dim, hidden).sum(0).T
            found["w1"] = torch.cat((*(grad_projected.T @ rows).tensor_split(2), of_pairs), dim=1)
    if "edge_mask" in wanted:
        found["edge_mask"] = edge_mask.new_zeros(edge_mask.shape)
    if "b1" in wanted:
        found["b1"] = grad_projected[:, :hidden].sum(0)
    if "w2" in wanted:
        found["w2"] = grad_w2.clone()
    if "b2" in wanted:
        found["b2"] = grad_pooled.masked_fill(winners < 0, 0).sum(0)
    return tuple(
        found[name].to(tensor.dtype) if name in wanted else nodes.new_empty(0)
        for name, tensor in zip(Inputs._fields, inputs, strict=True)
    )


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
