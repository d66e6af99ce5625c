"""Inductor pads long rows to whole cache lines. Regions and operators read them where they lie."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.nn import functional

import warpsmith as ws

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("backend")]

PADS = {"disable_padding_cpu": False, "shape_padding": False, "fx_graph_cache": False}
FORCED = PADS | {"warpsmith.force": True}


def after_a_product(function, device, width, **settings):
    """The row strides of the buffers that a training step allocates for rows of `width`."""

    def step(hidden, weight):
        return function(functional.linear(hidden, weight))

    shapes = (2, 3, 8), (width, 8)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    out, (code,) = run_and_get_code(torch.compile(step, **settings), *inputs)
    torch.testing.assert_close(out, step(*inputs), check_stride=True)
    assert "torch.ops.warpsmith" in code
    allocation = rf"empty_strided_{device}\(\(.*, {width}\), \(.*?(\d+), 1\)"
    return [int(stride) for stride in re.findall(allocation, code)]


def normalize(x, dims=-1):
    return x / x.abs().mean(dims, keepdim=True)


@pytest.mark.parametrize("width", [1031, 1032])
def test_operators_read_padded_rows(device, width):
    def both(logits):
        rows = logits.flatten(0, 1)
        return ws.cross_entropy(rows, labels, reduction="none"), ws.l1_normalize(rows)

    labels = torch.arange(6, device=device)
    assert after_a_product(both, device, width, options=PADS) == [1056]


def test_a_region_reads_padded_rows(device):
    assert after_a_product(normalize, device, 1032, backend=ws.backend, options=FORCED) == [1056]


def test_odd_rows_stay_in_step_with_those_of_the_result(device):
    assert after_a_product(normalize, device, 1031, backend=ws.backend, options=FORCED) == [1031]


def test_a_line_of_several_rows_is_not_padded(device):
    found = after_a_product(
        lambda x: normalize(x, (1, 2)), device, 1032, backend=ws.backend, options=FORCED
    )
    assert found == [1032]


def test_a_line_that_was_padded_anyway_is_copied(device):
    def pad_anyway(graph):
        for node in graph.nodes:
            node.meta.pop("dislike_padding", None)

    options = FORCED | {"post_grad_custom_post_pass": pad_anyway}
    found = after_a_product(
        lambda x: normalize(x, (1, 2)), device, 1032, backend=ws.backend, options=options
    )
    assert found == [1056, 1032]
