"""Launch plans of the readout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from warpsmith.ops.device.operand import operand
from warpsmith.ops.pairwise_readout.checks import check_readout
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
    round_up,
)

_FOLDER = Path(__file__).with_name("kernels")

BLOCK = 16  # The side of a tensor-core product.
MOST_CHUNK_BLOCKS = 6  # 96 accumulators for a tile of 32 edges.
NARROW = 32  # Up to this width the tensor cores have time to spare.
PROJECT_WARPS = 8
POOL_WARPS = 8
WGMMA_WARPS = 16
WGMMA_WINNER_WARPS = 12
MOST_UNROLLED_STEPS = 8
BLOCK_WARPS = 6
UNPROJECTED_WARPS = 12
MOST_HELD_BLOCKS = 14  # Of the columns of w1, at eight registers each.
LEAST_UNPROJECTED_TILES = 3  # The weights set the pace, so fewer are not worth another kernel.
BLOCK_NODES = 8
BLOCKS_PER_SM = 3  # With more nodes than this, a warp for each keeps an SM busier.
SHARED_ROW = 512
QUEUE_EDGES = 512
WARP_BYTES = 4 * (QUEUE_EDGES + SHARED_ROW)  # `WarpScratch` of pooling.cuh.
OVERREAD_BYTES = 64
MOST_BACKWARD_WARPS = 6
BACKWARD_WARPS_PER_SM = 12
BACKWARD_WARP_BYTES = 4 * BLOCK * (40 + 24 + 2 * BLOCK)  # `WarpScratch` of backward.cu.
SHARED_PARTIALS = 8
MOST_COPIES = 8
MOST_WINNER_DIM = 64
LEAST_LISTED_WEIGHTS = 2**19
MOST_LISTED_NODES, MOST_LISTED_GRAPH = 400, 64


class Inputs(NamedTuple):
    nodes: View
    pair_feats: View
    edge_mask: View | None
    w1: View
    b1: View
    w2: View
    b2: View
    norm_weight: View
    norm_bias: View


@dataclass(frozen=True, kw_only=True)
class BackwardPlan(Plan):
    width: int
    """H, padded."""
    splits: int
    """Blocks that share a run of nodes. Each has its own gradient of Wp in a partial."""
    copies: int
    """Of the gradient of the nodes' projections."""
    partials: int
    """Partial sums of the weights' gradients."""


class _Problem:
    """The sizes and the workspace that readout.cuh describes."""

    def __init__(
        self, inputs: Inputs, autocast: torch.dtype | None, backward: bool, block_step: int = 1
    ) -> None:
        self.inputs, self.autocast = inputs, autocast
        self.dtype = dtype = autocast or inputs.nodes.dtype
        self.other_dtype = torch.float32 if backward else dtype
        graphs, count, self.dim = inputs.nodes.shape
        self.all_nodes, self.pair_dim = graphs * count, inputs.pair_feats.shape[3]
        step = 2 if backward else 4 // dtype.itemsize
        self.hidden_blocks = round_up(max(ceil_div(inputs.w1.shape[0], BLOCK), 1), step)
        self.pair_blocks = max(ceil_div(self.pair_dim, BLOCK), 1)
        chunks = ceil_div(self.dim, BLOCK * MOST_CHUNK_BLOCKS)
        self.chunk_blocks = round_up(ceil_div(self.dim, BLOCK * chunks), block_step)
        self.chunks = 0 if backward else chunks  # The backward pass reads w2 as it is.

        self.block_bytes = BLOCK * BLOCK * (8 if dtype == torch.float32 else 2)
        columns = self.pair_blocks + self.chunks * self.chunk_blocks
        self.weight_blocks = self.hidden_blocks * columns
        self.weight_bytes = self.weight_blocks * self.block_bytes
        units = self.all_nodes * self.hidden_blocks * BLOCK
        self.other_at = self.weight_bytes + 4 * units
        self.scratch_at = self.other_at + self.other_dtype.itemsize * units + OVERREAD_BYTES

    def shape(self, eps: float) -> Fields:
        nodes, pair_feats, edge_mask, *weights = self.inputs
        out_dtype = torch.float32 if self.autocast else self.dtype
        out = View((self.all_nodes, self.dim), (self.dim, 1), out_dtype, nodes.device)
        return (
            (*nodes.shape, self.pair_dim, self.inputs.w1.shape[0]),
            (self.hidden_blocks, self.pair_blocks, self.chunks, self.chunk_blocks),
            (self.weight_bytes, self.other_at, self.scratch_at, nodes.strides[0]),
            *map(operand, (nodes, *weights, out)),
            pair_feats.strides,
            edge_mask.strides if edge_mask else (0, 0, 0),
            eps,
        )

    @property
    def node_types(self) -> tuple[torch.dtype, torch.dtype, bool]:
        """The arguments of the template `Node`."""
        pairs = self.inputs.pair_feats
        return self.dtype, pairs.dtype, self.pair_dim % 4 == 0 and pairs.is_aligned(4)

    @property
    def mask_dtype(self) -> torch.dtype:
        return mask.dtype if (mask := self.inputs.edge_mask) else torch.bool

    def pooling(self, winners: bool) -> tuple[torch.dtype | int, ...]:
        """The template arguments that the pooling kernels share."""
        return *self.node_types, self.mask_dtype, self.chunk_blocks, self.held_pair_blocks, winners

    @property
    def held_pair_blocks(self) -> int:
        """0 if an edge's features are too many to stay in registers."""
        return (
            self.pair_blocks if self.pair_blocks <= (1 if self.dtype == torch.float32 else 4) else 0
        )

    @property
    def share_bytes(self) -> int:
        """For a warp's share of a tile's messages."""
        return self.chunk_blocks * 2 * BLOCK * BLOCK * 4

    def after_projection(self, pool: Launch, rows: int = 0) -> Plan:
        """`rows` is how many pooled rows go to the workspace if they are too long for a warp."""
        row_bytes = 4 * self.dim * rows * (self.dim > SHARED_ROW)
        return Plan((self.project(), pool), self.scratch_at + row_bytes)

    def kernel(self, source: str, name: str) -> KernelInstance:
        narrow = self.dtype == torch.float32 and min(self.dim, self.inputs.w1.shape[0]) <= NARROW
        return KernelInstance(_FOLDER / source, name, ("PRECISE_PRODUCTS",) * narrow)

    def project(self) -> Launch:
        nodes, w1 = self.inputs.nodes, self.inputs.w1
        packed = self.dim % 4 == 0 and nodes.is_aligned(4) and w1.is_aligned(4)
        name = instance("project", self.dtype, self.other_dtype, nodes.dtype, w1.dtype, packed)
        tiles = ceil_div(self.all_nodes, 4 * BLOCK) * ceil_div(self.hidden_blocks, 2)
        blocks = ceil_div(self.weight_blocks, PROJECT_WARPS) + tiles
        kernel = self.kernel("project.cu", name)
        return Launch(kernel, blocks, (PROJECT_WARPS * WARP, 1), self.shape(eps=0.0))


def plan_forward(gpu: Gpu, *arguments: Any) -> Plan:
    """`arguments` are the inputs, eps, the autocast dtype, and whether to track the winners."""
    *views, eps, autocast, winners = arguments
    inputs = Inputs(*views)
    check_readout(*inputs, autocast)
    if 0 in inputs.nodes.shape:
        return Plan(())
    problem = _Problem(inputs, autocast, backward=False)
    if problem.all_nodes <= BLOCKS_PER_SM * gpu.sms:
        one_launch = _plan_unprojected(gpu, problem, eps, winners)
        return one_launch or _plan_per_block(problem, eps, winners)
    return (
        _plan_small_graphs(gpu, problem, eps, winners)
        or _plan_wgmma(gpu, problem, eps, winners)
        or _plan_per_warp(gpu, problem, eps, winners)
    )


def _plan_per_warp(gpu: Gpu, problem: _Problem, eps: float, winners: bool) -> Plan:
    shared = POOL_WARPS * WARP_BYTES + problem.weight_bytes < gpu.shared_bytes
    name = instance("pool_per_warp", *problem.pooling(winners), shared)
    kernel = problem.kernel("pool_per_warp.cu", name)
    shared_bytes = POOL_WARPS * WARP_BYTES + problem.weight_bytes * shared
    pool = Launch(kernel, gpu.sms, (POOL_WARPS * WARP, 1), problem.shape(eps), shared_bytes)
    return problem.after_projection(pool, rows=gpu.sms * POOL_WARPS)


def _plan_wgmma(gpu: Gpu, problem: _Problem, eps: float, winners: bool) -> Plan | None:
    # Later GPUs have other instructions in the place of these products.
    if not (gpu.hopper and gpu.arch == 90 and problem.dtype.itemsize == 2):
        return None
    # The products are a multiple of 32 columns wide.
    problem = _Problem(problem.inputs, problem.autocast, backward=False, block_step=2)
    # With and without the winners the plan is the same, and so are the results' bits.
    shared_bytes = WGMMA_WARPS * 4 * (QUEUE_EDGES + problem.dim) + problem.weight_bytes
    shared_bytes += problem.chunks * problem.chunk_blocks * problem.block_bytes  # For b2.
    fits = problem.pair_blocks <= 2 and shared_bytes < gpu.shared_bytes
    edge_stride = problem.inputs.pair_feats.strides[2] * problem.inputs.pair_feats.dtype.itemsize
    if not fits or edge_stride >= 2**32:  # The kernel keeps it in one register.
        return None
    steps = problem.hidden_blocks // 2
    sizes = (problem.chunks, steps if steps <= MOST_UNROLLED_STEPS else 0)
    name = instance("pool_wgmma", *problem.pooling(winners), *sizes)
    kernel = KernelInstance(_FOLDER / "pool_wgmma.cu", name, specific=True)
    threads = ((WGMMA_WINNER_WARPS if winners else WGMMA_WARPS) * WARP, 1)
    pool = Launch(kernel, gpu.sms, threads, problem.shape(eps), shared_bytes)
    return problem.after_projection(pool)


def _plan_small_graphs(gpu: Gpu, problem: _Problem, eps: float, winners: bool) -> Plan | None:
    # The sums over a block's warps cost time. Fuller tiles repay it sooner if weights come from L2.
    most_nodes = 12 if problem.weight_bytes > gpu.shared_bytes // 2 else 8
    shared_bytes = BLOCK_WARPS * problem.share_bytes + 4 * BLOCK_NODES * problem.dim
    if problem.inputs.nodes.shape[1] > most_nodes or shared_bytes >= gpu.shared_bytes:
        return None
    name = instance("pool_small_graphs", *problem.pooling(winners))
    kernel = problem.kernel("pool_per_block.cu", name)
    blocks = ceil_div(problem.all_nodes, BLOCK_NODES)
    pool = Launch(kernel, blocks, (BLOCK_WARPS * WARP, 1), problem.shape(eps), shared_bytes)
    return problem.after_projection(pool)


def _plan_per_block(problem: _Problem, eps: float, winners: bool) -> Plan:
    name = instance("pool_per_block", *problem.pooling(winners))
    kernel = problem.kernel("pool_per_block.cu", name)
    shared_bytes = BLOCK_WARPS * (problem.share_bytes + WARP_BYTES)
    threads = (BLOCK_WARPS * WARP, 1)
    pool = Launch(kernel, problem.all_nodes, threads, problem.shape(eps), shared_bytes)
    return problem.after_projection(pool, rows=pool.blocks)


def _plan_unprojected(gpu: Gpu, problem: _Problem, eps: float, winners: bool) -> Plan | None:
    """For one wave of blocks, each of which holds all the weights in its registers."""
    nodes, _, _, w1, _, w2, *_ = problem.inputs
    tiles = max(ceil_div(nodes.shape[1], 8), LEAST_UNPROJECTED_TILES)
    half_blocks = ceil_div(problem.hidden_blocks, 2)
    input_blocks = problem.chunk_blocks + problem.pair_blocks
    operands = (input_blocks + UNPROJECTED_WARPS) * problem.block_bytes // 2  # See `Shared` there.
    shared_bytes = (
        tiles * (operands + UNPROJECTED_WARPS * WARP * 16) + 8 * BLOCK * MOST_CHUNK_BLOCKS
    )
    if not (
        problem.all_nodes <= gpu.sms
        and nodes.shape[1] <= WARP
        and 0 < w1.shape[0] <= BLOCK * UNPROJECTED_WARPS
        and problem.chunks == 1
        and problem.chunk_blocks + input_blocks <= MOST_HELD_BLOCKS
        and w1.dtype == w2.dtype
        and shared_bytes < gpu.shared_bytes
    ):
        return None
    packed = all(view.shape[-1] % 4 == 0 and view.is_aligned(4) for view in (nodes, w1, w2))
    name = instance(
        "pool_unprojected",
        *(*problem.node_types, problem.mask_dtype),
        *(nodes.dtype, w1.dtype, packed),
        *(tiles, problem.chunk_blocks, problem.pair_blocks, half_blocks),
        winners,
    )
    kernel = problem.kernel("pool_unprojected.cu", name)
    threads = (UNPROJECTED_WARPS * WARP, 1)
    return Plan((Launch(kernel, problem.all_nodes, threads, problem.shape(eps), shared_bytes),))


def lists_forward(nodes: Sequence[int], w2: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether to take listed.py, given two shapes. The kernels here read all of w2 for each tile of
    a node's edges, so cuBLAS is faster where it is large and the tiles are few."""
    wide = dtype.itemsize == 2 and math.prod(w2) >= LEAST_LISTED_WEIGHTS
    if not wide or len(nodes) != 3 or 0 in nodes:
        return False
    return nodes[0] * nodes[1] <= MOST_LISTED_NODES and nodes[1] <= MOST_LISTED_GRAPH


def lists_backward(nodes: Sequence[int], w2: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether the pass is faster on a node's N edges than on its D winners. On an H100 an edge
    costs as much as two winners in 16 bits, and as four in float32."""
    _, count, dim = nodes
    return 0 not in w2 and dim > MOST_WINNER_DIM and dtype.itemsize * count <= dim


def plan_backward(gpu: Gpu, *arguments: Any) -> BackwardPlan:
    """`arguments` are the inputs, the autocast dtype, whether the pair features want a gradient,
    and whether the order of additions must be fixed."""
    *views, autocast, wants_pairs, deterministic = arguments
    problem = _Problem(Inputs(*views), autocast, backward=True)
    tiles, slices = ceil_div(problem.dim, BLOCK), problem.hidden_blocks // 2
    warps = ceil_div(slices, ceil_div(slices, MOST_BACKWARD_WARPS))
    most_parts = problem.inputs.nodes.shape[0] if deterministic else problem.all_nodes
    splits = min(tiles, MOST_COPIES) if deterministic else tiles
    parts = clamp(gpu.sms * (BACKWARD_WARPS_PER_SM // warps) // splits, 1, most_parts)
    partials = parts if deterministic else min(parts, SHARED_PARTIALS)
    transposed_blocks = problem.hidden_blocks * problem.pair_blocks
    items_at = problem.scratch_at + transposed_blocks * problem.block_bytes
    shape = (parts, splits, partials, deterministic, items_at, problem.shape(eps=0.0))

    def launch(name: str, blocks: int, threads: int, shared_bytes: int = 0) -> Launch:
        kernel = problem.kernel("backward.cu", name)
        return Launch(kernel, blocks, (threads, 1), shape, shared_bytes)

    name = instance("edge_gradients", *problem.node_types, problem.pair_blocks == 1, gpu.hopper)
    launches = [launch(name, parts * splits, warps * WARP, warps * BACKWARD_WARP_BYTES)]
    items = problem.all_nodes * problem.dim * wants_pairs
    if wants_pairs:
        transpose = instance("transpose_pair_weights", problem.dtype)
        scatter = instance("scatter_pair_gradients", problem.inputs.pair_feats.dtype)
        launches.insert(0, launch(transpose, transposed_blocks, WARP))
        launches.append(launch(scatter, ceil_div(items, 128), 128))
    return BackwardPlan(
        (problem.project(), *launches),
        workspace_bytes=items_at + 4 * items * problem.pair_blocks * BLOCK,
        width=problem.hidden_blocks * BLOCK,
        splits=splits,
        copies=splits if deterministic else 1,
        partials=partials,
    )
