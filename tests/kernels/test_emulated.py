"""Each kind of launch plan, forward and backward, against float64."""

import ctypes
import dataclasses
import math
import mmap

import pytest
import torch

import warpsmith as ws
from warpsmith.ops.l1_normalize import plan as l1_plan
from warpsmith.ops.pairwise_readout import plan as readout_plan
from warpsmith.ops.pairwise_readout.definition import along_winners
from warpsmith.ops.pairwise_readout.function import winning_edges
from warpsmith.ops.reduction import heuristics
from warpsmith.ops.reduction.cooperative import plan as cooperative
from warpsmith.ops.reduction.per_thread import plan as per_thread
from warpsmith.runtime import driver, gpu, portable
from warpsmith.runtime.loaded_plan import planned

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("emulated")]

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
TOLERANCE = {F32: 1e-5, F16: 1e-3, BF16: 8e-3}


def assert_close(got, expected, tolerance):
    assert got.shape == expected.shape
    assert (got.double() - expected).norm() <= tolerance * expected.norm()


def check(function, *inputs, reference=None, slack=1):
    """The float64 inputs take the PyTorch path."""
    tolerance = slack * TOLERANCE[inputs[0].dtype]
    inputs = [x.detach().requires_grad_() for x in inputs]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    outputs, expected = function(*inputs), (reference or function)(*exact)
    if isinstance(outputs, torch.Tensor):
        outputs, expected = [outputs], [expected]
    seeds = [torch.randn(out.shape).to(out.dtype) for out in outputs]
    outputs = [*outputs, *torch.autograd.grad(outputs, inputs, seeds)]
    expected = [*expected, *torch.autograd.grad(expected, exact, [s.double() for s in seeds])]
    for got, wanted in zip(outputs, expected, strict=True):
        assert_close(got, wanted, tolerance)


def same(x):
    return x


LINES = [  # With a kernel that l1_normalize takes, and one that logsumexp does.
    ((70, 3), 1, F32, same, "resident", "reduce"),
    ((9, 64), 1, BF16, same, "resident", "reduce"),
    ((5, 133), 1, F16, same, "resident", "reduce"),
    ((3, 5001), 1, F32, same, "resident", "reduce"),
    ((2, 40001), 1, F32, same, "resident", "merge"),
    ((1, 270001), 1, F32, same, "cooperative", "merge"),
    ((4, 701), 1, BF16, lambda x: x[:, 1:], "resident", "reduce"),
    ((3, 4, 5, 40), 3, F32, lambda x: x[:, :3, :4, ::2], "resident", "reduce"),
    ((3, 5, 64), 1, BF16, same, "resident", "reduce"),
    ((300, 40), 0, F32, same, "resident", "merge"),
    ((2, 77, 3), 1, F32, same, "resident", "reduce"),
    ((5000, 16), 0, F32, same, "cooperative", "merge"),
    ((37, 50), 1, F16, lambda x: x.T, "resident", "reduce"),
    ((3001, 3), 1, BF16, same, "per_thread", "per_thread"),
    ((301, 9, 5), 1, F32, same, "staged", "staged"),
    ((5, 1001), 0, F16, same, "per_thread", "per_thread"),
    ((131, 11, 7), 1, F32, lambda x: x[..., 1:], "staged", "staged"),
]


@pytest.mark.parametrize(("shape", "dim", "dtype", "view", "of_l1", "of_logsumexp"), LINES)
@pytest.mark.parametrize("operator", [ws.l1_normalize, ws.logsumexp])
def test_lines(operator, shape, dim, dtype, view, of_l1, of_logsumexp, emulated):
    check(lambda x: operator(x, dim), view(torch.randn(shape).to(dtype)))
    assert (of_l1 if operator is ws.l1_normalize else of_logsumexp) in emulated


STAGED_LINES = [
    ((1100, 18), 1, BF16, same),
    ((101, 257), 1, F16, lambda x: x.view(-1)[1:-256].view(100, 257)),
    ((700, 32), 1, BF16, lambda x: x[:, 1:]),
    ((5, 4100), 1, F32, lambda x: x[:, 1:]),
    ((13, 2001), 0, BF16, same),
    ((150, 701), 0, F32, same),
    ((1101, 301), 0, BF16, same),
    ((5, 13, 461), 1, F32, same),
    ((9, 501, 17), 1, F16, same),
    # These start in a few banks, so a warp takes several threads of each line.
    ((101, 1535), 1, BF16, same),
    ((701, 256), 1, F16, lambda x: x[:, 1:]),
    ((83, 397, 5), 1, BF16, same),
    ((203, 119, 7), 1, F16, same),
]


@pytest.mark.parametrize(("shape", "dim", "dtype", "view"), STAGED_LINES)
@pytest.mark.parametrize("operator", [ws.l1_normalize, ws.logsumexp])
def test_staged_lines(operator, shape, dim, dtype, view, emulated, monkeypatch):
    monkeypatch.setattr(heuristics, "SMALL_BYTES_PER_SM", 0)
    monkeypatch.setattr(per_thread, "LEAST_BYTES_PER_SM", math.inf)
    check(lambda x: operator(x, dim), view(torch.randn(shape).to(dtype)))
    assert "staged" in emulated


def off_by(elements):
    return lambda x: torch.cat([x.new_zeros(elements), x.flatten()])[elements:].view(x.shape)


SHORT_LINES = [
    ((9001, 2), 1, F16, same),
    ((9001, 2), 1, F16, off_by(1)),
    ((5003, 3), 1, F32, same),
    ((2003, 4), 1, F32, off_by(2)),
    ((2003, 12), 1, BF16, same),
    ((2003, 5), 1, F32, lambda x: x[:, 1:]),
    ((2003, 6), 1, F32, lambda x: x[:, ::2]),
    ((3, 7001), 0, BF16, same),
    ((31, 301), 0, F32, same),
    ((7, 9, 101), 1, F16, same),
    ((301, 3, 5), 1, F32, same),
    ((5, 6, 3, 67), 2, F32, lambda x: x[:, 1:, :, 2:]),
]


@pytest.mark.parametrize(("shape", "dim", "dtype", "view"), SHORT_LINES)
@pytest.mark.parametrize("operator", [ws.l1_normalize, ws.logsumexp])
def test_per_thread(operator, shape, dim, dtype, view, emulated):
    # Away from zero, since the gradient of a line with a tiny sum would drown all others.
    x = torch.randn(shape)
    check(lambda x: operator(x, dim), view((x + x.sign()).to(dtype)))
    assert "per_thread" in emulated


COOPERATIVE_LINES = [
    ((7, 35001), 1, F32, same),
    ((3, 400003), 1, F32, same),  # Some of it is read twice.
    ((9, 12001), 1, F32, same),  # Too short to fill the queue.
    ((9, 45002), 1, BF16, lambda x: x[:, 1:]),
    ((7, 70001), 1, F16, lambda x: x[:, 1:]),
    ((17, 30002), 1, BF16, lambda x: x[:, 1:]),  # Every shift.
    ((9, 30004), 1, F32, lambda x: x[:, 3:]),
    ((19, 9001, 3), 1, BF16, off_by(5)),
    ((5, 451, 131), 1, F16, same),
    ((2, 171, 2001), 1, F16, same),
    ((301, 2601), 0, F32, same),
    ((112, 2601), 0, F32, same),  # The rows fill their steps, and the overlap needs one more.
    ((3, 32767), 1, F32, same),  # Likewise a ragged start.
    ((3, 91, 4107), 1, BF16, same),
    ((3, 301, 680), 1, BF16, lambda x: x[..., :640]),
    ((3, 301, 608), 1, F32, lambda x: x[:1].expand(x.shape)),
]


@pytest.fixture
def always_cooperative(emulated, monkeypatch):
    four_sms = gpu.Gpu(arch=90, sms=4, shared_bytes=227 * 1024, hopper=True)
    monkeypatch.setattr(gpu, "describe_gpu", lambda _index: four_sms)
    monkeypatch.setattr(cooperative, "SECOND_READ_LOSS", math.inf)
    monkeypatch.setattr(heuristics, "plan_reduce_and_apply", cooperative.plan_cooperative)


def check_cooperative(shape, dim, dtype, view):
    x = torch.randn(shape)
    x *= 0.2 + torch.rand_like(x.narrow(dim, 0, 1))  # So that a line with another's sum shows.
    check(lambda x: ws.l1_normalize(x, dim), view(x.to(dtype)))


@pytest.mark.usefixtures("always_cooperative")
@pytest.mark.parametrize(("shape", "dim", "dtype", "view"), COOPERATIVE_LINES)
def test_lines_that_block_groups_share(shape, dim, dtype, view, emulated):
    check_cooperative(shape, dim, dtype, view)
    assert emulated == {"clear_slots", "cooperative"}


@pytest.mark.usefixtures("always_cooperative")
@pytest.mark.parametrize(
    ("shape", "dim", "dtype", "view"),
    [
        ((301, 2601), 0, F32, same),
        ((1201, 700), 0, F32, same),
        ((3, 1451, 131), 1, F16, same),
        ((2, 901, 680), 1, BF16, lambda x: x[..., :640]),
    ],
)
def test_each_block_sums_a_quota_of_the_lines(shape, dim, dtype, view, monkeypatch):
    monkeypatch.setattr(cooperative, "SLOTS_AT_ONCE", 0)
    plans, plan = [], cooperative._plan
    monkeypatch.setattr(cooperative, "_plan", lambda *cut: plans.append(plan(*cut)) or plans[-1])
    check_cooperative(shape, dim, dtype, view)
    _, _, (*_, lines, _), quota, *_ = plans[-1].launches[-1].shape
    assert quota < lines


@pytest.mark.usefixtures("always_cooperative")
@pytest.mark.parametrize("shape", [(3, 9001, 3), (3, 91, 2603)])
def test_nan_stays_in_its_slab(shape):
    x, grad = torch.randn(shape), torch.randn(shape)
    x[1] = grad[1] = torch.nan
    out = ws.l1_normalize(x.requires_grad_(), 1)
    for result in (out, *torch.autograd.grad(out, x, grad)):
        assert result[::2].isfinite().all()


def fenced(values, at_the_end):
    """A copy right beside a page that can't be read."""
    page = mmap.PAGESIZE
    room = math.ceil(values.nbytes / page) * page
    memory = torch.frombuffer(mmap.mmap(-1, room + 2 * page), dtype=torch.uint8)
    for fence in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + fence), page, 0) == 0
    start = page + (room - values.nbytes) * at_the_end
    return memory[start : start + values.nbytes].view(values.dtype).view(values.shape).copy_(values)


@pytest.mark.usefixtures("always_cooperative")
@pytest.mark.parametrize(("shape", "at_the_end"), [((91, 2603), False), ((9001, 3), True)])
def test_block_groups_read_only_their_input(shape, at_the_end):
    check(lambda x: ws.l1_normalize(x, 0), fenced(torch.randn(shape), at_the_end))


def test_short_lines_read_only_their_input(emulated):
    check(lambda x: ws.logsumexp(x, 1), fenced(torch.randn(5003, 3), at_the_end=True))
    assert "per_thread" in emulated


@pytest.mark.usefixtures("always_cooperative")
def test_block_groups_ignore_the_slots_of_an_earlier_call(monkeypatch):
    """PyTorch hands out the same workspace again, with every slot flagged."""
    first, second = (torch.randn(1, 400003) * scale for scale in (1, 9))
    out = torch.empty_like(first)
    loaded = planned(l1_plan.plan_l1)((first, None, out), -1, True, 0.0)
    workspace = torch.zeros(loaded.plan.workspace_bytes, dtype=torch.uint8)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: workspace)
    for x in (first, second):
        loaded(x, out)
        assert_close(out, x.double() / x.double().abs().mean(), 1e-5)


@pytest.mark.parametrize(("shape", "dim"), [((1, 270001), 1), ((5000, 16), 0), ((501, 2601), 0)])
def test_a_refused_cooperative_launch_falls_back(shape, dim, emulated, monkeypatch):
    launch, refused = driver.Launcher.__call__, []

    def refusing(self, *arguments):
        if self.launches[-1].cooperative:
            refused.append(self)
            raise driver.LaunchRefusedError
        launch(self, *arguments)

    monkeypatch.setattr(driver.Launcher, "__call__", refusing)
    check(lambda x: ws.l1_normalize(x, dim), torch.randn(shape))
    assert refused
    assert emulated and "cooperative" not in emulated


def test_block_groups_take_over_from_clusters(emulated):
    with portable():
        check(ws.l1_normalize, torch.randn(5, 45001).cumsum(0))
    assert "cooperative" in emulated


def test_a_long_row_without_clusters_or_block_groups(emulated, monkeypatch):
    monkeypatch.setattr(heuristics, "plan_cooperative", lambda *_: None)
    with portable():
        check(ws.l1_normalize, torch.randn(2, 40001))
    assert emulated == {"reduce", "merge", "apply"}


@pytest.mark.parametrize("scale", [1e-42, 1e30])
def test_l1_normalize_at_the_ends_of_the_range(scale):
    x = (torch.randn(9, 64).double() * scale).float()
    assert_close(ws.l1_normalize(x), ws.l1_normalize(x.double()), 1e-5)


@pytest.mark.parametrize(
    "shape", [(5, 3, 7, 2), (3, 999, 5), (11, 999, 2), (40, 3, 33), (3, 301, 8), (13, 301, 12)]
)
def test_logsumexp_over_dimensions_that_lie_apart(shape, emulated):
    check(lambda x: ws.logsumexp(x, (0, 2), keepdim=True), torch.randn(shape))
    assert ("reduce" if shape[0] == 40 else "staged") in emulated


@pytest.mark.parametrize("offset", [-1e9, 1e4, 3e8])
@pytest.mark.parametrize(("shape", "dims"), [((9, 64), 1), ((40, 3, 33), (0, 2))])
def test_logsumexps_gradient_far_from_zero(shape, dims, offset):
    check(lambda x: ws.logsumexp(x, dims), torch.randn(shape) + offset)


def test_logsumexp_traced_for_inference_still_trains():
    traced = torch.ops.warpsmith.logsumexp
    x = torch.randn(9, 64) + 3e8
    check(lambda x: traced(x, [-1], False), x, reference=lambda x: ws.logsumexp(x, 1))


def test_logsumexp_of_infinities():
    inf, nan = torch.inf, torch.nan
    out = ws.logsumexp(torch.tensor([[-inf, -inf], [inf, 0], [1, nan]]), 1)
    torch.testing.assert_close(out, torch.tensor([-inf, inf, nan]), equal_nan=True)
    assert ws.logsumexp(torch.empty(2, 0), 1).tolist() == [-inf, -inf]


def mixture(components, dim):
    spread = dim**-0.5  # Keeps many samples in play, however wide they are.
    mus, stds = spread * torch.randn(components, dim), 1 + spread * torch.rand(components, dim)
    return torch.rand(components), mus, stds


SAMPLES = [
    ((300, 1), 2, F32),
    ((2, 150, 16), 3, F32),
    ((3000, 64), 5, F32),
    ((2, 2, 41, 37), 4, BF16),
    ((21, 520), 2, F32),
    ((9, 200), 150, F32),
]


@pytest.mark.parametrize(("shape", "components", "dtype"), SAMPLES)
def test_importance_sampling(shape, components, dtype):
    dim = shape[-1]
    proposal = (torch.randn(dim) / dim, torch.full((dim,), 1 + dim**-0.5))
    inputs = (torch.randn(shape).to(dtype), *mixture(components, dim), *proposal)
    check(ws.importance_sampling, *inputs, slack=max(dim / 4, 2) if dtype == F32 else 1)


@pytest.mark.parametrize(("shape", "dtype"), [((2, 150, 12), F16), ((70, 100), F32)])
def test_the_halves_of_importance_sampling(shape, dtype):
    samples = torch.randn(shape).to(dtype)
    check(ws.mixture_log_prob, samples, *mixture(3, shape[-1]), slack=4)
    check(ws.self_normalize, samples, torch.randn(shape[:-1]) - 1000)


def test_a_sample_of_no_weight_adds_nothing():
    values, log_weights = torch.randn(70, 100), torch.randn(70)
    values[3], log_weights[3] = torch.nan, -torch.inf
    check(ws.self_normalize, values, log_weights)


def readout_inputs(graphs, nodes, dim, pair_dim, hidden, dtype):
    width = 2 * dim + pair_dim
    tensors = [torch.randn(graphs, nodes, dim), torch.randn(graphs, nodes, nodes, pair_dim)]
    tensors += [torch.randn(hidden, width) / width**0.5, torch.randn(hidden)]
    tensors += [torch.randn(dim, hidden) / hidden**0.5, *torch.randn(3, dim)]
    return [tensor.to(dtype) for tensor in tensors]


READOUTS = [
    ((2, 9, 20, 16, 40), F32, 0.3, "pool_per_warp"),
    ((1, 9, 40, 16, 40), F32, 0.7, "pool_per_warp"),
    ((1, 13, 520, 35, 20), BF16, 0.7, "pool_per_warp"),
    ((1, 70, 8, 4, 24), BF16, 0.7, "pool_wgmma"),
    ((3, 11, 96, 16, 70), F16, 0.5, "pool_wgmma"),
    ((1, 19, 110, 19, 290), BF16, 0.9, "pool_wgmma"),
    ((1, 5, 101, 35, 33), F32, None, "pool_per_block"),
    ((1, 3, 520, 3, 20), BF16, 0.7, "pool_per_block"),
    ((1, 2, 7, 19, 30), BF16, None, "pool_unprojected"),
    ((2, 24, 96, 16, 192), F32, 0.7, "pool_unprojected"),
    ((1, 32, 36, 0, 100), F16, 0.3, "pool_unprojected"),
    ((3, 9, 61, 70, 161), F32, 0.5, "pool_unprojected"),
    ((2, 6, 7, 19, 290), F16, 0.5, "pool_small_graphs"),
    ((1, 7, 520, 3, 20), BF16, 0.7, "pool_small_graphs"),
    ((2, 11, 110, 35, 200), F32, 0.5, "pool_small_graphs"),
    ((2, 6, 150, 35, 40), BF16, 0.5, "maximize_runs"),
]


@pytest.mark.parametrize(("sizes", "dtype", "density", "kernel"), READOUTS)
def test_pairwise_readout(sizes, dtype, density, kernel, emulated, monkeypatch):
    if kernel == "pool_unprojected":  # It wants an SM for each node.
        larger = dataclasses.replace(gpu.describe_gpu(0), sms=64)
        monkeypatch.setattr(gpu, "describe_gpu", lambda _: larger)
    if kernel == "maximize_runs":
        monkeypatch.setattr(readout_plan, "LEAST_LISTED_WEIGHTS", 0)
    else:
        monkeypatch.setattr(readout_plan, "MOST_WINNER_DIM", math.inf)
    nodes, pairs, *weights = readout_inputs(*sizes, dtype)
    mask = None
    if density:
        mask = torch.rand(pairs.shape[:3]) < density
        mask[0, 1] = False
        pairs[~mask] = torch.nan
    with torch.no_grad():
        out = ws.pairwise_readout(nodes, pairs, mask, *weights)
    exact = ws.pairwise_readout(
        nodes.double(), pairs.double(), mask, *(w.double() for w in weights)
    )
    assert_close(out, exact, TOLERANCE[dtype])

    winners = winning_edges(nodes, pairs, mask, *weights[:4])
    check(
        lambda nodes, pairs, *weights: ws.pairwise_readout(nodes, pairs, mask, *weights),
        *(nodes, pairs, *weights),
        reference=lambda *inputs: along_winners(winners, *inputs, eps=1e-5),
        slack=2,
    )
    assert kernel in emulated


def test_16_bit_maxima_are_rounded_after_the_bias(emulated):
    nodes, pairs, w1, b1, w2, b2, *norm = readout_inputs(1, 13, 32, 16, 64, BF16)
    # One hidden unit, always at 16, adds 512 to half of the dimensions. b2 takes that away.
    w1[0], b1[0], w2[:, 0] = 0, 16, 0
    w2[::2, 0], b2[::2] = 32, -512
    inputs = (nodes, pairs, None, w1, b1, w2, b2, *norm)
    exact = ws.pairwise_readout(*(x if x is None else x.double() for x in inputs))
    assert_close(ws.pairwise_readout(*inputs), exact, TOLERANCE[BF16])
    assert "pool_wgmma" in emulated


def test_the_readouts_deterministic_backward_pass_agrees(monkeypatch):
    monkeypatch.setattr(readout_plan, "MOST_WINNER_DIM", math.inf)
    nodes, pairs, *weights = readout_inputs(2, 4, 150, 16, 40, F32)
    out = ws.pairwise_readout(nodes.requires_grad_(), pairs, None, *weights).square().sum()
    (expected,) = torch.autograd.grad(out, nodes, retain_graph=True)
    torch.use_deterministic_algorithms(True)
    try:
        (got,) = torch.autograd.grad(out, nodes)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(got, expected.double(), 1e-5)
