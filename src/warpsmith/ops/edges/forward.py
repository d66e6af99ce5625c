"""The forward pass. The edges are our kernels' work, and the dense products are cuBLAS's."""

import torch
from torch import Tensor

from warpsmith.ops.edges.plan import Planner
from warpsmith.ops.edges.problem import Problem, wide_product
from warpsmith.runtime.plan import ceil_div


def sums(problem: Problem, mean: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each node's mean activations and degree. The edges must be sorted.

    A sum is a mean times the degree. Means don't overflow in float16, and take b2 once.
    """
    _, _, _, _, w2, b2 = problem.inputs
    count, width, offsets = problem.count, problem.widths.hidden, problem.edges.offsets
    assert offsets is not None
    loaded = problem.load(Planner.sums)
    runs = ceil_div(problem.edge_count, loaded.plan.run_length(problem.edge_count))
    pieces = problem.zeros(count + runs + 1, width)
    means, degrees = problem.empty(count, width), problem.empty(count, 1, dtype=torch.float32)
    problem.launch(loaded, pieces, pieces[-1], offsets.contiguous(), means, degrees)
    bias = b2 if b2 is None else b2.to(problem.dtype)
    out = torch.nn.functional.linear(means, problem.out_weight(len(w2)), bias)
    return out.mul_(multiples(degrees, mean)), means, degrees


def multiples(degrees: Tensor, mean: bool) -> Tensor:
    """How many times each node's output holds its mean message."""
    return degrees.clamp_max(1) if mean else degrees


def maxima(problem: Problem) -> tuple[Tensor, Tensor]:
    """The output, and the place in the list of each element's edge, (N, padded D_out)."""
    count, widths = problem.count, problem.widths
    keys = problem.zeros(count + 1, widths.out, dtype=torch.int64)
    stray = keys[-1]
    out = problem.empty(count, len(problem.inputs.w2))
    winners = problem.empty(count, widths.out, dtype=torch.int32)
    if widths.fuses_out:
        problem.launch(problem.load(Planner.maxima), keys, stray, None, out, winners)
        return out, winners
    expand, maximize = problem.load(Planner.expand), problem.load(Planner.maxima_of_messages)
    weight = problem.out_weight(widths.out).T
    for chunk in problem.chunks(widths.hidden * problem.dtype.itemsize + 4 * widths.out):
        activations = problem.empty(len(chunk), widths.hidden)
        problem.launch(expand, activations, chunk=chunk)
        problem.launch(maximize, keys, stray, wide_product(activations, weight), chunk=chunk)
        del activations  # Before the next chunk's are made.
    problem.launch(problem.load(Planner.finish_maxima), keys, stray, None, out, winners)
    return out, winners
