"""What the machine lacks is not held against a solution, and what it offers reaches one."""

from pathlib import Path

import pytest

from warpsmith.common.source import Source
from warpsmith.judge import Judge, Options
from warpsmith.judge.model import exceptions
from warpsmith.judge.process import memory
from warpsmith.judge.verdict import Status


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ModuleNotFoundError("No module named 'helion'", name="helion"), "unavailable"),
        (ModuleNotFoundError("No module named 'cutlass'", name="cutlass"), "unavailable"),
        (ModuleNotFoundError("No module named 'triton.ops'", name="triton.ops"), "compile_error"),
        (RuntimeError("Ninja is required to load C++ extensions"), "unavailable"),
        (
            RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable"),
            "unavailable",
        ),
        (RuntimeError("The NVIDIA driver on your system is too old"), "unavailable"),
    ],
)
def test_whose_fault_an_error_is(error, status):
    assert exceptions.explain(error, Source(""), Status.COMPILE_ERROR, True).status == status


def test_memory_is_limited_by_the_cgroup_or_one_above_it(tmp_path, monkeypatch):
    (tmp_path / "jobs/ours").mkdir(parents=True)
    for name, text in {
        "membership": "0::/jobs/ours\n",
        "jobs/ours/memory.max": "max\n",
        "jobs/memory.max": "1000\n",
        "jobs/memory.current": "700\n",
        "jobs/memory.stat": "anon 500\ninactive_file 200\n",
    }.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_HIERARCHY", tmp_path)
    assert (memory.total_memory(), memory.available_memory()) == (1000, 500)


@pytest.mark.slow
def test_which_variables_reach_the_problem_and_the_solution(files, monkeypatch):
    names = ["HF_HOME", "THUNDERKITTENS_ROOT", "MY_DATA", "HF_TOKEN", "OTHER"]
    for name in names:
        monkeypatch.setenv(name, "/set")
    top = f"assert [name for name in {names} if name in os.environ] == {names[:3]}"
    pair = files.problem("x + 1", top=top), files.solution("x + 1", top=top)
    with Judge() as judge:
        verdict = judge.check(*pair, Options(device="cpu", env=["MY_DATA"]))
    assert verdict.passed, verdict.message


@pytest.mark.slow
def test_a_spawn_pool_works_and_leaves_no_shared_memory(judge, files):
    init = """
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            self.step = pool.apply(double, (3,))
        self.kept = shared_memory.SharedMemory(create=True, size=64)
        print(self.kept.name)
    """
    top = """
        import multiprocessing
        from multiprocessing import shared_memory
        def double(n):
            return 2 * n
    """
    solution = files.solution("x + self.step", init=init, top=top)
    verdict = judge.check(files.problem("x + 6"), solution, Options(device="cpu"))
    assert verdict.passed, verdict.message
    assert not Path("/dev/shm", verdict.output.split()[0]).exists()
