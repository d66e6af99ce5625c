import json

import pytest
import torch
from typer.testing import CliRunner

from warpsmith.cli import app, environment
from warpsmith.common.diagnostics import ToolchainError
from warpsmith.measure.device import GpuProperties
from warpsmith.measure.roofline import Roofline


def invoke(*arguments):
    return CliRunner().invoke(app, ["gpu", *arguments])


def test_json_finds_nvrtc():
    result = invoke("--json")
    printed = json.loads(result.stdout)
    assert (result.exit_code, printed["format"]) == (0, 1)
    assert (printed["card"] is not None) == torch.cuda.is_available()
    assert "libnvrtc" in {tool["name"]: tool["found"] for tool in printed["tools"]}["NVRTC"]


def test_a_missing_tool_comes_with_a_hint(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (line,) = (line for line in invoke().stdout.splitlines() if line.startswith("C++"))
    assert "MISSING, needed for load_inline solutions" in line
    assert "Install g++" in line


@pytest.mark.parametrize("program", ["ncu", "compute-sanitizer"])
def test_the_profiler_and_the_sanitizer_need_the_toolkit(program, monkeypatch):
    def missing(name):
        raise ToolchainError("pip install")

    monkeypatch.setattr(environment, "find_tool", missing)
    assert f": {program} comes with the CUDA toolkit\n" in invoke().stdout


def test_roofline_needs_a_gpu():
    result = invoke("--roofline", "--device", "cpu")
    assert result.exit_code == 2
    assert "needs a GPU" in result.stderr


def test_roofline_gives_the_ridge(monkeypatch):
    gpu = GpuProperties("Test GPU", "sm_90", 132, 80 << 30, 50 << 20, "580")
    monkeypatch.setattr(environment.devices, "choose_device", lambda name: torch.device("cuda", 0))
    monkeypatch.setattr(environment.devices, "describe_gpu", lambda device: gpu)
    monkeypatch.setattr(
        environment, "measure_roofline", lambda _: Roofline(3000, 66, 51, 390, 9, 780)
    )
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (40 << 30, 80 << 30))
    text = invoke("--roofline").stdout
    assert "40.0 of 80.0 GiB free, 50 MiB L2" in text
    assert "780.0 TFLOP/s (matrix product); memory-bound under 260 FLOP/byte" in text


@pytest.mark.gpu
def test_roofline_on_the_gpu():
    assert json.loads(invoke("--roofline", "--json").stdout)["ceilings"]["copy_gbps"] > 0
