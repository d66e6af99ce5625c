"""Runs each command of the tutorial, and expects the status that the page shows."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
STEPS = re.findall(r"^\$ warpsmith (.*)\n(\w+):", (ROOT / "docs/tutorial.md").read_text(), re.M)

pytestmark = pytest.mark.slow


def _needs_a_gpu(command, status):
    runs_a_kernel = ".cu" in command and not command.startswith("compile")
    return runs_a_kernel and status != "compile_error"


def test_the_tutorial_uses_every_file_of_its_own():
    used = {word for command, _ in STEPS for word in command.split()}
    assert {file.name for file in (ROOT / "examples/tutorial").glob("*.*")} <= used


@pytest.mark.parametrize(
    ("command", "status"),
    [
        pytest.param(
            command, status, marks=pytest.mark.gpu if _needs_a_gpu(command, status) else ()
        )
        for command, status in STEPS
    ],
)
def test_step(command, status, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "src"))
    words = [sys.executable, "-m", "warpsmith", *shlex.split(command)]
    done = subprocess.run(words, cwd=ROOT / "examples/tutorial", capture_output=True, text=True)
    assert done.stdout.startswith(f"{status}:"), done.stdout + done.stderr
