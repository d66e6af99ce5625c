"""The check must pass the operators, and fail each way of getting them wrong."""

import pytest
import torch

import warpsmith as ws
from warpsmith.bench import check as checking
from warpsmith.bench.check import check, evaluate
from warpsmith.bench.operators import (
    CrossEntropy,
    ImportanceSampling,
    L1Normalize,
    LinearTokenLogProbs,
    LogSumExp,
    PairwiseReadout,
    Softmax,
    TokenLogProbs,
    pairwise_readout,
)

CASES = [
    L1Normalize((9, 301), (1,)),
    L1Normalize((3, 50, 17), (1,), torch.bfloat16, "sliced"),
    LogSumExp((40, 3, 31), (0,), torch.float16, "transposed"),
    LogSumExp((5, 33, 7), (0, 2)),
    LogSumExp((2000,), (0,)),
    Softmax(9, 301),
    CrossEntropy(9, 301, torch.float32, softcap=5.0),
    TokenLogProbs(9, 301, torch.float32),
    LinearTokenLogProbs(9, 301, torch.float32),
    ImportanceSampling(700, 5, 3),
    ImportanceSampling(300, 40, 2, torch.bfloat16),
    PairwiseReadout(2, 9, 20, 3, 24, edges=15),
    PairwiseReadout(1, 12, 24, 4, 20, torch.bfloat16),
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(checking, "SLICE_ELEMENTS", 1000)


def checked(case, backward=False, device="cpu"):
    generator = torch.Generator(device).manual_seed(1)
    inputs = case.inputs(generator)
    cotangents = case.cotangents(generator, evaluate(case, case.ours, inputs, None))
    return check(case, inputs, cotangents if backward else None)


def spoil(monkeypatch, case, change):
    """Passes the operator's first output through `change`."""
    operator = getattr(ws, case.operator)

    def spoilt(*arguments, **options):
        result = operator(*arguments, **options)
        return change(result) if torch.is_tensor(result) else (change(result[0]), *result[1:])

    monkeypatch.setattr(ws, case.operator, spoilt)


@each_case
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_operators_pass(case, device):
    accuracy = checked(case, backward=True, device=device)
    assert accuracy.right, accuracy


@each_case
def test_one_nan_at_the_very_end_fails(monkeypatch, case):
    def last_is_nan(out):
        out = out.clone()
        out[(-1,) * out.dim()] = torch.nan
        return out

    spoil(monkeypatch, case, last_is_nan)
    assert not checked(case).right


@each_case
def test_a_small_error_fails(monkeypatch, case):
    spoil(monkeypatch, case, lambda out: out * (1.001 if out.dtype == torch.float32 else 1.05))
    assert not checked(case).right


@each_case
def test_a_wrong_gradient_fails(monkeypatch, case):
    spoil(monkeypatch, case, lambda out: out + (out - out.detach()) / 2)
    assert checked(case).right
    accuracy = checked(case, backward=True)
    assert not accuracy.right
    assert accuracy.part.startswith("gradient")


def test_another_dtype_fails(monkeypatch):
    spoil(monkeypatch, CASES[0], torch.Tensor.double)
    with pytest.raises(TypeError, match="float64, not"):
        checked(CASES[0])


def test_half_a_row_fails_in_16_bits(monkeypatch):
    monkeypatch.setattr(ws, "l1_normalize", lambda x, dim: x / x[:, :20000].abs().mean(1, True))
    assert not checked(L1Normalize((2, 40000), (1,), torch.bfloat16)).right


def test_dropping_samples_fails_though_they_had_no_weight(monkeypatch):
    case, operator = ImportanceSampling(500, 128, 2), ws.importance_sampling

    def ignores_the_last(samples, *parameters):
        mean, ess, log_evidence = operator(samples[:-3], *parameters)
        return mean, ess, log_evidence + torch.tensor(497 / 500).log()

    monkeypatch.setattr(ws, "importance_sampling", ignores_the_last)
    assert not checked(case).right
    monkeypatch.setattr(ImportanceSampling, "inputs_to_check", lambda self, inputs: [inputs])
    assert checked(case).right


def test_winners_that_are_no_maxima_fail(monkeypatch):
    winners = pairwise_readout.winning_edges
    monkeypatch.setattr(pairwise_readout, "winning_edges", lambda *a: winners(*a).roll(1, -1))
    assert not checked(CASES[-1], backward=True).right


def test_eager_overflow_does_not_fail_a_right_result(monkeypatch):
    case = LogSumExp((2, 70000), (1,), torch.float16)
    x = (torch.rand(case.shape) / 100).half()
    monkeypatch.setattr(LogSumExp, "plain", lambda self, x: x.exp().sum(1).log())
    assert case.plain(x).isinf().all()
    accuracy = check(case, (x,))
    assert 1e-5 < accuracy.error <= accuracy.bound < 2e-3


@each_case
def test_the_baseline_traces_as_one_graph(case):
    inputs = case.inputs(torch.Generator().manual_seed(0))
    torch.compiler.reset()
    traced = torch.compile(case.plain, backend="eager", fullgraph=True)
    torch.testing.assert_close(traced(*inputs), case.plain(*inputs), equal_nan=True)
