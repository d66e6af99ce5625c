"""What the nodes of Inductor's graphs are, and what Inductor will do with them."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from warpsmith.backend.ir.domain import same

RESHAPES = frozenset({"view", "reshape", "_unsafe_view", "squeeze", "unsqueeze", "alias"})
REDUCTIONS = frozenset({"sum", "mean", "amax", "amin", "max", "min", "any", "var", "var_mean"})
_PRIMS = ("convert_element_type", "iota", "fma")
_LIBRARY_CALLS = ("mm", "bmm", "addmm", "baddbmm", "convolution", "_scaled_", "_grouped_mm")


def name_of(node: Node) -> str:
    """An ATen or prims operator's name without its overload, and "" for any other node."""
    target = node.target
    if not isinstance(target, torch._ops.OpOverload) or target.namespace not in ("aten", "prims"):
        return ""
    name: str = target.overloadpacket.__name__
    # The other prims share names with ATen's operators, but not their arguments.
    return name if target.namespace == "aten" or name in _PRIMS else f"prims.{name}"


def arguments_of(node: Node) -> dict[str, Any]:
    """By their names in the schema and in its order, with the defaults filled in."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((a.name for a in schema), node.args, strict=False)) | dict(node.kwargs)
    return {a.name: given.get(a.name, a.default_value) for a in schema}


def example(node: Node) -> Any:
    """Its fake result."""
    return node.meta.get("val")


def is_reduction(node: Node) -> bool:
    reduces = name_of(node) in REDUCTIONS and "other" not in arguments_of(node)
    return reduces and not only_squeezes(node)


def only_squeezes(node: Node) -> bool:
    """Whether it is a sum over dimensions of size 1."""
    if name_of(node) != "sum":
        return False
    return same(example(node).numel(), example(node.all_input_nodes[0]).numel())


def is_tempered(node: Node) -> bool:
    """Whether it is the maximum in Inductor's own scaled softmax, of x times the scale's sign."""
    source = node.all_input_nodes[0]
    if (name_of(node), name_of(source)) != ("amax", "mul"):
        return False
    sign: Any = source.args[1]
    if not isinstance(sign, Node):
        return sign in (1, -1)
    parts = sign.all_input_nodes if name_of(sign) == "where" else []
    return list(map(name_of, parts)) == ["ge", "scalar_tensor", "neg"]


def is_view(node: Node) -> bool:
    return name_of(node) in RESHAPES or bool(getattr(node.target, "is_view", False))


def mutates(node: Node) -> bool:
    if isinstance(node.target, torch._ops.HigherOrderOperator):  # Such as a Triton kernel's call.
        return "mutation" in node.target.name()
    schema = getattr(node.target, "_schema", None)
    return bool(schema and schema.is_mutable)


def is_movable(node: Node) -> bool:
    """Whether it is cheap, and gives the same wherever it runs."""
    if isinstance(example(node), torch.SymInt):
        return True
    seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return not (is_opaque(node) or is_reduction(node) or seeded)


def is_opaque(node: Node) -> bool:
    """Whether Inductor can't fuse it, so that its arguments and results lie in memory."""
    if node.target is operator.getitem:
        return is_opaque(node.all_input_nodes[0])
    name = name_of(node)
    return not name or name.startswith(_LIBRARY_CALLS) or mutates(node)


def readers(node: Node) -> list[Node]:
    """The nodes that read its elements, directly or through views."""
    users = (user for user in node.users if not isinstance(example(user), torch.SymInt))
    return [reader for user in users for reader in (readers(user) if is_view(user) else [user])]


def base_of(node: Node) -> Node:
    """The node of which it is a view, or itself."""
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    return base_of(source.all_input_nodes[0]) if is_view(source) else node


def is_stored(node: Node) -> bool:
    """Whether its elements lie in memory whoever compiles the graph."""
    base = base_of(node)
    return is_opaque(base) or any(map(is_opaque, readers(base)))


def is_host_number(node: Node) -> bool:
    """Dynamo passes a Python float that has changed between calls as such a tensor."""
    return bool(example(node).is_cpu and example(node).ndim == 0)


def is_tensor(argument: object) -> bool:
    return isinstance(argument, Node) and isinstance(example(argument), Tensor)
