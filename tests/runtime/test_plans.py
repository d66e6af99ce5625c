"""Launch plans as pure functions, and that the kernels they name build for every architecture."""

import math
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from warpsmith.ops.importance_sampling import plan as sampling
from warpsmith.ops.l1_normalize.plan import plan_l1
from warpsmith.ops.logsumexp import plan as logsumexp
from warpsmith.ops.pairwise_readout import plan as readout
from warpsmith.runtime import nvrtc
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.nvrtc import compile_kernel
from warpsmith.runtime.plan import View, contiguous_strides, round_up

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
GPUS = [
    Gpu(arch=80, sms=108, shared_bytes=163 * 1024, hopper=False),
    Gpu(arch=89, sms=58, shared_bytes=99 * 1024, hopper=False),
    Gpu(arch=90, sms=132, shared_bytes=227 * 1024, hopper=True),
    Gpu(arch=100, sms=148, shared_bytes=227 * 1024, hopper=True),
]
AMPERE, ADA, HOPPER, BLACKWELL = GPUS

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
gpus, dtypes = st.sampled_from(GPUS), st.sampled_from([F32, F16, BF16])


def sizes(most_bits):
    return st.integers(0, most_bits).flatmap(lambda bits: st.integers(2**bits // 2 + 1, 2**bits))


def view(*shape, dtype=F32):
    return View(shape, contiguous_strides(shape), dtype, torch.device("cuda", 0))


def l1_plans(gpu, x, dim):
    return [plan_l1(gpu, x, grad, x, dim, True, 0.0) for grad in (None, x)]


def logsumexp_plans(gpu, x, dim):
    kept = logsumexp.reduced_shape(x.shape, (dim,), keepdim=True)
    forward = logsumexp.plan_forward(gpu, x, (dim,), False, x.dtype)
    return [forward, logsumexp.plan_backward(gpu, x, x, *[view(*kept)] * 3, (dim,))]


def sampling_plans(gpu, batches, count, dim, components, dtype=F32, task="importance", each=False):
    lead = (batches,) * each
    mixture = [view(*lead, components), *[view(*lead, components, dim)] * 2]
    others = {
        "importance": [*mixture, view(dim), view(dim), None],
        "log_prob": [*mixture, None, None, None],
        "given": [*[None] * 5, view(batches, count)],
    }[task]
    inputs = (view(batches, count, dim, dtype=dtype), *others)
    backward = sampling.plan_backward(gpu, *inputs, True, task != "given", False)
    return [sampling.plan_forward(gpu, *inputs, task != "log_prob"), backward]


def estimate_plan(gpu, batches, count, dim, components):
    """With no backward pass to follow."""
    mixture = [view(components), *[view(components, dim)] * 2, view(dim), view(dim)]
    return sampling.plan_forward(gpu, view(batches, count, dim), *mixture, None, False)


def readout_plans(gpu, graphs, nodes, dim, pair_dim, hidden, dtype=F32):
    shapes = [(graphs, nodes, dim), (graphs, nodes, nodes, pair_dim), (graphs, nodes, nodes)]
    shapes += [(hidden, 2 * dim + pair_dim), (hidden,), (dim, hidden), (dim,), (dim,), (dim,)]
    inputs = [view(*shape, dtype=dtype) for shape in shapes]
    backward = readout.plan_backward(gpu, *inputs, None, True, False)
    return [readout.plan_forward(gpu, *inputs, 1e-5, None, dtype == F32), backward]


def kernels(plans):
    return {launch.kernel for plan in plans for launch in plan.launches}


def assert_launchable(gpu, plans):
    for plan in plans:
        assert plan.launches
        assert bool(plan.fallback) == any(launch.cooperative for launch in plan.launches)
        if plan.fallback:
            assert plan.workspace_bytes  # The fallback's takes its place among the pointers.
            assert_launchable(gpu, [plan.fallback])
        for launch in plan.launches:
            threads = math.prod(launch.threads)
            assert 0 < threads <= 512
            # Staged columns add up without shuffles, so their last warp may be a partial one.
            in_columns = re.match(r"staged<\w+<.*?>, false", launch.kernel.name)
            assert threads % 32 == 0 or in_columns
            assert 0 < launch.blocks < 2**31
            assert launch.shared_bytes <= gpu.shared_bytes
            assert 1 <= launch.cluster <= (8 if gpu.hopper else 1)
            assert launch.blocks % launch.cluster == 0
            if launch.cooperative:  # The driver keeps 1 KiB for each block.
                per_sm = math.ceil(launch.blocks / gpu.sms)
                assert per_sm * round_up(threads, 32) <= 512  # At 128 registers each.
                assert per_sm * (launch.shared_bytes + 1024) <= gpu.shared_bytes + 1024


@quick
@given(gpus, dtypes, sizes(12), sizes(25), sizes(12) | st.just(1))
def test_plans_of_lines_fit_the_gpu(gpu, dtype, outer, size, inner):
    x = view(min(outer, 2**35 // (size * inner) + 1), size, inner, dtype=dtype)
    assert_launchable(gpu, l1_plans(gpu, x, -2) + logsumexp_plans(gpu, x, -2))


@quick
@given(gpus, dtypes, sizes(10), sizes(26), sizes(13), sizes(10), st.data())
def test_plans_of_sampling_fit_the_gpu(gpu, dtype, batches, count, dim, components, data):
    task = data.draw(st.sampled_from(["importance", "log_prob", "given"]))
    each = data.draw(st.booleans())
    count = min(count, 2**30 // (batches * components))  # Launches grow with the chunks.
    plans = sampling_plans(gpu, batches, count, dim, components, dtype, task, each)
    assert_launchable(gpu, [*plans, estimate_plan(gpu, batches, count, dim, components)])


@quick
@given(gpus, dtypes, sizes(8), sizes(12), sizes(11), st.integers(1, 200), sizes(12))
def test_plans_of_the_readout_fit_the_gpu(gpu, dtype, graphs, nodes, dim, pair_dim, hidden):
    assert_launchable(gpu, readout_plans(gpu, graphs, nodes, dim, pair_dim, hidden, dtype))


def test_a_long_row_stays_in_a_cluster_where_there_are_any():
    x = view(1000, 65535)
    (launch,) = l1_plans(HOPPER, x, -1)[0].launches
    assert launch.cluster > 1
    assert l1_plans(AMPERE, x, -1)[0].launches[-1].cooperative


def test_a_row_too_long_for_the_gpu_is_read_twice():
    plan, _ = l1_plans(HOPPER, view(16, 2**26), -1)
    names = [launch.kernel.name.partition("<")[0] for launch in plan.launches]
    assert names == ["reduce", "merge", "apply"]
    assert [launch.dependent for launch in plan.launches] == [False, True, True]


@pytest.mark.parametrize("stride", [0, 8, 8184])
def test_rows_that_overlap_get_no_cooperative_launch(stride):
    """A block group knows the last row by where the slab ends."""
    out = view(8192, 8192)
    assert plan_l1(HOPPER, out, None, out, -2, True, 0.0).launches[-1].cooperative
    plan = plan_l1(HOPPER, out._replace(strides=(stride, 1)), None, out, -2, True, 0.0)
    assert not any(launch.cooperative for launch in plan.launches)


@pytest.mark.parametrize("length", [8563, 12289, 16389, 20001])
def test_the_tiles_of_a_row_are_about_equally_full(length):
    (launch,) = logsumexp_plans(HOPPER, view(9999, length), -1)[0].launches
    _, splits, tiles, _ = launch.shape
    assert 16 * launch.threads[0] * splits * tiles < 1.15 * length


@pytest.mark.parametrize(("length", "inner"), [(3, 2), (2, 3), (100, 2)])
def test_tiny_slabs_get_no_cooperative_launch(length, inner):
    """A block would spend a whole epoch on each."""
    out = view(12_000_000, length, inner, dtype=F16)
    x = out._replace(strides=(5 * length * inner, inner, 1))
    plan = plan_l1(HOPPER, x, None, out, -2, True, 0.0)
    assert not any(launch.cooperative for launch in plan.launches)


def test_small_calls_take_few_launches():
    assert len(logsumexp_plans(HOPPER, view(4, 10, 32), -3)[0].launches) == 1
    assert len(sampling_plans(HOPPER, 1, 4096, 16, 3)[0].launches) == 1
    assert [launch.cluster for launch in estimate_plan(HOPPER, 1, 4096, 16, 3).launches] == [8]
    for plan in sampling_plans(HOPPER, 512, 1, 2, 10, task="log_prob", each=True):
        assert (len(plan.launches), plan.workspace_bytes) == (1, 0)
    assert len(readout_plans(HOPPER, 4, 24, 96, 16, 192)[0].launches) == 1
    assert len(readout_plans(HOPPER, 4, 50, 96, 16, 192)[0].launches) == 2


def test_the_workspace_of_an_estimate_does_not_grow_with_the_samples():
    few, many = (sampling_plans(HOPPER, 1, count, 16, 3)[0] for count in (2**22, 2**32))
    assert many.workspace_bytes == few.workspace_bytes < 2**20


@pytest.mark.parametrize("count", [50_000, 10**6])
@pytest.mark.parametrize(("components", "dim"), [(256, 768), (1024, 64), (244, 2048), (50_000, 10)])
def test_a_large_mixture_fills_the_gpu_from_a_bounded_workspace(count, components, dim):
    for plan in sampling_plans(
        HOPPER, 1, min(count, 2**32 // components), dim, components, task="log_prob"
    ):
        assert plan.workspace_bytes < 80 * 2**20
        products = [launch for launch in plan.launches[:6] if "Tile<" in launch.kernel.name]
        assert all(launch.blocks >= 2 * HOPPER.sms for launch in products)


@pytest.mark.parametrize(
    ("plans", "most"),
    [
        (lambda n: l1_plans(HOPPER, view(n, 1000), -1), 2),
        (lambda n: l1_plans(HOPPER, view(7, n), -1), 30),
        (lambda n: logsumexp_plans(HOPPER, view(n, 64), -2), 10),
        (lambda n: sampling_plans(HOPPER, 1, n, 16, 3), 4),
        (lambda n: readout_plans(HOPPER, n // 1000 + 1, n % 1000 + 1, 96, 16, 192), 9),
    ],
)
def test_changing_a_size_needs_few_kernels(plans, most):
    counts = {round(1.03**power) + 1 for power in range(500)}
    assert len(set().union(*(kernels(plans(count)) for count in counts))) <= most


FAMILIES = {
    "vectorized rows": lambda gpu: l1_plans(gpu, view(9, 65535, dtype=BF16), -1),
    "long rows": lambda gpu: l1_plans(gpu, view(2, 2**22), -1),
    "a thread for each line": lambda gpu: l1_plans(gpu, view(10**6, 3), -1),
    "short rows": lambda gpu: logsumexp_plans(gpu, view(99, 7, dtype=F16), -1),
    "cooperative": lambda gpu: l1_plans(gpu, view(999, 9001, 7), -2),
    "staged rows": lambda gpu: l1_plans(gpu, view(10**6, 7, dtype=BF16), -1),
    "short columns": lambda gpu: logsumexp_plans(gpu, view(3, 9999), -2),
    "vectorized columns": lambda gpu: logsumexp_plans(gpu, view(9999, 64), -2),
    "odd columns": lambda gpu: l1_plans(gpu, view(3, 50, 7), -2),
    "importance": lambda gpu: sampling_plans(gpu, 1, 10**6, 16, 3),
    "small importance": lambda gpu: [estimate_plan(gpu, 1, 999, 16, 3)],
    "wide log_prob": lambda gpu: sampling_plans(gpu, 1, 99, 601, 3, BF16, "log_prob"),
    "large mixture": lambda gpu: sampling_plans(gpu, 1, 99, 61, 300, F16),
    "few samples": lambda gpu: sampling_plans(gpu, 99, 1, 2, 10, F32, "log_prob", each=True),
    "given weights": lambda gpu: sampling_plans(gpu, 2, 99, 3, 1, F16, "given"),
    "readout": lambda gpu: readout_plans(gpu, 8, 256, 96, 16, 192, BF16),
    "readout with a block for each node": lambda gpu: readout_plans(gpu, 1, 39, 21, 35, 40),
    "unprojected readout": lambda gpu: readout_plans(gpu, 1, 9, 21, 3, 40, F16),
    "unprojected readout in float32": lambda gpu: readout_plans(gpu, 1, 9, 40, 4, 40),
    "small graphs": lambda gpu: readout_plans(gpu, 999, 5, 21, 3, 40, F16),
}


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [AMPERE, HOPPER, BLACKWELL], ids=lambda gpu: f"sm_{gpu.arch}")
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_builds(family, gpu):
    for kernel in kernels(FAMILIES[family](gpu)):
        binary = compile_kernel(kernel, gpu.arch)
        assert binary.cubin.startswith(b"\x7fELF")
        assert binary.symbol in binary.cubin


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [ADA, HOPPER], ids=lambda gpu: f"sm_{gpu.arch}")
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_builds_for_a_pytorch_of_cuda_12(family, gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    try:
        assert nvrtc._version()[0] == 12
    except nvrtc.KernelBuildError as error:
        pytest.skip(str(error))
    test_every_family_builds(family, gpu)
