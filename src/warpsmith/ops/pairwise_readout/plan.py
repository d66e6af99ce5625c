"""Launch plans of the readout."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from warpsmith.ops.core.operand import operand
from warpsmith.ops.pairwise_readout.checks import check_readout
from warpsmith.runtime.card import Card
from warpsmith.runtime.plan import (
    WARP,
    Fields,
    Kernel,
    Launch,
    Plan,
    View,
    ceil_div,
    clamp,
    instance,
    round_up,
)

_FOLDER = Path(__file__).parent

BLOCK = 16  # The side of a tensor-core product.
MOST_CHUNK_BLOCKS = 6  # 96 accumulators for a tile of 32 edges.
NARROW = 32  # Up to this width the tensor cores have time to spare.
POOL_WARPS = 8
TEAM_WARPS = 6
TEAMS_PER_SM = 3  # With more nodes than this, a warp for each keeps an SM busier.
SHARED_ROW = 512
WARP_BYTES = 4 * (512 + SHARED_ROW)  # `WarpScratch` of pool.cu.
OVERREAD_BYTES = 64
MOST_BACKWARD_WARPS = 6
BACKWARD_WARPS_PER_SM = 12
BACKWARD_WARP_BYTES = 4 * BLOCK * (40 + 24 + 2 * BLOCK)  # `WarpScratch` of backward.cu.
SHARED_SLOTS = 8
MOST_COPIES = 8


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
    groups: int
    """Blocks that share a run of nodes. Each has its own gradient of Wp in a slot."""
    copies: int
    """Of the gradient of the nodes' projections."""
    slots: int
    """Copies of the weights' gradients."""


class _Problem:
    """The sizes and the workspace that readout.cuh describes."""

    def __init__(self, inputs: Inputs, autocast: torch.dtype | None, backward: bool) -> None:
        self.inputs, self.autocast = inputs, autocast
        self.dtype = dtype = autocast or inputs.nodes.dtype
        self.other_dtype = torch.float32 if backward else dtype
        graphs, count, self.dim = inputs.nodes.shape
        self.all_nodes, self.pair_dim = graphs * count, inputs.pair_feats.shape[3]
        step = 2 if backward else 4 // dtype.itemsize
        self.hidden_blocks = round_up(max(ceil_div(inputs.w1.shape[0], BLOCK), 1), step)
        self.pair_blocks = max(ceil_div(self.pair_dim, BLOCK), 1)
        chunks = ceil_div(self.dim, BLOCK * MOST_CHUNK_BLOCKS)
        self.chunk_blocks = ceil_div(self.dim, BLOCK * chunks)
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

    def kernel(self, source: str, name: str) -> Kernel:
        narrow = self.dtype == torch.float32 and min(self.dim, self.inputs.w1.shape[0]) <= NARROW
        return Kernel(_FOLDER / source, name, ("PRECISE_PRODUCTS",) * narrow)

    def project(self, card: Card) -> Launch:
        nodes, w1 = self.inputs.nodes, self.inputs.w1
        size = 2 if self.all_nodes * self.hidden_blocks >= 256 * card.sms else 1
        packed = self.dim % 4 == 0 and nodes.is_aligned(4) and w1.is_aligned(4)
        name = instance(
            "project", self.dtype, self.other_dtype, nodes.dtype, w1.dtype, size, packed
        )
        tiles = ceil_div(self.all_nodes, BLOCK * size) * 2 * self.hidden_blocks // size
        warps = self.weight_blocks + tiles
        kernel = self.kernel("project.cu", name)
        return Launch(kernel, ceil_div(warps, 4), (4 * WARP, 1), self.shape(eps=0.0))


def plan_forward(card: Card, *arguments: Any) -> Plan:
    """`arguments` are the inputs, eps, the autocast dtype, and whether to track the winners."""
    *views, eps, autocast, winners = arguments
    inputs = Inputs(*views)
    check_readout(*inputs, autocast)
    if 0 in inputs.nodes.shape:
        return Plan(())
    problem = _Problem(inputs, autocast, backward=False)
    pairs_fit = problem.pair_blocks * problem.dtype.itemsize <= 4
    variant = (
        *problem.node_types,
        inputs.edge_mask.dtype if inputs.edge_mask else torch.bool,
        problem.chunk_blocks,
        problem.pair_blocks if pairs_fit else 0,
        winners,
    )
    if problem.all_nodes <= TEAMS_PER_SM * card.sms:
        name, blocks, warps = instance("pool_in_teams", *variant), problem.all_nodes, TEAM_WARPS
        shared_bytes = warps * (WARP_BYTES + problem.chunk_blocks * 2 * BLOCK * BLOCK * 4)
    else:
        shared = POOL_WARPS * WARP_BYTES + problem.weight_bytes < card.shared_bytes
        name, blocks, warps = instance("pool", *variant, shared), card.sms, POOL_WARPS
        shared_bytes = warps * WARP_BYTES + problem.weight_bytes * shared
    kernel = problem.kernel("pool.cu", name)
    pool = Launch(kernel, blocks, (warps * WARP, 1), problem.shape(eps), shared_bytes)
    row_bytes = 4 * problem.dim * card.sms * warps * (problem.dim > SHARED_ROW)
    return Plan((problem.project(card), pool), problem.scratch_at + row_bytes)


def plan_backward(card: Card, *arguments: Any) -> BackwardPlan:
    """`arguments` are the inputs, the autocast dtype, whether the pair features want a gradient,
    and whether the order of additions must be fixed."""
    *views, autocast, wants_pairs, deterministic = arguments
    problem = _Problem(Inputs(*views), autocast, backward=True)
    tiles, slices = ceil_div(problem.dim, BLOCK), problem.hidden_blocks // 2
    warps = ceil_div(slices, ceil_div(slices, MOST_BACKWARD_WARPS))
    most_parts = problem.inputs.nodes.shape[0] if deterministic else problem.all_nodes
    groups = min(tiles, MOST_COPIES) if deterministic else tiles
    parts = clamp(card.sms * (BACKWARD_WARPS_PER_SM // warps) // groups, 1, most_parts)
    slots = parts if deterministic else min(parts, SHARED_SLOTS)
    transposed_blocks = problem.hidden_blocks * problem.pair_blocks
    items_at = problem.scratch_at + transposed_blocks * problem.block_bytes
    shape = (parts, groups, slots, deterministic, items_at, problem.shape(eps=0.0))

    def launch(name: str, blocks: int, threads: int, shared_bytes: int = 0) -> Launch:
        kernel = problem.kernel("backward.cu", name)
        return Launch(kernel, blocks, (threads, 1), shape, shared_bytes)

    name = instance("edge_gradients", *problem.node_types, problem.pair_blocks == 1, card.hopper)
    launches = [launch(name, parts * groups, warps * WARP, warps * BACKWARD_WARP_BYTES)]
    items = problem.all_nodes * problem.dim * wants_pairs
    if wants_pairs:
        transpose = instance("transpose_pair_weights", problem.dtype)
        scatter = instance("scatter_pair_gradients", problem.inputs.pair_feats.dtype)
        launches.insert(0, launch(transpose, transposed_blocks, WARP))
        launches.append(launch(scatter, ceil_div(items, 128), 128))
    return BackwardPlan(
        (problem.project(card), *launches),
        workspace_bytes=items_at + 4 * items * problem.pair_blocks * BLOCK,
        width=problem.hidden_blocks * BLOCK,
        groups=groups,
        copies=groups if deterministic else 1,
        slots=slots,
    )
