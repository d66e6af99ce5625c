"""The host's time, from bursts whose times are made up."""

import itertools
import os
import random
from types import SimpleNamespace

import pytest
import torch

from warpsmith.judge.referee.timing import measuring
from warpsmith.judge.referee.timing.bursts import Burst, per_call_us
from warpsmith.judge.verdict import Failure
from warpsmith.judge.worker import cores


def _per_call_us(bursts):
    return per_call_us(list(map(Burst, bursts)))


def _host_us(single_us, burst):
    return _time_host(single_us, burst).warm_us


def _time_host(single_us, burst):
    """The host's times for a model whose bursts of `size` calls take `burst(size)`."""
    single = {"wall_us": single_us, "host_us": [single_us], "round_trip_us": single_us}
    calls = SimpleNamespace(
        device=torch.device("cuda"),
        bytes=1024,
        single=lambda: single,
        burst=lambda size: {"host_us": burst(size)},
    )
    return measuring.time_host(calls, patient=False)


@pytest.mark.parametrize(("single_us", "host_us"), [(49e3, 39e3), (54e3, 39e3), (6e5, 6e5)])
def test_a_network_that_the_host_bounds_is_timed_in_bursts(single_us, host_us):
    """Single calls are slower than bursts, so the limit between them lies past usual networks."""
    assert _host_us(single_us, lambda size: [39e3] * size) == host_us


@pytest.mark.parametrize("first_us", [20, 300, 550, 1000])
def test_a_bursts_cold_first_call_does_not_count(first_us):
    assert _host_us(200, lambda size: [first_us] + [20] * (size - 1)) == 20


@pytest.mark.parametrize("lucky_us", [10, 17, 18.5])
def test_neither_disturbed_bursts_nor_a_lucky_one_move_the_time(lucky_us):
    paces = itertools.chain([lucky_us], itertools.cycle([20, 30, 45]))
    assert _host_us(200, lambda size: [next(paces)] * size) == 20


@pytest.mark.parametrize("calls", [[1] * 16, [1, 3] * 8], ids=["even", "uneven"])
def test_one_of_three_bursts_does_not_set_the_time(calls):
    def bursts(*paces):
        return [[pace * call for call in calls] for pace in paces]

    assert _per_call_us(bursts(10, 20, 30)) == _per_call_us(bursts(20, 20, 30))


@pytest.mark.parametrize("every", [2, 8, 32])
def test_a_call_that_is_slow_now_and_then_counts(every):
    numbers = itertools.count(1)

    def burst(size):
        return [20 if next(numbers) % every else 660 for _ in range(size)]

    assert _host_us(200, burst) == pytest.approx(20 + 640 / every)


@pytest.mark.parametrize("every", [5, 8, 16])
@pytest.mark.parametrize("slow_us", [1700, 2900])
def test_a_call_that_is_a_little_slow_now_and_then_counts(every, slow_us):
    numbers = itertools.count(1)

    def burst(size):
        return [1000 if next(numbers) % every else slow_us for _ in range(size)]

    assert _host_us(1000, burst) == pytest.approx(1000 + (slow_us - 1000) / every, rel=0.05)


@pytest.mark.parametrize(("count", "stalled"), [(3, [1]), (4, [0]), (8, [2, 5]), (12, [0, 4, 8])])
def test_the_machines_rare_stalls_do_not_count(count, stalled):
    bursts = [[20] * 8 + [5000 if i in stalled else 20] + [20] * 7 for i in range(count)]
    assert _per_call_us(bursts) == 20


def test_a_stall_that_some_pairs_of_bursts_miss_counts():
    calls = [20 if number % 40 else 5020 for number in range(1, 129)]
    bursts = [calls[start : start + 16] for start in range(0, 128, 16)]
    assert _per_call_us(bursts) == pytest.approx(20 + 5000 / 40, rel=0.25)


@pytest.mark.parametrize(("slow_us", "expected_us"), [(75, 20), (180, 30)])
def test_an_interrupt_in_every_burst_is_told_from_a_stall(slow_us, expected_us):
    assert _per_call_us([[20] * 16] + [[20] * 8 + [slow_us] + [20] * 7] * 7) == expected_us


def test_the_time_is_the_middle_of_the_quiet_bursts():
    assert _per_call_us([[us] * 16 for us in (27, 20, 22, 21, 26, 20, 22.5, 26)]) == 21


def test_neither_one_quick_call_nor_slow_first_ones_move_the_time():
    assert _per_call_us([[100] * 8 + [92] + [100] * 7] * 8) == 98
    assert _per_call_us([[55] * 4 + [20] * 12] * 8) == 20


@pytest.mark.parametrize(("stall_us", "noted"), [(20, False), (1000, False), (40_000, True)])
def test_rare_stalls_that_outweigh_the_time_get_a_note(stall_us, noted):
    numbers = itertools.count(1)
    host = _time_host(200, lambda n: [20 if next(numbers) % 100 else stall_us for _ in range(n)])
    calls = SimpleNamespace(device=torch.device("cpu"), single=lambda _: {"kernels": [], "peak": 0})
    measurement = measuring.measure(calls, host)
    assert measurement.time_us == 20
    assert measurement.burst_mean_us == pytest.approx(20 + (stall_us - 20) / host.calls, abs=1e-3)
    assert bool(measuring.left_out("solution", measurement)) == noted


def test_bursts_may_not_be_far_quicker_than_single_calls():
    assert _host_us(20_000, lambda size: [1] * size) == 8000


def test_a_first_call_that_does_the_whole_bursts_work_counts():
    assert _host_us(500, lambda size: [500 * size] + [1] * (size - 1)) > 490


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
def test_a_few_quiet_calls_in_two_bursts_are_enough(seed):
    """The core is shared but for those, and one in twenty of the others is interrupted."""
    draw = random.Random(seed)
    paces = [20 * draw.uniform(1.4, 2.2) for _ in range(8)]
    bursts = [[pace + 40 * (draw.random() < 0.05) for _ in range(16)] for pace in paces]
    for burst in draw.sample(bursts, 2):
        start = draw.randrange(1, 12)
        burst[start : start + 5] = [20] * 5
    assert _per_call_us(bursts) == 20


@pytest.mark.parametrize("quiet", range(4, 13))
def test_a_neighbour_that_wakes_in_every_burst_is_not_the_models_stall(quiet):
    burst = [1000] * quiet + [2000] * (16 - quiet)
    assert _per_call_us([[2000] * 16, *[burst[::-1], burst[-1:] + burst[:-1]] * 4]) == 1000


def test_a_quiet_core_is_found_though_none_was_at_first(monkeypatch):
    """A probe takes a millisecond here. Later one in five is quiet, and then none again."""
    probed, paces = [], itertools.repeat(180)
    monkeypatch.setattr(cores, "perf_counter_ns", lambda: len(probed) * 1_000_000)
    monkeypatch.setattr(cores, "_probe", lambda _: probed.append(next(paces)) or probed[-1])
    allowed, finder = os.sched_getaffinity(0), cores.CoreFinder()
    finder.move()
    paces = itertools.cycle([190, 170, 200, 100, 180])
    finder.move()
    assert probed[-1] == 100
    paces, before = itertools.repeat(180), len(probed)
    finder.move()
    assert len(probed) - before < 50
    assert os.sched_getaffinity(0) == allowed
