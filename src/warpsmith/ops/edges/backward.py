"""The backward pass. Where the layers are narrow, one kernel does all the work of the edges. It
leaves to cuBLAS, a chunk of edges at a time, the products that are too wide for its registers."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from warpsmith.ops.edges.plan import HUB_COPIES, HUB_EDGES, MOST_STRIPES, Planner
from warpsmith.ops.edges.problem import Number, Problem, wide_product
from warpsmith.runtime.plan import ceil_div, round_up

Gradients = list[Tensor | None]
"""In the order of `Inputs`, and None where `needs` asks for none."""


class Backward:
    """One pass. `projected` is the forward pass's, and is computed again if it is None."""

    def __init__(self, problem: Problem, needs: Sequence[bool], projected: Tensor | None) -> None:
        self.problem, self.needs, self.projected = problem, needs, projected
        count, (hidden, _, out), pair_dim = problem.count, problem.widths, problem.pair_dim
        # Then the kernel uses no atomics. It writes each edge's gradient for PyTorch to add up.
        self.deterministic = torch.are_deterministic_algorithms_enabled()
        self.fuses_pair = problem.widths.fuses_pair and not self.deterministic
        # `Hubs` of hubs.cuh, with room for as many as there can be.
        self.hub_slots = 0 if self.deterministic else problem.edge_count // HUB_EDGES
        hub_rows = 2 * HUB_COPIES * self.hub_slots + ceil_div(
            2 * count + 1 + self.hub_slots, hidden
        )
        rows = (2 * count, out, pair_dim, hub_rows if self.hub_slots else 0)
        self.sums = problem.empty(sum(rows), hidden, dtype=torch.float32)
        *parts, self.hubs = self.sums.split_with_sizes(rows)
        self.grad_projected = parts[0].view(count, 2 * hidden)
        self.grad_w2 = parts[1] if needs[4] else None
        self.grad_pair_weights = parts[2] if needs[2] and pair_dim else None
        self.grad_features = None
        if needs[1]:
            self.grad_features = self.sums.new_zeros((problem.edge_count, round_up(pair_dim, 4)))
        self.out_sums = problem.empty(MOST_STRIPES, out, dtype=torch.float32) if needs[5] else None

    def of_sums(self, means: Tensor, degrees: Tensor, mean: bool) -> Gradients:
        """A sum is a mean times the degree. That product would overflow float16 at a hub, so
        there only w2 and b2 get it, in float32."""
        degrees = degrees.contiguous()
        scales_late = not mean and self.problem.dtype == torch.float16
        upstream = self._prepare(None, degrees, mean or scales_late, fuses_out=False)
        grad_means = upstream.mm(self.problem.out_weight)
        divisors = torch.ones_like(degrees) if scales_late else degrees
        for chunk in self._chunks():
            self._add_edges(chunk, grad_means, None, divisors)
        if scales_late:
            upstream, means = upstream * degrees, means.float()
            if self.out_sums is not None:
                torch.sum(upstream, 0, out=self.out_sums.zero_()[0])
        if self.grad_w2 is not None:
            self.grad_w2 = wide_product(upstream.T, means)
        return self._finish()

    def of_maxima(self, winners: Tensor) -> Gradients:
        """`winners` are places in the list, (N, padded D_out)."""
        problem, (hidden, _, out), winners = self.problem, self.problem.widths, winners.contiguous()
        fuses_out = problem.widths.fuses_out and not self.deterministic
        upstream = self._prepare(winners, None, False, fuses_out)
        for chunk in self._chunks(0 if fuses_out else hidden + out):
            if fuses_out:
                self._add_edges(chunk, upstream, winners, None)
                continue
            rows, grad_messages = problem.empty(len(chunk), hidden), problem.empty(len(chunk), out)
            fields = (rows, upstream, winners, grad_messages)
            problem.launch(problem.load(Planner.expand), *fields, chunk=chunk)
            if self.grad_w2 is not None:
                self.grad_w2 += wide_product(grad_messages.T, rows)
            self._add_edges(
                chunk, torch.mm(grad_messages, problem.out_weight, out=rows), None, None
            )
            del rows, grad_messages, fields  # Before the next chunk's are made.
        return self._finish()

    def _prepare(
        self, winners: Tensor | None, degrees: Tensor | None, mean: bool, fuses_out: bool
    ) -> Tensor:
        """The gradient of each node's largest or mean message."""
        problem = self.problem
        upstream = problem.empty(problem.count, problem.widths.out)
        fields = (problem.grad, winners, degrees, Number(mean), upstream, self.out_sums)
        problem.prepare(self.sums, *fields, fuses_out=fuses_out, projected=self.projected)
        return upstream

    def _chunks(self, columns: int = 0) -> Iterator[range]:
        """For buffers of so many columns, beside those of `_add_edges`."""
        problem = self.problem
        edge_bytes = columns * problem.dtype.itemsize
        if not self.fuses_pair:
            edge_bytes += 4 * (problem.widths.hidden * (1 + self.deterministic) + problem.pair_dim)
        return problem.chunks(edge_bytes)

    def _add_edges(
        self, chunk: range, upstream: Tensor, winners: Tensor | None, degrees: Tensor | None
    ) -> None:
        """`upstream` is the gradient of the maxima if there are `winners`, of the mean activations
        if there are `degrees`, and otherwise of each edge's activations."""
        problem = self.problem
        loaded = problem.load(
            Planner.backward, winners is not None, self.fuses_pair, self.hub_slots > 0
        )
        hidden = None if self.fuses_pair else problem.empty(len(chunk), problem.widths.hidden)
        grad_projected = None if self.deterministic else self.grad_projected
        sums = (grad_projected, self.grad_w2, self.grad_pair_weights, self.grad_features)
        hubs = (self.hubs, Number(self.hub_slots))
        problem.launch(loaded, upstream, winners, degrees, *sums, hidden, *hubs, chunk=chunk)
        if hidden is not None:
            self._add_stored(slice(chunk.start, chunk.stop), hidden)

    def _add_stored(self, chunk: slice, hidden: Tensor) -> None:
        """From the gradient of a chunk's hidden layer, which is zero for an edge out of range."""
        problem, edges = self.problem, self.problem.edges
        if self.deterministic:
            for side, ends in enumerate((edges.targets, edges.sources)):
                rows = 2 * ends[chunk].long().clamp(0, problem.count - 1) + side
                self.sums.index_add_(0, rows, hidden.float())
        _, features, w1, *_ = problem.inputs
        hidden, listed = hidden[:, : len(w1)], chunk if edges.order is None else edges.order[chunk]
        if features is not None and self.grad_pair_weights is not None:
            finite = features[listed].to(problem.dtype).nan_to_num(0.0, 0.0, 0.0)
            self.grad_pair_weights[:, : len(w1)] += wide_product(finite.T, hidden)
        if self.grad_features is not None:
            weight = w1[:, 2 * problem.dim :].to(problem.dtype)
            self.grad_features[listed, : problem.pair_dim] = wide_product(hidden, weight)

    def _finish(self) -> Gradients:
        problem, needs, grad_projected = self.problem, self.needs, self.grad_projected
        nodes, features, *weights = problem.inputs
        narrowed = None
        if problem.node_dtype != torch.float32:
            narrowed = problem.empty(*grad_projected.shape, dtype=problem.node_dtype)
        hidden_sums = self.sums.new_empty((MOST_STRIPES, grad_projected.shape[1]))
        problem.launch(problem.load(Planner.narrow_nodes), grad_projected, narrowed, hidden_sums)
        rows = grad_projected if narrowed is None else narrowed

        found: Gradients = [None, None]
        if needs[0]:
            product = torch.mm if nodes.dtype == rows.dtype else wide_product
            found[0] = product(rows, problem.node_weight).to(nodes.dtype)
        if features is not None and self.grad_features is not None:
            found[1] = self.grad_features[:, : problem.pair_dim].to(features.dtype).contiguous()
        for weight, needed in zip(weights, needs[2:], strict=True):
            found.append(weight.new_empty(weight.shape) if needed and weight is not None else None)
        grad_node_weight = wide_product(rows.T, problem.node_rows) if needs[2] else None
        sums = (hidden_sums, self.out_sums, grad_node_weight, self.grad_pair_weights, self.grad_w2)
        problem.launch(problem.load(Planner.finish_weights), None, narrowed, *sums, *found[2:])
        return found
