"""Puts a call of `warpsmith::fused_region` in the place of a region's nodes."""

import operator
from typing import Any

import torch
from torch.fx import Node, map_arg

from warpsmith.backend.finding.nodes import example
from warpsmith.backend.finding.regions import Region
from warpsmith.backend.ir.domain import Size, hint, same
from warpsmith.backend.ir.values import UnsupportedError
from warpsmith.backend.printing import print_policy
from warpsmith.backend.program import FUSED_REGION, Program
from warpsmith.backend.strides import note_strides
from warpsmith.runtime.plan import MOST_POINTERS

MOST_INPUTS = 4
MOST_STATE_BYTES = 64


def program_of(region: Region) -> Program:
    if len(region.inputs) > MOST_INPUTS or len(region.operands) >= MOST_POINTERS:
        raise UnsupportedError("it has more operands than a kernel takes")
    if (policy := print_policy(region)).state_bytes > MOST_STATE_BYTES:
        raise UnsupportedError("it has more reductions than a kernel takes")
    stored = []
    for node, _ in region.stored:
        tensor = example(node)
        dtype = tensor.dtype if tensor.is_floating_point() else torch.float32
        order = sorted(range(tensor.ndim), key=lambda dim: -hint(tensor.stride(dim)))
        stored.append((str(dtype).removeprefix("torch."), tuple(order)))
    indexings = tuple(operand.indexing for operand in region.operands)
    counts = len(region.inputs), len(region.outputs)
    return Program(
        policy, region.domain.reduced, indexings, *counts, tuple(stored), region.segments
    )


def replace(region: Region, program: Program, order: dict[Node, int]) -> None:
    seed, graph = region.seed, region.seed.graph
    operands = [operand.node for operand in (*region.inputs, *region.lookups)]
    earlier = {node for node, position in order.items() if position < order[seed]}
    holders = [*operands, *(node for node in order if node.op == "placeholder")]
    sources = [_source_of(size, holders, order) for size in region.sizes]

    def hoist(node: Node) -> None:
        if node not in earlier:
            for argument in node.all_input_nodes:
                hoist(argument)
            seed.prepend(node)
            earlier.add(node)

    def call(target: Any, *arguments: Any, **options: Any) -> Node:
        for argument in _nodes_in(arguments):
            hoist(argument)
        with graph.inserting_before(seed):
            node = graph.call_function(target, arguments, options)
        examples: Any = map_arg(arguments, example)
        with example(operands[0]).fake_mode:
            node.meta["val"] = target(*examples, **options)
        earlier.add(node)
        return node

    def on_device(node: Node) -> Node:
        """Inductor hands a number of the host's to a pointwise kernel by value, with no copy."""
        tensor, device = example(node), example(operands[0]).device
        if tensor.device == device:
            return node
        one = call(torch.ops.aten.full.default, [], 1, dtype=tensor.dtype, device=device)
        return call(torch.ops.aten.mul.Tensor, one, node)

    sizes = [call(torch.ops.aten.sym_size.int, *s) if isinstance(s, tuple) else s for s in sources]
    fused = call(FUSED_REGION, list(map(on_device, operands)), sizes, program.encode())
    note_strides(fused, region, program)
    for place, (old, _) in enumerate(region.stored):
        new = call(operator.getitem, fused, place)
        if example(old).dtype == torch.bool:
            new = call(torch.ops.aten.ne.Scalar, new, 0)
        old.replace_all_uses_with(new, lambda user: user not in earlier)
    for node in reversed(region.nodes):
        if not node.users:
            graph.erase_node(node)


def _nodes_in(arguments: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(arguments, found.append)
    return found


def _source_of(
    size: Size, holders: list[Node], order: dict[Node, int]
) -> int | Node | tuple[Node, int]:
    """A number, a node that computes `size` from sizes alone, or a tensor and its dimension."""
    if isinstance(size, int) or same(size, hint(size)):
        return hint(size)
    for node in holders:
        for dim, own in enumerate(getattr(example(node), "shape", ())):
            if same(own, size):
                return node, dim
    for node in order:
        if _is_arithmetic(node) and same(example(node), size):
            return node
    raise UnsupportedError("one of its dynamic sizes is not known before it runs")


def _is_arithmetic(node: Node) -> bool:
    symbolic = isinstance(example(node), torch.SymInt)
    return symbolic and all(
        a.op == "placeholder" or _is_arithmetic(a) for a in node.all_input_nodes
    )
