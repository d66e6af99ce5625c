"""Rewrites a sum that waits for other reductions, so that it can share their pass.

With d = x - max x, an expression f that only shifts x by values of the line is d + f(max x). So

    Σ w · exp(f)      = exp(f(max x)) · Σ w · exp(d)
    Σ w · exp(f) · g  = exp(f(max x)) · (Σ w · exp(d) · d + g(max x) · Σ w · exp(d))

and the sums on the right follow a running maximum. Σ (x - mean x)² is Welford's. Other values of
the line stay inside their sums: moving one out could overflow, or turn a NaN into an infinity.
"""

import math
from collections.abc import Container, Iterator

from warpsmith.backend.ir.values import (
    LARGEST_FLOAT,
    ONE,
    UnsupportedError,
    Value,
    apply,
    constant,
    per_element,
    substitute,
)

_HEADROOM = 2**24


def largest(term: Value) -> Value:
    if term.needs:
        raise UnsupportedError
    return apply("max", term)


def mean(term: Value, length: Value, tempered: Container[Value] = ()) -> Value:
    return apply("div", total(term, length, tempered), length)


def total(term: Value, length: Value, tempered: Container[Value] = ()) -> Value:
    """`tempered` holds the maxima of x that Inductor put in the place of those of x · c."""
    if not term.needs:
        return apply("sum", term)
    for value in per_element([term]):
        if value.op == "where" and value.varies and value.needs and not value.args[0].varies:
            condition, *cases = value.args
            totals = (total(substitute(term, value, case), length, tempered) for case in cases)
            return apply("where", condition, *totals)
    if term.op == "mul" and term.args[0] is term.args[1] and term.args[0].op == "sub":
        x, centre = term.args[0].args
        if not x.needs and centre is mean(x, length):
            return apply("deviations", x)
    return _total_of_exponentials(term, tempered)


def _total_of_exponentials(term: Value, tempered: Container[Value]) -> Value:
    weight, divisors, exponents, others = ONE, [], [], []
    for op, factor in _factors(term):
        if not factor.needs:
            weight = apply(op, weight, factor)
        elif op == "div":
            divisors.append(factor)
        elif factor.op == "exp":
            exponents.append(_shifted(factor.args[0], tempered))
        else:
            others.append(_shifted(factor, tempered))
    if len(exponents) != 1 or len(others) > 1:
        raise UnsupportedError
    ((x, exponent),) = exponents
    if any(other is not x for other, _ in others) or not all(_normalizes(d, x) for d in divisors):
        raise UnsupportedError

    def weighted(weight: Value) -> Value:
        found = apply("exp_sum", x, weight)
        for _, at_top in others:
            found = apply("add", apply("exp_moment", x, weight), apply("mul", at_top, found))
        for divisor in divisors:
            found = apply("div", found, divisor)
        return apply("mul", apply("exp", exponent), found)

    plain = weighted(weight)
    if not weight.varies:
        return plain
    # Until the maximum is known, masked elements count in full, and their weights may be huge.
    # Scaled weights don't overflow then, but small terms underflow, so they are the second choice.
    scaled = weighted(apply("mul", weight, constant(1 / _HEADROOM)))
    finite = apply("lt", apply("abs", plain), constant(math.inf))
    return apply("where", finite, plain, apply("mul", scaled, constant(_HEADROOM)))


def _factors(term: Value) -> Iterator[tuple[str, Value]]:
    """Each with the operation that joins it to the product."""
    if not (term.needs and term.varies and term.op in ("mul", "div", "neg")):
        yield "mul", term
        return
    yield from _factors(term.args[0])
    if term.op == "mul":
        yield from _factors(term.args[1])
    else:
        yield ("div", term.args[1]) if term.op == "div" else ("mul", constant(-1))


def _shifted(f: Value, tempered: Container[Value]) -> tuple[Value, Value]:
    """The x of which `f` is a shift, and `f` where x is largest. It must involve that maximum."""

    def split(g: Value) -> tuple[Value, Value]:
        if not g.needs and apply("max", g) in f.needs:
            # The running maximum stays finite: see ExpSums in states.cuh.
            top = apply("maximum", largest(g), constant(-LARGEST_FLOAT))
            return g, apply("minimum", top, constant(LARGEST_FLOAT))
        if g.needs and g.op in ("add", "sub") and not g.args[1].varies:
            x, at_top = split(g.args[0])
            return x, apply(g.op, at_top, g.args[1])
        # Inductor moves a softmax's temperature behind the subtraction of the maximum. Only that
        # may move back: x · c can overflow, or lose digits, where (x - max x) · c does not.
        if g.needs and g.op in ("mul", "div") and _may_temper(g.args[1]):
            x, at_top = split(g.args[0])
            if largest(x) in tempered:
                return apply(g.op, x, g.args[1]), apply(g.op, at_top, g.args[1])
        raise UnsupportedError

    return split(f)


def _may_temper(scale: Value) -> bool:
    """Inductor gives a tensor of temperatures the form sign(t) · t."""
    if scale.number is not None:
        return 0 < scale.number < math.inf
    return not (scale.varies or scale.needs) and scale.op == "mul" and scale.args[0].op == "where"


def _normalizes(divisor: Value, x: Value) -> bool:
    """Whether it is a softmax's denominator, which is 0 only where every term is."""
    if divisor.op == "where":
        return all(_normalizes(case, x) for case in divisor.args[1:])
    sums = apply("exp_sum", x, ONE)
    return divisor.op == "mul" and divisor.args[0].op == "exp" and divisor.args[1] is sums
