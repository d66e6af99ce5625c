"""A checkout of a KernelBench fork, whose problems need its helpers and lie in variants."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from warpsmith.agent.folder import find_problems
from warpsmith.agent.standalone import save_standalone
from warpsmith.batch import Selection
from warpsmith.batch.pairs import find_pairs
from warpsmith.cli import app
from warpsmith.common.source import Source, read_source
from warpsmith.common.stored_source import StoredSource
from warpsmith.judge import Judge, Options, UsageError

PROBLEM = """import torch
from kernelbench.devices import default_device

class Model(torch.nn.Module):
    def forward(self, x):
        return x.view(-1, 4).sum(1)

def get_inputs():
    return [torch.randn(popcorn_pri.trial_dim(16), device=default_device())]

def get_init_inputs():
    return []
"""
FILES = {
    "src/kernelbench/__init__.py": "import a_library_that_is_absent",
    "src/kernelbench/evaluate.py": "import another_one",
    "src/kernelbench/devices.py": "def default_device(): return 'cpu'",
    "src/kernelbench/scaling.py": "FACTOR = 4",
    "src/kernelbench/popcorn_random_inputs.py": (
        "from .scaling import FACTOR\ndef trial_dim(size): return FACTOR * size"
    ),
    "KernelBench/level1/original/1_Sum.py": PROBLEM,
    "KernelBench/level1/popcorn/1_Sum.py": PROBLEM,
    "KernelBench/level1/popcorn/26_Sum.py": PROBLEM,
    "KernelBench/level1/popcorn/_sources/3_Old.py": PROBLEM,
    "KernelBench/level2/popcorn/26_Sum.py": PROBLEM,
    "KernelBench/stress/level1/popcorn/1_Sum.py": PROBLEM,
    "runs/level_1_problem_26_kernel.py": "ModelNew = Model",
}
SAME, CPU = Source("ModelNew = Model"), Options(device="cpu")


@pytest.fixture
def fork(tmp_path):
    for name, text in FILES.items():
        (tmp_path / "fork" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fork" / name).write_text(text)
    return tmp_path / "fork"


@pytest.fixture
def problem(fork):
    return fork / "KernelBench/level1/popcorn/26_Sum.py"


@pytest.fixture(scope="module")
def judge():
    with Judge() as shared:
        yield shared


def listed(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--list", "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.slow
def test_a_problem_gets_its_helpers_in_the_checkout_and_in_a_copy(judge, problem, tmp_path):
    stored = StoredSource.read(problem, problem.name)
    modules = ("devices", "popcorn_random_inputs", "scaling")
    assert sorted(stored.neighbours) == [f"kernelbench/{name}.py" for name in modules]
    for source in (stored.source, stored.copied_to(tmp_path / "node")):
        verdict = judge.check(source, SAME, CPU)
        assert verdict.passed, verdict.message


@pytest.mark.slow
def test_a_reference_that_fails_on_its_own_shapes_names_them(judge, fork, problem):
    (fork / "src/kernelbench/popcorn_random_inputs.py").write_text("def trial_dim(_): return 17")
    verdict = judge.check(problem, SAME, CPU)
    assert verdict.status == "bad_problem"
    assert "shapes (17,)" in verdict.message


def test_a_changed_helper_is_a_changed_problem(fork, problem):
    def digests():
        return StoredSource.read(problem, "").digest, find_problems([problem])[0].helpers_digest

    before = digests()
    (fork / "src/kernelbench/evaluate.py").write_text("unused = True")
    assert digests() == before
    (fork / "src/kernelbench/scaling.py").write_text("FACTOR = 8")
    assert not set(digests()) & set(before)


@pytest.mark.slow
def test_a_saved_solution_takes_the_helpers_along(problem, tmp_path):
    code = "class ModelNew(Model): pass\nprint(ModelNew()(*get_inputs()).shape)"
    save_standalone(path := tmp_path / "out/solution.py", code, read_source(problem))
    assert b"[16]" in subprocess.check_output([sys.executable, path])


def test_several_variants_need_a_choice(fork):
    with pytest.raises(UsageError, match="give --variant original or popcorn"):
        find_pairs(fork, fork / "runs", Selection())
    with pytest.raises(UsageError, match="no variant 'pop': use original or popcorn"):
        find_pairs(fork, fork / "runs", Selection(variant="pop"))
    assert len(find_pairs(fork, fork / "runs", Selection(levels=[2])).pairs) == 1


def test_a_listing_refuses_an_unknown_constant(fork):
    for command in (["batch", fork, fork / "runs"], ["solve", fork]):
        flags = ["--variant", "popcorn", "--set", "absent=1", "--list"]
        result = CliRunner().invoke(app, [*map(str, command), *flags])
        assert result.exit_code == 2
        assert "no constant absent" in result.output


def test_batch_and_solve_select_alike(fork):
    flags = ("--variant", "popcorn", "--level", "1", "--problems", "2-99")
    pair = {"problem": "level1/popcorn/26_Sum.py", "solution": "level_1_problem_26_kernel.py"}
    assert listed("batch", fork, fork / "runs", *flags)["pairs"] == [pair]
    assert listed("solve", fork, *flags)["problems"] == [
        str(fork / "KernelBench" / pair["problem"])
    ]
    assert len(listed("solve", fork, "--variant", "popcorn")["problems"]) == 3


def test_a_level_comes_from_the_problems_path(fork):
    pairing = find_pairs(fork / "KernelBench/level2/popcorn", fork / "runs", Selection())
    assert [(pair.level, pair.solution) for pair in pairing.pairs] == [(2, None)]
    assert pairing.unpaired == ("level_1_problem_26_kernel.py",)


def test_a_cuda_file_answers_a_problem_that_no_python_file_does(fork):
    for number in (1, 26):
        (fork / f"runs/level_1_problem_{number}_kernel.cu").write_text("")
    pairs = find_pairs(fork, fork / "runs", Selection([1], variant="popcorn")).pairs
    assert [pair.solution.name.rpartition(".")[2] for pair in pairs] == ["cu", "py"]


def test_samples_share_one_copy_of_a_neighbour(fork):
    (fork / "runs/table.bin").write_bytes(bytes(999))
    for sample in range(3):
        (fork / f"runs/level_2_problem_26_sample_{sample}_kernel.py").write_text("'table.bin'")
    pairs = find_pairs(fork, fork / "runs", Selection([2])).pairs
    assert len(pairs) == 3
    assert len({id(pair.solution.neighbours["table.bin"].data) for pair in pairs}) == 1
