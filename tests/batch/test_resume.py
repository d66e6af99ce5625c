import hashlib
import json
import os
import re
import resource
import signal

import psutil
import pytest
from typer.testing import CliRunner

from warpsmith.batch import FolderError, Selection, records
from warpsmith.batch.folder import Folder
from warpsmith.cli import app

pytestmark = pytest.mark.slow


@pytest.fixture
def done(work, scripted):
    work.problem(1), work.problem(2)
    work.solution(1, 0, top="# pass 2"), work.solution(1, 1, top="# wrong"), work.solution(2)
    work.run()
    scripted.judged.clear()
    return work


def test_a_line_names_its_files_its_gpu_and_its_versions(done):
    for line in done.lines():
        for role, folder in (("problem", done.problems), ("solution", done.solutions)):
            data = (folder / line[role]).read_bytes()
            assert line[f"{role}_sha256"] == hashlib.sha256(data).hexdigest()
        assert (line["format"], line["device_name"], line["versions"]) == (
            1,
            "GPU",
            {"torch": "2"},
        )


def test_a_finished_run_is_not_repeated(done, scripted):
    before = done.lines()
    assert done.run().scores.counts == {"pass": 2, "wrong": 1}
    assert (scripted.judged, done.lines()) == ([], before)


def test_only_changed_files_are_judged_again(done, scripted):
    done.solution(1, 1, top="# pass 3")
    assert done.run().scores.counts == {"pass": 3}
    done.problem(2, "x + 0")
    done.run()
    assert [job[:2] for job in scripted.judged] == [(1, 1), (2, 0)]


@pytest.mark.parametrize(
    "change", [{"protocol": "kernelbench"}, {"precision": "bf16"}, {"seed": 3}]
)
def test_other_settings_are_another_run_and_the_first_is_not_lost(done, change):
    first = done.lines()
    other = done.run(**change)
    assert (other.judged, other.scores.solutions) == (3, 3)
    assert done.run().judged == 0
    assert sorted(done.lines()[-3:], key=str) == sorted(first, key=str)


def test_another_judge_or_gpu_counts_as_changed(done, scripted, monkeypatch):
    monkeypatch.setattr(records, "JUDGE_VERSION", records.JUDGE_VERSION + 1)
    assert done.run().judged == 3
    scripted.use_devices("Other")
    assert done.run().judged == 3
    assert done.run().judged == 0


def test_a_longer_timeout_repeats_only_what_timed_out(done):
    done.solution(2, top="# timeout")
    done.run()
    assert done.run().judged == 0
    assert done.run(timeout=500).judged == 1


def test_what_the_machine_could_not_judge_is_tried_again(done):
    done.solution(2, top="# unavailable")
    assert [done.run().judged, done.run().judged] == [1, 1]


def test_a_failure_that_a_full_disk_caused_is_tried_again(done):
    path = done.out / "results.jsonl"
    full = {"status": "runtime_error", "message": "OSError: [Errno 28] No space left on device"}
    first, *rest = done.lines()
    path.write_text("".join(f"{json.dumps(line)}\n" for line in [first | full, *rest]))
    assert done.run().judged == 1


def test_a_narrower_selection_scores_only_itself(done):
    summary = done.run(Selection(problems=["2"]))
    assert (summary.judged, summary.scores.counts) == (0, {"pass": 1})
    assert done.run().judged == 0


@pytest.mark.parametrize("cut, repeated", [(1, 0), (2, 1), (300, 1)])
def test_a_torn_last_line_costs_that_verdict_at_most(done, cut, repeated):
    keys, path = [line["key"] for line in done.lines()], done.out / "results.jsonl"
    path.write_bytes(path.read_bytes()[:-cut])
    assert done.run().judged == repeated
    assert [record.key for record in Folder(done.out).records()] == keys


def test_damaged_lines_are_named_and_their_work_is_done_again(done):
    path = done.out / "results.jsonl"
    first, *kept = done.lines()
    edited = [first | {"speedup": "fast"}, first | {"sample_id": None}, [], {"format": 1}, *kept]
    path.write_bytes(b"\0\xff\n" + "".join(f"{json.dumps(line)}\n" for line in edited).encode())
    (done.out / "batch.json").write_text("{")
    for command in (["report", str(done.out)], done.arguments("--json")):
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert re.findall(r"line (\d) of \S+results.jsonl", result.stderr) == list("12345")
        assert "speedup can't be 'fast'" in result.stderr
    assert json.loads(result.stdout)["judged"] == 1


def test_a_newer_format_is_left_alone(done):
    (done.out / "results.jsonl").write_text('{"format": 2}\n')
    with pytest.raises(FolderError, match="newer"):
        done.run()
    assert done.lines() == [{"format": 2}]


def test_a_full_disk_stops_the_run_and_loses_nothing(work, scripted):
    work.problem(1)
    for sample in range(8):
        work.solution(1, sample)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        with pytest.raises(FolderError, match="same command"):
            work.run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    written = len(work.lines())
    assert written and not (work.out / "results.jsonl").read_text().endswith("\n")
    assert work.run().judged == 8 - written
    assert work.statuses() == [(1, sample, "pass") for sample in range(8)]


def test_the_folder_of_a_solve_run_is_left_alone(work, scripted):
    work.problem(1), work.solution(1)
    (work.out / "episodes").mkdir(parents=True)
    (work.out / "run.json").write_text('{"format": 1, "kind": "solve"}')
    with pytest.raises(FolderError, match="run of solve"):
        work.run()
    assert sorted(path.name for path in work.out.iterdir()) == ["episodes", "run.json"]


def test_a_folder_takes_one_run_at_a_time(done):
    with Folder(done.out).claimed(), pytest.raises(FolderError, match="another run"):
        done.run()
    assert done.run().judged == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_a_killed_batch_ends_as_an_undisturbed_one(work, python, wait_for, how, device):
    gate, stuck = work.root / "gate", work.root / "stuck"
    wait = f"""
with open({str(stuck)!r}, "w") as file: file.write(str(os.getpid()))
while not os.path.exists({str(gate)!r}): time.sleep(0.05)"""
    expected = work.mixed(wait)
    command = ["-m", "warpsmith", *work.arguments("--device", device, "--jobs", "1", "--json")]
    command += ["--builders", "1"]

    first = python(*command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_for(lambda: stuck.exists() and stuck.read_text(), first)
    worker = psutil.Process(int(stuck.read_text()))
    os.kill(first.pid, how)
    assert "Traceback" not in first.communicate(timeout=60)[1]
    assert first.returncode == (130 if how == signal.SIGINT else -how)
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    before = work.lines()
    assert "pass" in [line["status"] for line in before] and len(before) < len(expected)

    gate.touch()
    summary = json.loads(python(*command).communicate(timeout=600)[0])
    assert work.statuses() == expected
    assert work.lines()[: len(before)] == before
    assert (summary["kept"], summary["counts"]["pass"]) == (len(before), 2)
    # One passed before the kill and one after it, and both are set against one timing.
    assert len({line["reference_time_us"] for line in work.lines() if "speedup" in line}) == 1
    assert len(work.lines("baselines.jsonl")) == 1
