"""What the cost model takes and leaves at real sizes. Its kernels are built for sm_90."""

import pytest
import torch
import torch.nn.functional as F

import warpsmith as ws

from .functions import (
    add_and_norm,
    batch_norm,
    causal_loss,
    convolve_and_norm,
    group_norm,
    log_prob_and_entropy,
    smoothed_loss,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("backend")]

BF16, LONG = torch.bfloat16, torch.int64
GATHERED = [[(4096, 151936), BF16], [(4096, 1), LONG]]


@pytest.mark.skipif(torch.__version__ < "2.10", reason="torch 2.9 lists only the forward graph")
def test_log_probabilities_and_entropy_take_one_pass_each_way(on_an_h100):
    logits, target = on_an_h100((8192, 50257), BF16, trains=True), on_an_h100((8192,), LONG)
    explanation = ws.explain(log_prob_and_entropy, logits, target, source=True)
    forward, backward = explanation.regions
    assert (forward.taken, backward.taken, backward.backward) == (True, True, True)
    assert forward.operations.count("sum") == 2
    assert "scatter_add" in backward.operations
    assert forward.bytes_moved == pytest.approx(logits.nbytes, rel=0.01)
    assert backward.bytes_moved == pytest.approx(2 * logits.nbytes, rel=0.01)
    for text in ("forward (8192, 50257): taken", "kernel: resident", "struct Fused : Policy"):
        assert text in str(explanation)


def test_a_region_goes_on_past_our_logsumexp_in_training(on_an_h100, monkeypatch):
    monkeypatch.setattr("warpsmith.ops.logsumexp.function.has_kernels", lambda _: True)
    x = on_an_h100((4096, 65536), trains=True)
    forward, *_ = ws.explain(lambda x: x - ws.logsumexp(x, 1, keepdim=True), x).regions
    assert (forward.taken, forward.kernels) == (True, ("resident",))
    assert forward.bytes_moved == pytest.approx(2 * x.nbytes, rel=0.01)


@pytest.mark.parametrize(
    ("function", "inputs", "kernel"),
    [
        (lambda x: x.softmax(1), [[(4096, 393216)]], "cooperative"),
        (lambda x: (x / 0.7).softmax(1), [[(4096, 65536)]], "resident"),
        (lambda x, t: (x / t).softmax(1), [[(4096, 16384)], [(4096, 1)]], "resident"),
        (lambda x, i: x.gather(1, i)[:, 0] - x.logsumexp(1), GATHERED, "reduce"),
        (lambda a, b: ws.logsumexp(a + b, 1), [[(4096, 32768)], [(32768,)]], "reduce"),
        (causal_loss, [[(8, 1024, 151936), BF16], [(8, 1024), LONG]], "reduce"),
        (add_and_norm, [[(4096, 32768), BF16]] * 2 + [[(32768,), BF16]], "resident"),
        (smoothed_loss, [[(8192, 151936), BF16], [(8192,), LONG]], "reduce"),
        (group_norm, [[(16, 64, 512, 512)], [(64,)], [(64,)]], "cooperative"),
        (batch_norm, [[(64, 64, 512, 512)], [(64,)], [(64,)]], "cooperative"),
    ],
)
def test_it_takes(function, inputs, kernel, on_an_h100):
    region, *others = ws.explain(function, *(on_an_h100(*spec) for spec in inputs)).regions
    assert region.taken, region.reason
    assert kernel in region.kernels
    assert not any(other.taken for other in others)


@pytest.mark.parametrize(
    ("function", "shape", "reason"),
    [
        (lambda x: F.rms_norm(x, (4096,)), (65536, 4096), "as few bytes"),
        (lambda x: x / x.norm(), (16384, 65536), "as few bytes"),
        (lambda x: x.softmax(1).flip(1), (65536, 4096), "as few bytes"),
        (lambda x: x.flip(1).softmax(1), (16384, 65536), "as few bytes"),
        (lambda x: x.softmax(1).tan(), (65536, 4096), "it also fuses tan,"),
        (lambda x: x.cumsum(1).softmax(1), (16384, 65536), "it also fuses cumsum,"),
        (lambda x: x.argmax(1), (16384, 65536), "no region can express it"),
        (lambda x: x.softmax(1), (64, 4096), "too little"),
        (lambda x: x.softmax(0), (16384, 65536), "dense rows"),
        (lambda x: (x**0.3).sin().logsumexp(1), (16384, 65536), "arithmetic"),
        (lambda x: x - x.mean((0, 2), True), (65536, 64, 16), "short segments"),
        (lambda x: x - x.mean((0, 2, 4), True), (8, 8, 8, 8, 65536), "too irregular"),
        (convolve_and_norm, (16, 128, 256, 256), "channels last"),
        (lambda x: x.max(1), (16384, 65536), "index"),
        (lambda x: x.tanh().amax(1), (16384, 65536), "a tie"),
        (lambda x: x.double().softmax(1), (16384, 65536), "float64"),
    ],
)
def test_it_leaves(function, shape, reason, on_an_h100):
    regions = ws.explain(function, on_an_h100(shape)).regions
    assert reason in regions[0].reason
    assert not any(region.taken for region in regions)


def test_a_heavy_kernel_with_one_block_on_each_sm_is_left(on_an_h100):
    def gradient(logits, teacher):
        weights = teacher.float().exp() / 3
        return (weights - logits.float().exp().sigmoid() * weights.sum(1, keepdim=True)).to(BF16)

    (region,) = ws.explain(gradient, *(on_an_h100((2048, 262144), BF16) for _ in "ab")).regions
    assert "only one of its blocks" in region.reason


def test_statistics_are_left_where_a_heavy_pass_follows(on_an_h100):
    def distillation(student, teacher):
        log_q, p = student.float().log_softmax(1), teacher.float().softmax(1)
        return F.kl_div(log_q, p, reduction="batchmean")

    regions = ws.explain(distillation, *(on_an_h100((2048, 151936), BF16) for _ in "ab")).regions
    assert not any(region.taken for region in regions)


def test_a_long_unrolled_loop_is_left(on_an_h100):
    def function(x, y):
        total = x.sum(1, keepdim=True)
        for _ in range(300):
            y = y * 0.99 + 0.01
        return x * total + y

    (region,) = ws.explain(function, on_an_h100((4, 64)), on_an_h100((4, 64))).regions
    assert "too long" in region.reason


def test_an_operators_name_does_not_make_it_a_mutation(on_an_h100):
    permutation = torch.library.custom_op(
        "warpsmith_test::permutation", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    permutation.register_fake(torch.empty_like)
    found = ws.explain(lambda x: permutation(x).softmax(1), x=on_an_h100((4096, 65536)))
    assert [region.taken for region in found.regions] == [True]
