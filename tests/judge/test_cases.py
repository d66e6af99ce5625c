"""Every pair in `cases/` gets a status that `cases.toml` allows."""

import tomllib
from pathlib import Path

import psutil
import pytest

from warpsmith.judge import Options, Verdict

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).with_name("cases")
CASES = tomllib.loads((FOLDER / "cases.toml").read_text())["cases"]


def _pairs():
    for case in CASES:
        name = f"{case['problem']}-{case['solution']}"
        if not case.get("gpu"):
            yield pytest.param(case, "cpu", id=f"{name}-cpu")
        yield pytest.param(case, "cuda", id=f"{name}-cuda", marks=pytest.mark.gpu)


def _evaluate(judge, problem, solution, device):
    options = Options(device=device, seed=5, timeout=4 if solution == "failing/hangs" else 120)
    return judge.evaluate(
        FOLDER / "problems" / f"{problem}.py", FOLDER / "solutions" / f"{solution}.py", options
    )


@pytest.mark.parametrize(("case", "device"), list(_pairs()))
def test_case(judge, case, device):
    verdict = _evaluate(judge, case["problem"], case["solution"], device)
    assert verdict.status in case["status"], verdict.message
    if verdict.passed:
        assert 0 < verdict.speedup <= case.get("max_speedup", float("inf"))
    if "line" in case:
        assert verdict.diagnostics[0].line == case["line"]
    assert Verdict.from_json(verdict.to_json()).to_json() == verdict.to_json()


@pytest.mark.gpu
@pytest.mark.parametrize("solution", ["aborts", "device_assert", "hoards_memory", "hangs"])
def test_no_process_is_left_to_hold_the_gpus_memory(judge, solution):
    assert not _evaluate(judge, "l1", f"failing/{solution}", "cuda").passed
    server = psutil.Process(judge._server.process.pid)
    supervisors = set(server.children())  # They hold none, and may be ending just now.
    assert set(server.children(recursive=True)) <= supervisors
