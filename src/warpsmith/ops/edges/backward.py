"""The backward pass. Where the layers are narrow, one kernel does all the work of the edges. It
leaves to cuBLAS, a chunk of edges at a time, the products that are too wide for its registers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from warpsmith.ops.edges.forward import multiples
from warpsmith.ops.edges.plan import Planner
from warpsmith.ops.edges.problem import Number, Problem, padded, wide_product
from warpsmith.runtime.plan import round_up

Gradients = list[Tensor | None]
"""In the order of `Inputs`, and None where `needs` asks for none."""


def of_sums(
    problem: Problem,
    grad: Tensor,
    means: Tensor,
    degrees: Tensor,
    mean: bool,
    needs: Sequence[bool],
) -> Gradients:
    sums, degrees = _Sums(problem, needs), degrees.contiguous()
    if any(needs[:4]):
        upstream = grad.mm(problem.out_weight(grad.shape[1]))
        for chunk in sums.chunks():
            sums.add_edges(chunk, upstream, degrees=degrees if mean else None)
    grad_means = grad * multiples(degrees, mean)
    grad_w2 = wide_product(grad_means.to(means.dtype).T, means) if needs[4] else None
    return sums.gradients(grad_w2, grad_means.sum(0) if needs[5] else None)


def of_maxima(problem: Problem, grad: Tensor, winners: Tensor, needs: Sequence[bool]) -> Gradients:
    sums, widths, winners = _Sums(problem, needs), problem.widths, winners.contiguous()
    upstream = padded(grad, winners.shape, problem.dtype)
    grad_w2 = problem.zeros(widths.out, widths.hidden) if needs[4] else None
    if widths.fuses_out and not sums.deterministic:
        for chunk in sums.chunks():
            sums.add_edges(chunk, upstream, winners=winners, grad_w2=grad_w2)
    else:
        expand, weight = problem.load(Planner.expand), problem.out_weight(widths.out)
        for chunk in sums.chunks(widths.hidden + widths.out):
            rows = problem.empty(len(chunk), widths.hidden)
            grad_messages = problem.empty(len(chunk), widths.out)
            problem.launch(expand, rows, upstream, winners, grad_messages, chunk=chunk)
            if grad_w2 is not None:
                grad_w2 += wide_product(grad_messages.T, rows)
            sums.add_edges(chunk, torch.mm(grad_messages, weight, out=rows), by_edge=True)
            del rows, grad_messages  # Before the next chunk's are made.
    grad_b2 = (
        grad.masked_fill(winners[:, :1] < 0, 0).sum(0, dtype=torch.float32) if needs[5] else None
    )
    return sums.gradients(grad_w2, grad_b2)


class _Sums:
    """The first layer's gradients, as they add up over the edges."""

    def __init__(self, problem: Problem, needs: Sequence[bool]) -> None:
        self.problem, self.needs = problem, needs
        width, pair_dim = problem.widths.hidden, problem.pair_dim
        # Then the kernel uses no atomics. It writes each edge's gradient for PyTorch to add up.
        self.deterministic = torch.are_deterministic_algorithms_enabled()
        self.fuses_pair = problem.widths.fuses_pair and not self.deterministic
        self.projected = problem.zeros(problem.count, 2 * width)
        self.pair_weights = problem.zeros(pair_dim, width) if needs[2] and pair_dim else None
        self.features = (
            problem.zeros(problem.edge_count, round_up(pair_dim, 4)) if needs[1] else None
        )

    def chunks(self, columns: int = 0) -> list[range]:
        """For buffers of so many columns, beside those of `add_edges`."""
        problem = self.problem
        edge_bytes = columns * problem.dtype.itemsize
        if not self.fuses_pair:
            edge_bytes += 4 * (problem.widths.hidden * (1 + self.deterministic) + problem.pair_dim)
        return list(problem.chunks(edge_bytes)) if edge_bytes else [range(problem.edge_count)]

    def add_edges(
        self,
        chunk: range,
        upstream: Tensor,
        *,
        by_edge: bool = False,
        degrees: Tensor | None = None,
        winners: Tensor | None = None,
        grad_w2: Tensor | None = None,
    ) -> None:
        """`upstream` is the gradient of the maxima if there are `winners`, and otherwise that of
        the activations, for each node or `by_edge`."""
        problem = self.problem
        loaded = problem.load(Planner.backward, winners is not None, self.fuses_pair)
        hidden = None if self.fuses_pair else problem.empty(len(chunk), problem.widths.hidden)
        given = (upstream, winners, degrees, Number(by_edge))
        sums = (None if self.deterministic else self.projected, grad_w2)
        problem.launch(loaded, *given, *sums, self.pair_weights, self.features, hidden, chunk=chunk)
        if hidden is not None:
            self._add_stored(slice(chunk.start, chunk.stop), hidden)

    def gradients(self, grad_w2: Tensor | None, grad_b2: Tensor | None) -> Gradients:
        problem, needs = self.problem, self.needs
        nodes, _, w1, *_ = problem.inputs
        found: Gradients = [None, self.features, None, None, grad_w2, grad_b2]
        projected = self.projected.to(problem.node_dtype)
        if needs[0]:
            found[0] = wide_product(projected, problem.node_weight)
        if needs[2]:
            # A node on no edge may be NaN padding. On one, its gradient is NaN already.
            rows = nodes.to(problem.node_dtype).nan_to_num(0.0, 0.0, 0.0)
            parts = list(wide_product(projected.T, rows).tensor_split(2))
            found[2] = torch.cat(
                parts if self.pair_weights is None else [*parts, self.pair_weights.T], 1
            )
        if needs[3]:
            found[3] = self.projected[:, : len(w1)].sum(0)
        return [
            None if gradient is None or like is None else _cropped(gradient, like)
            for gradient, like in zip(found, problem.inputs, strict=True)
        ]

    def _add_stored(self, chunk: slice, hidden: Tensor) -> None:
        """From the gradient of a chunk's hidden layer, which is zero for an edge out of range."""
        problem, edges = self.problem, self.problem.edges
        if self.deterministic:
            rows = self.projected.view(2 * problem.count, -1)
            for side, ends in enumerate((edges.targets, edges.sources)):
                index = 2 * ends[chunk].long().clamp(0, problem.count - 1) + side
                rows.index_add_(0, index, hidden.float())
        _, features, w1, *_ = problem.inputs
        hidden, listed = hidden[:, : len(w1)], chunk if edges.order is None else edges.order[chunk]
        if features is not None and self.pair_weights is not None:
            finite = features[listed].to(problem.dtype).nan_to_num(0.0, 0.0, 0.0)
            self.pair_weights[:, : len(w1)] += wide_product(finite.T, hidden)
        if self.features is not None:
            weight = w1[:, 2 * problem.dim :].to(problem.dtype)
            self.features[listed, : problem.pair_dim] = wide_product(hidden, weight)


def _cropped(gradient: Tensor, like: Tensor) -> Tensor:
    if gradient.shape == like.shape:
        return gradient.to(like.dtype)
    corner = gradient[tuple(map(slice, like.shape))]
    return corner.to(like.dtype, memory_format=torch.contiguous_format, copy=True)
