"""The host's time, from bursts whose times are made up."""

import itertools
import os
import random
from types import SimpleNamespace

import pytest
import torch

from warpsmith.judge import Measurement
from warpsmith.judge.referee.timing import measuring
from warpsmith.judge.referee.timing.bursts import Burst, at_clock_of, per_call
from warpsmith.judge.verdict import Failure
from warpsmith.judge.worker import cores


def _host_us(single_us, burst):
    """The host's time for a model whose bursts of `size` calls take `burst(size)`."""
    single = {"wall_us": single_us, "host_us": [single_us], "round_trip_us": single_us}
    calls = SimpleNamespace(
        device=torch.device("cuda"),
        bytes=1024,
        single=lambda: single,
        burst=lambda size: {"host_us": burst(size), "probe_us": 100},
    )
    return measuring.time_host(calls, patient=False).warm_us


@pytest.mark.parametrize(("single_us", "host_us"), [(49e3, 39e3), (54e3, 39e3), (6e5, 6e5)])
def test_a_network_that_the_host_bounds_is_timed_in_bursts(single_us, host_us):
    """Single calls are slower than bursts, so the limit between them lies past usual networks."""
    assert _host_us(single_us, lambda size: [39e3] * size) == host_us


@pytest.mark.parametrize("first_us", [20, 300, 550, 1000])
def test_a_bursts_cold_first_call_does_not_count(first_us):
    assert _host_us(200, lambda size: [first_us] + [20] * (size - 1)) == 20


def test_neither_disturbed_bursts_nor_a_lucky_one_move_the_time():
    paces = itertools.chain([18.5], itertools.cycle([20, 30, 45]))
    assert _host_us(200, lambda size: [next(paces)] * size) == 20


@pytest.mark.parametrize("every", [2, 8, 32])
def test_a_call_that_is_slow_now_and_then_counts(every):
    numbers = itertools.count(1)

    def burst(size):
        return [20 if next(numbers) % every else 660 for _ in range(size)]

    assert _host_us(200, burst) == pytest.approx(20 + 640 / every)


def test_a_first_call_that_does_the_whole_bursts_work_counts():
    assert _host_us(500, lambda size: [500 * size] + [1] * (size - 1)) > 430


@pytest.mark.parametrize(("single_us", "bursts"), [(100, [16] * 8), (2000, [10] * 8)])
def test_bursts_do_not_hold_up_a_batch(single_us, bursts, monkeypatch):
    """No other job runs while a model is timed. Here a call takes 5 ms to make and to check."""
    sizes = []
    monkeypatch.setattr(measuring, "time", SimpleNamespace(monotonic=lambda: sum(sizes) * 5e-3))
    _host_us(single_us, lambda size: sizes.append(size) or [20] * size)
    assert sizes == bursts


@pytest.mark.parametrize("single_us", [200, 20_000])
@pytest.mark.parametrize("factors", [(1, 2), (2, 1), (1, 5), (5, 1)])
def test_every_other_call_counts(single_us, factors):
    pair = [single_us * factor for factor in factors]
    mean_us = sum(pair) / 2
    assert _host_us(single_us, lambda size: pair * (size // 2)) == pytest.approx(mean_us, rel=0.05)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("costs", [(200, 560), range(100, 300)], ids=["two", "many"])
def test_a_cost_that_follows_the_data_is_not_taken_at_its_best(costs, seed):
    draw = random.Random(seed)
    host_us = _host_us(300, lambda size: draw.choices(costs, k=size))
    assert host_us == pytest.approx(sum(costs) / len(costs), rel=0.2)


def test_runs_of_quick_and_slow_calls_both_count():
    assert _host_us(300, lambda size: ([200] * 4 + [560] * 4) * (size // 8)) == 380


def test_a_burst_with_calls_missing_is_rejected():
    with pytest.raises(Failure, match="interferes"):
        _host_us(200, lambda size: [20])


@pytest.mark.parametrize("seed", range(20))
def test_a_few_quiet_calls_are_enough(seed):
    """The core is shared but for five calls, and one in twenty of the others is interrupted."""
    draw = random.Random(seed)
    paces = [20 * draw.uniform(1.4, 2.2) for _ in range(8)]
    calls = [pace + 40 * (draw.random() < 0.05) for pace in paces for _ in range(16)]
    start = 16 * draw.randrange(8) + draw.randrange(1, 12)
    calls[start : start + 5] = [20] * 5
    bursts = [
        Burst(calls[i : i + 16], 100 if i < start < i + 16 else 110) for i in range(0, 128, 16)
    ]
    assert per_call(bursts) == (20, 100)


@pytest.mark.parametrize(
    ("host_us", "gpu_us", "probe_us", "expected_us"),
    [
        (25, 4, 105, 24),
        (23, 4, 95, 24),
        (1021, 1000, 105, 1020),  # It waits for the GPU.
        (26, 4, 1000, 24),  # A slowed probe gains a tenth at most.
        (20, 50, 105, 50),
        (25, 4, None, 25),
    ],
)
def test_a_solution_is_given_the_references_clock(host_us, gpu_us, probe_us, expected_us):
    def measurement(host_us, gpu_us, probe_us):
        time_us = max(host_us, gpu_us)
        return Measurement(time_us, 0, 99, 0, 1, 0, (), 0, host_us, gpu_us, probe_us=probe_us)

    solution = at_clock_of(measurement(70, 9, 100), measurement(host_us, gpu_us, probe_us))
    assert solution.time_us == max(solution.host_time_us, solution.gpu_time_us) == expected_us


def test_a_quiet_core_is_found_though_none_was_at_first(monkeypatch):
    """A probe takes a millisecond here. Later one in five is quiet, and then none again."""
    probed, paces = [], itertools.repeat(180)
    monkeypatch.setattr(cores, "perf_counter_ns", lambda: len(probed) * 1_000_000)
    monkeypatch.setattr(cores, "_probe", lambda _: probed.append(next(paces)) or probed[-1])
    allowed, finder = os.sched_getaffinity(0), cores.CoreFinder()
    assert finder.move() == 180
    paces = itertools.cycle([190, 170, 200, 100, 180])
    assert finder.move() == probed[-1] == 100
    paces, before = itertools.repeat(180), len(probed)
    assert finder.move() == 100
    assert len(probed) - before < 50
    assert os.sched_getaffinity(0) == allowed
