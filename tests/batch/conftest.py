import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import Future
from pathlib import Path

import psutil
import pytest

import warpsmith
from warpsmith import executors
from warpsmith.batch import run, run_batch
from warpsmith.common.kernelbench_names import parse_numbered_solution
from warpsmith.executors.devices import Device
from warpsmith.executors.executor import Outcome
from warpsmith.executors.schedule import Built, Seat
from warpsmith.judge import Measurement, Options, Status, Verdict

PROBLEM = """import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return {}
def get_inputs():
    return [torch.rand(16, 32)]
def get_init_inputs():
    return []
"""
SOLUTION = """import os, time, torch
{}
class ModelNew(torch.nn.Module):
    def forward(self, x):
        return {}
"""


class Workspace:
    """Folders in KernelBench's layout."""

    def __init__(self, root):
        self.root = root
        self.problems, self.solutions, self.out = (root / name for name in ("p", "s", "out"))
        self.problems.mkdir()
        self.solutions.mkdir()

    def problem(self, number, forward="x", level=1):
        path = self.problems / f"level{level}" / f"{number}_Name{number}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(PROBLEM.format(forward))
        return path

    def solution(self, number, sample=0, forward="x", top="", level=1):
        path = self.solutions / f"level_{level}_problem_{number}_sample_{sample}_kernel.py"
        path.write_text(SOLUTION.format(top, forward))
        return path

    def mixed(self, top=""):
        """A run with many kinds of verdict, and the statuses that it must end with."""
        for number, forward in enumerate(["x.abs() + 1", "x * 2", "x"], 1):
            self.problem(number, forward)
        (self.solutions / "helper.py").write_text("ONE = 1\n")
        self.solution(1, 0, "1 + x.abs()")
        self.solution(1, 1, "x + 1")
        self.solution(1, 2, "x.abs() + helper.ONE", f"import helper\n{top}")
        self.solution(2, 0, "x * 3", top)
        self.solution(2, 1, "x +")
        self.solution(2, 2, "os.abort()")
        statuses = ["pass", "fragile", "pass", "wrong", "compile_error", "runtime_error", "missing"]
        return list(zip([1, 1, 1, 2, 2, 2, 3], [0, 1, 2, 0, 1, 2, 0], statuses, strict=True))

    def run(self, selection=run.EVERYTHING, **options):
        return run_batch(self.problems, self.solutions, self.out, Options(**options), selection)

    def arguments(self, *more):
        return ["batch", str(self.problems), str(self.solutions), "--out", str(self.out), *more]

    def lines(self, name="results.jsonl"):
        path = self.out / name
        return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []

    def statuses(self):
        return sorted((r["problem_id"], r["sample_id"], r["status"]) for r in self.lines())


@pytest.fixture
def work(tmp_path):
    return Workspace(tmp_path)


class ScriptedWorkers:
    """Gives the verdict that a solution's comment asks for, such as `# wrong` or `# pass 2.5`."""

    def __init__(self):
        self.judged = []
        self.use_devices("GPU")

    def use_devices(self, *names, jobs=2):
        devices = [
            Device(f"cuda:{index}", name, "host", f"{name}{index}", None, {"torch": "2"})
            for index, name in enumerate(names)
        ]
        self.current = [Seat(device, jobs) for device in devices]

    def seats(self):
        return self.current

    def builders(self):
        return 100

    def build(self, task):
        return self.settled(Built(Verdict(status=Status.PASS, message="")))

    def judge(self, task, seat):
        _, number, sample = parse_numbered_solution(task.solution.name) or (None,) * 3
        self.judged.append((number, sample, seat.device.torch_name))
        wish = re.search(r"# (\w+) ?([\d.]*)", task.job.solution.text) or ["", "pass", ""]
        status = Status(wish[1])
        verdict = Verdict(status=status, message="", built=status is not Status.COMPILE_ERROR)
        verdict = dataclasses.replace(verdict, degenerate="degenerate" in task.job.solution.text)
        if verdict.passed:
            speedup = float(wish[2] or 1)
            timing = Measurement(100 / speedup, 0, 200, 0, 50, 0, (), 0)
            times = {"time_us": timing.time_us, "reference_time_us": 100, "speedup": speedup}
            verdict = dataclasses.replace(verdict, **times, measurements={"solution": timing})
        return self.settled(Outcome(verdict, {}))

    def settled(self, result):
        future = Future()
        (future.set_exception if isinstance(result, Exception) else future.set_result)(result)
        return future


@pytest.fixture
def scripted(monkeypatch):
    workers = ScriptedWorkers()
    monkeypatch.setattr(executors, "start", lambda *_: contextlib.nullcontext(workers))
    return workers


@pytest.fixture
def python():
    """Starts Python processes, and kills what is left of them afterwards."""
    started = []

    def start(*arguments, env=None, **options):
        paths = [str(Path(warpsmith.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **(env or {})}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        started.append(subprocess.Popen([sys.executable, *arguments], env=env, **options))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.Error):
                    member.kill()
        process.wait()
        for stream in filter(None, (process.stdin, process.stdout, process.stderr)):
            stream.close()


@pytest.fixture
def wait_for():
    def wait(condition, process=None, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            assert process is None or process.poll() is None, process.communicate()
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.05)

    return wait
