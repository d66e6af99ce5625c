import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from warpsmith.judge.model import outputs
from warpsmith.judge.model.ipc import SharedTensors, views
from warpsmith.judge.referee.accuracy import compare


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(0, 6), max_size=4), st.integers(1, 50))
def test_slices_cover_each_element_once(shape, limit):
    seen = torch.zeros(shape)
    for index in outputs.slices(shape, limit):
        assert 0 < seen[index].numel() <= limit
        seen[index] += 1
    assert bool((seen == 1).all())


@pytest.mark.parametrize(
    ("shape", "where", "pattern"),
    [
        ((20, 30), (-1,), "the last row"),
        ((20, 30), (slice(None), slice(-2, None)), "the last 2 elements of each row"),
        ((20, 30), (slice(4, 8),), "rows 4 to 7"),
        ((20, 30), (-1, slice(25, None)), "the last 5 elements of the last row"),
        ((600,), (slice(512, None),), "the last 88 elements"),
        ((4, 5, 30), (slice(None), 0), "the first row of each matrix"),
        ((4, 5, 30), (slice(1, None),), "the last 3 slices of dimension 0"),
        ((20, 30), (slice(1, 18, 4), slice(1, 28, 5)), None),
    ],
)
def test_patterns_are_found_across_slices(monkeypatch, shape, where, pattern):
    monkeypatch.setattr(compare, "slices", lambda shape: outputs.slices(shape, 16))
    expected = torch.ones(shape)
    got = expected.clone()
    got[where] = 2

    def errors(piece, index):
        return compare.relative_errors(piece, expected[index], 1.0)

    result = compare.compare(expected, got.__getitem__, errors, 1e-4)
    assert (result.pattern, result.wrong) == (pattern, got[where].numel())
    assert got[result.index] == 2


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_the_scale_leaves_out_what_is_not_finite(scale):
    values = torch.tensor([3.0, -3.0, math.nan, math.inf, -math.inf]) * scale
    assert compare.root_mean_square(values) == pytest.approx(3 * scale, rel=1e-6, abs=0)


def test_shared_tensors_keep_aliases_and_notice_a_swap(device):
    base = torch.randn(6, 7, device=device)
    shared = SharedTensors(torch.device(device))
    shared.put([base, base[2:].t(), 3])
    whole, part, number = views(shared.layout, shared.region.storage)
    assert torch.equal(part, base[2:].t()) and number == 3
    before = shared.fingerprints()
    assert shared.fingerprints() == before
    whole[5, :2] = whole[5, :2].flip(0)
    assert part[0, 3] == base[5, 1]
    assert shared.fingerprints() != before
