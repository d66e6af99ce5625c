"""The kernels' forward and backward passes, and their registration with PyTorch."""

from typing import Any

import torch
from torch import Tensor

from warpsmith.ops.core.modes import without_autocast
from warpsmith.ops.core.registration import Pass, gradients_like, register
from warpsmith.ops.edge_mlp import definition
from warpsmith.ops.edges import forward
from warpsmith.ops.edges.backward import Backward
from warpsmith.ops.edges.plan import Form, Widths
from warpsmith.ops.edges.problem import Edges, Inputs, Problem


def _parse(arguments: Any) -> tuple[Inputs, Edges, Form, str, torch.dtype]:
    inputs, (aggr, autocast) = Inputs(*arguments[:6]), arguments[13:15]
    dtype = autocast or inputs.nodes.dtype
    return inputs, Edges(*arguments[6:10]), Form(*arguments[10:13]), aggr, dtype


def _forward(*arguments: Any) -> tuple[Any, ...]:
    inputs, edges, form, aggr, dtype = _parse(arguments)
    if not len(edges.targets):
        out, projected, pooled, degrees = _allocate(*arguments)
        return out.zero_(), projected.zero_(), pooled.fill_(-(aggr == "max")), degrees.zero_()
    with without_autocast(inputs.nodes):
        problem = Problem(inputs, edges, form, dtype)
        if aggr == "max":
            out, winners = forward.maxima(problem)
            return out, problem.projected, winners, out.new_empty(0)
        out, means, degrees = forward.sums(problem, aggr == "mean")
        return out, problem.projected, means, degrees


def _allocate(*arguments: Any) -> tuple[Tensor, ...]:
    (nodes, _, _, _, w2, _), _, _, aggr, dtype = _parse(arguments)
    count, widths = nodes.shape[0], Widths.of(int(w2.shape[1]), 0, int(w2.shape[0]))
    out = nodes.new_empty((count, w2.shape[0]), dtype=dtype)
    projected = nodes.new_empty((count, 2 * widths.hidden), dtype=torch.float32)
    if aggr == "max":
        winners = nodes.new_empty((count, widths.out), dtype=torch.int32)
        return out, projected, winners, out.new_empty(0)
    return out, projected, out.new_empty((count, widths.hidden)), projected.new_empty((count, 1))


def _backward(
    grad: Tensor, projected: Tensor, pooled: Tensor, degrees: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    inputs, edges, form, aggr, dtype = _parse(arguments)
    if not len(edges.targets):
        return tuple(gradient.zero_() for gradient in gradients_like(inputs, arguments[-1]))
    with without_autocast(grad):
        backward = Backward(Problem(inputs, edges, form, dtype, grad), arguments[-1], projected)
        if aggr == "max":
            found = backward.of_maxima(pooled)
        else:
            found = backward.of_sums(pooled, degrees, aggr == "mean")
    return tuple(inputs.nodes.new_empty(0) if gradient is None else gradient for gradient in found)


def _definition(_projected: Tensor, pooled: Tensor, _degrees: Tensor, *arguments: Any) -> Tensor:
    inputs, edges, form, aggr, dtype = _parse(arguments)
    winners = pooled[:, : inputs.w2.shape[0]] if aggr == "max" else None
    return definition.edge_mlp(inputs, edges, form, aggr, winners).to(dtype)


edge_mlp = register(
    "edge_mlp",
    inputs="Tensor nodes, Tensor? edge_feats, Tensor w1, Tensor? b1, Tensor w2, Tensor? b2",
    constants="Tensor sources, Tensor targets, Tensor? order, Tensor? offsets",
    options="str activation, float negative_slope, bool differences, str aggr, "
    "ScalarType? autocast",
    outputs=["out"],
    # `pooled` holds the winners of a maximum, or else each node's mean activations.
    side_outputs=["projected", "pooled", "degrees"],
    kept=["projected", "pooled", "degrees"],
    forward=Pass(_forward, _allocate),
    backward=Pass(_backward, lambda *arguments: gradients_like(arguments[4:10], arguments[-1])),
    definition=_definition,
    composite=True,
)
