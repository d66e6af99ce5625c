"""The meaning of ATen's pointwise operators and casts, in values."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from warpsmith.backend.finding.nodes import arguments_of, example, is_tensor, name_of
from warpsmith.backend.finding.ties import may_compare
from warpsmith.backend.ir.values import (
    BOOL,
    COMPARISONS,
    FLOAT,
    INTEGER,
    ONE,
    POINTWISE,
    ZERO,
    UnsupportedError,
    Value,
    apply,
    cast,
    constant,
)

TYPES = {
    torch.float32: FLOAT,
    torch.float16: FLOAT,
    torch.bfloat16: FLOAT,
    torch.int64: INTEGER,
    torch.int32: INTEGER,
    torch.bool: BOOL,
}
_ROUNDINGS = {torch.float16: "to_half", torch.bfloat16: "to_bfloat"}
_SYNONYMS = {"clamp_min": "maximum", "clamp_max": "minimum", "true_divide": "div"}
_BITWISE = {f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "not")}
_SELECTS = ("where", "maximum", "minimum", *COMPARISONS)
_ON_INTEGERS = ("add", "sub", "mul", "neg", *_SELECTS)
_ON_BOOLS = ("add", "mul", "where", *COMPARISONS, *_BITWISE.values())
_COMPOSED: dict[str, Callable[[Value], Value]] = {
    "relu": lambda x: apply("maximum", x, ZERO),
    "reciprocal": lambda x: apply("div", ONE, x),
    "sigmoid": lambda x: apply("div", ONE, apply("add", ONE, apply("exp", apply("neg", x)))),
    "sign": lambda x: apply("sub", *(cast(apply(op, x, ZERO), FLOAT) for op in ("gt", "lt"))),
    "isnan": lambda x: apply("ne", x, x),
    "isinf": lambda x: apply("eq", apply("abs", x), constant(math.inf)),
}
_POWERS: dict[float | None, Callable[[Value], Value]] = {  # Those that eager mode singles out.
    1: lambda x: x,
    2: lambda x: apply("mul", x, x),
    3: lambda x: apply("mul", apply("mul", x, x), x),
    0.5: lambda x: apply("sqrt", x),
    -0.5: lambda x: apply("rsqrt", x),
    -1: lambda x: apply("div", ONE, x),
    -2: lambda x: apply("div", ONE, apply("mul", x, x)),
}


def literal(number: float, dtype: torch.dtype) -> Value:
    if TYPES[dtype] == INTEGER and not (isinstance(number, int) and abs(number) < 2**31):
        raise UnsupportedError
    return constant(number, TYPES[dtype])


def rounded(value: Value, dtype: torch.dtype) -> Value:
    return apply(_ROUNDINGS[dtype], value) if dtype in _ROUNDINGS else value


def unrounded(value: Value, dtype: torch.dtype) -> Value:
    """What to store as `dtype`, since storing rounds too."""
    return value.args[0] if value.op == _ROUNDINGS.get(dtype) else value


def convert(value: Value, source: torch.dtype, dtype: torch.dtype) -> Value:
    if source == dtype:
        return value
    if TYPES[dtype] == INTEGER and (TYPES[source] == FLOAT or source == torch.int64):
        raise UnsupportedError
    return rounded(cast(value, TYPES[dtype]), dtype)


def pointwise(node: Node, argument: Callable[[Any, torch.dtype, bool], Value]) -> Value:
    """`argument(given, dtype, rounds)` converts a tensor or a number. It rounds a number only if
    asked to: eager mode does so to select and to compare, and not for arithmetic."""
    name, arguments, dtype = name_of(node), arguments_of(node), example(node).dtype
    name = _SYNONYMS.get(name) or _BITWISE.get(name, name) if dtype != torch.int32 else ""
    given = list(arguments.values())
    if name in ("convert_element_type", "clone"):
        return argument(given[0], dtype, True)
    if name not in POINTWISE and name not in _COMPOSED:
        raise UnsupportedError
    if {"rounding_mode", "decimals"} & arguments.keys():
        raise UnsupportedError
    if name in (*COMPARISONS, "isnan", "isinf"):
        dtype = _common_dtype(given)
    allowed = {INTEGER: _ON_INTEGERS, BOOL: _ON_BOOLS}.get(TYPES[dtype])
    if name not in allowed if allowed else name in _BITWISE.values():
        raise UnsupportedError
    dtypes = [torch.bool if name == "where" else dtype, dtype, dtype]
    args = [argument(a, to, name in _SELECTS) for a, to in zip(given, dtypes, strict=False)]
    if "alpha" in arguments:
        args = [args[0], args[1] if arguments["alpha"] == 1 else apply("mul", *args[1:])]
    if name == "pow" and args[1].number in _POWERS:
        return _POWERS[args[1].number](args[0])
    if name in COMPARISONS and not may_compare(*args):
        raise UnsupportedError
    return _COMPOSED[name](*args) if name in _COMPOSED else apply(name, *args)


def _common_dtype(given: list[Any]) -> torch.dtype:
    first, last = (
        example(a) if is_tensor(a) else 0 if isinstance(a, Node) else a
        for a in (given[0], given[-1])
    )
    symbolic = [example(a) for a in given if isinstance(a, Node) and not is_tensor(a)]
    dtype = torch.result_type(first, last)
    if dtype not in TYPES or not all(isinstance(number, torch.SymInt) for number in symbolic):
        raise UnsupportedError
    return dtype
