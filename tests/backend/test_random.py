"""Random functions against float64. WARPSMITH_TEST_DRAWS sets how many."""

import math
import os

import pytest
import torch

from warpsmith.backend import fusion
from warpsmith.backend.finding.regions import find_region
from warpsmith.runtime import gpu

from .comparing import (
    assert_as_accurate_as_eager,
    compile_all_regions,
    count_launches,
    values_and_gradients,
)
from .draws import draw

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("backend")]

DRAWS = int(os.environ.get("WARPSMITH_TEST_DRAWS", "6"))
LONGEST = {"cpu": 20_000, "cuda": 400_000}


@pytest.mark.parametrize("seed", range(DRAWS))
def test_a_random_function(device, seed, monkeypatch):
    if seed % 7 == 5:  # As where the cost model leaves the mapping of the elements to Inductor.
        monkeypatch.setattr(fusion, "find_region", lambda *given: find_region(*given[:2], False))
    longest, long = LONGEST[device], seed % 3 == 1
    # With no clusters, the cooperative kernel and the two passes start at shorter lines.
    monkeypatch.setattr(gpu, "portable_forced", long or gpu.portable_forced)
    drawn = draw(seed, device, (longest // 10 if long else 3, longest), gaps=seed % 5 == 4)
    print(drawn.source, [(t.shape, t.stride(), t.dtype) for t in drawn.inputs], sep="\n")
    function, inputs, trains = drawn.function, drawn.inputs, seed % 2 == 0
    compiled, regions = compile_all_regions(function, dynamic=seed % 5 == 3)
    assert_as_accurate_as_eager(compiled, function, inputs, trains)
    print(*regions, sep="\n")
    launches = count_launches(lambda: values_and_gradients(compiled, inputs, trains))[1]
    assert launches == sum(region.taken for region in regions)
    assert launches or "a tie" in regions[0].reason

    if not trains:
        x = inputs[0]
        for special in (-math.inf, math.inf, math.nan):
            x[tuple(torch.randint(size, ()) for size in x.shape)] = special
            assert_as_accurate_as_eager(compiled, function, inputs, trains)
