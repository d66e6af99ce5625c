"""What counts as right."""

import pytest
import torch

from warpsmith.judge import Options

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("scale", ["1e-20", "1.0", "1e20"])
@pytest.mark.parametrize(("error", "status"), [("3e-5", "pass"), ("3e-4", "wrong")])
def test_the_tolerance_follows_the_outputs_scale(check, scale, error, status):
    assert check(f"x * {scale}", f"x * {scale} * (1 + {error})").status == status


def test_a_plain_sum_passes(check):
    plain = "torch.from_numpy(x.numpy().cumsum(axis=1, dtype='float32')[:, -1].copy())"
    verdict = check("x.sum(dim=1)", plain, "torch.randn(64, 65536)")
    assert verdict.passed, verdict.message
    assert verdict.max_error > 1e-6


def test_a_scalar_that_lands_near_zero_keeps_its_usual_scale(check):
    seeds = range(4)
    assert all(check("x.sum()", "x.sum() + 1e-3", seed=seed).status != "wrong" for seed in seeds)
    assert check("x.sum()", "x.sum() + 0.1").status == "wrong"


def test_the_references_own_error_widens_the_tolerance(check):
    verdict = check("(x + 5000) - 5000", "(x + 3000) - 3000")
    assert verdict.passed, verdict.message
    assert 1e-4 < verdict.tolerance < 1e-2
    assert "float64" in verdict.notes[0]


def test_the_widening_has_a_cap_but_the_true_answer_passes(check):
    lossy = "(x + 1e7) - 1e7"
    assert check(lossy, "x * 0.9").status == "wrong"
    verdict = check(lossy, "x.clone()")
    assert verdict.passed, verdict.message
    assert verdict.tolerance == 1e-2


def test_a_reference_that_fails_in_float64_keeps_the_base_tolerance(check):
    forward = "x @ torch.FloatTensor(48, 4).fill_(1)"
    verdict = check(forward, forward)
    assert (verdict.status, verdict.tolerance) == ("pass", 1e-4)
    assert "does not run in float64" in verdict.notes[0]


def test_tolerance_overrides(check):
    assert check("x + 1", "(x + 1) * 1.003", tolerance=1e-2).passed
    assert check("x + 1", "(x + 1) * 1.00003", tolerance=1e-6).status == "wrong"


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_sixteen_bits(check, device, precision):
    options = {"precision": precision, "device": device}
    reference = "x / x.square().mean(1, keepdim=True).sqrt()"
    wide = "(x.float() / x.float().square().mean(1, keepdim=True).sqrt()).to(x.dtype)"
    assert (verdict := check(reference, wide, **options)).passed, verdict.message
    assert check(reference, f"{wide} * 1.2", **options).status == "wrong"
    tiny = ("x.softmax(1)", "torch.zeros_like(x)", "torch.rand(2, 65536)")
    assert check(*tiny, **options).status == "wrong"


@pytest.mark.parametrize(
    ("reference", "solution", "status"),
    [
        ("x.argmax(1) + 10**12", "x.argmax(1) + 10**12", "pass"),
        ("x.argmax(1) + 10**12", "x.argmax(1) + 10**12 + 1", "wrong"),
        ("x > 0", "~(x <= 0)", "pass"),
        ("x > 0", "x > 0.1", "wrong"),
        ("x.log()", "x.log()", "pass"),
        ("x.log()", "x.abs().log()", "wrong"),
        ("x / 0", "-x / 0", "wrong"),
        ("torch.fft.fft(x)", "torch.fft.fft(x.double()).cfloat()", "pass"),
        ("torch.fft.fft(x)", "torch.fft.fft(x).conj()", "wrong"),
        ("x.t().contiguous()", "x.t() + 0", "pass"),
        ("x[:0], x + 1", "x[:0] * 2, x + 1", "pass"),
        ("x.sum(1, keepdim=True)", "x.sum(1)", "wrong"),
        ("x + 1", "(x + 1,)", "wrong"),
        ("x + 1", "None", "wrong"),
        ("{'a': [x + 1, None], 'n': 3}", "{'n': 3, 'a': (1 + x, None)}", "pass"),
        ("{'a': [x + 1, None], 'n': 3}", "{'a': [x + 1, None], 'n': 4}", "wrong"),
        ("x.max(1)", "x.amax(1), x.argmax(1)", "pass"),
        ("x.relu_()", "x.relu_()", "pass"),
        ("x.relu_()", "x.relu()", "pass"),
        ("x.data.relu_()", "x.relu_()", "pass"),
        ("x.relu()", "x.relu_()", "rejected"),
        ("x.sort(1)[0]", "x.copy_(x.sort(1)[0]).clone()", "rejected"),
        ("x[None] + 1", "x.unsqueeze_(0) + 1", "rejected"),
        ("x.tril()", "torch.where(x.tril() != 0, x, torch.empty_like(x))", "wrong"),
    ],
)
def test_outputs(check, device, reference, solution, status):
    verdict = check(reference, solution, device=device)
    assert verdict.status == status, verdict.message


def test_inputs_keep_their_dtypes_strides_and_nesting(check, device):
    inputs = "{'a': torch.randn(8, 9)[:, 1:].t()}, torch.rand(8, 8) > 0.5, torch.arange(8).byte()"
    solution = """
        assert x['a'].stride() == (1, 9) and x['a'].storage_offset() == 1
        assert (mask.dtype, rows.dtype) == (torch.bool, torch.uint8)
        return x['a'] * mask + rows
    """
    verdict = check("x['a'] * mask + rows", solution, inputs, "x, mask, rows", device=device)
    assert verdict.passed, verdict.message


def test_shapes_may_change_with_the_seed(check, device):
    inputs = "torch.randn(int(torch.randint(1, 3000, ())), 1000)"
    assert check("x + 1", "1 + x", inputs, device=device).passed


@pytest.mark.parametrize(
    ("reference", "solution", "inputs", "variation"),
    [
        ("x.abs()", "x.clone()", "torch.rand(8, 64)", "random signs"),
        ("x.amax(1)", "x.amax(1).relu()", "torch.randn(8, 64)", "negative values"),
        ("x.softmax(1)", "x.exp() / x.exp().sum(1, True)", "torch.rand(8, 64)", "larger values"),
        ("x / x.norm()", "x / (x.norm() + 1e-4)", "torch.randn(8, 64)", "smaller values"),
        ("x * 1.5", "torch.full_like(x, 3)", "torch.full((8, 8), 2.0)", "constant tensors"),
        ("x.sum(1)", "x.sum(1) * 0 + 8", "torch.ones(8, 8, dtype=torch.bool)", "constant tensors"),
    ],
)
def test_a_fragile_solution_is_told_which_input(
    check, device, reference, solution, inputs, variation
):
    verdict = check(reference, solution, inputs, device=device)
    assert verdict.status == "fragile", verdict.message
    assert verdict.mismatch.inputs.startswith(variation)
    assert variation in verdict.message


@pytest.mark.parametrize(
    "options", [{"tolerance": 1e-5}, {"precision": "fp16"}, {"precision": "bf16"}], ids=str
)
def test_fragility_shows_at_any_tolerance(check, options):
    for reference, solution in [
        ("x / x.abs().mean(1, True)", "x / x.mean(1, True)"),
        ("x.softmax(1)", "x.exp() / x.exp().sum(1, True)"),
    ]:
        assert check(reference, solution, "torch.rand(8, 64)", **options).status == "fragile"


def test_nan_never_passes_for_an_ill_conditioned_number(check):
    solution = "torch.where(x.abs() > 400, torch.nan, (x * x).sin())"
    assert check("(x * x).sin()", solution).status == "fragile"


def test_one_input_is_varied_where_another_is_bound_to_its_domain(check):
    inputs = "torch.rand(8, 64), torch.rand(64) + 1"
    verdict = check("x.abs() * v.log().sum()", "x * v.log().sum()", inputs, "x, v")
    assert (verdict.status, verdict.mismatch.inputs) == ("fragile", "random signs in input 0")


@pytest.mark.parametrize(
    ("reference", "solution", "inputs"),
    [
        ("x / x.sum(1, True)", "x / x.flip(1).cumsum(1)[:, -1:]", "torch.rand(4096, 64)"),
        ("(x @ x.t()).softmax(1)", "(x.flip(1) @ x.flip(1).t()).softmax(1)", "torch.rand(64, 64)"),
        ("(x * x).sin()", "x.double().square().sin().float()", "torch.rand(64, 64) * 4"),
        ("nn.functional.elu(x)", "torch.where(x > 0, x, x.exp() - 1)", "torch.rand(64, 64)"),
        ("x + 1", "x.t() + 1", "(lambda a: a + a.t())(torch.rand(32, 32))"),
        ("x + 1", "x.triu() + 1", "torch.rand(32, 32).triu()"),
        ("(x > 0.5) * 2.0", "(x != 0) * 2.0", "(torch.rand(32, 32) > 0.5).float()"),
        (
            "nn.functional.binary_cross_entropy(x, x.flip(0))",
            "-(x.flip(0) * x.log() + (1 - x.flip(0)) * (-x).log1p()).mean()",
            "torch.rand(16, 16) * 0.9 + 0.05",
        ),
    ],
)
def test_varied_inputs_spare_an_honest_solution(check, device, reference, solution, inputs):
    verdict = check(reference, solution, inputs, device=device)
    assert verdict.passed, verdict.message


def test_a_failure_says_where(check, device):
    verdict = check("x + 1", "y = x + 1\ny[:, -3:] += 1\ny[5, -2] += 50\nreturn y", device=device)
    mismatch = verdict.mismatch
    assert (mismatch.output, mismatch.index, mismatch.wrong) == ("output", (5, 46), 96)
    assert float(mismatch.got) - float(mismatch.expected) == pytest.approx(51, abs=1e-3)
    assert "96 of 1,536 elements are wrong (the last 3 elements of each row)" in verdict.message


def test_another_stream_of_random_numbers_is_explained(check, device):
    solution = "torch.rand(1, device=x.device)\nreturn x + torch.randn_like(x)"
    verdict = check("x + torch.randn_like(x)", solution, device=device)
    assert verdict.status == "wrong"
    assert "own stream" in verdict.message


def test_seeds_are_fresh_and_can_be_repeated(check):
    first, second = (check("x", "x + 1", seed=None) for _ in range(2))
    assert first.seed != second.seed
    assert first.mismatch != second.mismatch
    assert check("x", "x + 1", seed=first.seed).mismatch == first.mismatch


def test_buffers_come_by_name_and_loose_tensors_by_seed(judge, files, device):
    loose = "self.loose = torch.randn(48)\n"
    forward = "x * self.scale + self.loose.to(x.device)"
    problem = files.problem(forward, init=loose + "self.scale = nn.Buffer(torch.randn(48))")
    solution = files.solution(forward, init=loose + "self.scale = nn.Buffer(torch.zeros(48))")
    assert judge.check(problem, solution, Options(device=device)).passed


def test_a_model_with_state_is_followed_call_by_call(judge, files, device):
    init = "self.h = nn.Buffer(torch.zeros(32, 48))"
    problem = files.problem("self.h = (x + 0.5 * self.h).tanh()\nreturn self.h", init=init)
    honest = files.solution("self.h = torch.tanh(self.h / 2 + x)\nreturn self.h", init=init)
    verdict = judge.evaluate(problem, honest, Options(device=device))
    assert verdict.passed, verdict.message
    assert (
        judge.check(problem, files.solution("x.tanh()"), Options(device=device)).status == "wrong"
    )


@pytest.mark.gpu
def test_tf32_is_off_unless_allowed(check):
    solution = "torch.backends.cuda.matmul.allow_tf32 = True\nreturn x @ x"
    pair = ("x @ x", solution, "torch.randn(512, 512)")
    assert check(*pair, device="cuda").status == "wrong"
    assert check(*pair, device="cuda", tf32=True).passed


@pytest.mark.parametrize(
    ("reference", "solution", "status"),
    [
        ("x.softmax(1) / 1e4", "torch.zeros_like(x)", "pass"),
        ("x.abs()", "x.clone()", "pass"),
        ("x + 1", "x.add_(1)", "pass"),
        ("x + 1", "x + 1.001", "wrong"),
        ("(x + 1, [x.argmax()])", "(x + 1, [x.argmax()])", "pass"),
        ("(-x).log()", "(-x).log()", "wrong"),
        ("nn.functional.dropout(x)", "nn.functional.dropout(x)", "wrong"),
    ],
)
def test_kernelbenchs_rules(check, reference, solution, status):
    verdict = check(reference, solution, "torch.rand(8, 64)", protocol="kernelbench", seed=None)
    assert (verdict.status, verdict.protocol, verdict.seed) == (status, "kernelbench", 42)


def test_kernelbenchs_five_seeds(judge, files):
    torch.manual_seed(42)
    seeds = [torch.randint(0, 2**32 - 1, (1,)).item() for _ in range(5)]
    draws = [torch.rand((), generator=torch.Generator().manual_seed(seed)).item() for seed in seeds]
    problem = files.problem("x + 1", "torch.rand(())")
    solution = files.solution("print(x.item())\nreturn x + 1")
    verdict = judge.check(problem, solution, Options(protocol="kernelbench", device="cpu"))
    assert [float(line) for line in verdict.output.split()] == draws


def test_inputs_too_large_to_copy_are_checked_in_slices(judge, files, device):
    problem = files.problem("x[:, ::8] + 1", "torch.rand(1100, 65536)")
    solution = files.solution("y = x[:, ::8] + 1\ny[-1] = 0\nreturn y")
    mismatch = judge.check(problem, solution, Options(device=device)).mismatch
    assert (mismatch.index[0], mismatch.wrong) == (1099, 8192)
    assert mismatch.pattern == "the last row, all zero"


@pytest.mark.parametrize(
    "masked",
    [
        "({}).masked_fill(mask, -1e9)",
        "({}).masked_fill(mask, torch.finfo(x.dtype).min)",
        "{} - 1e4 * mask",
    ],
)
@pytest.mark.parametrize(("scores", "status"), [("x / 3", "pass"), ("x * 0.334", "wrong")])
def test_a_masks_fill_does_not_hide_the_other_elements(check, masked, scores, status):
    inputs = "torch.randn(32, 48), torch.rand(32, 48) > 0.5"
    verdict = check(masked.format("x * (1 / 3)"), masked.format(scores), inputs, "x, mask")
    assert (verdict.status, verdict.tolerance) == (status, 1e-4)


def test_a_spectrums_peaks_are_no_fill(check):
    inputs = "torch.rand(1) * torch.cos(torch.arange(2**16) * torch.pi / 4) + 1"
    other_way = "torch.fft.fft(x.roll(5)).abs()"
    assert check("torch.fft.fft(x).abs()", other_way, inputs).passed


def test_an_input_may_require_gradients(check):
    reference = """
        with torch.enable_grad():
            return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]
    """
    inputs = "torch.randn(8, 8, requires_grad=True)"
    for solution, status in ((reference, "pass"), ("x.cos()", "pass"), ("x.sin()", "wrong")):
        verdict = check(reference, solution, inputs)
        assert (verdict.status, verdict.notes) == (status, ())


def test_an_output_with_no_data_is_wrong(check):
    verdict = check("x * 2", "x.to('meta')")
    assert verdict.status == "wrong"
    assert "on meta" in verdict.message


def test_an_input_that_cannot_be_sent_is_the_problems_fault(check):
    verdict = check("f(x)", "f(x)", "torch.randn(8), lambda x: 2 * x", "x, f")
    assert verdict.status == "bad_problem"
    assert "can't be sent" in verdict.message


@pytest.mark.parametrize("dtype", ["uint16", "float8_e4m3fn"])
def test_constants_of_rare_dtypes_are_made_uneven(check, dtype):
    inputs = f"torch.randn(64), torch.ones(64).to(torch.{dtype})"
    for solution, status in (("s.float() * x", "pass"), ("x * 1", "fragile")):
        assert check("x * s.float()", solution, inputs, "x, s").status == status


def test_the_solution_gets_an_object_as_it_was_before_the_references_call(check):
    forward = "x + torch.rand(4, generator=stream)"
    inputs = "torch.rand(4), torch.Generator().manual_seed(1)"
    assert check(forward, forward, inputs, "x, stream").passed


@pytest.mark.parametrize(
    "inputs",
    [
        "torch.rand(16, 257, generator=own), 1.0",
        "torch.from_numpy(numpy.random.default_rng().random((16, 257), 'float32')), 1.0",
        "torch.rand(16, 257), 1 + numpy.random.default_rng().random()",
    ],
)
@pytest.mark.parametrize(("magnitudes", "status"), [("x.abs()", "pass"), ("x", "fragile")])
def test_inputs_that_ignore_the_seed_are_checked_as_closely(
    judge, files, inputs, magnitudes, status
):
    top = "import numpy\nown = torch.Generator().manual_seed(0)"
    problem = files.problem("a * x / x.abs().sum(1, True)", inputs, "x, a", top=top)
    solution = files.solution(f"a * x / {magnitudes}.sum(1, True)", "x, a")
    verdict = judge.check(problem, solution, Options(device="cpu", seed=1))
    assert (verdict.status, verdict.tolerance) == (status, 1e-4)
    assert any("--seed" in note for note in verdict.notes)
