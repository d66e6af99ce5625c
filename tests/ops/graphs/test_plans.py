"""The plans of the kernels on edge lists, with no GPU."""

import pytest
import torch

from warpsmith.ops.edges.plan import Form, Layouts, Planner
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.nvrtc import KernelBuildError, compile_kernel, find_library
from warpsmith.runtime.plan import View, contiguous_strides

from ..cases import each

ADA, HOPPER = Gpu(89, 58, 99 * 1024, False), Gpu(90, 132, 227 * 1024, True)


def backward_planner(gpu, dim, pair_dim, hidden, out_dim, dtype=torch.float32):
    def view(*shape, dtype=dtype):
        return View(shape, contiguous_strides(shape), dtype, torch.device("cuda", 0))

    layers = (view(hidden, 2 * dim + pair_dim), view(hidden), view(out_dim, hidden), None)
    ends = [view(0, dtype=torch.int64)] * 2
    layouts = Layouts(view(0, dim), view(0, pair_dim), *layers, *ends, view(0, out_dim))
    return Planner(gpu, layouts, Form("gelu"), dtype)


def walks(planner):
    widths = planner.widths
    backward = planner.backward(widths.fuses_out, widths.fuses_pair, True)
    return planner.sums(), planner.maxima(widths.fuses_out), planner.expand(), backward


@pytest.mark.parametrize("gpu", [ADA, HOPPER])
@each("sizes", [(1, 0, 1, 1), (64, 32, 64, 128), (3, 33, 40_000, 129), (9, 1, 9, 70_000)])
def test_every_walk_fits_the_gpu_and_covers_its_edges_in_even_waves(gpu, sizes):
    for walk in walks(backward_planner(gpu, *sizes)):
        assert all(launch.shared_bytes < gpu.shared_bytes for launch in walk.launches)
        assert walk.runs >= 8
        assert walk.run_length(1) == 2
        assert walk.run_length(65 * walk.runs) == 34


@pytest.mark.slow
def test_the_kernels_build_for_the_oldest_cuda_and_gpu(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    try:
        find_library()
    except KernelBuildError as error:
        pytest.skip(str(error))
    planner = backward_planner(ADA, 3, 3, 9, 9, torch.bfloat16)
    plans = (
        *walks(planner),
        planner.prepare(True),
        planner.narrow_nodes(),
        planner.finish_weights(),
    )
    for launch in (launch for plan in plans for launch in plan.launches):
        assert compile_kernel(launch.kernel, 80).cubin.startswith(b"\x7fELF")
