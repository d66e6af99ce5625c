import time
from types import SimpleNamespace

import pytest
import torch

from warpsmith.measure import timing
from warpsmith.measure.activity import Activity, peak_memory, span_us, trace
from warpsmith.measure.roofline import measure_roofline
from warpsmith.measure.timing import Timing, time_device, time_loop

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def taking(monkeypatch):
    """Makes calls that take a given number of microseconds on a clock that is otherwise stopped."""
    now = 0.0

    def taking(microseconds):
        def call():
            nonlocal now
            now += microseconds / 1e6

        return call

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now))
    return taking


def test_median_and_spread_ignore_an_outlier():
    samples = Timing((9, 10, 10, 11, 500))
    assert (samples.median_us, samples.spread) == (10, pytest.approx(0.1))
    assert Timing((7,)).spread == 0


@pytest.mark.parametrize(("microseconds", "repeats"), [(10, 30), (15_000, 7), (1e6, 3)])
def test_slow_calls_are_repeated_less(taking, microseconds, repeats):
    samples = time_device(taking(microseconds), CPU).samples_us
    assert samples == pytest.approx([microseconds] * repeats)


def test_setup_runs_before_each_call_and_is_not_timed(taking):
    ready = []
    timed = time_device(
        lambda: ready.pop()(), CPU, setup=lambda: (taking(900)(), ready.append(taking(20)))
    )
    assert timed.median_us == pytest.approx(20)
    assert not ready


def test_loop_gives_the_time_of_one_call(taking):
    assert time_loop(taking(12), CPU).median_us == pytest.approx(12)


def test_span_covers_every_stream():
    assert span_us([Activity("long", 7, 10, 50), Activity("short", 9, 20, 5)]) == 50
    assert span_us([]) == 0


@pytest.mark.gpu
def test_device_time_leaves_out_the_host():
    x = torch.ones(8, device=GPU)
    assert 0 < time_device(lambda: (time.sleep(0.008), x + 1), GPU).median_us < 7000


@pytest.mark.gpu
def test_a_call_that_waits_for_the_gpu_can_be_timed():
    x = torch.ones(8, device=GPU)
    assert time_device(lambda: x.sum().item(), GPU).median_us > 0


@pytest.mark.gpu
def test_trace_sees_side_streams():
    x, side = torch.ones(8, device=GPU), torch.cuda.Stream(GPU)

    def call():
        x.sin()
        with torch.cuda.stream(side):
            x.cos()

    call()
    first, second = trace(call, GPU)
    assert first.stream != second.stream


@pytest.mark.gpu
def test_peak_memory_counts_temporaries():
    result, peak = peak_memory(lambda: torch.ones(1 << 22, device=GPU).sum(), GPU)
    assert result == 1 << 22
    assert 16 << 20 <= peak < 18 << 20


@pytest.mark.gpu
def test_every_rate_of_the_roofline_is_found():
    assert all(value > 0 for value in vars(measure_roofline(GPU)).values())
