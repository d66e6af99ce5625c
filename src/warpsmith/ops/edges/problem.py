"""One call's tensors, and what the forward and the backward pass both do with them."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith.ops.edges.plan import Form, Layouts, Planner, Walk
from warpsmith.runtime import gpu
from warpsmith.runtime.loaded_plan import LoadedPlan
from warpsmith.runtime.plan import VECTOR_BYTES, Plan, View, ceil_div

CHUNK_BYTES = 64 << 20

_GROW_WITH_THE_GRAPH = (True, True, False, False, False, False, True, True, True)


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


class Number(int):
    """An `i64` among a kernel's pointers."""

    data_ptr = int.__index__


class _Plans(dict[tuple[Any, ...], LoadedPlan[Any]]):
    """By a method of `Planner` and its arguments. Each is loaded on first use."""

    def __init__(self, planner: Planner) -> None:
        self.planner = planner

    def __missing__(self, stage: tuple[Any, ...]) -> LoadedPlan[Any]:
        planner, (method, *options) = self.planner, stage
        plan = LoadedPlan(method(planner, *options), planner.gpu, planner.layouts.nodes.device)
        return self.setdefault(stage, plan)


@functools.lru_cache(1024)
def plans_for(layouts: Any, form: Form, dtype: torch.dtype, _portable: bool) -> _Plans:
    views: Any = [layout and View(*layout) for layout in layouts]
    return _Plans(Planner(gpu.describe_gpu(views[0].device.index), Layouts(*views), form, dtype))


class Problem:
    """`dtype` is that of the products' operands. A backward pass has `grad`."""

    projected: Tensor | None = None

    def __init__(
        self,
        inputs: Inputs,
        edges: Edges,
        form: Form,
        dtype: torch.dtype,
        grad: Tensor | None = None,
    ) -> None:
        self.inputs, self.edges, self.dtype, self.grad = inputs, edges, dtype, grad
        tensors = zip((*inputs, *edges[:2], grad), _GROW_WITH_THE_GRAPH, strict=True)
        layouts = tuple([t if t is None else _layout(t, grows) for t, grows in tensors])
        _bind_context(threading.get_ident(), inputs.nodes.device)
        self._plans = plans_for(layouts, form, dtype, gpu.portable_forced)
        planner = self._plans.planner
        self.widths, self.pair_dim, self.node_dtype = (
            planner.widths,
            planner.pair_dim,
            planner.node_dtype,
        )
        (self.count, self.dim), self.edge_count = inputs.nodes.shape, edges.targets.shape[0]
        weights = self.empty(planner.weight_bytes, dtype=torch.uint8)
        order = edges.order if edges.order is None else edges.order.contiguous()
        self._fields = (weights, *inputs, *edges[:2], order)
        self._count = Number(self.count)

    def prepare(
        self,
        zeroed: Tensor,
        *upstream: Any,
        fuses_out: bool,
        projected: Tensor | None = None,
        out_bias: Tensor | None = None,
    ) -> None:
        """Starts a pass, and projects the nodes unless that is given. `upstream` are the backward
        pass's fields of `Tensors` in prepare.cu."""
        (hidden, _, out), nodes = self.widths, self.inputs.nodes
        self.node_weight = self.empty(2 * hidden, self.dim, dtype=self.node_dtype)
        copies = self.grad is not None or nodes.dtype != self.node_dtype
        self.node_rows = self.empty(*nodes.shape, dtype=self.node_dtype) if copies else nodes
        self.out_weight: Any = None if fuses_out else self.empty(out, hidden)
        operands = (self.node_weight, self.node_rows if copies else None, self.out_weight, out_bias)
        size = Number(zeroed.nbytes // VECTOR_BYTES)
        self.launch(self.load(Planner.prepare, fuses_out), zeroed, size, *operands, *upstream)
        if projected is None:
            projected = wide_product(self.node_rows, self.node_weight.T)
        self.projected = projected.contiguous()

    def load(self, stage: Callable[..., Plan], *options: object) -> LoadedPlan[Any]:
        """`stage` is a method of `Planner`."""
        return self._plans[stage, *options]

    def launch(self, loaded: LoadedPlan[Any], *fields: Any, chunk: range | None = None) -> None:
        """`fields` follow `Inputs` in the kernels' `Tensors`."""
        span: Any = (None, None, None)
        if isinstance(loaded.plan, Walk):
            chunk = chunk or range(self.edge_count)
            span = map(Number, (chunk.start, chunk.stop, loaded.plan.run_length(len(chunk))))
        arguments: Any = (*self._fields, self.projected, self._count, *span, *fields)
        loaded(*arguments)

    def chunks(self, edge_bytes: int) -> Iterator[range]:
        """Of even lengths, for buffers that take so many bytes for each edge."""
        count = max(ceil_div(self.edge_count * edge_bytes, CHUNK_BYTES), 1)
        step = ceil_div(self.edge_count, count)
        for first in range(0, self.edge_count, step):
            yield range(first, min(first + step, self.edge_count))

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.inputs.w1.new_empty(shape, dtype=dtype or self.dtype)


def wide_product(left: Tensor, right: Tensor) -> Tensor:
    """In float32, without rounding to the operands' dtype."""
    if left.dtype == torch.float32:
        return left.mm(right)
    if left.is_cuda:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float().mm(right.float())


@functools.lru_cache(256)
def _bind_context(_thread: int, device: torch.device) -> None:
    """cuBLAS warns if it is the first to use CUDA's runtime in a thread, such as autograd's."""
    torch.zeros(1, device=device)


def _layout(tensor: Tensor, grows: bool) -> tuple[Any, ...]:
    shape = (0, *tuple(tensor.shape)[1:]) if grows else tensor.shape
    # Only matrices are read as vectors, and the targets' address changes with E.
    misalignment = tensor.data_ptr() % VECTOR_BYTES if len(shape) == 2 else 0
    return shape, tensor.stride(), tensor.dtype, tensor.device, misalignment
