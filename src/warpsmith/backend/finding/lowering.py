"""Turns ATen nodes into values. A node that it can't see through becomes an operand.

Arithmetic is in float32, also between 16-bit tensors. That is Inductor's rule, and Inductor may
compute the same values again in the backward pass. Explicit casts round, as they do in eager mode.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._inductor import config
from torch.fx import Node

from warpsmith.backend.finding.nodes import (
    RESHAPES,
    arguments_of,
    example,
    is_host_number,
    is_tempered,
    is_tensor,
    name_of,
    only_squeezes,
)
from warpsmith.backend.finding.pointwise import TYPES, convert, literal, pointwise, rounded
from warpsmith.backend.ir import merging
from warpsmith.backend.ir.domain import Domain, Indexing, Size, axes_in, broadcast, same, same_shape
from warpsmith.backend.ir.values import (
    COLUMN,
    FLOAT,
    INDEX,
    INTEGER,
    ZERO,
    UnsupportedError,
    Value,
    apply,
    cast,
    constant,
    make,
    substitute,
)

_DEEPEST = 64  # A longer chain of nodes is cut, well within Python's limit on recursion.


class Operand(NamedTuple):
    node: Node
    indexing: Indexing


def reduced_dims(node: Node) -> set[int]:
    arguments = arguments_of(node)
    rank, dims = example(arguments["self"]).ndim, arguments.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return {dim % max(rank, 1) for dim in dims}


class Lowering:
    """`may_load` says whether a node can be an operand, and `must_load` whether it should be."""

    def __init__(
        self,
        domain: Domain,
        device: torch.device,
        may_load: Callable[[Node], bool],
        must_load: Callable[[Node], bool],
    ) -> None:
        self.domain, self._device = domain, device
        self._may_load, self._must_load = may_load, must_load
        self.sizes = list(domain.sizes)
        """Those of the domain, and then any others that values need."""
        self.computed: dict[Node, None] = {}
        """The nodes that it has seen through."""
        self.loaded: dict[Node, None] = {}
        self._values: dict[Operand, Value | None] = {}
        self._tempered: set[Value] = set()
        self._depth = 0

    def value(self, node: Node, indexing: Indexing) -> Value:
        """The element of `node` that `indexing` picks at a point of the domain."""
        key = Operand(node, indexing)
        if key not in self._values:
            self._values[key] = None  # It stays, if both ways fail.
            tensor = example(node)
            if tensor.dtype not in TYPES or tensor.layout != torch.strided:
                raise UnsupportedError(f"it has a tensor of {tensor.dtype}")
            self._depth += 1
            try:
                self._values[key] = self._compute(node, indexing)
                self.computed[node] = None
            except UnsupportedError:
                self._values[key] = self._load(key)
            finally:
                self._depth -= 1
        if (value := self._values[key]) is None:
            raise UnsupportedError
        return value

    def reduce(self, node: Node) -> dict[Node, Value]:
        """The results of a reduction along the domain's lines, which `admit` makes known."""
        name, arguments, domain = name_of(node), arguments_of(node), self.domain
        source, results = arguments["self"], example(node)
        indexing = domain.regroup(domain.axes, example(source).shape)
        if axes_in(tuple(indexing[dim] for dim in sorted(reduced_dims(node)))) != domain.along:
            raise UnsupportedError
        several = isinstance(results, (tuple, list))
        dtype = (results[0] if several else results).dtype
        if TYPES.get(dtype) != FLOAT and (name, dtype) != ("any", torch.bool):
            raise UnsupportedError(f"it reduces to {dtype}")
        term = cast(convert(self.value(source, indexing), example(source).dtype, dtype), FLOAT)
        values = self._statistics(name, term, arguments)
        if is_tempered(node):
            self._tempered.update(values)
        places: dict[Node, Any] = {u: u.args[1] for u in node.users} if several else {node: 0}
        if max(places.values(), default=len(values)) >= len(values):
            raise UnsupportedError("the index of its extremum is used")
        return {result: self._typed(values[place], dtype) for result, place in places.items()}

    def admit(self, node: Node, results: dict[Node, Value]) -> None:
        for result, value in results.items():
            indexing = self.domain.regroup(self.domain.across, example(result).shape)
            self._values[Operand(result, indexing)] = value
        self.computed |= dict.fromkeys((node, *results))

    def _statistics(self, name: str, term: Value, arguments: dict[str, Any]) -> Sequence[Value]:
        length = cast(self._extent(self.domain.along), FLOAT)
        if name in ("amax", "max", "any"):
            return [merging.largest(term)]
        if name in ("amin", "min"):
            return [apply("neg", merging.largest(apply("neg", term)))]
        if name == "sum":
            return [merging.total(term, length, self._tempered)]
        mean = merging.mean(term, length, self._tempered)
        if name == "mean":
            return [mean]
        correction = arguments.get("correction", arguments.get("unbiased"))
        correction = self._scalar(1 if correction is None else correction, torch.float32)
        freedom = apply("maximum", apply("sub", length, correction), ZERO)
        centred = apply("sub", term, mean)
        return [apply("div", merging.total(apply("mul", centred, centred), length), freedom), mean]

    def _load(self, operand: Operand) -> Value:
        tensor, along = example(operand.node), self.domain.along
        reachable = tensor.device == self._device or is_host_number(operand.node)
        if not reachable or not self._may_load(operand.node):
            raise UnsupportedError
        places = sorted(along.index(axis) for axis in axes_in(operand.indexing) if axis in along)
        index = []
        if places:  # It may span only some of a line's axes, as a group norm's weight does.
            first, end = places[0], places[-1] + 1
            if end - first != len(places):
                raise UnsupportedError
            column = COLUMN
            for op, axes in (("quotient", along[end:]), ("modulo", first and along[first:end])):
                if axes:
                    column = apply(op, self._narrow(column), self._narrow(self._extent(axes)))
            index = [column]
        self.loaded[operand.node] = None
        return make("load", TYPES[tensor.dtype], *index, data=operand)

    def _compute(self, node: Node, indexing: Indexing) -> Value:
        name, dtype = name_of(node), example(node).dtype
        if not name or self._depth > _DEEPEST or self._must_load(node):
            raise UnsupportedError
        arguments = arguments_of(node)
        if name in ("full", "scalar_tensor"):
            return self._scalar(arguments["fill_value" if name == "full" else "s"], dtype, True)
        if name == "iota" and indexing == (self.domain.along,) and dtype == torch.int64:
            start, step = (self._scalar(arguments[key], dtype) for key in ("start", "step"))
            return apply("add", apply("mul", COLUMN, step), start)
        if name in ("gather", "scatter", "scatter_add"):
            return self._typed(self._indexed(node, indexing), dtype)
        if name == "prims.inductor_force_stride_order":
            return self.value(arguments["input"], indexing)
        if name in (*RESHAPES, "expand", "permute", "as_strided") or only_squeezes(node):
            return self.value(arguments["self"], self._viewed(node, indexing))

        def argument(given: Any, to: torch.dtype, rounds: bool) -> Value:
            if not is_tensor(given):
                return self._scalar(given, to, rounds)
            tensor = example(given)
            return convert(self.value(given, broadcast(indexing, tensor.shape)), tensor.dtype, to)

        return self._typed(pointwise(node, argument), dtype)

    def _viewed(self, node: Node, indexing: Indexing) -> Indexing:
        """That of a view's source."""
        name, arguments = name_of(node), arguments_of(node)
        source, result = example(arguments["self"]), example(node)
        if name == "expand":
            return broadcast(indexing, source.shape)
        if name == "permute":
            dims = [dim % source.ndim for dim in arguments["dims"]]
            return tuple(indexing[dims.index(dim)] for dim in range(source.ndim))
        reshapes = name != "as_strided" or (_is_packed(source) and _is_packed(result))
        if source.dtype != result.dtype or not reshapes:
            raise UnsupportedError
        return self.domain.regroup(axes_in(indexing), source.shape)

    def _indexed(self, node: Node, indexing: Indexing) -> Value:
        """A gather or a scatter of one index in each line."""
        arguments, along = arguments_of(node), self.domain.along
        source, index, dtype = arguments["self"], arguments["index"], example(node).dtype
        shape, gathers = list(example(source).shape), name_of(node) == "gather"
        if not shape or arguments.get("reduce") or TYPES[dtype] != FLOAT:
            raise UnsupportedError
        dim = arguments["dim"] % len(shape)
        line, whole = ((*indexing[:dim], axes, *indexing[dim + 1 :]) for axes in ((), along))
        length, shape[dim] = shape[dim], 1
        if not (
            indexing == (line if gathers else whole)
            and set(along).isdisjoint(axes_in(line))
            and same(length, self.domain.extent(along))
            and same_shape(example(index).shape, shape)
        ):
            raise UnsupportedError
        old = self.value(source, whole)
        column = apply("checked", self.value(index, line), self._extent(along))
        if gathers:
            return substitute(old, COLUMN, column)
        if "value" in arguments:
            new = self._scalar(arguments["value"], dtype, True)
        elif same_shape(example(arguments["src"]).shape, shape):
            new = self.value(arguments["src"], line)
        else:
            raise UnsupportedError
        new = apply("add", old, new) if name_of(node) == "scatter_add" else new
        return apply("where", apply("eq", self._narrow(COLUMN), self._narrow(column)), new, old)

    def _narrow(self, column: Value) -> Value:
        length = self.domain.extent(self.domain.along)
        return cast(column, INDEX) if isinstance(length, int) and length < 2**32 else column

    def _typed(self, value: Value, dtype: torch.dtype) -> Value:
        value = cast(value, TYPES[dtype])
        return rounded(value, dtype) if config.emulate_precision_casts else value

    def _scalar(self, given: Any, dtype: torch.dtype, rounds: bool = False) -> Value:
        if isinstance(given, (bool, int, float)):
            value = literal(given, dtype)
        elif isinstance(given, Node) and isinstance(example(given), torch.SymInt):
            value = cast(self._size(example(given)), TYPES[dtype])
        else:
            raise UnsupportedError
        return rounded(value, dtype) if rounds else value

    def _extent(self, axes: Sequence[int]) -> Value:
        value = constant(1, INTEGER)
        for axis in axes:
            value = apply("mul", value, self._size(self.domain.sizes[axis]))
        return value

    def _size(self, size: Size) -> Value:
        if isinstance(size, int):
            return constant(size, INTEGER)
        if not any(same(size, known) for known in self.sizes):
            self.sizes.append(size)
        return make("size", INTEGER, data=[same(size, known) for known in self.sizes].index(True))


def _is_packed(tensor: torch.Tensor) -> bool:
    """Contiguous from the start of its storage, for any sizes."""
    return same(tensor.storage_offset(), 0) and all(
        same(size, 1) or same(tensor.stride(dim), math.prod(tensor.shape[dim + 1 :]))
        for dim, size in enumerate(tensor.shape)
    )
