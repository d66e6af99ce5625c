"""One call's tensors, and what the forward and the backward pass both do with them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith.ops.edges.plan import EdgePlan, Kind, Planner, Widths
from warpsmith.runtime.loaded_plan import LoadedPlan, planned
from warpsmith.runtime.plan import VECTOR_BYTES, View, ceil_div

CHUNK_BYTES = 64 << 20
MOST_COORDINATES = 32


class Inputs(NamedTuple):
    nodes: Tensor
    edge_feats: Tensor | None
    w1: Tensor
    b1: Tensor | None
    w2: Tensor
    b2: Tensor | None


class Edges(NamedTuple):
    """The kernels pass over an edge that has an index out of range. A sorted list has the last two
    fields, as a `Graph` does."""

    sources: Tensor
    targets: Tensor
    order: Tensor | None = None
    offsets: Tensor | None = None


class Activation(NamedTuple):
    name: str
    negative_slope: float = 0.0


class Number(int):
    """An `i64` among a kernel's pointers."""

    data_ptr = int.__index__


def _plan(gpu: Any, w1: Any, b1: Any, w2: Any, b2: Any, kind: Kind, *stage: Any) -> EdgePlan:
    method, *options = stage
    plan: EdgePlan = method(Planner(gpu, w1, b1, w2, b2, kind), *options)
    return plan


_prepare = planned(_plan)


class Problem:
    """`dtype` is that of the products' operands. The nodes are projected unless that is given."""

    def __init__(
        self,
        inputs: Inputs,
        edges: Edges,
        activation: Activation,
        dtype: torch.dtype,
        projected: Tensor | None = None,
    ) -> None:
        self.inputs, self.edges, self.dtype = inputs, edges, dtype
        nodes, features, w1, _, w2, _ = inputs
        (self.count, self.dim), self.edge_count = nodes.shape, edges.targets.shape[0]
        self.pair_dim = w1.shape[1] - 2 * self.dim
        self.widths = Widths.of(w1.shape[0], self.pair_dim, w2.shape[0])
        # Few features may be coordinates, of which the layer takes differences. They keep their
        # bits under autocast, at no cost.
        self.node_dtype = nodes.dtype if self.dim <= MOST_COORDINATES else dtype
        if self.node_dtype != torch.float32:
            self.node_dtype = dtype
        if projected is None:
            projected = wide_product(nodes.to(self.node_dtype), self.node_weight.T)
        self.projected = projected.contiguous()

        strides = [edges.sources.stride(0), edges.targets.stride(0), 0, 0]
        layout: tuple[torch.dtype | None, bool] = (None, False)
        if features is not None and self.pair_dim:
            strides[2:] = features.stride()
            layout = (features.dtype, self.pair_dim % 4 == 0 and _view(features).is_aligned(4))
        self._kind = Kind(dtype, *activation, edges.targets.dtype, self.pair_dim, *layout)
        order = edges.order if edges.order is None else edges.order.contiguous()
        self._fields = (*inputs[2:], self.projected, *edges[:2], features, order)
        self._numbers = (*map(Number, strides), Number(self.count))

    @functools.cached_property
    def node_weight(self) -> Tensor:
        """(2 · padded H, D): w1's columns for the target, above those for the source."""
        w1, dim, width = self.inputs.w1, self.dim, self.widths.hidden
        hidden, (row_stride, column_stride) = w1.shape[0], w1.stride()
        sides = w1.as_strided((2, hidden, dim), (dim * column_stride, row_stride, column_stride))
        return padded(sides, (2, width, dim), self.node_dtype).view(2 * width, dim)

    def out_weight(self, rows: int) -> Tensor:
        """w2, padded."""
        return padded(self.inputs.w2, (rows, self.widths.hidden), self.dtype)

    def load(self, stage: Callable[..., EdgePlan], *options: object) -> LoadedPlan[EdgePlan]:
        """`stage` is a method of `Planner`."""
        return _prepare(self.inputs[2:], self._kind, stage, *options)

    def launch(
        self, loaded: LoadedPlan[EdgePlan], *fields: Any, chunk: range | None = None
    ) -> None:
        """`fields` follow `Inputs` in the kernels' `Tensors`."""
        chunk = chunk or range(self.edge_count)
        span = (chunk.start, chunk.stop, loaded.plan.run_length(len(chunk)))
        arguments: tuple[Any, ...] = (*self._fields, *self._numbers, *map(Number, span), *fields)
        loaded(*arguments)

    def chunks(self, edge_bytes: int) -> Iterator[range]:
        """Of even lengths, for buffers that take so many bytes for each edge."""
        step = ceil_div(self.edge_count, ceil_div(self.edge_count * edge_bytes, CHUNK_BYTES))
        for first in range(0, self.edge_count, step):
            yield range(first, min(first + step, self.edge_count))

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.projected.new_empty(shape, dtype=dtype or self.dtype)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.projected.new_zeros(shape, dtype=dtype)


def wide_product(left: Tensor, right: Tensor) -> Tensor:
    """In float32, without rounding to the operands' dtype."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.mm(left.float(), right.float())


def padded(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Contiguous and aligned, with zeros after the end of each dimension."""
    if tensor.shape != shape:
        room = tensor.new_zeros(shape, dtype=dtype)
        room[tuple(map(slice, tensor.shape))] = tensor
        return room
    copy = not tensor.is_contiguous() or tensor.data_ptr() % VECTOR_BYTES != 0
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=copy)


def _view(tensor: Tensor) -> View:
    misalignment = tensor.data_ptr() % VECTOR_BYTES
    return View(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, misalignment)
