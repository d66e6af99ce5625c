"""The scripts in benchmarks/, which measure the manual's figures."""

import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from warpsmith.bench.report import load_report
from warpsmith.bench.targets import AS_FAST_AS_COMPILED

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
REFRESH = runpy.run_path(str(BENCHMARKS / "refresh.py"))


def _run(script, *arguments):
    command = [sys.executable, BENCHMARKS / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def reports():
    """A stored report, twice."""
    return [load_report(BENCHMARKS / "results/mixtures.json") for _ in range(2)]


def test_every_stored_report_can_be_measured_again():
    assert REFRESH["ARGUMENTS"].keys() == {path.stem for path in REFRESH["STORED"].glob("*.json")}


def test_what_is_slower_or_missing_is_listed(reports):
    new, stored = reports
    level, slower, slow, gone = new.results
    for result, factor in (level, 1.01), (slower, 1.03), (slow, 100):
        result.measurements["ours"].time_us *= factor
    new.results.remove(gone)
    new.judge()
    missed, copy, *times = REFRESH["findings"](new, stored)
    assert missed.startswith("misses") and slow.name in missed
    assert "GB/s" in copy
    assert [line.split(":")[0] for line in times] == ["3% slower", "9900% slower", "not timed"]


@pytest.mark.parametrize(
    ("timer", "ours", "eager", "listed"),
    [
        ("loop", 1.3, 1.3, False),
        ("loop", 1.3, 1.1, True),
        ("loop", 1, 0.5, False),
        ("device", 1.3, 1.3, True),
    ],
)
def test_a_slower_host_is_not_blamed_on_the_code(reports, timer, ours, eager, listed):
    new, old = (report.results[0] for report in reports)
    new.timer = old.timer = timer
    new.measurements["ours"].time_us *= ours
    new.measurements["eager"].time_us *= eager
    assert bool(list(REFRESH["slowdown"](new, old))) == listed


def test_a_target_whose_baseline_was_not_timed_is_no_miss(reports):
    new, stored = reports
    for result in new.results:
        result.targets = [AS_FAST_AS_COMPILED]
    new.judge()
    unmeasured, _copy = REFRESH["findings"](new, stored)
    assert unmeasured == f"not measured: {AS_FAST_AS_COMPILED} (4)"


def test_times_from_another_gpu_are_not_compared(reports):
    new, stored = reports
    new.card = replace(new.card, name="another")
    (line,) = REFRESH["findings"](new, stored)
    assert "not compared" in line


@pytest.mark.slow
def test_reports_go_to_another_folder(tmp_path):
    assert _run("refresh.py", tmp_path, "mixtures", "--quick").returncode == 0
    assert load_report(tmp_path / "mixtures.json").passed
    assert "overwrite" in _run("refresh.py", REFRESH["STORED"], "mixtures", "--quick").stderr


@pytest.mark.slow
def test_speedups_are_given_beside_a_loops():
    run = _run("repeatability.py", "--device=cpu", "--evaluations=1")
    assert run.returncode == 0, run.stderr
    rows = [line.split()[1:] for line in run.stdout.splitlines()[1:]]
    assert [by for by, *_ in rows] == ["loop"] * 3 + ["judge"] * 3
    assert all(0 < float(least) <= float(median) <= float(most) for _, median, least, most in rows)
