"""Launch plans of importance sampling and its two halves."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from warpsmith.ops.device.operand import operand
from warpsmith.ops.importance_sampling.checks import check_importance, check_mixture, check_weighted
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.plan import (
    WARP,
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

MOST_DIMS = 16
HELD = 64  # Values of samples in a lane's registers.
FORWARD_WARPS_PER_SM = 16  # What 128 registers a thread allow.
BACKWARD_WARPS_PER_SM = 8
BACKWARD_WARPS = 4  # In a block.
ONE_BLOCK_TERMS = 2**19  # Up to here one block is done before a second launch would be.
LARGE_TABLE_BYTES = 2**14  # Every block fills its own, and must find room for it.
SCRATCH_BYTES = 24 * 2**20


class Inputs(NamedTuple):
    """The tensors of any of the three functions. Leading dimensions come flattened into one."""

    samples: View
    mix_weights: View | None
    mix_mus: View | None
    mix_stds: View | None
    q_mu: View | None
    q_std: View | None
    log_weights: View | None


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


@dataclass(frozen=True)
class _Problem:
    inputs: Inputs

    @property
    def layout(self) -> Layout:
        """The same going forward and backward, so that both get the same bits."""
        return choose_layout(self.inputs.samples.shape[-1])

    @property
    def task(self) -> str:
        inputs = self.inputs
        return "kGiven" if inputs.log_weights else "kImportance" if inputs.q_mu else "kLogProb"

    @property
    def sizes(self) -> tuple[int, int, int]:
        batches, count, dim = (1, *self.inputs.samples.shape)[-3:]
        return batches, count, dim

    @property
    def components(self) -> int:
        return self.inputs.mix_weights.shape[0] if self.inputs.mix_weights else 0

    @property
    def gaussians(self) -> int:
        return self.components + (self.inputs.q_mu is not None)

    @property
    def chunks(self) -> int:
        return ceil_div(self.sizes[2], self.layout.lanes * self.layout.dims)

    @property
    def table_bytes(self) -> int:
        padded = self.chunks * self.layout.lanes * self.layout.dims
        return self.gaussians and round_up(self.gaussians * (8 * padded + 16) + 4 * padded, 16)

    @property
    def layout_name(self) -> str:
        samples = self.inputs.samples
        packed = samples.shape[-1] % 4 == 0 and samples.is_aligned(4)
        return instance("Layout", samples.dtype, *self.layout, packed, self.chunks > 1)

    def launch(
        self, source: Path, name: str, blocks: int, threads: tuple[int, int], shape_blocks: int
    ) -> Launch:
        strides = (0, *self.inputs.samples.strides)[-3:]
        sizes = (*self.sizes, self.components, self.gaussians, *strides, self.chunks)
        shape = (sizes, shape_blocks, self.table_bytes, tuple(map(operand, self.inputs[1:])))
        return Launch(KernelInstance(source, name), blocks, threads, shape)

    def tabulate(self, source: Path, shared: bool) -> tuple[Launch, ...]:
        if shared or not self.gaussians:
            return ()
        name = instance("tabulate", self.layout_name)
        return (self.launch(source, name, self.gaussians, (WARP, 1), 1),)


def check_inputs(inputs: Inputs) -> None:
    samples, weights, mus, stds, q_mu, q_std, log_weights = inputs
    if log_weights:
        check_weighted(samples, log_weights)
    elif weights and mus and stds and q_mu and q_std:
        check_importance(samples, weights, mus, stds, q_mu, q_std)
    elif weights and mus and stds:
        check_mixture(samples, weights, mus, stds)


def plan_forward(gpu: Gpu, samples: View, *others: View | None) -> Plan:
    inputs = Inputs(samples, *others)
    check_inputs(inputs)
    if 0 in samples.shape:
        return Plan(())
    problem = _Problem(inputs)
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
    name = instance("forward", problem.layout_name, problem.task, shared)
    main = problem.launch(_FORWARD, name, batches * blocks, (warps * WARP, 1), blocks)
    main = replace(main, shared_bytes=shared_bytes + problem.table_bytes * shared)
    launches = (*problem.tabulate(_FORWARD, shared), main)
    if estimates and (wide or blocks > 1):
        merging = batches * ceil_div(dim, 4)
        launches += (problem.launch(_FORWARD, "merge_estimates", merging, (4 * WARP, 1), blocks),)
    workspace_bytes = problem.table_bytes + batches * blocks * partial_bytes
    return Plan(launches, workspace_bytes if len(launches) > 1 else 0)


def plan_backward(gpu: Gpu, samples: View, *others: View | bool | None) -> Plan:
    """After the inputs comes whether any parameter wants a gradient."""
    *views, parameters = others
    inputs = Inputs(samples, *views)  # type: ignore[arg-type]
    problem = _Problem(inputs)
    batches, count, dim = problem.sizes
    layout = problem.layout

    owned = max(layout.samples // layout.lanes, 1)
    sums_bytes = 4 * problem.gaussians * (2 * dim + 1 + owned * WARP)
    room = max(SCRATCH_BYTES, math.prod(samples.shape) * samples.dtype.itemsize // 4)
    warps = min(
        batches * ceil_div(count, layout.tile),
        BACKWARD_WARPS_PER_SM * gpu.sms,
        room // max(sums_bytes, 1),
    )
    blocks = max(ceil_div(warps, BACKWARD_WARPS), 1)

    shared = 0 < problem.table_bytes <= gpu.shared_bytes // 4
    name = instance("backward", problem.layout_name, problem.task, shared, bool(parameters))
    main = problem.launch(_BACKWARD, name, blocks, (BACKWARD_WARPS * WARP, 1), blocks)
    main = replace(main, shared_bytes=problem.table_bytes * shared)
    launches = (*problem.tabulate(_BACKWARD, shared), main)
    if parameters:
        adding = ceil_div(problem.gaussians * (2 * dim + 1), 8)
        name = instance("add_warp_sums", problem.layout_name)
        add = problem.launch(_BACKWARD, name, adding, (8, 32), blocks)
        launches += (replace(add, shared_bytes=8 * 32 * 8),)
    return Plan(launches, problem.table_bytes + blocks * BACKWARD_WARPS * sums_bytes)
