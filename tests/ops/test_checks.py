"""The checks themselves: they must fail when an operator is wrong."""

import math

import pytest
import torch

from . import cases, references
from .checks import MIB, check, fault, poison_free_memory


def with_last(tensor, value):
    return torch.cat([tensor[..., :-1], torch.full_like(tensor[..., -1:], value)], -1)


WRONG = {
    "zeros": lambda x: 0 * x,
    "nan": lambda x: with_last(references.l1_normalize(x), math.nan),
    "dropped_element": lambda x: x / with_last(x, 0).abs().mean(1, keepdim=True),
    "no_gradient": lambda x: references.l1_normalize(x).detach() + 0 * x,
    "half_the_gradient": lambda x: x / x.detach().abs().mean(1, keepdim=True),
    "dtype": lambda x: references.l1_normalize(x.double()),
    "shape": lambda x: references.l1_normalize(x)[None],
}


@cases.each_dtype
@pytest.mark.parametrize("wrong", WRONG.values(), ids=list(WRONG))
def test_wrong_operator_fails(wrong, dtype):
    inputs = {"x": cases.randn((50, 7), dtype, "cpu")}
    check(references.l1_normalize, references.l1_normalize, inputs)
    with pytest.raises(AssertionError, match=r"x \(50, 7\)"):
        check(wrong, references.l1_normalize, inputs, backward=wrong is not WRONG["shape"])


def test_infinities_and_nan_must_match():
    special = torch.tensor([math.inf, -math.inf, math.nan, 1])
    assert fault(special, special) is None
    for shift in (1, 2, 3):
        assert fault(special.roll(shift), special)


def test_broken_eager_excuses_nothing():
    expected = torch.randn(100)
    for eager in (0 * expected, expected * math.inf):
        assert fault(0 * expected, expected, eager)


@pytest.mark.gpu
def test_fresh_memory_is_poisoned():
    sizes = (1, 1000, MIB // 8, 3 * MIB)
    for size in sizes:
        torch.zeros(size, device="cuda")
    poison_free_memory("cuda")
    fresh = [torch.empty(size, device="cuda") for size in sizes]
    assert all(tensor.isnan().all() for tensor in fresh)
