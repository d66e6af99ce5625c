import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

import warpsmith as ws
from warpsmith.bench.report import load_report
from warpsmith.cli import app

ONE_WORKLOAD = "bench", "logsumexp", "--device", "cpu", "-k", "50257"


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "300"})


def test_a_cpu_run_says_that_it_is_one():
    result = invoke(*ONE_WORKLOAD)
    assert result.exit_code == 0
    assert "1 of 1 workloads ran and match float64" in result.stdout
    assert "No GPU was used" in result.stdout
    assert "50257" in result.stderr


def test_json_and_files(tmp_path):
    out, plot = tmp_path / "new" / "run.json", tmp_path / "chart.svg"
    result = invoke(*ONE_WORKLOAD, "--json", "--backward", "--out", out, "--plot", plot)
    printed = json.loads(result.stdout)
    assert (printed["format"], printed["path"], printed["backward"]) == (1, "pytorch", True)
    assert printed == json.loads(load_report(out).to_json())
    assert "<svg" in plot.read_text()


def test_a_wrong_operator_exits_1(monkeypatch, tmp_path):
    monkeypatch.setattr(ws, "logsumexp", lambda x, dim: x.sum(dim) * torch.nan)
    result = invoke(*ONE_WORKLOAD, "--plot", tmp_path / "chart.png")
    assert result.exit_code == 1
    assert "WRONG" in result.stdout
    assert "No chart" in result.stderr


def test_list_says_that_it_writes_no_file(tmp_path):
    result = invoke("bench", "--list", "--out", str(tmp_path / "names.json"))
    assert result.exit_code == 0
    assert "writes no file" in result.stderr


def test_list():
    listed = invoke("bench", "--sweep", "--list").stdout.splitlines()
    assert len(listed) >= 150
    assert json.loads(invoke("bench", "--sweep", "--list", "--json").stdout)["workloads"] == listed


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["rms_norm"], "choose from softmax"),
        (["-k", "[/nothing]"], "--list"),
        (["--device", "tpu"], "use cpu, cuda or cuda:N"),
        (["--device", "cuda:99"], "GPU" if torch.cuda.is_available() else "--device cpu"),
        (["--plot", "chart.txt"], ".png"),
        (["--out", "."], "name a file"),
        (["--out", "both.png", "--plot", "./both.png"], "its own file"),
        (["--quick", "-k", "32768x65535"], "differ with --quick"),
        (["--out", f"{__file__}/run.json"], "writable"),
    ],
)
def test_usage_errors(arguments, hint):
    result = invoke("bench", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert hint in result.stderr


@pytest.mark.parametrize("command", [[], ["bench"], ["gpu"]])
def test_help_does_not_import_torch(command):
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "warpsmith", *command, "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "typer" in imported
    assert "torch" not in imported
