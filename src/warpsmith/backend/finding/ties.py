"""Keeps ties intact.

The gradient of a maximum goes to the elements that equal it, and the backward graph often computes
those elements again. If we computed them once and Inductor once, a difference in the last bit would
leave no element equal to the maximum, and the gradient would be NaN.
"""

from torch.fx import Node

from warpsmith.backend.finding.nodes import example, is_opaque, is_reduction, is_tensor, name_of
from warpsmith.backend.ir.values import COMPARISONS, FLOAT, REDUCTIONS, Value, walk

_EXACT = ("load", "constant", "neg", "abs", "cast", "where", "maximum", "minimum")


def is_reproducible(value: Value) -> bool:
    """Whether any compiler gets the same bits: no approximation, rounding or fused multiply-add."""
    floats = walk([value], lambda part: part.type == FLOAT)
    parts, exact = [part for part in floats if part.type == FLOAT], [*_EXACT]
    # Between 16-bit tensors, what is rounded depends on what is stored.
    if all(example(part.data.node).itemsize == 4 for part in parts if part.op == "load"):
        exact += ["add", "sub"]
        parts = parts[:-1] if value.op == "mul" else parts
    return all(part.op in exact for part in parts)


def may_compare(a: Value, b: Value) -> bool:
    """Not our own elements with what may be their maximum, as Inductor found it."""
    for element, line in ((a, b), (b, a)):
        parts = walk([line], lambda value: value.op not in REDUCTIONS)
        loaded = any(value.op == "load" for value in parts)
        if element.varies and not line.varies and loaded and not is_reproducible(element):
            return False
    return True


def may_store_extremum(value: Value, reductions: dict[Node, Value]) -> bool:
    """Not a maximum of our own elements, which Inductor may compare with its own."""
    core = _bare(value)
    if core.op != "max" or is_reproducible(core.args[0]):
        return True
    return all(_only_shifts(node) for node, own in reductions.items() if _bare(own) is core)


def may_store(node: Node, value: Value, replaced: dict[Node, None]) -> bool:
    """Not our own numbers, if Inductor is left to find a maximum or a tie from them."""
    waiting, seen = [node], {node}
    while waiting:
        for user in waiting.pop().users.keys() - seen - replaced.keys():
            name = name_of(user)
            extremum = name in ("amax", "amin", "max", "min") and not _only_shifts(user)
            if extremum or (name in COMPARISONS and all(map(is_tensor, user.args))):
                return is_reproducible(value)
            if not (is_opaque(user) or is_reduction(user)):
                seen.add(user)
                waiting.append(user)
    return True


def _only_shifts(node: Node) -> bool:
    """Whether a maximum has no gradient. Inductor's scaled softmax makes those of no source."""
    origin = str(node.meta.get("original_aten"))
    traced = "from_node" in node.meta or "stack_trace" in node.meta
    return not traced or "softmax" in origin or "logsumexp" in origin


def _bare(value: Value) -> Value:
    return _bare(value.args[0]) if value.op in ("neg", "to_half", "to_bfloat") else value
