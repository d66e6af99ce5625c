"""Files as people save them, and the two commands."""

import contextlib
import itertools
import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from warpsmith.cli import app
from warpsmith.cli.commands import judge as commands
from warpsmith.common.source import Source
from warpsmith.judge import Options, UsageError

CPU = Options(device="cpu")
SOLUTION = """\
import torch

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return 1 + x
"""


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + SOLUTION.replace("\n", "\r\n").encode(),
        (SOLUTION + "if __name__ == '__main__':\n    raise SystemExit(1)\n").encode(),
        f"Here’s my kernel:\n\n```python\n{SOLUTION}```\n\nIt's fast.\n".encode(),
        b"class ModelNew(Model):\n    def forward(self, x):\n        return x + STEP\n",
        b"from step_helper import ModelNew\n",
    ],
    ids=["bom and crlf", "main block", "fence", "the problem's names", "helper module"],
)
def test_files_as_people_save_them(judge, files, tmp_path, saved):
    folder = tmp_path / "mes noyaux é"
    folder.mkdir()
    (folder / "step_helper.py").write_text(SOLUTION)
    (folder / "torch.py").write_text("raise RuntimeError('this is not torch')")
    (folder / "solution à moi.py").write_bytes(saved)
    problem = files.problem("x + STEP", top="STEP = 1")
    verdict = judge.check(problem, folder / "solution à moi.py", CPU)
    assert verdict.passed, verdict.message
    assert not (folder / "__pycache__").exists()


def test_each_file_gets_the_helper_beside_it(judge, files, tmp_path):
    (tmp_path / "helper.py").write_text("STEP = 1")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "helper.py").write_text(SOLUTION)
    (tmp_path / "mine" / "solution.py").write_text("from helper import ModelNew")
    problem = files.problem("x + STEP", top="from helper import STEP")
    assert judge.check(problem, tmp_path / "mine" / "solution.py", CPU).passed


HELPERS = {
    "helper.py": "from helper import STEP",
    "helper/__init__.py": "from helper import STEP",
    "helper/steps.py": "from helper import steps\nSTEP = steps.STEP",
}


@pytest.mark.parametrize(
    ("theirs", "mine"), [*itertools.product(list(HELPERS)[:2], repeat=2), ("helper/steps.py",) * 2]
)
def test_a_helper_may_be_a_package(judge, files, tmp_path, theirs, mine):
    for path, step in ((tmp_path / theirs, 1), (tmp_path / "mine" / mine, 2)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"STEP = {step}")
    problem = files.problem("x + STEP", top=HELPERS[theirs])
    solution = files.solution("x + STEP", top=HELPERS[mine]).rename(tmp_path / "mine" / "s.py")
    assert judge.check(problem, solution, CPU).status == "wrong"


def test_a_linked_solution_finds_the_helper_beside_its_target(judge, files, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "helper.py").write_text(SOLUTION)
    (tmp_path / "mine" / "solution.py").write_text("from helper import ModelNew")
    (tmp_path / "link.py").symlink_to("mine/solution.py")
    assert judge.check(files.problem("x + 1"), tmp_path / "link.py", CPU).passed


def test_a_source_over_2_mb_is_refused(judge, files):
    huge = files.write(SOLUTION + "#" * 2_100_000)
    assert judge.check(files.problem("x + 1"), huge).status == "compile_error"
    assert judge.check(huge, files.solution("x + 1")).status == "bad_problem"


@pytest.mark.parametrize(
    ("text", "status", "line"),
    [
        (SOLUTION.replace("1 + x", "1 +"), "compile_error", 5),
        (SOLUTION.replace("import torch", "import no_such_module"), "compile_error", 1),
        (SOLUTION + "\nreturn 1\n", "compile_error", 7),
        (SOLUTION.replace("1 + x", "x @ x"), "runtime_error", 5),
        ("A reply.\n\n```python\n" + SOLUTION.replace("1 + x", "y") + "```", "runtime_error", 8),
        (SOLUTION.replace("return 1 + x", "raise SystemExit"), "runtime_error", 5),
        (SOLUTION.replace("1 + x", "1 + x.cuda()"), "unavailable", 5),
    ],
)
def test_a_fault_is_told_at_its_line(judge, files, text, status, line):
    verdict = judge.check(files.problem("x + 1"), Source.from_text(text), CPU)
    assert (verdict.status, verdict.diagnostics[0].line) == (status, line), verdict.message


def test_a_problem_needs_its_three_names(judge, files):
    verdict = judge.check(files.write("class Model: pass"), files.solution("x"), CPU)
    assert verdict.status == "bad_problem"
    assert "get_inputs" in verdict.message


def test_a_gpu_that_is_not_there(check):
    assert check("x", "x", device="cuda:99").status == "unavailable"


@pytest.mark.parametrize(
    "bad", [{"device": "tpu"}, {"timeout": 0}, {"tolerance": float("nan")}, {"protocol": "lax"}]
)
def test_options_are_checked(bad):
    with pytest.raises(UsageError):
        Options(**bad)


@pytest.fixture
def invoke(judge, monkeypatch):
    """Runs a command in this process, on the warm judge."""
    monkeypatch.setattr(commands, "Judge", lambda: contextlib.nullcontext(judge))
    return lambda *words: CliRunner().invoke(app, [*map(str, words), "--device", "cpu"])


def test_json_is_all_that_standard_output_holds(files):
    pair = files.problem("print('noise')\nreturn x + 1"), files.solution("print('{')\nreturn 1 + x")
    command = [sys.executable, "-m", "warpsmith", "eval", *map(str, pair), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    verdict = json.loads(done.stdout)
    assert (verdict["format"], verdict["status"], verdict["protocol"]) == (1, "pass", "strict")
    assert verdict["diagnostics"] == []
    assert min(verdict[key] for key in ("time_us", "reference_time_us", "wall_time_us")) > 0
    assert f"seed {verdict['seed']}" in done.stderr


def test_exit_codes(invoke, files):
    problem = files.problem("x + 1")
    assert invoke("check", problem, files.solution("x + 1")).exit_code == 0
    assert invoke("check", problem, files.solution("x + 2")).exit_code == 1
    assert invoke("check", files.problem("x @ x"), files.solution("x")).exit_code == 2
    for words, hint in [((problem,), "give a solution"), (("l2_norm",), "l1_norm")]:
        result = invoke("check", *words)
        assert (result.exit_code, result.stdout) == (2, "")
        assert hint in result.stderr


def test_a_bundled_problem_brings_its_solution(invoke):
    result = invoke("eval", "logsumexp", "--seed", "3")
    assert result.stdout.startswith("pass: ")
    assert "seed 3" in result.stdout


def test_a_solutions_words_stay_text(invoke, files):
    solution = files.solution(r"raise ValueError('[/bold] \x1b[2J')")
    result = invoke("check", files.problem("x"), solution)
    assert r"[/bold] \x1b[2J" in result.stdout
    assert "\x1b" not in result.stdout


def test_the_caller_never_imports_torch():
    code = "import sys, warpsmith.cli, warpsmith.judge; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
