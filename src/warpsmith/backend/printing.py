"""Prints a region as a policy for the reduction kernels: see ops/reduction/policy.cuh."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch._inductor import config

from warpsmith.backend.finding.lowering import Operand
from warpsmith.backend.finding.nodes import example
from warpsmith.backend.finding.regions import Region
from warpsmith.backend.ir.values import (
    BOOL,
    COLUMN,
    FLOAT,
    INDEX,
    LARGEST_FLOAT,
    POINTWISE,
    REDUCTIONS,
    Value,
    apply,
    per_element,
    walk,
)
from warpsmith.ops.reduction.layout import Policy
from warpsmith.runtime.plan import VECTOR_BYTES, instance, round_up

_PLAIN_PARTS = {"sum": ("RunningSum", 1), "max": ("RunningMax", 1), "deviations": ("Welford", 3)}
_TEMPLATE = """\
#include "../../backend/states.cuh"

struct Fused : Policy {{
{members}
}};
"""


class _Part(NamedTuple):
    """One of the running reductions in states.cuh."""

    type: str
    floats: int
    terms: tuple[Value, ...]
    fields: dict[Value, str]
    """Where it leaves each of its reductions."""


def print_policy(region: Region) -> Policy:
    return _Printer(region).policy()


def _parts(reductions: Sequence[Value]) -> list[_Part]:
    parts = []
    for x in dict.fromkeys(r.args[0] for r in reductions if r.op == "exp_sum"):
        moments, sums = (
            [r.args[1] for r in reductions if r.op == op and r.args[0] is x]
            for op in ("exp_moment", "exp_sum")
        )
        weights = list(dict.fromkeys(moments + sums))
        held = [apply("exp_sum", x, w) for w in weights]
        held += [apply("exp_moment", x, w) for w in moments]
        fields = {apply("max", x): "max"} | {r: f"sums[{k}]" for k, r in enumerate(held)}
        type_ = instance("ExpSums", len(weights), len(moments))
        parts.append(_Part(type_, len(fields), (x, *weights), fields))
    for reduction in reductions:
        if not any(reduction in part.fields for part in parts):
            type_, floats = _PLAIN_PARTS[reduction.op]
            parts.append(_Part(type_, floats, reduction.args, {reduction: reduction.op}))
    return parts


def _of_the_line(roots: Iterable[Value]) -> list[Value]:
    """What the work on each element needs to know of its line."""
    return [value for value in per_element(roots) if not value.varies and value.op != "constant"]


def _block(head: str, body: Iterable[str], tail: str = "}") -> str:
    return "\n".join((f"{head} {{", textwrap.indent("\n".join(body), "  "), tail))


def _divides_exactly() -> bool:
    """Inductor's option, which older versions lack."""
    return getattr(getattr(config, "eager_numerics", None), "division_rounding", False)


def _literal(value: Value) -> str:
    if value.type != FLOAT:
        return f"{value.type}({value.data})"
    number = float(value.data)
    if math.isnan(number):
        return "kNaN"
    if abs(number) >= LARGEST_FLOAT + 2.0**103:  # From here on it rounds to infinity.
        text = "kInfinity"
    else:
        text = f"{abs(number)!r}f" if abs(number) > 2.0**-150 else "0.0f"
    return f"(-{text})" if math.copysign(1, number) < 0 else text


class _Printer:
    def __init__(self, region: Region) -> None:
        self._region = region
        self._parts = _parts([value for value in region.values if value.op in REDUCTIONS])
        self._names = {
            value: _literal(value) if value.op == "constant" else f"v{number}"
            for number, value in enumerate(region.values)
        }
        self._names[COLUMN] = "in.index"
        for number, part in enumerate(self._parts):
            self._names |= {r: f"state.part{number}.{field}" for r, field in part.fields.items()}
        kept = [*_of_the_line(region.outputs.values()), *region.results.values()]
        # Widest first, so that the struct has no gaps.
        self._factor = sorted(dict.fromkeys(kept), key=lambda value: -_bytes(value))

    def policy(self) -> Policy:
        region, padding = self._region, self._padding()
        operands = {
            "Inputs": region.inputs,
            "Outputs": region.outputs,
            "Results": region.results,
            "Lookups": region.lookups,
        }
        lists = [f"using {name} = {self._list(group)};" for name, group in operands.items()]
        lists.append("static constexpr int kBatch = 32;")
        if padding:
            lists.append(f"static constexpr float kPadding = {padding};")
        scalars = [f"i64 sizes[{len(region.sizes)}];"]
        if segmented := region.segments is not None:
            scalars.append(f"Segments<{len(region.inputs) + len(region.outputs)}> segments;")
        members = [
            "\n".join(lists),
            _block("struct Scalars", scalars, "};"),
            self._state(),
            _block("struct Factor", [f"{v.type} f{k};" for k, v in enumerate(self._factor)], "};"),
            self._add(),
            self._finish(),
            *([self._results()] if region.results else []),
            *([self._apply()] if region.outputs else []),
        ]
        return Policy(
            _TEMPLATE.format(members=textwrap.indent("\n\n".join(members), "  ")),
            "Fused",
            state_bytes=4 * sum(part.floats for part in self._parts),
            factor_bytes=round_up(sum(map(_bytes, self._factor)), VECTOR_BYTES),
            padded=bool(padding),
            segmented=segmented,
        )

    def _list(self, operands: Iterable[Operand]) -> str:
        def element(operand: Operand) -> str | torch.dtype:
            dtype: torch.dtype = example(operand.node).dtype
            if dtype != torch.bool:
                return dtype
            return "float" if operand in self._region.results else "unsigned char"

        return instance("List", *map(element, operands))

    def _state(self) -> str:
        names = [f"part{number}" for number in range(len(self._parts))]
        fields = [f"{part.type} {name};" for part, name in zip(self._parts, names, strict=True)]
        sums = ", ".join(f"{name} + other.{name}" for name in names)
        plus = _block("__device__ State operator+(State other) const", [f"return {{{sums}}};"])
        return _block("struct State", [*fields, plus], "};")

    def _add(self) -> str:
        shared = _of_the_line(term for part in self._parts for term in part.terms)
        body = self._statements(walk(shared))
        for number, part in enumerate(self._parts):
            work = self._statements(value for value in per_element(part.terms) if value.varies)
            each = _block("each([&](auto in)", [*work, f"visit({self._all(part.terms)});"], "});")
            body.append(_block(f"state.part{number}.add([&](auto visit)", [each], "});"))
        return _block("__device__ static void add(State& state, auto each, const auto& line)", body)

    def _finish(self) -> str:
        body = self._statements(walk(self._factor, lambda value: value.op not in REDUCTIONS))
        body.append(f"return {{{self._all(self._factor)}}};")
        return _block("__device__ static Factor finish(State state, const auto& line)", body)

    def _results(self) -> str:
        results = self._region.results.values()
        fields = ", ".join(f"factor.f{self._factor.index(value)}" for value in results)
        head = f"__device__ static Floats<{len(results)}> results(Factor factor)"
        return _block(head, [f"return {{{fields}}};"])

    def _apply(self) -> str:
        outputs = self._region.outputs.values()
        self._names |= {value: f"factor.f{k}" for k, value in enumerate(self._factor)}
        body = self._statements(value for value in per_element(outputs) if value.varies)
        head = f"Floats<{len(outputs)}> apply(Factor factor, auto in, const auto& line)"
        return _block(f"__device__ static {head}", [*body, f"return {{{self._all(outputs)}}};"])

    def _all(self, values: Iterable[Value]) -> str:
        return ", ".join(self._names[value] for value in values)

    def _statements(self, values: Iterable[Value]) -> list[str]:
        return [
            f"const {value.type} {self._names[value]} = {self._expression(value)};"
            for value in values
            if value.op not in ("constant", "column", *REDUCTIONS)
        ]

    def _expression(self, value: Value) -> str:
        args = [self._names[arg] for arg in value.args]
        if value.op == "size":
            return f"line.scalars.sizes[{value.data}]"
        if value.op == "load":
            number = self._region.operands.index(value.data)
            if self._region.streams(value):
                return f"in[{number}]"
            if value.varies and self._region.is_dense(value.data):  # It spares a multiplication.
                return f"fetch(start_of<{number}>(line) + {args[0]})"
            return f"read<{number}>({', '.join(['line', *args])})"
        # Once for each line, it may as well be exact.
        if value.op == "div" and (not value.varies or _divides_exactly()):
            return " / ".join(args)
        return POINTWISE[value.op].code.format(*args)

    def _padding(self) -> str | None:
        """A first input that changes no state, if all others are zero."""
        region = self._region
        indexes = region.segments is not None or any(
            v.op == "load" or COLUMN in v.args for v in region.values if not region.streams(v)
        )
        if indexes and not region.lookups:  # The cooperative kernel would take it on any layout.
            return None
        for text, number in (("0.0f", 0.0), ("-kInfinity", -math.inf)):
            known = self._at_padding(number)
            if all(_is_neutral(r, known) for part in self._parts for r in part.fields):
                return text
        return None

    def _at_padding(self, first: float) -> dict[Value, float]:
        """The values that are certain to be 0 or -inf there."""
        known: dict[Value, float] = {}
        for value in self._region.values:
            a, b, *_ = [*map(known.get, value.args), None, None]
            scales = value.op in ("mul", "div") and 1e-30 < (value.args[1].number or 0) < 1e30
            if self._region.streams(value):
                known[value] = first if value.data == self._region.inputs[0] else 0.0
            elif a is not None and (
                scales
                or value.op in ("to_half", "to_bfloat")
                or (value.op in ("add", "sub") and b == 0)
                or (value.op in ("abs", "neg") and a == 0)
                or (value.op == "mul" and a == b == 0)
            ):
                known[value] = a
        return known


def _is_neutral(reduction: Value, known: dict[Value, float]) -> bool:
    x, last = reduction.args[0], reduction.args[-1]
    if reduction.op == "sum":
        return known.get(x) == 0
    if reduction.op == "max":
        return known.get(x) == (0 if x.op == "abs" else -math.inf)
    return reduction.op == "exp_sum" and known.get(x) == -math.inf and last.number == 1


def _bytes(value: Value) -> int:
    return {FLOAT: 4, INDEX: 4, BOOL: 1}.get(value.type, 8)
