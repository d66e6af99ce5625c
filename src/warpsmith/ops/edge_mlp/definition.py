"""The edge MLP in plain PyTorch.

It takes a slice of the edges at a time, in the backward pass too, so it never holds all messages.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from warpsmith.ops.core.checks import widened
from warpsmith.ops.core.modes import has_values, without_autocast
from warpsmith.ops.core.routes import is_differentiated
from warpsmith.ops.edges.plan import Form
from warpsmith.ops.edges.problem import Edges, Inputs

_SLICE_ELEMENTS = 2**22
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "tanh": torch.tanh,
}


def edge_mlp(
    inputs: Inputs, edges: Edges, form: Form, aggr: str, winners: Tensor | None = None
) -> Tensor:
    """The result is float32 for 16-bit inputs. `winners` names the edge to take each maximum
    from, by its place in `edges`."""
    layers = _Layers(inputs, edges, form)
    if aggr != "max":
        pooled = _linear(layers.total(layers.sums), layers.w2)
    elif winners is not None:
        pooled = layers.total(layers.along, winners.long())
    elif any(is_differentiated(tensor) for tensor in inputs if tensor is not None):
        pooled = layers.total(layers.along, layers.winners())
    else:
        pooled = layers.maxima()
    degrees = _count_edges(layers.targets, inputs.nodes.shape[0]).to(pooled.dtype)
    if aggr == "mean":
        pooled = pooled / degrees.clamp_min(1)
    if inputs.b2 is not None:
        pooled = pooled + widened(inputs.b2) * (degrees if aggr == "sum" else 1)
    return pooled.masked_fill(degrees == 0, 0).masked_fill(layers.stray, math.nan)


def winning_edges(inputs: Inputs, edges: Edges, form: Form) -> Tensor:
    """For each node and dimension, the first place in `edges` with the largest message, or -1."""
    return _Layers(inputs, edges, form).winners()


def pass_messages(
    message: Callable[[Tensor, Tensor], Tensor], nodes: Tensor, edges: Edges, aggr: str
) -> Tensor:
    """For any `message(targets' rows, sources' rows)`. It is called once, on all edges."""
    count = nodes.shape[0]
    sources, targets, stray = _into_range(edges, count)
    if edges.order is not None:  # `message` may hold something for each edge, in the given order.
        sources, targets = (ends.scatter(0, edges.order, ends) for ends in (sources, targets))
    messages = message(nodes.index_select(0, targets), nodes.index_select(0, sources))
    shape = (count, messages.shape[1])
    if aggr == "max":
        index = targets[:, None].expand_as(messages)
        out = messages.new_zeros(shape).scatter_reduce(
            0, index, messages, "amax", include_self=False
        )
    else:
        wide = widened(messages)
        out = wide.new_zeros(shape).index_add(0, targets, wide)
        out = out / _count_edges(targets, count).clamp_min(1) if aggr == "mean" else out
    return out.to(messages.dtype).masked_fill(stray, math.nan)


def _into_range(edges: Edges, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The sources and targets as valid indices, and whether any had to be changed."""
    given = torch.stack((edges.sources, edges.targets)).long()
    ends = given.clamp(0, count - 1)
    return ends[0], ends[1], (ends != given).any()


def _count_edges(targets: Tensor, count: int) -> Tensor:
    """(N, 1)."""
    return targets.new_zeros(count).index_add(0, targets, torch.ones_like(targets))[:, None]


class _Layers:
    def __init__(self, inputs: Inputs, edges: Edges, form: Form) -> None:
        nodes, self.features, w1, b1, w2, _ = (t if t is None else widened(t) for t in inputs)
        assert nodes is not None and w1 is not None and w2 is not None
        self.count, dim = nodes.shape
        self.sources, self.targets, self.stray = _into_range(edges, self.count)
        if self.features is not None and edges.order is not None:
            self.features = self.features[edges.order]
        # A node on no edge may be NaN padding, which must not reach the gradient of w1.
        idle = _count_edges(torch.cat((self.sources, self.targets)), self.count) == 0
        nodes = nodes.masked_fill(idle, 0)
        if form.differences:
            own, difference = w1.chunk(2, dim=1)
            w1 = torch.cat((own - difference, difference), dim=1)
        with without_autocast(nodes):  # They may be coordinates, whose differences matter.
            self.own = functional.linear(nodes, w1[:, :dim], b1)
            self.other = functional.linear(nodes, w1[:, dim : 2 * dim])
        self.pair_weight, self.w2, self.form = w1[:, 2 * dim :], w2, form

    def slices(self) -> list[tuple[int, Tensor, Tensor, Tensor | None]]:
        """The first edge of each, and its sources, targets and features."""
        # A loop would tie a trace to one size. A slice costs as much as N edges, however short.
        if has_values(self.own):
            step = max(_SLICE_ELEMENTS // max(*self.w2.shape, 1), self.count)
            if firsts := range(0, self.targets.shape[0], step):
                features = [None] * len(firsts)
                parts = features if self.features is None else self.features.split(step)
                ends = self.sources.split(step), self.targets.split(step)
                return list(zip(firsts, *ends, parts, strict=True))
        return [(0, self.sources, self.targets, self.features)]

    def total(self, function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        first, *others = self.slices()
        if others and torch.is_grad_enabled():
            function = functools.partial(checkpoint, function, use_reentrant=False)
        total = function(*arguments, *first)
        for part in others:
            total = total + function(*arguments, *part)
        return total

    def activations(self, sources: Tensor, targets: Tensor, features: Tensor | None) -> Tensor:
        hidden = self.own.index_select(0, targets) + self.other.index_select(0, sources)
        if features is not None:
            hidden = hidden + functional.linear(features, self.pair_weight)
        if self.form.activation == "leaky_relu":
            return functional.leaky_relu(hidden, self.form.negative_slope)
        return _ACTIVATIONS[self.form.activation](hidden)

    def sums(self, _: int, sources: Tensor, targets: Tensor, features: Tensor | None) -> Tensor:
        activations = self.activations(sources, targets, features)
        return activations.new_zeros(self.own.shape).index_add(0, targets, activations)

    def along(
        self, winners: Tensor, first: int, sources: Tensor, targets: Tensor, features: Tensor | None
    ) -> Tensor:
        """The messages of the winners that lie in this slice, without b2, and zeros for others."""
        messages = _linear(self.activations(sources, targets, features), self.w2)
        rows, count = winners - first, messages.shape[0]
        padded = functional.pad(messages, (0, 0, 0, 1))
        return padded.gather(0, rows.where((rows >= 0) & (rows < count), count))

    def maxima(self) -> Tensor:
        """The largest messages, without b2. They carry no gradient."""
        maxima = self.own.new_full((self.count, self.w2.shape[0]), -math.inf)
        for _, sources, targets, features in self.slices():
            messages = _linear(self.activations(sources, targets, features), self.w2)
            maxima.scatter_reduce_(0, targets[:, None].expand_as(messages), messages, "amax")
        return maxima

    def winners(self) -> Tensor:
        """The edges of the largest messages."""
        shape, none = (self.count, self.w2.shape[0]), self.targets.shape[0]
        maxima, winners = self.own.new_full(shape, -math.inf), self.targets.new_full(shape, -1)
        for first, sources, targets, features in self.slices():
            with torch.no_grad():
                messages = _linear(self.activations(sources, targets, features), self.w2).detach()
            index = targets[:, None].expand_as(messages)
            largest = maxima.scatter_reduce(0, index, messages, "amax")
            places = first + torch.arange(targets.shape[0], device=targets.device)[:, None]
            places = places.where((messages == largest[targets]) | messages.isnan(), none)
            found = places.new_full(shape, none).scatter_reduce(0, index, places, "amin")
            better = (found < none) & ((largest != maxima) | (winners < 0))
            maxima, winners = largest, found.where(better, winners)
        return winners


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    """Autocast may narrow the product, but not the sums that follow."""
    return widened(functional.linear(x, weight))
