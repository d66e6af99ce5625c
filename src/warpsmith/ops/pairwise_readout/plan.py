"""Launch plans of the readout."""

from dataclasses import dataclass
from pathlib import Path

import torch

from warpsmith.ops.core.operand import operand
from warpsmith.ops.pairwise_readout.checks import check_readout
from warpsmith.runtime.card import Card
from warpsmith.runtime.plan import (
    WARP,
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
POOL_WARPS = 8
QUEUE_BYTES = 512 * 4
ITEMS = 16
SHARED_SLOTS = 32


def plan_forward(
    card: Card,
    nodes: View,
    pair_feats: View,
    edge_mask: View | None,
    w1: View,
    b1: View,
    w2: View,
    b2: View,
    norm_weight: View,
    norm_bias: View,
    eps: float,
    autocast: torch.dtype | None,
    winners: bool,
) -> Plan:
    check_readout(nodes, pair_feats, edge_mask, w1, b1, w2, b2, norm_weight, norm_bias, autocast)
    if 0 in nodes.shape:
        return Plan(())
    dtype = autocast or nodes.dtype
    (graphs, count, dim), pair_dim, hidden = nodes.shape, pair_feats.shape[3], w1.shape[0]
    all_nodes = graphs * count
    hidden_blocks = round_up(max(ceil_div(hidden, BLOCK), 1), 4 // dtype.itemsize)
    pair_blocks = max(ceil_div(pair_dim, BLOCK), 1)
    chunks = ceil_div(dim, BLOCK * MOST_CHUNK_BLOCKS)
    chunk_blocks = ceil_div(dim, BLOCK * chunks)

    weight_blocks = hidden_blocks * (pair_blocks + chunks * chunk_blocks)
    weight_bytes = weight_blocks * BLOCK * BLOCK * (8 if dtype == torch.float32 else 2)
    other_at = weight_bytes + all_nodes * hidden_blocks * BLOCK * 4
    pooled_at = other_at + all_nodes * hidden_blocks * BLOCK * dtype.itemsize
    out = View((all_nodes, dim), (dim, 1), torch.float32 if autocast else dtype, nodes.device)
    shape = (
        (graphs, count, dim, pair_dim, hidden),
        (hidden_blocks, pair_blocks, chunks, chunk_blocks),
        (weight_bytes, other_at, pooled_at, nodes.strides[0]),
        *map(operand, (nodes, w1, b1, w2, b2, norm_weight, norm_bias, out)),
        pair_feats.strides,
        edge_mask.strides if edge_mask else (0, 0, 0),
        pair_dim % 4 == 0 and pair_feats.is_aligned(4),
        eps,
    )

    rows = 2 if all_nodes * hidden_blocks >= 256 * card.sms else 1
    packed = dim % 4 == 0 and nodes.is_aligned(4) and w1.is_aligned(4)
    name = instance("project", dtype, nodes.dtype, w1.dtype, rows, packed)
    project_warps = weight_blocks + ceil_div(all_nodes, BLOCK * rows) * hidden_blocks
    project = Launch(
        Kernel(_FOLDER / "project.cu", name), ceil_div(project_warps, 4), (4 * WARP, 1), shape
    )

    # Every warp of a block helps to copy the weights, however few its nodes.
    queue_bytes = POOL_WARPS * QUEUE_BYTES
    shared = queue_bytes + weight_bytes < card.shared_bytes
    name = instance(
        "pool",
        dtype,
        pair_feats.dtype,
        edge_mask.dtype if edge_mask else torch.bool,
        chunk_blocks,
        pair_blocks if pair_blocks * dtype.itemsize <= 4 else 0,
        winners,
        shared,
        POOL_WARPS,
    )
    pool = Launch(
        Kernel(_FOLDER / "pool.cu", name),
        blocks=min(all_nodes, card.sms),
        threads=(POOL_WARPS * WARP, 1),
        shape=shape,
        shared_bytes=queue_bytes + weight_bytes * shared,
    )
    return Plan((project, pool), pooled_at + all_nodes * dim * 4 * (not winners))


@dataclass(frozen=True, kw_only=True)
class BackwardPlan(Plan):
    copies: int
    """Of the gradient of the nodes' projections."""
    slots: int
    """Copies of the weights' gradients."""


def plan_backward(
    card: Card, pair_feats: View, w2: View, wants_pairs: bool, deterministic: bool
) -> BackwardPlan:
    (graphs, count, _, pair_dim), (dim, hidden) = pair_feats.shape, w2.shape
    all_nodes, tiles = graphs * count, ceil_div(dim, ITEMS)
    warps = max(ceil_div(hidden, WARP * max(ceil_div(hidden, 8 * WARP), 1)), 1)
    resident_blocks = card.sms * (16 // warps)
    parts = clamp(resident_blocks // tiles, 1, graphs if deterministic else all_nodes)
    slots = parts * tiles if deterministic else min(parts * tiles, SHARED_SLOTS)
    shape = (graphs, count, dim, pair_dim, hidden, pair_feats.strides, parts, slots, deterministic)

    source = _FOLDER / "backward.cu"
    name = instance("edge_gradients", pair_feats.dtype, pair_dim <= BLOCK)
    shared_bytes = 4 * (ITEMS * (BLOCK + 2) + warps * ITEMS * (WARP + 16 + BLOCK))
    launches = [Launch(Kernel(source, name), parts * tiles, (warps * WARP, 1), shape, shared_bytes)]
    item_bytes = 0
    if wants_pairs:
        scatter = Kernel(source, instance("scatter_pair_gradients", pair_feats.dtype))
        launches.append(Launch(scatter, ceil_div(all_nodes * dim, 128), (128, 1), shape))
        item_bytes = 4 * all_nodes * dim * round_up(pair_dim, BLOCK)
    copies = tiles if deterministic else 1
    return BackwardPlan(tuple(launches), item_bytes, copies=copies, slots=slots)
