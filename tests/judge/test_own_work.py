"""What an engineer brings: a C++ file, other sizes, a model to profile, several solutions."""

import json

import pytest
from typer.testing import CliRunner

from warpsmith.cli import app
from warpsmith.common.source import Source, read_source
from warpsmith.compiler.lint import lint
from warpsmith.compiler.solution import compile_solution
from warpsmith.judge import Measurement, Options, Status, UsageError, Verdict
from warpsmith.judge.comparison import compare
from warpsmith.judge.profile.breakdown import Operator, profile_model, summarize

slow = pytest.mark.slow
CPU = Options(device="cpu", seed=1)

AFFINE = "self.w = nn.Parameter(torch.randn(48))\nself.register_buffer('b', torch.randn(48))"
FORWARD = """#include <torch/extension.h>
torch::Tensor forward(torch::Tensor x, torch::Tensor w, torch::Tensor b) {
  return x * w + b;
}
"""
MODULE = 'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("forward", &forward); }\n'
LOADS = """import os, torch
from torch.utils.cpp_extension import load
extension = load("affine", [os.path.join(os.path.dirname(__file__), "affine.cpp")])
class ModelNew(Model):
    def forward(self, x):
        return extension.forward(x, self.w, self.b)
"""


def write(folder, name, text):
    (folder / name).write_text(text)
    return folder / name


@pytest.fixture
def affine(files):
    return files.problem("x * self.w + self.b", init=AFFINE)


@slow
@pytest.mark.parametrize("module", ["", MODULE])
def test_a_cpp_file_gets_the_inputs_then_parameters_then_buffers(judge, affine, tmp_path, module):
    verdict = judge.check(affine, write(tmp_path, "affine.cpp", FORWARD + module), CPU)
    assert verdict.passed, verdict.message
    assert verdict.builds[0]["route"] == "fast"


@slow
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("namespace ops::cpu { namespace {", "} }"),
        ("namespace detail { int forward(int n) { return n; } }", ""),
    ],
)
def test_a_forward_is_found_among_namespaces(judge, affine, tmp_path, before, after):
    text = FORWARD.replace("\n", f"\n{before}\n", 1) + after
    verdict = judge.check(affine, write(tmp_path, "affine.cpp", text), CPU)
    assert verdict.passed, verdict.message


@slow
def test_a_forward_that_does_not_fit_is_told_what_it_gets(judge, files, tmp_path):
    verdict = judge.check(files.problem("x"), write(tmp_path, "affine.cpp", FORWARD), CPU)
    assert verdict.status == "compile_error"
    assert "passes (Tensor)" in verdict.message
    assert verdict.diagnostics[0].place == "affine.cpp:2"


@slow
def test_load_takes_the_fast_route_and_names_the_file_at_fault(judge, affine, tmp_path):
    solution = write(tmp_path, "loads.py", LOADS)
    write(tmp_path, "affine.cpp", FORWARD + MODULE)
    verdict = judge.check(affine, solution, CPU)
    assert (verdict.status, verdict.builds[0]["route"]) == ("pass", "fast")
    write(tmp_path, "affine.cpp", FORWARD.replace("+ b", "+ c") + MODULE)
    assert judge.check(affine, solution, CPU).diagnostics[0].place == "affine.cpp:3"


@slow
def test_an_error_in_a_header_names_the_header(tmp_path):
    write(tmp_path, "twice.h", "\ninline int twice(int n) { return 2 * m; }\n")
    source = read_source(write(tmp_path, "affine.cpp", f'#include "twice.h"\n{FORWARD}'))
    assert compile_solution(source).diagnostics[0].place == "twice.h:2"


def test_lint_takes_a_cuda_file(tmp_path):
    kernel = "__global__ void idle() {}\n"
    report = lint(read_source(write(tmp_path, "kernel.cu", FORWARD + kernel)))
    assert [(w.place, w.message) for w in report.warnings] == [
        ("kernel.cu:5", "The kernel idle is never launched")
    ]
    report = lint(read_source(write(tmp_path, "kernel.cu", kernel)))
    assert "no host function forward" in report.diagnostics[0].message


def test_compile_says_when_it_built_nothing():
    report = compile_solution(Source("import triton\nclass ModelNew: pass"), run=False)
    assert "Nothing was built" in report.message
    assert "TRITON_INTERPRET=1" in report.message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"cells": [], "nbformat": 4}', "Jupyter notebook"),
        ("%%writefile kernel.py\nimport torch", "%%writefile works only in a notebook"),
        ("import torch\n!pip install ninja", "!pip works only in a notebook"),
    ],
)
def test_a_notebook_is_refused_with_its_cause(text, words):
    assert words in lint(Source.from_text(text)).diagnostics[0].message


@pytest.mark.parametrize(
    ("text", "override", "value"),
    [
        ("rows = 4\nsize = 2 * rows", "rows=16", 32),
        ("rows, columns = 4, 8\nsize = rows * columns", "rows = 2**3", 64),
        ("size = (\n  4, 8\n)", "size=1,2", (1, 2)),
        ("size = 'small'", "size=large", "large"),
    ],
)
def test_set_changes_all_that_follows_from_a_constant(text, override, value):
    options, names = Options(overrides=[override]), {}
    changed = options.applied_to(Source(text))
    exec(changed.text, names)
    assert names["size"] == value
    assert len(changed.lines) == len(text.split("\n"))
    assert options.applied_to(changed) == changed


def test_set_refuses_what_the_problem_does_not_have():
    result = CliRunner().invoke(app, ["check", "logsumexp", "--set", "size=3"])
    assert result.exit_code == 2
    assert "no constant size; it has shape" in result.output
    with pytest.raises(UsageError, match="NAME=VALUE"):
        Options(overrides=["shape"])


@slow
def test_set_reaches_the_inputs(judge):
    verdict = judge.check("logsumexp", None, Options(device="cpu", overrides=["shape=(3, 5)"]))
    assert (verdict.status, verdict.input_bytes) == ("pass", 60)


@slow
def test_a_models_profile_goes_by_module_and_line(judge, files, device):
    # The second line has so much work that a busy machine can't make it seem negligible.
    forward = "y = self.fc(x)\nreturn (y[:, None] * y).softmax(1)"
    problem = files.problem(forward, "torch.randn(512, 48)", init="self.fc = nn.Linear(48, 32)")
    report = profile_model(judge, problem, Options(device=device))
    parts = {part.text: part for part in report.parts}
    assert parts.keys() == set(forward.split("\n"))
    assert parts["y = self.fc(x)"].module == "fc (Linear)"
    assert (512, 48) in parts["y = self.fc(x)"].shapes
    assert sum(part.share for part in report.parts) == pytest.approx(1)
    assert report.best.operators == ("mul", "_softmax")
    assert "Most worth a kernel: line" in report.summary()
    assert json.loads(json.dumps(report.to_json()))["format"] == 1
    assert profile_model(judge, files.problem("x.mull(2)"), CPU).status == "bad_problem"


def test_a_value_that_a_kernel_would_keep_does_not_count_towards_its_limit():
    def operator(name, reads, writes, arithmetic_us=0.0):
        values = {"reads": dict.fromkeys(reads, 10), "writes": {writes: 10}}
        place = {"module": "", "line": 1, "shapes": ()}
        return Operator(name=name, **place, **values, arithmetic_us=arithmetic_us, time_us=50)

    operators = [operator("exp", [0], 1), operator("neg", [1], 2), operator("abs", [2], 3)]
    best = summarize([*operators, operator("mm", [1, 3], 4, 1.0)], 1.0, Source("x"), "GPU").best
    assert (best.operators, best.time_us, best.limit_us) == (("exp", "neg", "abs"), 150, 30)


class ScriptedJudge:
    def __init__(self, **times):
        self.times, self.order = {name: iter(each) for name, each in times.items()}, []

    def evaluate(self, _problem, solution, _options):
        self.order.append(solution.text)
        if (us := next(self.times[solution.text])) is None:
            return Verdict(status=Status.WRONG, message="Wrong.")
        timing = {"solution": Measurement(us, 0, us, 0, 1, 0, (), 0)}
        return Verdict(
            status=Status.PASS, message="", time_us=us, speedup=1 / us, measurements=timing
        )


def test_several_solutions_are_timed_in_turns_and_told_apart_from_noise(tmp_path):
    judge = ScriptedJudge(
        a=[100, 108, 95, 104, 99], b=[104, 97, 109, 101, 103], c=[200] * 5, d=[None]
    )
    solutions = [Source(name, tmp_path / name) for name in "abcd"]
    comparison = compare(judge, "logsumexp", solutions)
    assert "".join(judge.order) == "abcd" + "cbaabc" * 2
    assert [d.exceeds_noise for d in comparison.differences] == [False, True, True]
    assert comparison.status == "wrong"
    assert "3 of 4 solutions pass. Noise hides" in comparison.summary()


@slow
def test_eval_takes_several_solutions(files):
    programs = files.problem("x + 1"), files.solution("x + 1"), files.solution("x - 1")
    result = CliRunner().invoke(app, ["eval", *map(str, programs), "--device", "cpu", "--json"])
    assert result.exit_code == 1
    assert [each["status"] for each in json.loads(result.stdout)["solutions"]] == ["pass", "wrong"]


def test_lint_names_every_reason_for_a_slow_build(tmp_path):
    slow_code = "#include <torch/script.h>\n#include <ATen/Parallel.h>\nusing torch::nn::Linear;\n"
    report = lint(read_source(write(tmp_path, "kernel.cpp", FORWARD + slow_code)))
    assert [(w.line, w.message.rpartition(": ")[2]) for w in report.warnings] == [
        (5, "it includes <torch/script.h>"),
        (6, "it includes <ATen/Parallel.h>"),
        (7, "it uses torch::nn"),
    ]
