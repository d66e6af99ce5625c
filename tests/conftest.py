import os
import zlib

import pytest
import torch

from warpsmith.runtime.fast_path import FastPaths
from warpsmith.runtime.loaded_plan import load_plan

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # The workers already fill the cores.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU, and PyTorch sees none")


@pytest.fixture(autouse=True)
def seeded(request):
    """Each test has data of its own, the same on every run."""
    torch.manual_seed(zlib.crc32(request.node.name.encode()))


@pytest.fixture
def fresh_plans(monkeypatch):
    """For a test that patches a planner: it must get no earlier plan, and leave none behind."""
    monkeypatch.setattr(FastPaths, "replay", lambda *_: None)
    monkeypatch.setattr(FastPaths, "record", lambda _self, _tensors, _options, run: run())
    load_plan.cache_clear()
    yield
    load_plan.cache_clear()
