"""The scripts in benchmarks/, which measure the manual's figures."""

import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from warpsmith.bench.report import load_report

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
    run = _run("repeatability.py", "--device=cpu", "--evaluations=1", "--other-jobs=1")
    assert run.returncode == 0, run.stderr
    rows = [line.split()[1:] for line in run.stdout.splitlines()[1:]]
    assert [[float(cell) > 0 for cell in row] for row in rows] == [[True] * 4] * 3
