import itertools
import textwrap
import time

import psutil
import pytest

from warpsmith.judge import Judge, Options

HEADER = "import os, sys, time\nimport torch\nfrom torch import nn\n"


@pytest.fixture(scope="session")
def judge():
    with Judge() as shared:
        yield shared


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def _method(signature, body):
    body = textwrap.dedent(body).strip()
    if "\n" not in body and not body.startswith(("raise", "return", "self.", "pass")):
        body = f"return {body}"
    return f"    def {signature}:\n{textwrap.indent(body, ' ' * 8)}\n"


def _model(name, forward, arguments, init, top):
    init = _method("__init__(self)", f"super().__init__()\n{textwrap.dedent(init)}\npass")
    forward = _method(f"forward(self, {arguments})", forward)
    return f"{HEADER}{textwrap.dedent(top)}\nclass {name}(nn.Module):\n{init}{forward}"


class Files:
    """Writes problems and solutions from the bodies of their `forward`."""

    def __init__(self, folder):
        self.folder = folder
        self._numbers = itertools.count()

    def write(self, text):
        path = self.folder / f"program_{next(self._numbers)}.py"
        path.write_text(text)
        return path

    def problem(self, forward, inputs="torch.randn(32, 48)", arguments="x", init="", top=""):
        makers = (
            f"def get_inputs():\n    return [{inputs}]\ndef get_init_inputs():\n    return []\n"
        )
        return self.write(_model("Model", forward, arguments, init, top) + makers)

    def solution(self, forward, arguments="x", init="", top=""):
        return self.write(_model("ModelNew", forward, arguments, init, top))


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.fixture
def check(judge, files):
    """Checks a solution's `forward` against a problem's, with a fixed seed."""

    def run(reference, solution, inputs="torch.randn(32, 48)", arguments="x", **options):
        problem = files.problem(reference, inputs, arguments)
        options = Options(**{"device": "cpu", "seed": 1, **options})
        return judge.check(problem, files.solution(solution, arguments), options)

    return run


@pytest.fixture
def judged(judge, files, device):
    """Takes each model as the bodies of its `__init__` and its `forward`."""

    def run(
        reference,
        solution,
        inputs="torch.randn(16, 32)",
        arguments="x",
        top="",
        timed=False,
        **options,
    ):
        problem = files.problem(reference[1], inputs, arguments, init=reference[0])
        candidate = files.solution(solution[1], arguments, init=solution[0], top=top)
        options = Options(device=device, seed=3, **options)
        stage = judge.evaluate if timed or options.backward else judge.check
        return stage(problem, candidate, options)

    return run


@pytest.fixture
def wait_until():
    def wait(condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.02)

    return wait


@pytest.fixture
def is_gone():
    def gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return gone
