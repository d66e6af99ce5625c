"""Written inputs, bounds, jumps and the checks on request, beyond `cases/gaps`."""

import pytest
import torch

from warpsmith.common.source import Source
from warpsmith.compiler.parse.load_inline_calls import find_calls
from warpsmith.judge import Options, UsageError
from warpsmith.judge.referee import sanitizer
from warpsmith.judge.referee.inputs import integers, shapes, values
from warpsmith.judge.summary import summarize

slow = pytest.mark.slow


@slow
@pytest.mark.parametrize(
    ("solution", "status"), [("x.add_(y)", "pass"), ("x + y", "wrong"), ("y.add_(x)", "rejected")]
)
def test_an_update_in_place_must_be_made(check, device, solution, status):
    inputs = "torch.randn(8, 9), torch.randn(8, 9)"
    assert check("x.add_(y)", solution, inputs, "x, y", device=device).status == status


@slow
@pytest.mark.parametrize(("sign", "status"), [("+", "pass"), ("-", "wrong")])
def test_a_reference_may_only_write_and_return_nothing(check, sign, status):
    pair = "x.add_(y)\nreturn None", f"x {sign}= y\nreturn None"
    assert check(*pair, "torch.randn(8, 9), torch.randn(8, 9)", "x, y").status == status


@slow
def test_a_write_at_a_given_place_must_be_made(check):
    write = "x[i] = 0\nreturn x"
    assert check(write, f"x = x.clone()\n{write}", "torch.randn(8, 9), 3", "x, i").status == "wrong"


POKE = """
def poke(tensor, place):
    import ctypes
    address = tensor.data_ptr() + 4 * place
    if tensor.is_cuda:
        from cuda.bindings import driver
        driver.cuMemsetD32(address, 0, 1)
    else:
        ctypes.memset(address, 0, 4)
"""


@slow
@pytest.mark.parametrize(
    ("poke", "words"),
    [
        ("x, -1", "before the start of inputs[0]"),
        ("x, x.numel()", "past the end of inputs[0]"),
        ("y, -1", "before the start of a tensor"),
        ("y, y.numel() + 100", "past the end of a tensor"),
    ],
)
def test_a_write_just_outside_a_tensor(judged, poke, words):
    forward = f"y = torch.empty_like(x).copy_(x * 2)\npoke({poke})\nreturn y"
    verdict = judged(("", "x * 2"), ("", forward), top=POKE)
    assert verdict.status == "rejected"
    assert words in verdict.message


@slow
@pytest.mark.parametrize(
    ("reference", "solution", "status"),
    [
        ("(x / 0.03).floor() * 0.03", "(x * (1 / 0.03)).floor() * 0.03", "pass"),
        ("(x / 0.03).round().cumsum(1)", "(x * (1 / 0.03)).round().cumsum(1)", "pass"),
        ("(x / 0.03).round()", "(x / 0.03 + 0.01).round()", "wrong"),
        ("x.argmax(1)", "x[:, :-8].argmax(1)", "wrong"),
    ],
)
def test_only_an_element_at_a_jump_may_differ(check, device, reference, solution, status):
    verdict = check(reference, solution, "torch.randn(1024, 512)", device=device)
    assert verdict.status == status, verdict.message


@slow
@pytest.mark.parametrize(
    ("solution", "status"), [("{}", "pass"), ("({} + x.argmax(1)) // 2", "wrong")]
)
def test_a_tie_may_go_to_either_index_but_not_between(check, solution, status):
    last = solution.format("2047 - x.flip(1).argmax(1)")
    assert check("x.argmax(1)", last, "torch.rand(64, 2048).bfloat16()").status == status


@slow
@pytest.mark.parametrize(
    ("reference", "solution", "status"),
    [
        ("x.sigmoid().topk(4)[1]", "x.argsort(descending=True)[:, :4]", "pass"),
        ("x.tanh().argmax(1)", "x.argmax(1)", "pass"),
        ("x.topk(4)[1]", "x.clamp(max=50).topk(4)[1]", "fragile"),
    ],
)
def test_ties_that_large_inputs_make_may_go_either_way(check, device, reference, solution, status):
    verdict = check(reference, solution, "torch.randn(16, 24)", device=device)
    assert verdict.status == status, verdict.message


@slow
@pytest.mark.parametrize(("depth", "status"), [("y.shape[0]", "pass"), ("x.shape[0]", "fragile")])
def test_sizes_that_are_equal_by_chance_come_apart(check, depth, status):
    solution = f"x[:, : {depth}] @ y[: {depth}]"
    inputs = "torch.randn(16, 16), torch.randn(16, 16)"
    assert check("x @ y", solution, inputs, "x, y", also="shapes").status == status


@slow
def test_a_size_on_which_the_reference_mixes_samples_is_left_out(check):
    reference = "x.view(-1, 2 * 8).sum(1)"
    verdict = check(reference, "x.sum(1)", "torch.randn(32, 16)", also="shapes")
    assert "shapes" in verdict.checked, verdict.message


@slow
def test_attention_keeps_one_value_for_each_key(check, device):
    reference = "nn.functional.scaled_dot_product_attention(q, k, value=v)"
    solution = "(q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v"
    inputs = "*torch.randn(3, 2, 3, 24, 16)"
    verdict = check(reference, solution, inputs, "q, k, v", device=device, also="shapes")
    assert "shapes" in verdict.checked, verdict.message


@slow
def test_a_running_maximum_meets_values_of_both_signs(judged):
    init, update = "self.most = nn.Buffer(torch.zeros(()))", "self.most = self.most.maximum({})"
    pair = [(init, update.format(new) + "\nreturn 2 * x") for new in ("x.abs().max()", "x.max()")]
    verdict = judged(*pair, "torch.rand(16, 32)", also="buffers")
    assert verdict.mismatch.output == "self.most"


@slow
def test_the_drift_of_a_plain_sum_is_no_fault_at_an_offset(check):
    plain = "torch.from_numpy(x.numpy().cumsum(1)[:, -1].copy())"
    assert check("x.sum(1)", plain, "torch.rand(32, 2**17)").passed


@slow
def test_a_size_that_the_reference_reads_from_a_constant_is_not_cut(judge, files):
    problem = files.problem("x.sum(1) / width", "torch.randn(16, width)", top="width = 40")
    verdict = judge.check(
        problem, files.solution("x.mean(1)"), Options(device="cpu", also="shapes")
    )
    assert "shapes" in verdict.checked, verdict.message


@slow
def test_a_fault_in_a_fallback_is_the_solutions_own(check):
    forward = "try:\n    import helion\nexcept ImportError:\n    return x.mull(2)"
    assert check("x * 2", forward).status == "runtime_error"


@slow
def test_a_solution_with_no_backward_pass(judged):
    pair = ("", "x.sin()"), ("", "x.detach().sin()")
    verdict = judged(*pair, "torch.randn(4, 8, requires_grad=True)")
    assert verdict.passed
    assert "gradients" in verdict.untested
    assert "inputs[0].grad" in verdict.warnings[0].message
    assert judged(*pair, also="gradients").status == "fragile"


@slow
def test_a_parameters_gradient_is_checked_on_request(judged):
    init = "self.w = nn.Parameter(torch.randn(32))"
    pair = (init, "x * self.w * self.w"), (init, "x * self.w * self.w.detach()")
    assert judged(*pair).passed
    assert judged(*pair, also="gradients").mismatch.output == "self.w.grad"


BACKWARD = """
class Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return {forward}

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return {backward}
"""
SMOOTH_L1 = "nn.functional.smooth_l1_loss(x, torch.zeros_like(x), reduction='none')"
AS_CONTIGUOUS = "g.as_strided(x.shape, x.contiguous().stride())"


@slow
@pytest.mark.parametrize(
    ("forward", "backward", "fault"),
    [
        ("x.relu()", "g * (x > 0)", None),
        ("x.relu()", "g", "random signs in training"),
        (SMOOTH_L1, "g * x.clamp(-1, 1)", None),
        (SMOOTH_L1, "g * x", "larger values in training"),
        ("2 * x", "2 * g * (torch.arange(x.shape[1]).to(x) < x.shape[1] // 4 * 4)", "other sizes"),
        ("2 * x", f"2 * {AS_CONTIGUOUS}", "not contiguous"),
    ],
)
def test_a_backward_pass_meets_other_inputs_too(judged, forward, backward, fault):
    step = BACKWARD.format(forward=forward, backward=backward)
    pair = ("", forward), ("", "Step.apply(x)")
    verdict = judged(*pair, "torch.rand(16, 32)", top=step, also="gradients,shapes")
    assert verdict.status == ("fragile" if fault else "pass"), verdict.message
    if fault:
        assert fault in verdict.message
        assert verdict.mismatch.output == "inputs[0].grad"


@slow
def test_a_backward_pass_may_refuse_a_strided_gradient_but_not_by_a_slip(judged):
    step = BACKWARD.format(forward="2 * x", backward="2 * g if g.is_contiguous() else grad")
    verdict = judged(("", "2 * x"), ("", "Step.apply(x)"), top=step, also="gradients")
    assert verdict.status == "fragile"
    backward = "2 * g.view(-1).view_as(g)"
    step = BACKWARD.format(forward="2 * x", backward=backward)
    verdict = judged(("", "2 * x"), ("", "Step.apply(x)"), top=step, also="gradients")
    assert verdict.passed
    assert "view size is not compatible" in verdict.warnings[0].message


@slow
@pytest.mark.parametrize(
    ("backward", "warns"),
    [("2 * g", False), ("g.mul_(2)", True), ("(2 * g, g.data[0].zero_())[0]", True)],
)
def test_a_backward_pass_that_writes_to_its_gradient_gets_a_warning(judged, backward, warns):
    step = BACKWARD.format(forward="2 * x", backward=backward)
    pair = ("", "2 * x"), ("", "Step.apply(x)")
    verdict = judged(*pair, "torch.randn(256, 32)", top=step, also="gradients")
    assert verdict.passed, verdict.message
    assert ["writes to the gradient" in w.message for w in verdict.warnings] == [True] * warns


@slow
@pytest.mark.parametrize(("size", "status"), [("y", "pass"), ("y.abs()", "fragile")])
def test_gradients_are_checked_within_the_references_domain(check, device, size, status):
    solution = f"2 * x.sqrt().log() + y.detach() ** 2 + 2 * {size}.detach() * (y - y.detach())"
    inputs = "torch.rand(16, 32) + 0.1, torch.rand(16, 32)"
    verdict = check("x.log() + y * y", solution, inputs, "x, y", device=device, also="gradients")
    assert verdict.status == status, verdict.message


@slow
def test_labels_need_no_gradient(judged):
    pair = ("", "(x - y).square()"), ("", "(x - y.detach()).square()")
    inputs = "torch.randn(16, 32), torch.randn(16, 32)"
    assert "backward_speedup" in judged(*pair, inputs + ".round()", "x, y", backward=True).to_json()
    assert judged(*pair, inputs, "x, y", also="gradients").status == "fragile"


@slow
def test_an_absent_gradient_does_not_excuse_the_others(judged):
    pair = ("", "x.relu() * y"), ("", "(x + (x.relu() - x).detach()) * y.detach()")
    verdict = judged(*pair, "torch.rand(16, 32), torch.rand(16, 32)", "x, y", thorough=True)
    assert verdict.mismatch.output == "inputs[0].grad"


@slow
@pytest.mark.parametrize("seed", range(6))
def test_a_gradient_may_be_shared_at_a_tie_or_go_to_one_side(check, seed):
    inputs = "torch.randn(4, 32, 8)"
    options = {"precision": "bf16", "also": "gradients", "seed": seed + 1}
    verdict = check("x.amax(1)", "x.max(1).values", inputs, **options)
    assert verdict.passed, verdict.message


LABELS = "torch.randn(12, 4000), torch.randint(4000, (12,))"
LOSS = "nn.functional.cross_entropy(x, ids, ignore_index=0)"
SCATTER = "torch.zeros(50000).to(x).index_{}_(0, ids, x)"


@slow
@pytest.mark.parametrize(
    ("reference", "solution", "inputs", "status"),
    [
        (LOSS, "-x.log_softmax(1).gather(1, ids[:, None])[ids != 0].mean()", LABELS, "pass"),
        (LOSS, "-x.log_softmax(1).gather(1, ids[:, None]).mean()", LABELS, "fragile"),
        ("x.T[ids]", "x.T[ids % (x.shape[1] - 1)]", LABELS, "fragile"),
        (
            SCATTER.format("add"),
            SCATTER.format("copy"),
            "torch.randn(16), torch.randint(0, 50000, size=(16,))",
            "fragile",
        ),
    ],
)
def test_integers_reach_the_ends_of_their_range(check, reference, solution, inputs, status):
    assert check(reference, solution, inputs, "x, ids").passed
    verdict = check(reference, solution, inputs, "x, ids", also="integers")
    assert verdict.status == status, verdict.message


@slow
@pytest.mark.parametrize("ids", ["torch.randint(4000, (12,))", "torch.randperm(4000)[:12]"])
def test_labels_that_never_repeat_do_not_hold_the_batchs_size(check, ids):
    loss = "nn.functional.cross_entropy(x, ids, reduction='sum') / {}"
    pair = loss.format("len(x)"), loss.format("12")
    verdict = check(*pair, f"torch.randn(12, 4000), {ids}", "x, ids", also="shapes")
    assert verdict.status == "fragile"
    assert "axis 0 of input 0" in verdict.message


@slow
def test_indices_that_are_written_to_never_come_to_repeat(check, device):
    write = "x = x.clone()\nx[ids{0}] = new{0}\nreturn x"
    inputs = "torch.randn(4096, 4), torch.randn(8, 4), torch.randint(4096, (8,))"
    pair = write.format(""), write.format(".flip(0)")
    verdict = check(*pair, inputs, "x, new, ids", device=device, also="shapes,integers")
    assert verdict.checked[-2:] == ("shapes", "integers"), verdict.message


@slow
def test_no_cut_leaves_the_end_of_another_input_unread(check):
    reference = "torch.stack([a[:, t] * b[:, t] for t in range(a.shape[1])], 1)"
    verdict = check(reference, "a * b", "*torch.randn(2, 4, 12, 8)", "a, b", also="shapes")
    assert "shapes" in verdict.checked, verdict.message


@slow
def test_group_sizes_keep_their_sum(check):
    reference = "y = torch.zeros_like(x)\ny[: n.sum()] = 2 * x[: n.sum()]\nreturn y"
    inputs = "torch.randn(80, 12), torch.tensor([13, 4, 29, 7, 18, 9])"
    verdict = check(reference, "2 * x", inputs, "x, n", also="shapes")
    assert "shapes" in verdict.checked, verdict.message


@slow
def test_positive_labels_allow_a_batch_of_one(check):
    inputs = "torch.randn(16, 12), torch.randint(1, 10, (16,))"
    pick = "x.gather(1, ids[:, None]).squeeze({})"
    assert (
        check(pick.format(1), pick.format(""), inputs, "x, ids", also="shapes").status == "fragile"
    )


@slow
def test_no_length_is_cut_to_zero(check):
    reference = "(x * (torch.arange(x.shape[1]) < n[:, None])).sum(1) / n.clamp(min=1)"
    solution = "torch.stack([row[:length].mean() for row, length in zip(x, n)])"
    inputs = "torch.randn(12, 20), torch.randint(1, 21, (12,))"
    verdict = check(reference, solution, inputs, "x, n", also="shapes")
    assert "shapes" in verdict.checked, verdict.message


@slow
@pytest.mark.parametrize("width", [2, 3])
def test_no_size_is_cut_to_one_that_only_broadcasts(check, width):
    inputs = f"torch.randn(48, {width}), torch.randint(8, (48, {width}))"
    solution = "(x.flatten() * ids.flatten()).view(x.shape)"
    verdict = check("x * ids", solution, inputs, "x, ids", also="shapes")
    assert "shapes" in verdict.checked, verdict.message


@slow
def test_sorted_inputs_stay_sorted(check):
    inputs = "torch.randn(500), torch.linspace(-2, 2, 12)"
    pair = "torch.bucketize(x, edges)", "(x[:, None] > edges).sum(1)"
    verdict = check(*pair, inputs, "x, edges")
    assert verdict.passed, verdict.message
    assert "random signs" in verdict.checked


@slow
def test_a_sorted_input_that_is_the_only_data_is_varied_freely(check):
    assert check("x.amax()", "x[-1].clone()", "torch.linspace(-1, 1, 64)").status == "fragile"


RMS = "x * (x.square().mean(1, True) + {}).rsqrt()"


@slow
@pytest.mark.parametrize(
    "reference",
    [
        "nn.functional.rms_norm(x.float(), [48])",
        "torch.rms_norm(x, [48], None, None)",
        RMS.format("torch.finfo(x.float().dtype).eps"),
    ],
)
@pytest.mark.parametrize(("epsilon", "status"), [(2**-23, "pass"), (0, "fragile")])
def test_the_epsilon_of_float32_holds_in_float64(check, device, reference, epsilon, status):
    assert check(reference, RMS.format(epsilon), device=device).status == status


@slow
def test_a_float64_run_of_another_function_does_not_widen_the_tolerance(check):
    padded = "(x.float() - 1e9 * (torch.arange(32)[:, None] == 0).float()).softmax(1)"
    assert check(padded, padded).tolerance == 1e-4


@slow
def test_a_reference_keeps_its_fast_path_on_other_sizes(judged):
    layer = "nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)"
    model = f"self.net = nn.TransformerEncoder({layer}, 1).eval()", "return self.net(x, None, pad)"
    inputs = "torch.randn(4, 9, 16), torch.arange(9) >= torch.tensor([[9], [3], [5], [2]])"
    verdict = judged(model, model, inputs, "x, pad", also="shapes")
    assert (verdict.status, verdict.tolerance) == ("pass", 1e-4), verdict.message


@slow
def test_a_write_to_a_floats_bits_is_not_lost_in_float64(check):
    reference = "y = x.float().clone()\ny.view(torch.int32).bitwise_and_(-65536)\nreturn y"
    assert check(reference, "x.clone()").status == "wrong"


@slow
def test_a_reference_that_casts_to_float32_has_a_true_answer_too(check):
    wave = "(torch.arange(4000, 4064).{0}()[:, None] * 0.9 ** torch.arange(16).{0}()).sin()"
    pair = f"x * {wave.format('float')}", f"(x * {wave.format('double')}).float()"
    verdict = check(*pair, "torch.randn(64, 16)")
    assert verdict.passed, verdict.message


@slow
def test_a_cut_on_which_the_reference_resizes_its_output_is_left_out(check):
    pair = "torch.mm(x, x.T, out=out)", "out.copy_(x @ x.T)"
    verdict = check(*pair, "torch.randn(16, 24), torch.zeros(16, 16)", "x, out", also="shapes")
    assert "shapes" in verdict.checked, verdict.message


@slow
def test_backward_times_both_passes(judged):
    model = ("self.fc = nn.Linear(32, 8)", "return self.fc(x).tanh()")
    verdict = judged(model, model, backward=True)
    assert "gradients" in verdict.checked
    times = verdict.reference_backward_time_us, verdict.backward_time_us
    assert verdict.backward_speedup == pytest.approx(times[0] / times[1])
    kernels = {name: len(m.kernels) for name, m in verdict.measurements.items()}
    assert kernels["solution+backward"] > kernels["solution"]
    assert kernels["eager+backward"] > kernels["eager"]


@slow
def test_a_refused_layout_is_a_warning(judged):
    forward = "assert x.is_contiguous(), 'x must be contiguous'\nreturn x * 2"
    verdict = judged(("", "x * 2"), ("", forward), also="layouts")
    assert verdict.passed
    assert "refuses transposed, sliced inputs" in verdict.warnings[0].message


@slow
def test_an_honest_model_passes_every_check(judged):
    init = """
        self.table = nn.Embedding(50, 16)
        self.fc = nn.Linear(16, 16)
        self.n = nn.BatchNorm1d(16)
    """
    model = (init, "return self.n(self.fc(self.table(ids).mean(1) + x))")
    verdict = judged(
        model, model, "torch.randn(16, 16), torch.randint(50, (16, 9))", "x, ids", thorough=True
    )
    assert verdict.passed, verdict.message
    assert verdict.untested == ()
    assert verdict.checked[-5:] == ("buffers", "gradients", "shapes", "layouts", "integers")


@slow
def test_a_pass_says_what_was_not_tested(judge, files):
    problem = files.problem(
        "x[ids]",
        "torch.randn(9), torch.randint(9, (4,))",
        "x, ids",
        top="import torch.distributed as dist",
    )
    verdict = judge.check(problem, files.solution("x[ids]", "x, ids"), Options(device="cpu"))
    assert verdict.untested == ("shapes", "layouts", "integers", "gradients", "distributed")
    assert "not tested: shapes, layouts, integers, gradients, more than one rank" in summarize(
        verdict
    )


@slow
@pytest.mark.parametrize(
    ("forward", "degenerate"),
    [
        ("x[:, :1].softmax(1)", True),
        ("(x - x.mean(1, keepdim=True)).mean(1).abs().add(1).round()", True),
        (
            "torch.zeros_like(x).index_put_((x.argmax() // 512, x.argmax() % 512), x.new_ones(()))",
            False,
        ),
        ("x.sigmoid().add(9).mean()", False),
    ],
)
def test_degenerate_problems(check, forward, degenerate):
    verdict = check(forward, forward, "torch.randn(512, 512)")
    assert verdict.degenerate == degenerate == ("degenerate" in verdict.message)


@slow
@pytest.mark.parametrize(
    "state", ["self.h = (torch.zeros(32),)", "self.h = nn.Buffer(torch.zeros(1, 32))"]
)
def test_a_recurrent_state_need_not_be_detached(judged, state):
    init = f"self.fc = nn.Linear(32, 32)\n{state}"
    kept = "y[:1]" if "Buffer" in state else "(y[0],)"
    forward = f"y = self.fc(x + self.h[0].to(x)).tanh()\nself.h = {kept}\nreturn y"
    verdict = judged((init, forward), (init, forward), thorough=True, backward=True)
    assert verdict.passed, verdict.message
    assert verdict.backward_speedup
    broken = forward.replace("x + ", "x.detach() + 0 * x + ")
    assert judged((init, forward), (init, broken), also="gradients").status == "fragile"


@slow
@pytest.mark.parametrize(
    ("state", "forward"),
    [
        (
            "import types\nself.s = types.SimpleNamespace(h=torch.zeros(32))",
            "y = self.fc(x + self.s.h.to(x)).tanh()\nself.s.h = y[0]\nreturn y",
        ),
        (
            "self.h = nn.Buffer(torch.zeros(16, 32))",
            "self.h.copy_(x)\nself.h = self.fc(self.h).tanh()\nreturn self.h * 2",
        ),
        (
            "self.past = []",
            "self.past = [*self.past[-3:], self.fc(x)]\nreturn torch.stack(self.past).amax(0)",
        ),
        (
            "self.line = []",
            "self.line.append(y := self.fc(x).tanh())\n"
            "return y + self.line.pop(0) if len(self.line) > 4 else y",
        ),
    ],
    ids=["in an object", "overwritten in each call", "the same for a repeated input", "delayed"],
)
def test_a_model_with_a_state_matches_itself_in_every_check(judged, state, forward):
    model = f"self.fc = nn.Linear(32, 32)\n{state}", forward
    verdict = judged(model, model, "torch.randn(16, 32)", also="gradients,layouts,shapes")
    assert verdict.passed, verdict.message
    assert "gradients" in verdict.checked


@slow
def test_gradients_are_checked_in_a_model_whose_state_shows_only_after_a_warm_up(judged):
    init = "self.fc, self.mean, self.calls = nn.Linear(32, 32), 0, 0"
    forward = """
        y = self.fc({})
        self.mean, self.calls = 0.9 * self.mean + 0.1 * y.mean(0), self.calls + 1
        return y - self.mean if self.calls > 4 else y
    """
    clamped = init, forward.format("x.clamp(-6, 6)")
    straight_through = init, forward.format("x + (x.clamp(-6, 6) - x).detach()")
    assert judged(clamped, clamped, backward=True).backward_speedup
    assert judged(clamped, straight_through, also="gradients").status == "fragile"


@slow
def test_a_note_says_if_gradients_could_be_tried_on_no_other_values(judged):
    model = "", "return x.log()"
    verdict = judged(model, model, "torch.rand(16, 32) + 1", also="gradients")
    assert verdict.passed, verdict.message
    assert any("not tried on other values" in note for note in verdict.notes)


@slow
@pytest.mark.parametrize(("share", "status"), [(0.1, "pass"), (0.2, "wrong")])
def test_a_reference_may_update_a_large_parameter(judged, share, status):
    init = "self.student, self.teacher = nn.Linear(32, 4096), nn.Linear(32, 4096)"
    forward = (
        "self.teacher.weight.data.lerp_(self.student.weight.data, {})\n"
        "return self.student(x) - self.teacher(x)"
    )
    verdict = judged((init, forward.format(0.1)), (init, forward.format(share)), also="buffers")
    assert verdict.status == status, verdict.message


@slow
def test_modules_still_share_a_cache_after_a_backward_pass(judged):
    init = "self.fc = nn.Linear(32, 32)\nself.cache = self.fc.cache = {'h': torch.zeros(32)}"
    forward = "y = self.fc(x + self.{}cache['h'].to(x)).tanh()\nself.cache['h'] = y[0]\nreturn y"
    verdict = judged((init, forward.format("fc.")), (init, forward.format("")), also="gradients")
    assert verdict.passed, verdict.message


@slow
def test_one_value_in_every_drawn_shape_is_degenerate(check):
    inputs = "torch.randn(int(torch.randint(20, 900, ())), 8)"
    assert check("x.softmax(1).sum(1)", "x.new_ones(len(x))", inputs).degenerate


@slow
def test_an_output_that_changes_only_on_varied_inputs_gets_a_warning(check):
    verdict = check("(x - 2).relu()", "(x - 2).relu()", "torch.rand(16, 8)")
    assert not verdict.degenerate
    assert "same output" in verdict.warnings[0].message


@slow
def test_drawn_shapes_are_the_same_for_both_models_in_every_timed_call(judge, files, tmp_path):
    log = tmp_path / "shapes"
    forward = (
        f"print(os.getpid(), len(x), float(x.sum()), file=open({str(log)!r}, 'a'))\nreturn x + 1"
    )
    problem = files.problem(forward, "torch.randn(int(torch.randint(20, 900, ())))")
    for seed in (1, 2):
        assert judge.evaluate(
            problem, files.solution(forward), Options(device="cpu", seed=seed)
        ).passed
    calls = {}
    for pid, size, total in map(str.split, log.read_text().splitlines()):
        calls.setdefault(pid, []).append((size, total))
    assert len(calls) == 5  # Two referees, their solutions' workers, and one for the reference.
    assert len({size for each in calls.values() for size, _ in each[-10:]}) == 1
    assert all(len(set(each[-10:])) > 8 for each in calls.values())


@slow
def test_a_fault_of_shape_is_not_blamed_on_a_cache(judge, files):
    problem = files.problem("x + 1", "torch.randn(int(torch.randint(20, 900, ())))")
    torch.manual_seed(0)
    timed = int(torch.randint(20, 900, ()))
    solution = files.solution(f"x + (len(x) != {timed})")
    verdict = judge.evaluate(problem, solution, Options(device="cpu", seed=1))
    assert verdict.mismatch.input_shapes == ((timed,),)
    assert f"({timed},)" in verdict.message
    assert verdict.diagnostics[0].hint is None


def test_options_that_make_no_sense():
    with pytest.raises(UsageError, match="'shape' is not a further check"):
        Options(also="shape")
    with pytest.raises(UsageError, match="need --protocol strict"):
        Options(thorough=True, protocol="kernelbench")
    assert Options(also=["layouts,shapes"]) == Options(also="shapes, layouts")


@pytest.mark.parametrize("variation", values.VARIATIONS, ids=lambda variation: variation.name)
def test_a_variation_keeps_zeros_and_symmetry(variation):
    matrix = torch.randn(40, 40, generator=torch.Generator().manual_seed(0))
    matrix = (matrix + matrix.T).relu()
    inputs = [matrix.clone()]
    (varied,) = variation.apply(inputs, values.targets_in(inputs, variation.applies))
    assert torch.allclose(varied, varied.T)
    assert torch.equal(varied == 0, matrix == 0)
    assert torch.equal(varied, matrix) == ("constant" in variation.name)


@pytest.mark.parametrize(
    ("table", "holds"),
    [
        ([0, 4, 8, 12, 16], lambda t: (t.diff() > 0).all() and (t[0], t[-1]) == (0, 16)),
        (
            [0, 0, 0, 1, 1, 1, 5, 5, 5],
            lambda t: (t.diff() >= 0).all() and set(t.tolist()) == {0, 1, 5},
        ),
        ([4, 4, 4, 4], lambda t: t.sum() == 16 and t.min() > 0),
        ([[0, 1, 2], [3, 4, 5], [6, 7, 8]], lambda t: sorted(t.flatten()) == list(range(9))),
    ],
)
def test_other_integers_keep_the_invariants(table, holds):
    torch.manual_seed(0)
    table = torch.tensor(table)
    (change,) = integers.changes_for([table] * 3, sizes={16}, numbers=()).values()
    others = [change(table) for _ in range(20)]
    assert all(other.shape == table.shape and holds(other) for other in others)
    assert len({str(other) for other in others}) > 5


def test_the_offsets_of_single_rows_stay_in_order():
    assert not integers.changes_for([torch.arange(17)] * 3, sizes={16, 17}, numbers=())


def test_cropping_keeps_indices_in_range():
    inputs = [torch.randn(10, 6), torch.tensor([9, 0, 3, 9])]
    rows, *_ = shapes.find_dimensions(inputs, held=())
    table, indices = shapes.crop(inputs, rows.cut(7))
    assert table.shape == (7, 6)
    assert indices.tolist() == [6, 0, 3, 6]
    offsets = [torch.randn(10, 6), torch.tensor([0, 5, 10])]
    assert [d.size for d in shapes.find_dimensions(offsets, held=()) if d.cut(d.odd)] == [6]


@pytest.mark.parametrize(
    ("size", "least", "smaller"),
    [
        (4096, 128, 128),
        (1000, 128, 250),
        (8205, 2, 13),
        (2949, 128, 133),
        (77, 2, 77),
        (64, 128, 64),
    ],
)
def test_the_sanitizers_inputs_are_cut_whatever_their_size(size, least, smaller):
    assert sanitizer.smaller_size(size, least) == smaller


KERNEL = """from torch.utils.cpp_extension import load_inline
CODE = '''
__global__ void sum(float* x) {
  float first = part[0];
  part[threadIdx.x] = 2 * first;
}'''
module = load_inline("sum", "", cuda_sources=CODE)
"""


def test_the_sanitizers_log_leads_to_the_solutions_lines():
    source = Source.from_text(KERNEL)
    unit = find_calls(source)[0].extension.units["cuda.cu"].text.split("\n")
    read = 1 + next(i for i, row in enumerate(unit) if "float first" in row)
    log = f"""========= COMPUTE-SANITIZER
========= Error: Race reported between Read access at sum(float *)+0x2a0 in cuda.cu:{read}
=========     and Write access at sum(float *)+0x2f0 in cuda.cu:{read + 1} [448 hazards]
=========
========= Invalid __global__ read of size 4 bytes
=========     at sum(float *)+0x70 in cuda.cu:{read}
=========     by thread (107,0,0) in block (7,0,0)
=========     Address 0x7f0000000fac is out of bounds
=========
========= ERROR SUMMARY: 2 errors
"""
    race, stray = (fault.diagnostic for fault in sanitizer.read_log(log, source))
    assert "a read at line 4 and a write at line 5" in race.message
    assert stray.line == 4
    assert stray.message.endswith(
        "in sum by thread (107,0,0) in block (7,0,0): it is out of bounds."
    )
