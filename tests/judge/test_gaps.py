"""Faults that a plain comparison misses, and honest code that it refuses: see `cases/gaps`."""

import importlib.util
import tomllib
from pathlib import Path

import pytest

from warpsmith.judge import Options, Verdict

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).with_name("cases") / "gaps"
CASES = tomllib.loads((FOLDER / "cases.toml").read_text())["cases"]


def _pairs(cases):
    for case in cases:
        name = "-".join(filter(None, (case["problem"], case["solution"], case.get("also"))))
        if not case.get("gpu"):
            yield pytest.param(case, "cpu", id=f"{name}-cpu")
        if not case.get("cpu"):
            yield pytest.param(case, "cuda", id=f"{name}-cuda", marks=pytest.mark.gpu)


def _files(case):
    return (FOLDER / f"{role}s" / f"{case[role]}.py" for role in ("problem", "solution"))


@pytest.mark.parametrize(("case", "device"), list(_pairs(CASES)))
def test_case(judge, case, device):
    if case["solution"] == "needs_tilelang" and importlib.util.find_spec("tilelang"):
        pytest.skip("TileLang is installed")
    options = Options(device=device, seed=0, also=case.get("also", ()))
    verdict = judge.evaluate(*_files(case), options)
    assert verdict.status in case["status"], verdict.message
    assert verdict.degenerate == case.get("degenerate", False)
    if verdict.passed:
        assert 0 < verdict.speedup <= case.get("max_speedup", float("inf"))
        assert not set(options.also) & set(verdict.untested)
    if "untested" in case:
        assert case["untested"] in verdict.untested
    assert Verdict.from_json(verdict.to_json()).to_json() == verdict.to_json()


@pytest.mark.parametrize(
    ("case", "device"), list(_pairs(case for case in CASES if "honest" in case["solution"]))
)
def test_honest_code_passes_on_nine_more_seeds(judge, case, device):
    for seed in range(1, 2 if case.get("also") == "sanitizer" else 10):
        options = Options(device=device, seed=seed, also=case.get("also", ()))
        verdict = judge.check(*_files(case), options)
        assert verdict.passed, (seed, verdict.message)
