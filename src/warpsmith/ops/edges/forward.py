"""The forward pass. The edges are our kernels' work, and the dense products are cuBLAS's."""

import torch
from torch import Tensor

from warpsmith.ops.edges.plan import Planner
from warpsmith.ops.edges.problem import Number, Problem, wide_product
from warpsmith.runtime.plan import ceil_div


def sums(problem: Problem, mean: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each node's mean activations and degree. The edges must be sorted.

    A sum is a mean times the degree. Means don't overflow in float16, and take b2 once.
    """
    count, width, offsets = problem.count, problem.widths.hidden, problem.edges.offsets
    assert offsets is not None
    loaded, out_dim = problem.load(Planner.sums), problem.inputs.w2.shape[0]
    runs = ceil_div(problem.edge_count, loaded.plan.run_length(problem.edge_count))
    pieces = problem.empty(count + runs + 1, width, dtype=torch.float32)
    bias = None if problem.inputs.b2 is None else problem.empty(out_dim)
    problem.prepare(pieces, fuses_out=False, out_bias=bias)
    means = problem.empty(count, width)
    degrees, multiples = (problem.empty(count, 1, dtype=torch.float32) for _ in range(2))
    results = (means, degrees, multiples)
    problem.launch(loaded, pieces, pieces[-1], offsets.contiguous(), *results, Number(mean))
    out = torch.nn.functional.linear(means, problem.out_weight[:out_dim], bias)
    return out.mul_(multiples), means, degrees


def maxima(problem: Problem, allows_strays: bool = False) -> tuple[Tensor, Tensor]:
    """The output, and the place in the list of each element's edge, (N, padded D_out).

    An index out of range makes the output NaN, unless strays are allowed.
    """
    count, widths = problem.count, problem.widths
    keys = problem.empty(count + 1, widths.out, dtype=torch.int64)
    problem.prepare(keys, fuses_out=widths.fuses_out)
    stray = None if allows_strays else keys[-1]
    maximize = problem.load(Planner.maxima, widths.fuses_out)
    out = problem.empty(count, problem.inputs.w2.shape[0])
    winners = problem.empty(count, widths.out, dtype=torch.int32)
    if widths.fuses_out:
        problem.launch(maximize, keys, stray, None, out, winners)
        return out, winners
    for chunk in problem.chunks(widths.hidden * problem.dtype.itemsize + 4 * widths.out):
        rows = problem.empty(len(chunk), widths.hidden)
        problem.launch(problem.load(Planner.expand), rows, chunk=chunk)
        problem.launch(maximize, keys, stray, wide_product(rows, problem.out_weight.T), chunk=chunk)
        del rows  # Before the next chunk's are made.
    problem.launch(problem.load(Planner.finish_maxima), keys, stray, None, out, winners)
    return out, winners
