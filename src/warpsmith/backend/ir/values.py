"""What a region computes, as scalar expressions over one line.

Besides the pointwise operations below, a value is one of these:

    constant            `data` is its repr
    size                `data` says which of the region's run-time sizes
    column              the element's index in its line
    load(index)         an element of the operand `data`; with no index, its one for the line
    sum(x), max(x)      over the line
    deviations(x)       Σ (x - mean x)²
    exp_sum(x, w)       Σ w · exp(d), where d = x - max x
    exp_moment(x, w)    Σ w · exp(d) · d

No reduction's arguments hold another reduction, so one pass over the line serves them all.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

FLOAT, INTEGER, BOOL = "float", "i64", "bool"
INDEX = "u32"
"""A column of a line that is known to be short enough, for fewer instructions."""
REDUCTIONS = frozenset({"sum", "max", "deviations", "exp_sum", "exp_moment"})
LARGEST_FLOAT = (2 - 2**-23) * 2**127
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


class UnsupportedError(Exception):
    """The representation can't say this, or not for certain."""


class Pointwise(NamedTuple):
    code: str
    instructions: int = 1
    """Roughly, for the cost model."""


POINTWISE = {
    **{name: Pointwise(f"{{}} {sign} {{}}") for name, sign in COMPARISONS.items()},
    "add": Pointwise("{} + {}"),
    "sub": Pointwise("{} - {}"),
    "mul": Pointwise("multiply({}, {})"),
    "div": Pointwise("divide({}, {})", 3),
    "fma": Pointwise("fmaf({}, {}, {})"),
    "neg": Pointwise("-{}", 0),
    "abs": Pointwise("fabsf({})", 0),
    "maximum": Pointwise("maximum({}, {})"),
    "minimum": Pointwise("minimum({}, {})"),
    "where": Pointwise("{} ? {} : {}"),
    "logical_and": Pointwise("{} && {}"),
    "logical_or": Pointwise("{} || {}"),
    "logical_not": Pointwise("!{}", 0),
    "exp": Pointwise("exponential({})", 3),
    "exp2": Pointwise("exp2f({})", 4),
    "expm1": Pointwise("expm1f({})", 20),
    "log": Pointwise("logf({})", 20),
    "log2": Pointwise("log2f({})", 20),
    "log10": Pointwise("log10f({})", 20),
    "log1p": Pointwise("log1pf({})", 25),
    "sqrt": Pointwise("sqrtf({})", 8),
    "rsqrt": Pointwise("rsqrtf({})", 4),
    "pow": Pointwise("powf({}, {})", 60),
    "tanh": Pointwise("tanhf({})", 15),
    "erf": Pointwise("erff({})", 20),
    "sin": Pointwise("sinf({})", 30),
    "cos": Pointwise("cosf({})", 30),
    "floor": Pointwise("floorf({})", 2),
    "ceil": Pointwise("ceilf({})", 2),
    "round": Pointwise("rintf({})", 2),
    "trunc": Pointwise("truncf({})", 2),
    "cast": Pointwise("{}"),
    "to_half": Pointwise("to_float(from_float<Half>({}))", 2),
    "to_bfloat": Pointwise("to_float(from_float<BFloat>({}))", 2),
    "quotient": Pointwise("{} / {}", 6),
    "modulo": Pointwise("{} % {}", 8),
    "checked": Pointwise("checked({}, {})", 3),
}


@dataclass(frozen=True, eq=False)
class Value:
    """Equal values are one object: see `make`."""

    op: str
    type: str
    args: tuple["Value", ...]
    data: Any
    varies: bool
    """Whether it differs from one element of a line to the next."""
    reductions: frozenset["Value"]
    """Those whose results its arguments need."""

    @property
    def needs(self) -> frozenset["Value"]:
        return frozenset({self}) if self.op in REDUCTIONS else self.reductions

    @property
    def number(self) -> float | None:
        return float(self.data) if self.op == "constant" else None


_known: WeakValueDictionary[Any, Value] = WeakValueDictionary()


def make(op: str, type_: str, *args: Value, data: Any = None) -> Value:
    key = (op, type_, args, data)
    if (value := _known.get(key)) is None:
        varies = op == "column" or (op not in REDUCTIONS and any(arg.varies for arg in args))
        reductions = frozenset[Value]().union(*(arg.needs for arg in args))
        value = _known[key] = Value(op, type_, args, data, varies, reductions)
    return value


def constant(number: float, type_: str = FLOAT) -> Value:
    held = float(number) if type_ == FLOAT else int(bool(number) if type_ == BOOL else number)
    return make("constant", type_, data=repr(held))


def apply(op: str, *args: Value) -> Value:
    """An operation whose result has the type of its last argument, unless it compares."""
    if op in ("mul", "div") and args[1].number == 1:
        return args[0]
    if op == "mul" and args[0].number == 1:
        return args[1]
    if op == "mul" and all(arg.op == "constant" and arg.type == INTEGER for arg in args):
        return constant(int(args[0].data) * int(args[1].data), INTEGER)
    return make(op, BOOL if op in COMPARISONS else args[-1].type, *args)


def cast(value: Value, type_: str) -> Value:
    if type_ == INDEX and value.op == "constant":  # Dividing by a literal is a multiplication.
        return constant(int(value.data), INDEX)
    return value if value.type == type_ else make("cast", type_, value)


def walk(roots: Iterable[Value], enters: Callable[[Value], bool] = lambda _: True) -> list[Value]:
    """Each value once, after its arguments. It skips those of a value that it may not enter."""
    seen: dict[Value, None] = {}

    def visit(value: Value) -> None:
        if value not in seen:
            for arg in value.args if enters(value) else ():
                visit(arg)
            seen[value] = None

    for root in roots:
        visit(root)
    return list(seen)


def per_element(roots: Iterable[Value]) -> list[Value]:
    """What is computed for each element, and the values of the line that this takes."""
    return walk(roots, lambda value: value.varies)


def substitute(root: Value, old: Value, new: Value) -> Value:
    """Outside the reductions, whose arguments have a column of their own."""
    found = {old: new}
    for value in per_element([root]):
        if value.varies and value is not old:
            args = (found.get(arg, arg) for arg in value.args)
            found[value] = make(value.op, value.type, *args, data=value.data)
    return found.get(root, root)


COLUMN = make("column", INTEGER)
ZERO, ONE = constant(0), constant(1)
