"""What the edge MLP's arguments must be."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith.ops.core.checks import (
    KERNEL_DTYPES,
    check_device,
    check_dtype,
    check_floating,
    check_rank,
    check_shape,
    check_tensors,
)

MOST_INDICES = 2**31 - 2
ACTIVATIONS = ("silu", "relu", "leaky_relu", "gelu", "gelu_tanh", "tanh")
AGGREGATIONS = ("max", "sum", "add", "mean")


class Names(NamedTuple):
    """What errors call the arguments."""

    nodes: str = "nodes"
    edges: str = "edges"
    w1: str = "w1"
    b1: str = "b1"
    w2: str = "w2"
    b2: str = "b2"


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def as_node_count(count: int) -> int:
    if not isinstance(count, (int, torch.SymInt)):
        if not hasattr(count, "__index__"):
            raise TypeError(f"num_nodes must be an int, not {type(count).__name__}")
        count = operator.index(count)
    if count < 0 or _is_too_many(count):
        raise ValueError(f"a graph must have from 0 to {MOST_INDICES} nodes, not {count}")
    return count


def check_edge_index(name: str, edge_index: Tensor) -> None:
    check_tensors(**{name: edge_index})
    if edge_index.layout != torch.strided:
        raise TypeError(f"{name} must be a dense (2, E) tensor of indices, not a sparse matrix")
    check_dtype(name, edge_index, (torch.int64, torch.int32))
    if edge_index.ndim != 2 or edge_index.shape[0] != 2:
        raise ValueError(f"{name} must have shape (2, E), not {tuple(edge_index.shape)}")
    if _is_too_many(edge_index.shape[1]):
        raise ValueError(f"{name} must have at most {MOST_INDICES} edges: split the graph")


def check_range(name: str, indices: Tensor, count: int) -> None:
    for index in torch.stack(indices.aminmax()).tolist() if indices.numel() else ():
        if not 0 <= index < count:
            raise IndexError(f"{name} holds the index {index}, but there are {count} nodes")


def check_nodes(name: str, nodes: Tensor) -> None:
    check_tensors(**{name: nodes})
    check_floating(name, nodes)
    check_rank(name, nodes, 2, "(N, D)")
    as_node_count(nodes.shape[0])


def check_layers(
    nodes: Tensor,
    edge_feats: Tensor | None,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    edge_count: int,
    autocast: torch.dtype | None,
    names: Names,
) -> None:
    check_tensors(w1=w1, w2=w2)
    check_rank("w1", w1, 2, "(H, 2·D + P)")
    check_rank("w2", w2, 2, "(D_out, H)")
    pair_dim, hidden, out_dim = 0, w1.shape[0], w2.shape[0]
    if edge_feats is not None:
        check_tensors(edge_feats=edge_feats)
        check_rank("edge_feats", edge_feats, 2, "(E, P)")
        pair_dim = edge_feats.shape[1]
    dtypes = KERNEL_DTYPES if autocast else (nodes.dtype,)
    for name, tensor, shape, symbols in (
        ("edge_feats", edge_feats, (edge_count, pair_dim), "(E, P)"),
        (names.w1, w1, (hidden, 2 * nodes.shape[1] + pair_dim), "(H, 2·D + P)"),
        (names.b1, b1, (hidden,), "(H,)"),
        (names.w2, w2, (out_dim, hidden), "(D_out, H)"),
        (names.b2, b2, (out_dim,), "(D_out,)"),
    ):
        if tensor is not None:
            check_tensors(**{name: tensor})
            check_shape(name, tensor, shape, symbols)
            check_dtype(name, tensor, dtypes, f" to go with {names.nodes}")
            check_device(name, tensor, names.nodes, nodes)


def _is_too_many(count: int) -> bool:
    """A trace must not bound a size that its caller has left open."""
    return not torch.compiler.is_compiling() and count > MOST_INDICES
