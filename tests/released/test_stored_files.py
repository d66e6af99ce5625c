"""What a release stored opens whole. tests/agent/test_released_run.py resumes its `solve`."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from warpsmith.bench.chart import draw_chart
from warpsmith.bench.report import load_report
from warpsmith.cli import app
from warpsmith.judge import Verdict
from warpsmith.judge.summary import summarize

RELEASE = Path(__file__).with_name("0.1.0")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(RELEASE, tmp_path / "stored")


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def assert_holds(now, then):
    """Later versions may add fields, but lose or change none."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value)
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    else:
        assert now == then


def test_a_verdict_opens():
    data = json.loads((RELEASE / "eval.json").read_text())
    verdict = Verdict.from_json(data)
    assert_holds(verdict.to_json(), data)
    assert verdict.message in summarize(verdict)


def test_a_benchmark_report_opens_and_gives_its_chart(tmp_path):
    report = load_report(RELEASE / "bench.json")
    assert_holds(json.loads(report.to_json()), json.loads((RELEASE / "bench.json").read_text()))
    draw_chart(RELEASE / "bench.json", tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("folder", "texts"),
    [
        ("batch", ["was never closed", "63 of 128 elements are wrong", "return x.abs()"]),
        ("solve", ["Adding is cheap.", "a speedup of 1.28", "return x.relu()"]),
    ],
)
def test_a_run_gives_its_report(stored, folder, texts):
    run("report", stored / folder)
    page = (stored / folder / "report.html").read_text()
    assert [text for text in texts if text not in page] == []


def test_a_batch_resumes(stored):
    log = stored / "batch/results.jsonl"
    before = log.read_text()
    folders = (stored / "problems", stored / "solutions", "--out", stored / "batch")
    summary = json.loads(run("batch", *folders, "--device", "cpu", "--seed", 1, "--json"))
    assert log.read_text().startswith(before)
    released = json.loads((RELEASE / "batch/summary.json").read_text())
    assert summary["counts"] == released["counts"]


@pytest.mark.parametrize("name", ["L1Norm", "LogSumExp", "ImportanceSampling", "PairwiseReadout"])
@pytest.mark.parametrize("form", ["module.pt", "pickle"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_saved_module_gives_its_outputs(name, form, device):
    def load(form):
        path = RELEASE / "modules" / f"{name}.{form}"
        if form == "pickle":
            return pickle.loads(path.read_bytes())
        return torch.load(path, weights_only=False)

    module, saved = load(form).to(device), load("io.pt")
    state = load("state_dict.pt")
    torch.testing.assert_close(module.state_dict(), state, check_device=False)
    module.load_state_dict(state)
    output = module(*(tensor.to(device) for tensor in saved["inputs"]))
    torch.testing.assert_close(output, saved["output"], check_device=False, rtol=1e-4, atol=1e-5)
