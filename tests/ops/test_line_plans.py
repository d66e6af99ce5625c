"""The reductions on inputs that take the per-thread, staged or cooperative kernel."""

import math

import pytest
import torch

import warpsmith as ws
from warpsmith.ops.l1_normalize.plan import plan_l1
from warpsmith.ops.logsumexp.plan import plan_forward
from warpsmith.ops.reduction import heuristics
from warpsmith.ops.reduction.per_thread import plan as per_thread
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.plan import View

from . import references
from .cases import (
    contiguous,
    cropped,
    each,
    each_with_a_dtype,
    expanded,
    misaligned,
    on,
    randn,
    sliced,
    stepped,
)
from .checks import assert_accurate
from .test_l1_normalize import check_l1
from .test_logsumexp import check_logsumexp

SHORT = [
    ((1000003, 2), 1, contiguous),
    ((500009, 2), 1, misaligned),
    ((500009, 3), 1, contiguous),
    ((300007, 4), 1, sliced),
    ((100003, 12), 1, contiguous),
    ((50021, 24), 1, contiguous),
    ((100003, 6), 1, stepped),
    ((3, 500009), 0, contiguous),
    ((31, 20011), 0, sliced),
    ((5, 100003), 0, expanded),
    ((301, 7, 333), 1, contiguous),
    ((50021, 3, 5), 1, contiguous),
]
CLASHING = [  # In 16 bits, their rows or slabs start in a few banks of shared memory.
    ((6007, 1535), 1, contiguous),
    ((9001, 1024), 1, sliced),
    ((36007, 255), 1, sliced),
    ((4603, 397, 5), 1, contiguous),
    ((11003, 119, 7), 1, contiguous),
]
STAGED = [
    *CLASHING,
    ((70001, 18), 1, contiguous),
    ((5003, 257), 1, misaligned),
    ((30011, 31), 1, sliced),
    ((101, 8191), 1, sliced),
    ((9001, 100), 1, stepped),
    ((13, 70001), 0, contiguous),
    ((25, 70001), 0, contiguous),
    ((70001, 32), 1, misaligned),
    ((150, 9001), 0, misaligned),
    ((601, 2003), 0, contiguous),
    ((5003, 1001), 0, sliced),
    ((3, 5003, 333), 1, contiguous),
    ((400003, 77), 1, contiguous),
    ((301, 256, 8), 1, contiguous),
    ((1001, 61, 37), 1, sliced),
    ((2, 300007, 3), 1, contiguous),
    ((211, 1024, 17), 1, contiguous),
]
COOPERATIVE = [
    ((61, 2**20 + 2**19 + 1), 1, contiguous),
    ((1031, 70001), 0, contiguous),
    ((503, 30011, 5), 1, misaligned),
    ((251, 300007), 1, sliced),
    ((61, 8009, 131), 1, contiguous),
    ((45, 2613, 561), 1, contiguous),
    ((7001, 9008), 0, cropped),
    ((8192, 8192), 0, contiguous),
    ((9, 3001, 2401), 1, expanded),
    ((4, 2**24 + 5), 1, sliced),
    ((3, 22469, 1198), 1, contiguous),
    ((32771, 2001), 0, contiguous),
    ((65536, 1024), 0, contiguous),
]


def launches_on_an_h100(shape, dim, layout, dtype):
    """Of the forward passes, l1_normalize's first."""
    tensor = layout(torch.empty(shape, dtype=dtype, device="meta"))
    x, out = (
        View(t.shape, t.stride(), dtype, t.device, t.storage_offset() * dtype.itemsize % 16)
        for t in (tensor, torch.empty_like(tensor))
    )
    h100, dim = Gpu(arch=90, sms=132, shared_bytes=227 * 1024, hopper=True), dim - len(shape)
    plans = plan_l1(h100, x, None, out, dim, True, 0.0), plan_forward(h100, x, (dim,), False, dtype)
    return [launch for plan in plans for launch in plan.launches]


def kernels_on_an_h100(*case):
    return {launch.kernel.name.partition("<")[0] for launch in launches_on_an_h100(*case)}


@each_with_a_dtype("shape, dim, layout", SHORT)
def test_the_short_cases_take_their_kernel(shape, dim, layout, dtype):
    assert "per_thread" in kernels_on_an_h100(shape, dim, layout, dtype)


@each_with_a_dtype("shape, dim, layout", COOPERATIVE)
def test_the_cooperative_cases_take_their_kernel(shape, dim, layout, dtype):
    assert "cooperative" in kernels_on_an_h100(shape, dim, layout, dtype)


@pytest.fixture
def as_if_large(monkeypatch, fresh_plans):
    monkeypatch.setattr(heuristics, "SMALL_BYTES_PER_SM", 0)
    monkeypatch.setattr(per_thread, "LEAST_BYTES_PER_SM", math.inf)


@each_with_a_dtype("shape, dim, layout", STAGED)
def test_the_staged_cases_take_their_kernel(shape, dim, layout, dtype, as_if_large):
    clashes_only_in_16_bits = (shape, dim, layout) == CLASHING[0] and dtype is torch.float32
    assert ("staged" in kernels_on_an_h100(shape, dim, layout, dtype)) != clashes_only_in_16_bits


@each("shape, dim, layout", CLASHING)
def test_a_warp_takes_few_lines_where_they_would_clash(shape, dim, layout, as_if_large):
    launch, *_ = launches_on_an_h100(shape, dim, layout, torch.bfloat16)
    threads_are_neighbours = "staged<L1<BFloat, false>, true,"
    assert launch.kernel.name.startswith(threads_are_neighbours)


def test_a_short_round_has_no_empty_batches():
    """45,005 elements are three batches: two are held, and the queue takes the next slab whole."""
    _, launch, *_ = launches_on_an_h100((1009, 9001, 5), 1, misaligned, torch.bfloat16)
    assert launch.kernel.name.startswith("cooperative<L1<BFloat, false>, 2, 3,")


@on("cuda")
@each("check", [check_l1, check_logsumexp])
@each_with_a_dtype("shape, dim, layout", SHORT)
def test_per_thread(device, check, shape, dim, layout, dtype):
    check(layout(randn(shape, dtype, device)), dim)


@on("cuda", "portable")
@each("check", [check_l1, check_logsumexp])
@each_with_a_dtype("shape, dim, layout", STAGED)
def test_staged_lines(device, check, shape, dim, layout, dtype, as_if_large):
    check(layout(randn(shape, dtype, device)), dim)


@on("cuda", "portable")
@each_with_a_dtype("shape", [(601, 30011), (1009, 45001), (97, 200003)])
def test_rows_that_are_shifted_into_vectors(device, shape, dtype):
    assert "kRowShifted" in launches_on_an_h100(shape, 1, sliced, torch.float32)[0].kernel.name
    check_l1(sliced(randn(shape, dtype, device)), 1)


@on("cuda")
@each("layout", [contiguous, misaligned])
@each_with_a_dtype(
    "shape",
    [
        (2, 200003, 3),
        (13, 30011, 2),
        (4, 20011, 16),
        (7, 9001, 12),
        (15, 9001, 8),
        (3, 9001, 8),
        (3, 30011, 21),
        (2, 30011, 24),
    ],
)
def test_two_short_dimensions_that_lie_apart(device, layout, shape, dtype):
    check_logsumexp(layout(randn(shape, dtype, device)), (0, 2))


@pytest.mark.xdist_group("cooperative")
@on("cuda", "portable")
@each_with_a_dtype("shape, dim, layout", COOPERATIVE)
def test_lines_that_block_groups_share(device, shape, dim, layout, dtype):
    x = randn(shape, dtype, device)
    # Lines that differ, so that one with another's sum shows.
    check_l1(layout(x * (0.5 + torch.rand_like(x.narrow(dim, 0, 1)))), dim)


@pytest.mark.xdist_group("cooperative")
@on("cuda")
@each(
    "shape, layout",
    [((1009, 20001), sliced), ((1009, 9001, 5), misaligned), ((1009, 9001, 7), contiguous)],
)
def test_block_groups_with_short_epochs(device, shape, layout):
    check_l1(layout(randn(shape, torch.bfloat16, device)), 1)


@pytest.mark.xdist_group("cooperative")
@on("cuda")
def test_block_groups_on_two_streams_and_in_a_graph(device):
    """Each launch wants the whole GPU, so two with half each would wait for ever."""
    x, y = (randn((61, 2**19 + 2**18 + 1), torch.float32, device) for _ in range(2))
    ws.l1_normalize(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = ws.l1_normalize(x)
    x.normal_()
    torch.cuda.synchronize()
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    for _ in range(5):
        with torch.cuda.stream(streams[0]):
            graph.replay()
        with torch.cuda.stream(streams[1]):
            called = ws.l1_normalize(y)
    torch.cuda.synchronize()
    assert_accurate(replayed, references.l1_normalize(x.double(), 1))
    assert_accurate(called, references.l1_normalize(y.double(), 1))


@on("cuda")
@each("shape", [(2**20,), (3001, 301), (20001, 33)])
def test_launches_that_overlap_see_what_came_before(device, shape):
    """`apply` may load x before the sums are in, but must not before x itself is written."""
    sources = [randn(shape, torch.float32, device) * scale for scale in (1, 9, 1, 0.1)]
    x = torch.empty_like(sources[0])
    graph = torch.cuda.CUDAGraph()
    ws.l1_normalize(x, 0)
    with torch.cuda.graph(graph):
        replayed = ws.l1_normalize(ws.l1_normalize(x, 0).add_(1), 0)
    results = []
    for source in sources:
        x.copy_(source)
        graph.replay()
        results.append((replayed.clone(), ws.l1_normalize(ws.l1_normalize(x, 0).add_(1), 0)))
    for source, pair in zip(sources, results, strict=True):
        expected = references.l1_normalize(references.l1_normalize(source.double(), 0) + 1, 0)
        for result in pair:
            assert_accurate(result, expected)
