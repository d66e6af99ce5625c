import itertools
import json
import statistics

import pytest
from typer.testing import CliRunner

from warpsmith.batch.scores import pass_at
from warpsmith.cli import app

SAMPLES = {
    1: ["pass 4", "wrong"],
    2: ["compile_error", "pass 2"],
    3: ["pass 1", "fragile"],
    4: [],
}


@pytest.fixture
def work(work, scripted):
    for number, wishes in SAMPLES.items():
        work.problem(number)
        for sample, wish in enumerate(wishes):
            work.solution(number, sample, top=f"# {wish}")
    return work


def read(work, name):
    return json.loads((work.out / name).read_text())


def test_scores(work):
    scores = work.run().scores
    assert scores.counts == {"pass": 3, "fragile": 1, "wrong": 1, "compile_error": 1, "missing": 1}
    assert (scores.built, scores.correct) == pytest.approx((5 / 7, 3 / 7))
    assert scores.fast_p == {"0": 0.5, "0.5": 0.5, "0.8": 0.5, "1": 0.25, "1.5": 0.25, "2": 0.25}
    assert list(scores.fast_p_best.values()) == [0.75, 0.75, 0.75, 0.5, 0.5, 0.25]
    assert scores.geomean_speedup == pytest.approx(2)
    assert scores.pass_at_k == {"1": 0.375, "2": 0.75}


@pytest.mark.parametrize("right", range(7))
def test_pass_at_k_is_the_share_of_draws_with_a_right_sample(right):
    passed = [True] * right + [False] * (6 - right)
    for k in range(1, 7):
        draws = itertools.combinations(passed, k)
        assert pass_at(k, passed) == pytest.approx(statistics.fmean(map(any, draws)))
    assert pass_at(10, passed) == bool(right)


def test_kernelbench_gets_every_problem_in_its_own_units(work):
    work.run()
    results, baselines = read(work, "eval_results.json"), read(work, "baseline_time.json")
    firsts = [samples[0] for samples in results.values()]
    assert list(results) == ["1", "2", "3", "4"]
    assert [(e["sample_id"], e["compiled"], e["correctness"], e["runtime"]) for e in firsts] == [
        (0, True, True, 0.025),
        (0, False, False, -1),
        (0, True, True, 0.1),
        (0, False, False, -1),
    ]
    means = {name: entry["mean"] for name, entry in baselines["level1"].items()}
    assert means == {"1_Name1.py": 0.1, "2_Name2.py": 0.1, "3_Name3.py": 0.1, "4_Name4.py": -1}


def test_levels_that_share_numbers_stay_apart(work):
    work.problem(1, level=2)
    work.solution(1, level=2, top="# wrong")
    assert [scores.solutions for scores in work.run().levels.values()] == [7, 1]
    assert read(work, "level1/eval_results.json") == read(work, "eval_results.json")
    assert [e["correctness"] for e in read(work, "level2/eval_results.json")["1"]] == [False]


def test_problems_without_numbers_are_given_some(work):
    for path in [*work.problems.glob("level1/*")]:
        path.rename(work.problems / (path.name if "3" in path.name else path.name[2:]))
    work.run()
    assert sorted(read(work, "eval_results.json")) == ["3", "4", "5", "6"]


def test_the_command_prints_one_json_object_or_a_table(work):
    (work.solutions / "[bold]\x1b[2J.py").touch()
    result = CliRunner().invoke(
        app, work.arguments("--json", "--level", "1", "--problems", "1-2,4")
    )
    assert result.exit_code == 0
    assert json.loads(result.stdout) == read(work, "summary.json")
    assert json.loads(result.stdout)["counts"]["pass"] == 2
    assert r"[bold]\x1b[2J.py pairs with no problem" in result.stderr
    assert "5/5" in result.stderr and "2 pass, 1 wrong" in result.stderr
    text = CliRunner().invoke(app, work.arguments()).stdout
    assert ["fast_1.5", "25.0%"] in map(str.split, text.splitlines())
    assert "\x1b" not in text


def test_the_command_fails_if_the_machine_could_not_judge(work):
    work.solution(4, top="# unavailable")
    result = CliRunner().invoke(app, work.arguments())
    assert result.exit_code == 2 and "tries them again" in result.stdout


@pytest.mark.parametrize(
    "more, cause",
    [
        (["--level", "one"], "not a level"),
        (["--jobs", "0"], "1 or more"),
        (["--device", "tpu"], "not a device"),
        (["--out", __file__], "can't write"),
    ],
)
def test_bad_usage_gets_one_line(work, more, cause):
    result = CliRunner().invoke(app, work.arguments(*more))
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr and result.stderr.count("\n") == 1


def test_a_degenerate_problem_is_left_out_of_the_mean(work):
    work.problem(5)
    work.solution(5, 0, top="# pass 2000 degenerate")
    scores = work.run().scores
    assert scores.counts["pass"] == 4
    assert scores.geomean_speedup == pytest.approx(2)
