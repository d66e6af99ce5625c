"""Compares a compiled function with eager mode and with float64."""

from unittest.mock import patch

import torch

from warpsmith.backend import program
from warpsmith.backend.explanation import without_codegen


def compile_all_regions(function, **options):
    """And the list of decisions, which fills as it compiles. Inductor generates no code."""
    regions = []
    backend = without_codegen(regions, force=True)
    return torch.compile(function, backend=backend, fullgraph=True, **options), regions


def count_launches(call):
    with patch.object(program, "_prepare", wraps=program._prepare) as prepare:
        return call(), prepare.call_count


def values_and_gradients(function, inputs, trains=True, dtype=None):
    """The outputs get random gradients that `dtype` holds, by default the first input's."""
    leaves = [t.detach().requires_grad_(trains and t.is_floating_point()) for t in inputs]
    outputs = function(*leaves)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    if not trains:
        return outputs
    generator = torch.Generator().manual_seed(0)
    # With fewer bits than they could have, all additions of a long sum would round the same way.
    dtype = dtype or inputs[0].dtype
    weights = [torch.randn(o.shape, generator=generator).to(dtype).to(o) for o in outputs]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    gradients = torch.autograd.grad(outputs, wanted, weights, allow_unused=True)
    return [*(o.detach() for o in outputs), *gradients]


def assert_as_accurate_as_eager(compiled, function, inputs, trains=True):
    """Infinities and NaN must be eager's, unless it has them only for want of range."""
    __tracebackhide__ = True
    wide = [t.double() if t.is_floating_point() else t for t in inputs]
    runs = ((compiled, inputs), (function, inputs), (function, wide))
    results = [values_and_gradients(*run, trains, inputs[0].dtype) for run in runs]
    jumps = _jumps(function, wide, inputs[0].dtype) if trains else [0] * len(results[0])
    for number, (ours, eager, exact, jump) in enumerate(zip(*results, jumps, strict=True)):
        if eager is None:
            assert ours is None or not ours.any()
            continue
        assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
        finite = eager.isfinite() & exact.isfinite()
        special = (t.masked_fill(exact.isfinite(), 0) for t in (ours, eager))
        torch.testing.assert_close(*special, equal_nan=True, msg=f"result {number}: {{}}".format)
        ours, eager, exact = (t.masked_fill(~finite, 0) for t in (ours, eager, exact))
        limits = torch.finfo(ours.dtype)
        floor = (limits.eps + 2e-5) * exact.abs().max() + limits.eps * limits.smallest_normal
        error = ((ours - exact).abs() - jump).max()
        allowed = 4 * (eager - exact).abs().max() + floor
        assert error <= allowed, f"result {number} is off by {error:.3g}, not {allowed:.3g} at most"


def _jumps(function, wide, dtype):
    """How far each element moves if the first input moves by a few roundings. Among millions of
    arguments of `abs`, one may round across zero, and then either slope is right."""
    moved = ([wide[0] * (1 + step), *wide[1:]] for step in (-(2**-21), 2**-21))
    below, above = (values_and_gradients(function, given, True, dtype) for given in moved)
    pairs = zip(below, above, strict=True)
    return [0 if a is None else (a - b).abs().nan_to_num(0, 0) for a, b in pairs]
