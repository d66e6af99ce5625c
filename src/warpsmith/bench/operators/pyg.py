"""PyTorch Geometric's layers, as rivals of `edge_mlp`. Imported only if PyG is installed."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch_geometric.nn import EdgeConv, MessagePassing

from warpsmith.bench.operators.edge_mlp import EdgeMlp


class EdgeFeatureConv(MessagePassing):  # type: ignore[misc]
    def __init__(self, mlp: nn.Module, aggr: str) -> None:
        super().__init__(aggr=aggr)
        self.nn = mlp

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        out: Tensor = self.propagate(edge_index, x=x, edge_attr=edge_attr)
        return out

    def message(self, x_i: Tensor, x_j: Tensor, edge_attr: Tensor) -> Tensor:
        messages: Tensor = self.nn(torch.cat([x_i, x_j, edge_attr], dim=-1))
        return messages


def eager(*inputs: Tensor, case: EdgeMlp) -> Tensor:
    return _function(case)(*inputs)


def compiled(*inputs: Tensor, case: EdgeMlp) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # Inductor's advice, such as on TF32.
        return _compiled(case)(*inputs)


@functools.lru_cache(1)
def _function(case: EdgeMlp) -> Callable[..., Tensor]:
    layer = (EdgeFeatureConv if case.p else EdgeConv)(case.mlp(), case.aggr)
    return lambda *inputs: case.call(layer, *inputs)


@functools.lru_cache(1)
def _compiled(case: EdgeMlp) -> Callable[..., Tensor]:
    return torch.compile(_function(case), dynamic=False, fullgraph=True)
