"""Launch plans of importance sampling and its two halves, and the choice among their kernels.

The fused kernels stream the Gaussians past samples in registers. A mixture too large for them goes
to the tiled kernels, and many mixtures with a few samples each get a block each. A small
estimate that needs no gradient gets a cluster.
"""

import math
import operator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from warpsmith.ops.importance_sampling.checks import check_importance, check_mixture, check_weighted
from warpsmith.ops.importance_sampling.problem import Inputs, Problem
from warpsmith.ops.importance_sampling.tiled import plan as tiled
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.plan import (
    WARP,
    Fields,
    KernelInstance,
    Launch,
    Plan,
    View,
    ceil_div,
    clamp,
    instance,
    next_power_of_two,
    round_up,
)

_FORWARD = Path(__file__).with_name("forward.cu")
_BACKWARD = Path(__file__).with_name("backward.cu")
_SMALL = Path(__file__).with_name("small.cu")
_FEW_SAMPLES = Path(__file__).with_name("few_samples.cu")

MOST_DIMS = 16
HELD = 64  # Values of samples in a lane's registers.
FORWARD_WARPS_PER_SM = 16  # What 128 registers a thread allow.
BACKWARD_WARPS_PER_SM = 8
BACKWARD_WARPS = 4  # In a block.
ONE_BLOCK_TERMS = 2**19  # Up to here one block is done before a second launch would be.
LARGE_TABLE_BYTES = 2**14  # Every block fills its own, and must find room for it.
SCRATCH_BYTES = 24 * 2**20

MOST_WARP_SUMS = 12288  # With more, only half of the backward pass's warps fit in the scratch.
TILE_DIMS = 64  # With more, the tiled backward pass is faster from MOST_WIDE_TERMS of K·D on.
MOST_WIDE_TERMS = 2000
# With no backward pass to match, the fused kernel keeps larger mixtures if they have few dimensions
# or a table that stays in the caches, and if the samples fill the GPU. With few Gaussians they need
# not: a warp is through them before the tiled kernels' launches would be.
FEW_GAUSSIANS = 16
FEW_DIMS = 32
MOST_CACHED_TERMS = 2**16
LEAST_TILES_PER_SM = 8
MOST_KEPT_BYTES = 2**29  # Of densities, if they outnumber the values of the samples.

SMALL_CLUSTER = 8
SMALL_THREADS = 512
MOST_SMALL_DIMS = 64
SMALL_ROUND = 16 * SMALL_THREADS * SMALL_CLUSTER  # Values of samples in its registers at once.

FEW_SAMPLES = 16
MOST_PAIRS = 2**13  # N·K of a mixture with few samples, in shared memory.
MOST_BLOCK_TERMS = 2**15  # N·K·D of such a mixture, unless there is one for each SM.


class Layout(NamedTuple):
    """`Layout` of samples.cuh."""

    lanes: int
    dims: int
    samples: int

    @property
    def tile(self) -> int:
        return WARP // self.lanes * self.samples


def choose_layout(dim: int) -> Layout:
    """The fewest lanes that hold a sample, which leaves the fewest sums to cross lanes."""
    lanes = min(next_power_of_two(ceil_div(dim, MOST_DIMS)), WARP)
    dims = 2 if dim <= 2 else min(round_up(ceil_div(dim, lanes), 4), MOST_DIMS)
    return Layout(lanes, dims, samples=min(HELD // next_power_of_two(dims), 8))


def keeps_densities(batches: int, count: int, components: int, dim: int) -> bool:
    """Whether training stores a mixture's N × K densities, which with many dimensions saves a
    quarter of its time. The sizes may be symbolic."""
    return (
        _fills_tiles(components, dim)
        and count > FEW_SAMPLES
        and (components <= dim or 4 * batches * count * components <= MOST_KEPT_BYTES)
    )


def _fills_tiles(gaussians: int, dim: int) -> bool:
    return dim > TILE_DIMS and gaussians * dim > MOST_WIDE_TERMS


class _Problem(Problem):
    """With what the fused kernels make of it."""

    @property
    def layout(self) -> Layout:
        """The same going forward and backward, so that both get the same bits."""
        return choose_layout(self.inputs.samples.shape[-1])

    @property
    def chunks(self) -> int:
        return ceil_div(self.sizes[2], self.layout.lanes * self.layout.dims)

    @property
    def table_bytes(self) -> int:
        padded = self.chunks * self.layout.lanes * self.layout.dims
        return self.gaussians and round_up(self.gaussians * (8 * padded + 16) + 4 * padded, 16)

    @property
    def warp_sums(self) -> int:
        """The floats of `WarpSums` in backward.cu."""
        owned = max(self.layout.samples // self.layout.lanes, 1)
        return self.gaussians * (2 * self.sizes[2] + 1 + owned * WARP)

    @property
    def is_large(self) -> bool:
        return _fills_tiles(self.gaussians, self.sizes[2]) or self.warp_sums > MOST_WARP_SUMS

    def streams_well(self, gpu: Gpu) -> bool:
        batches, count, dim = self.sizes
        cached = dim <= FEW_DIMS or self.gaussians * dim <= MOST_CACHED_TERMS
        full = batches * (count // self.layout.tile) >= LEAST_TILES_PER_SM * gpu.sms
        return self.chunks == 1 and cached and (full or self.gaussians <= FEW_GAUSSIANS)

    def has_few_samples(self, gpu: Gpu) -> bool:
        _, count, dim = self.sizes
        pairs = count * self.components
        return (
            self.task == "kLogProb"
            and self.mixtures > 1
            and count <= FEW_SAMPLES
            and pairs <= MOST_PAIRS
            and (pairs * dim <= MOST_BLOCK_TERMS or self.mixtures >= gpu.sms)
        )

    @property
    def layout_name(self) -> str:
        dtype = self.inputs.samples.dtype
        return instance("Layout", dtype, *self.layout, self.packed, self.chunks > 1)

    def sums_at(self, shared: bool) -> int:
        return 0 if shared else self.mixtures * self.table_bytes

    def shape(self, shared: bool, blocks: int, first: int = 0, log_weights_at: int = 0) -> Fields:
        places = (self.table_bytes, self.sums_at(shared), log_weights_at)
        return (self.fields, self.chunks, blocks, first, places)

    def tabulate(self, source: Path, shared: bool) -> tuple[Launch, ...]:
        if shared or not self.gaussians:
            return ()
        kernel = KernelInstance(source, instance("tabulate", self.layout_name))
        return (Launch(kernel, self.mixtures * self.gaussians, (WARP, 1), self.shape(False, 1)),)


def check_inputs(inputs: Inputs) -> None:
    samples, weights, mus, stds, q_mu, q_std, log_weights = inputs
    if log_weights:
        check_weighted(samples, log_weights)
    elif weights and mus and stds and q_mu and q_std:
        check_importance(samples, weights, mus, stds, q_mu, q_std)
    elif weights and mus and stds:
        check_mixture(samples, weights, mus, stds)


def plan_forward(gpu: Gpu, samples: View, *others: View | bool | None) -> Plan:
    """After the inputs comes whether a backward pass will need the estimate's exact weights, or
    the densities."""
    *views, for_backward = others
    problem = _Problem(Inputs(samples, *views))  # type: ignore[arg-type]
    check_inputs(problem.inputs)
    if 0 in problem.sizes:
        return Plan(())
    if problem.has_few_samples(gpu):
        return _plan_few_samples(problem, "forward_few")
    if not for_backward and (small := _plan_small(gpu, problem)):
        return small
    if not problem.is_large or (problem.streams_well(gpu) and not for_backward):
        return _plan_fused_forward(gpu, problem)
    if problem.task == "kLogProb":
        return tiled.plan_log_prob(gpu, problem)
    # The estimate still takes q, for its centre.
    given = replace(problem, weighed=True)
    estimate = _plan_fused_forward(gpu, given)
    weigh = tiled.plan_log_weights(gpu, problem, at=estimate.workspace_bytes)
    return replace(weigh, launches=weigh.launches + estimate.launches)


def plan_backward(gpu: Gpu, samples: View, *others: View | bool | None) -> Plan:
    """After the inputs comes whether the samples want a gradient, whether a parameter does, and
    whether the densities were kept."""
    *views, of_samples, of_parameters, kept = others
    problem = _Problem(Inputs(samples, *views))  # type: ignore[arg-type]
    if problem.has_few_samples(gpu):
        return _plan_few_samples(problem, "backward_few")
    if problem.is_large and 0 not in problem.sizes:
        return tiled.plan_backward(gpu, problem, bool(of_samples), bool(of_parameters), bool(kept))
    return _plan_fused_backward(gpu, problem, bool(of_parameters))


def _plan_few_samples(problem: Problem, template: str) -> Plan:
    batches, count, dim = problem.sizes
    pairs = count * problem.components
    threads = clamp(next_power_of_two(pairs * dim // 4), WARP, 256)
    shape = (problem.fields, min(next_power_of_two(dim), WARP))
    kernel = KernelInstance(_FEW_SAMPLES, instance(template, problem.inputs.samples.dtype))
    return Plan((Launch(kernel, batches, (threads, 1), shape, 4 * (pairs + count)),))


def _plan_small(gpu: Gpu, problem: _Problem) -> Plan | None:
    """None unless small.cu can make the estimate, and is the fastest."""
    batches, count, dim = problem.sizes
    padded, gaussians = max(next_power_of_two(dim), 4), round_up(problem.gaussians, 4)
    each = next_power_of_two(max(padded // WARP, ceil_div(padded * gaussians, SMALL_THREADS)))
    samples, first, *others = [view for view in problem.inputs if view]
    if not (
        gpu.hopper
        and problem.task != "kLogProb"
        and batches * SMALL_CLUSTER <= gpu.sms
        and dim <= MOST_SMALL_DIMS
        and each <= 4
        # With more rounds, two launches on the whole GPU are done sooner.
        and ceil_div(count * padded, SMALL_ROUND) <= (4 if gaussians <= 4 else 2)
        and all(view.dtype == first.dtype for view in others)
        and all(_span(view) < 2**31 for view in (samples, first, *others))
    ):
        return None
    options = (samples.dtype, first.dtype, padded // 4, each, problem.packed, problem.task)
    kernel = KernelInstance(_SMALL, instance("estimate_small", *options))
    blocks, threads = batches * SMALL_CLUSTER, (SMALL_THREADS, 1)
    return Plan((Launch(kernel, blocks, threads, problem.fields, cluster=SMALL_CLUSTER),))


def _span(view: View) -> int:
    return sum(map(operator.mul, view.shape, view.strides))


def _plan_fused_forward(gpu: Gpu, problem: _Problem) -> Plan:
    batches, count, dim = problem.sizes
    tiles = ceil_div(count, problem.layout.tile)
    estimates, wide = problem.task != "kLogProb", problem.chunks > 1
    partial_bytes = 4 * (3 + dim) * estimates

    all_warps = FORWARD_WARPS_PER_SM * gpu.sms
    if wide:
        warps = 1
        all_warps = clamp(SCRATCH_BYTES // max(partial_bytes, 1), 1, all_warps)
    elif estimates and count * dim * max(problem.gaussians, 2) <= ONE_BLOCK_TERMS:
        warps = clamp(ceil_div(all_warps, batches), min(tiles, 4), min(tiles, 16))
        all_warps = 0
    else:
        # Few large blocks if their tables are large, else enough small ones to reach every SM.
        crowded = problem.table_bytes > LARGE_TABLE_BYTES
        warps = min(tiles, 16 if crowded else 8 if batches * tiles >= all_warps else 4)
    blocks = clamp(all_warps // (warps * batches), 1, ceil_div(tiles, warps))

    shared_bytes = 0 if wide else warps * partial_bytes
    shared = not wide and 0 < problem.table_bytes <= gpu.shared_bytes - shared_bytes
    merges = estimates and (wide or blocks > 1)
    workspace_bytes = problem.sums_at(shared) + merges * batches * blocks * partial_bytes
    shape = problem.shape(shared, blocks, log_weights_at=workspace_bytes)
    kernel = KernelInstance(
        _FORWARD, instance("forward", problem.layout_name, problem.task, shared)
    )
    shared_bytes += problem.table_bytes * shared
    main = Launch(kernel, batches * blocks, (warps * WARP, 1), shape, shared_bytes)
    launches = (*problem.tabulate(_FORWARD, shared), main)
    if merges:
        merge = KernelInstance(_FORWARD, "merge_estimates")
        launches += (Launch(merge, batches * ceil_div(dim, 4), (4 * WARP, 1), shape),)
    return Plan(launches, workspace_bytes)


def _plan_fused_backward(gpu: Gpu, problem: _Problem, parameters: bool) -> Plan:
    batches, count, dim = problem.sizes
    mixtures, samples = problem.mixtures, problem.inputs.samples
    tiles = batches // mixtures * ceil_div(count, problem.layout.tile)

    sums_bytes = 4 * problem.warp_sums
    room = max(SCRATCH_BYTES, math.prod(samples.shape) * samples.dtype.itemsize // 4)
    most_warps = room // max(sums_bytes, 1)
    warps = min(tiles, min(BACKWARD_WARPS_PER_SM * gpu.sms, most_warps) // mixtures)
    block_warps = BACKWARD_WARPS if mixtures == 1 else clamp(tiles, 1, BACKWARD_WARPS)
    blocks = max(ceil_div(warps, block_warps), 1)
    warps = blocks * block_warps
    # Rounding up to whole blocks must not cost a second launch.
    at_once = mixtures if blocks > 1 else clamp(most_warps // warps, 1, mixtures)

    shared = 0 < problem.table_bytes <= gpu.shared_bytes // 4
    name = instance("backward", problem.layout_name, problem.task, shared, parameters)
    main = KernelInstance(_BACKWARD, name)
    add = KernelInstance(_BACKWARD, instance("add_warp_sums", problem.layout_name))
    adders = min(next_power_of_two(warps), 32)
    across = 256 // adders
    launches = problem.tabulate(_BACKWARD, shared)
    for first in range(0, mixtures, at_once):
        some = min(at_once, mixtures - first)
        shape, threads = problem.shape(shared, blocks, first), (block_warps * WARP, 1)
        launches += (Launch(main, some * blocks, threads, shape, problem.table_bytes * shared),)
        if parameters:
            adding = some * ceil_div(problem.gaussians * (2 * dim + 1), across)
            shape = problem.shape(shared, warps, first)
            launches += (Launch(add, adding, (across, adders), shape, 256 * 8),)
    return Plan(launches, problem.sums_at(shared) + at_once * warps * sums_bytes)
