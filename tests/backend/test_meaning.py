"""Corners of meaning that random functions seldom reach."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config

from warpsmith.runtime import portable

from .comparing import assert_as_accurate_as_eager, compile_all_regions
from .functions import batch_norm, causal_loss, group_norm, layer_norm, log_prob_and_entropy, wide

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("backend")]


def check(function, *inputs, trains=False, **options):
    """Returns the operations of the first region."""
    compiled, regions = compile_all_regions(function, **options)
    assert_as_accurate_as_eager(compiled, function, inputs, trains)
    assert regions[0].taken, regions[0].reason
    return regions[0].operations


def awkward_rows(length, device):
    x = torch.randn(12, length, device=device)
    x[0], x[1], x[2] = -math.inf, torch.finfo(x.dtype).min, 3.0
    x[3, 5], x[4, 7], x[5, -1] = math.inf, math.nan, -math.inf
    x[6, : length // 2], x[7, : length // 2] = -math.inf, torch.finfo(x.dtype).min
    x[8, 3], x[8, -3] = math.inf, -math.inf
    x[9] += 1e6
    x[10] *= 40
    x[11, 3:] = torch.finfo(x.dtype).min
    return x


def test_merged_exponentials_on_infinite_and_extreme_rows(device):
    def function(x, target):
        # Each row on its own, so that no large one hides the error of another.
        found = (*log_prob_and_entropy(x, target), x.logsumexp(1), (x.softmax(1) * x).sum(1))
        return tuple(row for result in found for row in result)

    target = torch.randint(1000, (12,), device=device)
    assert check(function, awkward_rows(1000, device), target).count("sum") >= 4


def test_a_variance_by_hand_is_welfords_and_survives_a_large_mean(device):
    def function(x):
        centred = x - x.mean(1, keepdim=True)
        return centred * (centred.square().mean(1, keepdim=True) + 1e-5).rsqrt()

    x = torch.randn(3, 1000, device=device) + 1e4
    x[0, 1] = math.inf
    assert check(function, x).count("mean") == 2


def test_the_variance_of_a_constant_row_is_zero(device):
    x = torch.tensor([[1000.1], [1e30], [1 / 3]], device=device).repeat(1, 1001)
    compiled, regions = compile_all_regions(lambda x: x.var(1))
    assert not compiled(x).any()
    assert regions[0].taken


def test_a_temperature_behind_the_subtraction_of_the_maximum_stays_there(device):
    def function(x):
        powers = ((x - x.amax(1, keepdim=True)) / 0.07).exp()
        return powers / powers.sum(1, keepdim=True)

    x = torch.randn(2, 64, device=device) / 10 + 1e4
    x[0] = torch.finfo(x.dtype).min
    check(function, x)


def test_a_temperature_for_each_row_shares_the_pass(device):
    x, temperature = torch.randn(4, 200, device=device), torch.tensor([0.1, 1, -2, 0]).to(device)
    assert "sum" in check(lambda x, t: (x / t[:, None]).softmax(1), x, temperature)


def test_a_soft_cap_shares_the_pass_in_training(device):
    def function(logits, labels):
        return F.cross_entropy(30 * (logits / 30).tanh(), labels)

    logits, labels = torch.randn(4, 200, device=device) * 20, torch.randint(200, (4,)).to(device)
    assert "gather" in check(function, logits, labels, trains=True)


def test_a_weighted_sum_of_exponentials_keeps_its_range(device):
    def function(similarity, others):  # A contrastive loss's denominator lacks the largest term.
        return ((similarity - similarity.amax(1, keepdim=True)).exp() * others).sum(1).log()

    similarity, others = torch.randn(3, 64, device=device), torch.ones(3, 64, device=device)
    similarity[:, 0], others[:, 0] = torch.tensor([80, 86, 92]), 0
    assert "sum" in check(function, similarity, others)


def test_inductors_option_for_exact_division(device):
    def function(x):
        return (x / x.amax(1, keepdim=True) * 255).floor()

    if not hasattr(config, "eager_numerics"):
        pytest.skip("this torch lacks the option")
    x = torch.rand(64, 64, device=device)
    compiled, regions = compile_all_regions(function)
    with config.patch({"eager_numerics.division_rounding": True}):
        assert torch.equal(compiled(x), function(x))
    assert regions[0].taken


def test_explicit_casts_round_and_overflow(device):
    def function(x):
        return (x * 1000).half().abs().float().sum(1), (x - x.bfloat16().abs()).relu().sum(1)

    x = torch.randn(2, 256, device=device)
    x[0, 0] = 100
    compiled, regions = compile_all_regions(function)
    torch.testing.assert_close(compiled(x), function(x), rtol=1e-4, atol=0)
    assert regions[0].taken


def test_views_that_split_and_join_dimensions(device):
    logits, labels = (
        torch.randn(2, 5, 200, device=device),
        torch.randint(200, (2, 5), device=device),
    )
    assert "gather" in check(causal_loss, logits.bfloat16(), labels, dynamic=True)


def norm_inputs(function, shape, device, dtype=torch.float32):
    """Each channel and sample has a mean of its own."""
    x = torch.randn(shape, device=device) + torch.randn(*shape[:2], 1, device=device)
    affine = torch.randn(2, *shape[1 : 3 if function is layer_norm else 2], device=device)
    return x.to(dtype), *affine.to(dtype)


def test_a_weight_for_each_channel_of_a_group(device):
    assert "mul" in check(group_norm, *norm_inputs(group_norm, (2, 6, 40), device))


@pytest.mark.parametrize("shape", [(5, 3, 200), (4, 3, 3), (8, 3, 7001)])
def test_a_batch_norms_lines_have_gaps(shape, device):
    with portable():
        inputs = norm_inputs(batch_norm, shape, device)
        assert "var_mean" in check(batch_norm, *inputs)


LONG_NORMS = [
    (group_norm, (2, 4, 30_004), torch.float32),
    (layer_norm, (3, 2, 40_008), torch.bfloat16),
    (batch_norm, (9, 3, 7_004), torch.float32),
]


@pytest.mark.parametrize(("function", "shape", "dtype"), LONG_NORMS)
def test_norms_in_the_cooperative_kernel(function, shape, dtype, emulated):
    with portable():
        check(function, *norm_inputs(function, shape, "cpu", dtype))
    assert "cooperative" in emulated


@pytest.mark.gpu
@pytest.mark.parametrize("function", [group_norm, layer_norm, batch_norm])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((9, 6, 300_004), torch.float32), ((5, 4, 3_000_008), torch.bfloat16)]
)
def test_long_norms_and_their_gradients(function, shape, dtype):
    def first(*inputs):
        return function(*inputs)[0] if function is batch_norm else function(*inputs)

    compiled, regions = compile_all_regions(first)
    assert_as_accurate_as_eager(compiled, first, norm_inputs(function, shape, "cuda", dtype))
    assert "cooperative" in regions[0].kernels


@pytest.mark.parametrize(
    ("function", "length", "dtype", "kernel"),
    [
        (lambda x, _: x.softmax(1), 60_001, torch.float32, "cooperative"),
        (lambda x, _: x / x.abs().amax(1, True), 60_001, torch.float32, "cooperative"),
        (lambda x, i: x.softmax(1).scatter(1, i, 0.0), 60_001, torch.float32, "apply"),
        (lambda x, _: (x * 0.5).log_softmax(1), 50_001, torch.bfloat16, "resident"),
    ],
)
def test_long_rows(function, length, dtype, kernel, emulated):
    x = torch.randn(3, length).to(dtype)
    x[0, 9:] = -math.inf
    with portable():  # With no clusters, these rows count as long.
        check(function, x, torch.randint(length, (3, 1)))
    assert kernel in emulated


def test_the_gradient_of_a_maximum_finds_its_element(device):
    def function(x):
        scaled = wide(x).sigmoid() * x.square().mean(1, keepdim=True).log1p()
        return scaled.amax(1)

    check(function, torch.randn(64, 100, device=device), trains=True)


def test_a_scaled_sum_a_decimal_logarithm_and_truncation(device):
    def function(a, b):
        powers = torch.sub(a, b, alpha=2.5).softmax(1)
        return torch.add(powers.log10(), (4 * b).trunc(), alpha=-2)

    operations = check(function, *torch.randn(2, 3, 500, device=device), trains=True)
    assert {"log10", "add"} <= set(operations)
