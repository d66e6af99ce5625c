"""Which strides Inductor must give a region's operands.

It pads long rows to whole cache lines, as after a matrix product with a vocabulary of 150,000. To
insist on eager mode's strides would have it copy them, which takes longer than the region does.
"""

from typing import Any

from torch._inductor import ir, lowering
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V
from torch.fx import Node

from warpsmith.backend.finding.nodes import example
from warpsmith.backend.finding.regions import Region
from warpsmith.backend.ir.domain import hint
from warpsmith.backend.program import FUSED_REGION, Program
from warpsmith.runtime.plan import VECTOR_BYTES


def note_strides(fused: Node, region: Region, program: Program) -> None:
    """Keeps those of now, since Inductor's later passes may put other nodes in their place."""
    operands = [operand.node for operand in (*region.inputs, *region.lookups)]
    fused.meta["traced_strides"] = [example(node).stride() for node in operands]
    length = hint(region.domain.extent(region.domain.along))
    for node, dims in zip(operands, program.line_dims, strict=True):
        # Padding would leave gaps in a line, or shift odd rows against those of the outputs.
        if len(dims) > 1 or (region.outputs and length * example(node).itemsize % VECTOR_BYTES):
            node.meta["dislike_padding"] = True


def _constrain(node: Node, operands: list[Any], sizes: Any, code: str) -> tuple[Any, Any]:
    """Only the strides along the lines are built into a policy."""
    found, known = [], V.graph.sizevars
    traced = zip(operands, node.meta["traced_strides"], Program.decode(code).line_dims, strict=True)
    for given, strides, dims in traced:
        wanted = convert_shape_to_inductor(strides)
        order = ir.get_stride_order(wanted, known.shape_env)
        laid = ir.ExternKernel.require_stride_order(given, order)
        if not all(known.statically_known_equals(laid.get_stride()[d], wanted[d]) for d in dims):
            laid = ir.ExternKernel.require_exact_strides(given, wanted)
        found.append(laid)
    return (found, sizes, code), {}


lowering.make_fallback(FUSED_REGION, _constrain, warn=False)
