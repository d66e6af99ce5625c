import os

import pytest
import torch

from warpsmith.runtime.loaded_plan import forget_plans

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # The workers already fill the cores.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU, and PyTorch sees none")


@pytest.fixture
def fresh_plans():
    """For a test that patches a planner: it must get no earlier plan, and leave none behind."""
    forget_plans()
    yield
    forget_plans()
