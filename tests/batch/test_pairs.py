import os

import pytest

from warpsmith.batch import Selection
from warpsmith.batch.pairs import find_pairs
from warpsmith.common.stored_source import StoredSource
from warpsmith.judge import UsageError


def found(work, folder=None, **selection):
    pairing = find_pairs(folder or work.problems, work.solutions, Selection(**selection))
    return [(p.level, p.problem_id, p.sample_id, p.solution is not None) for p in pairing.pairs]


@pytest.fixture
def levels(work):
    for level, number in [(1, 2), (1, 10), (2, 2)]:
        work.problem(number, level=level)
    for level, number, sample in [(1, 2, 0), (1, 2, 10), (1, 2, 2), (2, 2, 0)]:
        work.solution(number, sample, level=level)
    return work


def test_kernelbench_layout_pairs_in_numeric_order(levels):
    samples = [(1, 2, sample, True) for sample in (0, 2, 10)]
    assert found(levels) == [*samples, (1, 10, 0, False), (2, 2, 0, True)]


def test_a_checkout_and_one_level_folder_serve_too(levels):
    assert found(levels, levels.problems / "level2") == [(2, 2, 0, True)]
    everything = found(levels)
    levels.problems.rename(levels.root / "KernelBench")
    assert found(levels, levels.root) == everything


def test_numbered_problems_take_the_level_of_their_solutions(work):
    work.problem(7).rename(work.problems / "7_Name.py")
    work.solution(7, level=3)
    assert found(work) == [(3, 7, 0, True)]


@pytest.mark.parametrize("terms", [["10"], ["3-11"], ["10_Name10"], ["10_Name10.py"]])
def test_problems_are_selected_by_number_range_or_name(levels, terms):
    assert found(levels, problems=terms) == [(1, 10, 0, False)]


def test_what_is_not_selected_is_not_unpaired(levels):
    pairing = find_pairs(levels.problems, levels.solutions, Selection(levels=[2]))
    assert (len(pairing.pairs), pairing.unpaired) == (1, ())


def test_expected_samples_are_missing_where_absent(levels):
    pairs = found(levels, levels=[1], problems=["2"], samples=3)
    assert pairs == [(1, 2, 0, True), (1, 2, 1, False), (1, 2, 2, True)]


@pytest.mark.parametrize(
    "selection, cause",
    [
        ({"levels": [4]}, "use 1 or 2"),
        ({"problems": ["99"]}, "'99'"),
        ({"samples": 0}, "1 or more"),
    ],
)
def test_an_empty_selection_is_refused(levels, selection, cause):
    with pytest.raises(UsageError, match=cause):
        found(levels, **selection)


def test_plain_folders_pair_by_name_and_helpers_are_neither_problems_nor_strays(work):
    for name, text in {"a.py": "import shapes", "b.py": "", "shapes.py": "", "x.md": ""}.items():
        (work.problems / name).write_text(text)
    for name, text in {"a.py": "from util import f", "util.py": "", "stray.py": ""}.items():
        (work.solutions / name).write_text(text)
    pairing = find_pairs(work.problems, work.solutions, Selection())
    names = [(pair.problem.name, pair.solution and pair.solution.name) for pair in pairing.pairs]
    assert names == [("a.py", "a.py"), ("b.py", None)]
    assert pairing.unpaired == ("stray.py",)


def test_a_plain_problem_may_have_samples(work):
    (work.problems / "a.py").touch()
    for name in ("a.py", "a_sample_2.py", "b_sample_1.py"):
        (work.solutions / name).touch()
    assert found(work) == [(None, None, 0, True), (None, None, 2, True)]


def test_a_second_file_for_one_sample_is_named(work):
    work.problem(1)
    work.solution(1, "00"), work.solution(1, 0), work.solution(5)
    pairing = find_pairs(work.problems, work.solutions, Selection())
    assert (len(pairing.pairs), len(pairing.unpaired)) == (1, 2)


def test_no_bad_file_stops_a_run(work, scripted):
    work.problem(1)
    paths = [work.solution(1, sample) for sample in range(5)]
    for path in paths[:4]:
        path.unlink()
    paths[0].mkdir()
    os.mkfifo(paths[1])
    paths[2].symlink_to("nowhere")
    paths[3].write_text("#" * 3_000_000)
    work.problem(2).write_text("#" * 3_000_000)
    work.solution(2)
    (work.solutions / os.fsdecode(b"\xff\x1b[2J.py")).write_bytes(b"\0\xff")
    assert work.run().scores.counts == {"pass": 1, "compile_error": 4, "bad_problem": 1}


def test_neighbours_travel_with_a_program_and_count_as_its_content(tmp_path):
    files = {"main.py": "import a", "a.py": "import pack.b\nopen('k.cu')", "pack/b.py": "import a"}
    (tmp_path / "pack").mkdir()
    for name, text in {**files, "k.cu": "", "other.py": ""}.items():
        (tmp_path / name).write_text(text)
    program = StoredSource.read(tmp_path / "main.py", "main.py")
    copy = program.copied_to(tmp_path / "copy").path.parent
    assert {str(path.relative_to(copy)) for path in copy.rglob("*.*")} == {*files, "k.cu"}
    (tmp_path / "k.cu").write_text("// changed")
    assert StoredSource.read(tmp_path / "main.py", "main.py").digest != program.digest


def test_a_script_beside_the_levels_is_no_unsolved_problem(work, scripted):
    problem = work.problem(1)
    work.solution(1)
    (work.problems / "download.py").write_text("print('a script')\n")
    (work.problems / "extra.py").write_text(problem.read_text())
    assert [record.problem for record in work.run().records] == ["extra.py", "level1/1_Name1.py"]
