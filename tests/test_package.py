import doctest
import subprocess
import sys
from pathlib import Path

import pytest

import warpsmith as ws

SOURCE = Path(ws.__file__).parent.parent


@pytest.mark.parametrize(
    "name",
    ["l1_normalize", "logsumexp", "importance_sampling", "mixture_log_prob", "self_normalize"],
)
def test_the_examples_in_docstrings_run(name):
    function = getattr(ws, name)
    (examples,) = doctest.DocTestFinder().find(function)
    failed, tried = doctest.DocTestRunner().run(examples)
    assert tried > 0
    assert failed == 0


def test_the_operators_load_on_first_use_and_nothing_else_does():
    script = """
import sys
import warpsmith as ws
assert "torch" not in sys.modules
import torch
assert ws.logsumexp(torch.zeros(1), 0) == 0
assert not torch.cuda.is_initialized()
loaded = {name.split(".")[1] for name in sys.modules if name.startswith("warpsmith.")}
assert loaded == {"backend", "distributed", "nn", "ops", "runtime"}, loaded
assert "torch._dynamo" not in sys.modules
assert "warpsmith.runtime.nvrtc" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=SOURCE, check=True)
