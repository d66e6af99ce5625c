"""An edge list that is checked and sorted once."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from warpsmith.ops.core.modes import has_values
from warpsmith.ops.edge_mlp.checks import as_node_count, check_edge_index, check_range


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """The edges of a directed graph in the order of their targets, for many layers to share.
    Make one with `from_edge_index`."""

    sources: Tensor
    targets: Tensor
    order: Tensor
    """Each edge's column in `edge_index`, which is also its row in the edge features."""
    offsets: Tensor
    """The edges of node i lie from `offsets[i]` up to `offsets[i + 1]`."""

    @classmethod
    def from_edge_index(cls, edge_index: Tensor, num_nodes: int) -> Self:
        """`edge_index` is (2, E), sources first. This waits for the GPU once, to raise an
        `IndexError` if an index is out of range."""
        check_edge_index("edge_index", edge_index)
        num_nodes = as_node_count(num_nodes)
        if has_values(edge_index):
            check_range("edge_index", edge_index, num_nodes)
        return cls(*sort_edges(edge_index, num_nodes))

    @property
    def num_nodes(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def num_edges(self) -> int:
        return self.order.shape[0]

    @property
    def device(self) -> torch.device:
        return self.order.device

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        tensors = (self.sources, self.targets, self.order, self.offsets)
        moved = (tensor.to(device=device, non_blocking=non_blocking) for tensor in tensors)
        return type(self)(*moved)

    def __repr__(self) -> str:
        return f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges})"


torch.utils._pytree.register_dataclass(Graph, serialized_type_name="warpsmith.Graph")
torch.serialization.add_safe_globals([Graph])


def sort_edges(edge_index: Tensor, num_nodes: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The fields of a `Graph`. An index that is out of range stays so in 32 bits."""
    sources, targets = edge_index.clamp(-1, num_nodes).int().contiguous().unbind()
    targets, order = targets.sort(stable=True)
    nodes = torch.arange(num_nodes + 1, dtype=torch.int32, device=edge_index.device)
    return sources[order], targets, order, torch.searchsorted(targets, nodes, out_int32=True)
