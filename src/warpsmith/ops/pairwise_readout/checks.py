"""What the readout's arguments must be."""

import torch

from warpsmith.ops.core.checks import (
    KERNEL_DTYPES,
    Described,
    check_device,
    check_dtype,
    check_floating,
    check_rank,
    check_shape,
)


def check_readout(
    nodes: Described,
    pair_feats: Described,
    edge_mask: Described | None,
    w1: Described,
    b1: Described,
    w2: Described,
    b2: Described,
    norm_weight: Described,
    norm_bias: Described,
    autocast: torch.dtype | None,
) -> None:
    check_graph(nodes, pair_feats, edge_mask)
    check_rank("w1", w1, 2, "(H, 2·D + P)")
    graphs, count, dim = nodes.shape
    pair_dim, hidden = pair_feats.shape[3], w1.shape[0]
    if not pair_dim and w1.shape[1] > 2 * dim:
        raise ValueError(
            f"w1 must have shape (H, 2·D) = {(hidden, 2 * dim)} where there are no pair_feats, not "
            f"{tuple(w1.shape)}: pass pair_feats of {w1.shape[1] - 2 * dim} features"
        )
    dtypes = KERNEL_DTYPES if autocast else (nodes.dtype,)
    for name, tensor, shape, symbols in (
        ("pair_feats", pair_feats, (graphs, count, count, pair_dim), "(B, N, N, P)"),
        ("w1", w1, (hidden, 2 * dim + pair_dim), "(H, 2·D + P)"),
        ("b1", b1, (hidden,), "(H,)"),
        ("w2", w2, (dim, hidden), "(D, H)"),
        ("b2", b2, (dim,), "(D,)"),
        ("norm_weight", norm_weight, (dim,), "(D,)"),
        ("norm_bias", norm_bias, (dim,), "(D,)"),
    ):
        check_shape(name, tensor, shape, symbols)
        check_dtype(name, tensor, dtypes, " to go with nodes")
        check_device(name, tensor, "nodes", nodes)


def check_graph(nodes: Described, pair_feats: Described, edge_mask: Described | None) -> None:
    """What holds whichever layers make the messages."""
    check_floating("nodes", nodes)
    check_rank("nodes", nodes, 3, "(B, N, D)")
    check_rank("pair_feats", pair_feats, 4, "(B, N, N, P)")
    graphs, count, _ = nodes.shape
    shape = (graphs, count, count, pair_feats.shape[3])
    check_shape("pair_feats", pair_feats, shape, "(B, N, N, P)")
    if edge_mask is not None:
        check_shape("edge_mask", edge_mask, (graphs, count, count), "(B, N, N)")
        check_device("edge_mask", edge_mask, "nodes", nodes)
        if edge_mask.dtype.is_complex:
            raise TypeError(f"edge_mask must be real or bool, not {edge_mask.dtype}")
