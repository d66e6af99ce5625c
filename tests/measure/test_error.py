import math

import pytest
import torch

from warpsmith.measure import error
from warpsmith.measure.error import ErrorMeter, error_bound

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize(
    ("out", "ref", "expected"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([0.0, 0.0], [3.0, 4.0], 1.0),
        ([], [], 0.0),
        ([0.0], [0.0], 0.0),
        ([1.0], [0.0], INF),
        ([NAN, 4.0], [3.0, 4.0], INF),
        ([INF, 4.0], [3.0, 4.0], INF),
        ([3.0, 4.0], [NAN, 4.0], INF),
        ([INF, 4.0], [-INF, 4.0], INF),
        ([INF, 4.0], [NAN, 4.0], INF),
        ([NAN, INF, -INF, 5.0], [NAN, INF, -INF, 4.0], 0.25),
        ([2.0**100], [2.0**101], 0.5),
        ([2.0**-140], [2.0**-139], 0.5),
        ([3 + 4.5j], [3 + 4j], 0.1),
    ],
)
def test_relative_error(out, ref, expected):
    assert relative_error(torch.tensor(out), torch.tensor(ref)) == pytest.approx(expected)


def relative_error(out, ref, logarithms=False):
    meter = ErrorMeter(logarithms=logarithms)
    meter.add(out, ref)
    return meter.error


def test_logarithms_near_zero_are_measured_absolutely():
    ref = torch.full((4,), 1e-9, dtype=torch.float64)
    assert relative_error(ref + 1e-6, ref, logarithms=True) == pytest.approx(1e-6)


def test_slices_add_up_to_the_whole(monkeypatch):
    out, ref = torch.randn(2, 7, 13, dtype=torch.float64)
    expected = pytest.approx(float((out - ref).norm() / ref.norm()))
    meter = ErrorMeter()
    for rows in zip(out, ref, strict=True):
        meter.add(*rows)
    assert meter.error == expected
    monkeypatch.setattr(error, "_SLICE_ELEMENTS", 5)
    assert relative_error(out, ref) == expected


def test_a_bad_slice_is_not_forgotten():
    meter = ErrorMeter()
    meter.add(torch.tensor([NAN]), torch.ones(1))
    meter.add(torch.ones(9), torch.ones(9))
    assert meter.error == INF


def test_shapes_do_not_broadcast():
    with pytest.raises(ValueError, match=r"shape \(1,\), not \(3,\)"):
        relative_error(torch.ones(1), torch.ones(3))


@pytest.mark.parametrize(("eager", "bound"), [(0, 1e-5), (1e-3, 4e-3), (INF, 1e-5), (NAN, 1e-5)])
def test_error_bound(eager, bound):
    assert error_bound(eager) == bound
