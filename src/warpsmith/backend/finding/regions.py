"""Finds the region around a reduction: the pointwise nodes before it, the reductions that can
share its pass, and the pointwise nodes after those."""

import functools
import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from torch.fx import Graph, Node

from warpsmith.backend.finding.lowering import Lowering, Operand, reduced_dims
from warpsmith.backend.finding.nodes import (
    example,
    is_movable,
    is_opaque,
    is_reduction,
    is_tensor,
    is_view,
    mutates,
    readers,
)
from warpsmith.backend.finding.pointwise import unrounded
from warpsmith.backend.finding.ties import may_store, may_store_extremum
from warpsmith.backend.ir.domain import Domain, Size, TooCoarseError, axes_in, hint, same
from warpsmith.backend.ir.values import COLUMN, FLOAT, INTEGER, UnsupportedError, Value, cast, walk


@dataclass(frozen=True)
class Region:
    seed: Node
    """Its first reduction. Every operand can be ready by then."""
    nodes: tuple[Node, ...]
    """Those that it replaces, in the graph's order."""
    domain: Domain
    sizes: tuple[Size, ...]
    outputs: dict[Operand, Value]
    """What it stores for each element."""
    results: dict[Operand, Value]
    """What it stores for each line."""
    whole: bool
    """False if it has left the mapping of the elements to Inductor."""

    @cached_property
    def values(self) -> list[Value]:
        return walk([*self.outputs.values(), *self.results.values()])

    @cached_property
    def inputs(self) -> list[Operand]:
        """The operands that the kernels stream: the largest that vary along the whole line."""
        loads = (v for v in self.values if v.op == "load" and v.args == (COLUMN,))
        sizes = {v.data: self.elements(v.data) for v in loads if v.type == FLOAT}
        return [operand for operand, size in sizes.items() if size == max(sizes.values())]

    @cached_property
    def lookups(self) -> list[Operand]:
        loaded = dict.fromkeys(value.data for value in self.values if value.op == "load")
        return [operand for operand in loaded if operand not in self.inputs]

    @property
    def stored(self) -> list[Operand]:
        return [*self.outputs, *self.results]

    @property
    def operands(self) -> list[Operand]:
        """In the order of policy.cuh."""
        return [*self.inputs, *self.stored, *self.lookups]

    @cached_property
    def segments(self) -> int | None:
        """The axis that cuts each line into segments with gaps between, as a batch norm's has."""

        def cuts(operands: Iterable[Operand]) -> set[int]:
            gaps = (self.domain.gaps(o.indexing, example(o.node).stride()) for o in operands)
            return set().union(*gaps)

        found, length = cuts([*self.inputs, *self.outputs]), self.domain.extent(self.domain.along)
        indexed = (v.data for v in self.values if v.op == "load" and not self.streams(v))
        if len(found) > 1 or cuts(indexed):
            raise UnsupportedError("the strides of its reduced dimensions are too irregular")
        if found and not (isinstance(length, int) and length < 2**32):
            raise UnsupportedError("its lines have gaps, and a dynamic or very large size")
        return min(found, default=None)

    def streams(self, value: Value) -> bool:
        """Whether it is an element that the kernels load for the policy."""
        return value.op == "load" and value.args == (COLUMN,) and value.data in self.inputs

    def is_dense(self, operand: Operand) -> bool:
        """Whether its stride along the lines is 1."""
        return same(self.domain.strides(operand.indexing, example(operand.node).stride())[0], 1)

    def elements(self, operand: Operand) -> int:
        return hint(self.domain.extent(axes_in(operand.indexing)))


def positions(graph: Graph) -> dict[Node, int]:
    """Of the nodes before the first mutation. Among those, only data dependences fix the order."""
    found: dict[Node, int] = {}
    for node in graph.nodes:
        if mutates(node):
            break
        found[node] = len(found)
    return found


def find_region(seed: Node, order: dict[Node, int], maps: bool = True) -> Region:
    """Unless it `maps`, it stores only numbers for each line, and Inductor maps the elements."""
    shape, dims = example(seed.all_input_nodes[0]).shape, reduced_dims(seed)
    if not all(map(hint, shape)):
        raise UnsupportedError("its tensor is empty, or has a size that depends on data")
    kept = [dim for dim, size in enumerate(shape) if not same(size, 1)]
    domain = Domain(tuple(shape[dim] for dim in kept), tuple(dim in dims for dim in kept))
    if not domain.along:
        raise UnsupportedError("it reduces a single element")
    while True:
        try:
            return _Search(seed, order, domain).region(maps)
        except TooCoarseError as error:
            domain = error.finer


class _Search:
    def __init__(self, seed: Node, order: dict[Node, int], domain: Domain) -> None:
        self._seed, self._order, self._domain = seed, order, domain
        device = example(seed.all_input_nodes[0]).device
        self._is_ready = functools.cache(self._can_precede)
        self._lowering = Lowering(domain, device, self._is_ready, self._is_in_memory)
        self._reductions: dict[Node, Value] = {}

    def _precedes(self, node: Node) -> bool:
        return self._order.get(node, len(self._order)) < self._order[self._seed]

    def _can_precede(self, node: Node) -> bool:
        if self._precedes(node):
            return True
        movable = node in self._order and is_movable(node)
        return movable and all(map(self._is_ready, node.all_input_nodes))

    def _is_in_memory(self, node: Node) -> bool:
        return not is_view(node) and any(is_opaque(r) and self._precedes(r) for r in readers(node))

    def region(self, maps: bool) -> Region:
        self._join(self._seed)
        self._grow()
        lowering, domain = self._lowering, self._domain
        replaced: dict[Node, None] = {}
        outputs: dict[Operand, Value] = {}
        results: dict[Operand, Value] = {}
        for node in sorted(lowering.computed, key=self._order.__getitem__, reverse=True):
            if any(user not in replaced for user in node.users):
                found = self._storable(node, replaced)
                whole = found and axes_in(found[0].indexing) == domain.axes
                if not found or (whole and not maps):
                    continue  # Inductor computes it, from what the region stores further up.
                operand, value = found
                stored = unrounded(cast(value, FLOAT), example(node).dtype)
                (outputs if whole else results)[operand] = stored
            replaced[node] = None
        if not all(may_store_extremum(value, self._reductions) for value in results.values()):
            raise UnsupportedError("a tie with a maximum could depend on who computes the last bit")
        nodes, sizes = tuple(reversed(replaced)), tuple(lowering.sizes)
        region = Region(self._seed, nodes, domain, sizes, outputs, results, maps)
        if not region.inputs or not any(value.needs for value in region.values):
            raise UnsupportedError("it reduces no floating-point tensor that lies in memory")
        return region

    def _join(self, node: Node) -> None:
        results = self._lowering.reduce(node)
        ours, its = _streamed(self._reductions.values()), _streamed(results.values())
        if node is self._seed or ours & its:
            self._lowering.admit(node, results)
            self._reductions |= results

    def _grow(self) -> None:
        """Visits what follows from the region's nodes and operands, in the graph's order."""
        lowering, order = self._lowering, self._order
        waiting: list[tuple[int, Node]] = []
        seen = {self._seed}
        dependent = set(self._reductions)

        def follow(nodes: Iterable[Node]) -> None:
            for user in (user for node in nodes for user in node.users):
                if user in order and user not in seen and not is_opaque(user):
                    seen.add(user)
                    heapq.heappush(waiting, (order[user], user))

        follow([*lowering.computed, *lowering.loaded])
        while waiting:
            _, node = heapq.heappop(waiting)
            try:
                if is_reduction(node):
                    if not self._precedes(node):
                        self._join(node)
                        dependent.update(self._reductions)
                    if node not in lowering.computed:
                        continue
                elif not dependent.isdisjoint(node.all_input_nodes):
                    dependent.add(node)
                    self._place(node)
            except UnsupportedError:
                continue
            follow([node])

    def _place(self, node: Node) -> tuple[Operand, Value] | None:
        """Its value, if it has an element for each point of the domain or for each line."""
        for axes in (self._domain.axes, self._domain.across) if is_tensor(node) else ():
            if same(example(node).numel(), self._domain.extent(axes)):
                indexing = self._domain.regroup(axes, example(node).shape)
                return Operand(node, indexing), self._lowering.value(node, indexing)
        return None

    def _storable(self, node: Node, replaced: dict[Node, None]) -> tuple[Operand, Value] | None:
        """Views stay in the graph, and with them the aliasing and the strides that they give."""
        try:
            found = None if is_view(node) else self._place(node)
        except UnsupportedError:
            return None
        if not found or node in self._reductions:
            return found
        operand, value = found
        if axes_in(operand.indexing) == self._domain.axes:
            # What needs no reduction rides along only if it must be stored anyway.
            needed = bool(value.needs) or any(map(is_opaque, readers(node)))
            wanted = needed and value.varies and value.type == FLOAT
        else:
            wanted = bool(value.needs) and value.type != INTEGER
        return found if wanted and may_store(node, value, replaced) else None


def _streamed(values: Iterable[Value]) -> set[Operand]:
    return {value.data for value in walk(values) if value.op == "load" and value.varies}
