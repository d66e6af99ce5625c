import pytest

import warpsmith as ws

from .cases import PATHS


@pytest.fixture(params=PATHS.values())
def device(request):
    """The CPU, the GPU, and the GPU without Hopper features. `cases.on` picks among them."""
    if request.param == "portable":
        with ws.runtime.portable():
            yield "cuda"
    else:
        yield request.param


def pytest_collection_modifyitems(items):
    # The two GPU paths share most kernels. Side by side, one worker would wait for another's build.
    items.sort(key=lambda item: "portable" in item.name.partition("[")[2])
