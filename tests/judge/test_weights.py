"""How a solution gets the reference's weights, and which of them it must use."""

import pytest

from warpsmith.judge import Options

pytestmark = pytest.mark.slow

GATED = "self.fc = nn.Linear(32, 32)\nself.gate = nn.Parameter(torch.zeros(1))"
STATISTICS = "self.norm = nn.BatchNorm1d(32).eval()"
ZEROED = "self.fc = nn.Linear(32, 32)\nnn.init.zeros_(self.fc.weight)"
FOLDED = """
n = nn.BatchNorm1d(32)
self.register_buffer("a", (n.weight / (n.running_var + n.eps).sqrt()).detach())
self.register_buffer("b", (n.bias - n.running_mean * self.a).detach())
"""
TWO_NORMS = "self.a = nn.LayerNorm(32)\nself.b = nn.LayerNorm(32)"
OTHER_ORDER = "self.second = nn.LayerNorm(32)\nself.first = nn.LayerNorm(32)"
NORM = ("self.norm = nn.LayerNorm(32)", "return self.norm(x)")
BUFFERS = "self.register_buffer('g', torch.ones(32))\nself.register_buffer('b', torch.zeros(32))"
SPARE_ZEROS = "self.zero = nn.Parameter(torch.zeros(32))\nself.norm = nn.LayerNorm(32)"
ASSIGNED = "self.g = nn.Parameter(torch.randn(1))\nself.g.data = torch.zeros(1)"
LARGE = "self.w = nn.Parameter(torch.zeros(2**15 + 1, 32))"
SUM = "\nself.register_buffer('total', self.w.detach().sum(0))"
OWN_ONES = "self.norm = nn.LayerNorm(32)\nself.spare = nn.Parameter(torch.ones(16, 1))"
STACKED = "self.g = nn.Parameter(torch.ones(2, 32))\nself.h = nn.Parameter(torch.zeros(2, 32))"
IN_TURN = "x * torch.layer_norm(torch.layer_norm(x, [32], self.g[0], self.h[0]), [32], {})"
SCALED = "self.fc = nn.Linear(32, 32)\nself.scale = nn.Parameter(torch.ones(32))"
LINEAR_NORM = "self.fc = nn.Linear(32, 32)\nself.norm = nn.LayerNorm(32)"
FLAT_NAMES = """
self.weight, self.bias = nn.Parameter(torch.randn(32, 32)), nn.Parameter(torch.zeros(32))
self.norm_weight, self.norm_bias = nn.Parameter(torch.ones(32)), nn.Parameter(torch.zeros(32))
"""
BY_HAND = "torch.layer_norm(x @ self.weight.T + self.bias, [32], self.norm_weight, {})"
SCALED_GATE = """
self.fc, self.gate = nn.Linear(32, 32), nn.Parameter(torch.ones(32))
self.gate.data.mul_(1e-6)
"""
PARTLY_SET = "self.b = nn.Parameter(torch.zeros(32))\nself.b.data[{}] = 1"
HEAD = "self.fc = nn.Linear(32, 1)"
FOLDED_GATE = (
    "\nself.w, self.b = (nn.Buffer((t.t() * self.gate).detach()) for t in self.fc.parameters())"
)
COPIED = """
self.fc, self.gate = nn.Linear(32, 32), nn.Parameter(torch.empty({0}))
self.gate.data.copy_(torch.zeros({0}))
"""
LOWERED = "self.fc, self.gate = nn.Linear(32, 32), nn.Parameter(torch.zeros(32))\nself.gate -= 2"
NO_BIAS = "self.fc, self.norm = nn.Linear(32, 32, False), nn.LayerNorm(32)"
ZERO_BIAS = """
self.packed = nn.Linear(32, 32)
self.packed.weight.copy_(self.fc.weight)
self.packed.bias.copy_(torch.zeros(32))
"""
PADDED = "self.table = nn.Parameter(torch.zeros(16, 32))\nself.table.data[1].zero_()"
ONE_ROW = PADDED.replace("zero_", "normal_")
IN_PLACE = "\nself.fc.weight.data *= self.scale"


@pytest.mark.parametrize(
    ("reference", "solution", "status"),
    [
        ((GATED, "x + self.gate * self.fc(x)"), (GATED, "x.clone()"), "fragile"),
        ((ZEROED, "x + self.fc(x)"), (ZEROED, "x + self.fc.bias"), "fragile"),
        ((STATISTICS, "return self.norm(x)"), (FOLDED, "x * self.a + self.b"), "pass"),
        (
            (OWN_ONES[:28], "return self.norm(x)"),
            (OWN_ONES, "return self.norm(x) * self.spare"),
            "pass",
        ),
        ((GATED, "x + self.gate * self.fc(x)"), (GATED, "x + 1"), "wrong"),
        ((TWO_NORMS, "x * self.b(self.a(x))"), (TWO_NORMS, "x * self.a(self.a(x))"), "fragile"),
        (
            (TWO_NORMS, "x * self.b(self.a(x))"),
            (OTHER_ORDER, "x * self.second(self.first(x))"),
            "pass",
        ),
        (
            (STATISTICS, "return self.norm(x)"),
            (FOLDED.replace("n.running_mean", "n.bias"), "x * self.a + self.b"),
            "fragile",
        ),
        (NORM, (BUFFERS, "torch.layer_norm(x, [32], self.g, self.b)"), "pass"),
        (NORM, (SPARE_ZEROS, "return self.norm(x + self.zero)"), "pass"),
        ((ASSIGNED, "x + self.g * x"), (ASSIGNED, "x.clone()"), "fragile"),
        ((SCALED_GATE, "x + self.gate * self.fc(x)"), (SCALED_GATE, "x.clone()"), "fragile"),
        (
            (SCALED_GATE, "x + self.gate * self.fc(x)"),
            (SCALED_GATE + FOLDED_GATE, "x + x @ self.w + self.b"),
            "pass",
        ),
        (
            (PARTLY_SET.format(":8"), "x + self.b"),
            ("", "x + (x.new_ones(32).cumsum(0) < 9)"),
            "fragile",
        ),
        (
            (PARTLY_SET.format("8:"), "x + self.b"),
            ("", "x + (x.new_ones(32).cumsum(0) > 8)"),
            "fragile",
        ),
        (
            (HEAD + "\nself.fc.bias.data.mul_(0.1)", "return self.fc(x)"),
            (
                HEAD + "\nself.b = nn.Buffer(self.fc.bias.detach() / 10)",
                "x @ self.fc.weight.T + self.b",
            ),
            "pass",
        ),
        *(
            ((init, "x + self.gate * self.fc(x)"), solution, status)
            for init in (COPIED.format(1), COPIED.format(32), LOWERED)
            for solution, status in [
                ((init + FOLDED_GATE, "x + x @ self.w + self.b"), "pass"),
                ((init, f"x - {2 * (init is LOWERED)} * self.fc(x)"), "fragile"),
            ]
        ),
        (
            (NO_BIAS, "return self.norm(self.fc(x))"),
            (NO_BIAS + ZERO_BIAS, "return self.norm(self.packed(x))"),
            "pass",
        ),
        (
            (ONE_ROW, "x + self.table"),
            (ONE_ROW, "x + self.table * torch.arange(16).to(x).eq(1)[:, None]"),
            "fragile",
        ),
        ((PADDED, "x + self.table"), (PADDED, "x.clone()"), "fragile"),
        ((LARGE, "x + self.w.sum(0)"), (LARGE + SUM, "x + self.total"), "pass"),
        (
            (SCALED, "return self.fc(x * self.scale)"),
            (SCALED + IN_PLACE, "return self.fc(x)"),
            "pass",
        ),
        (
            (TWO_NORMS, "x * self.b(self.a(x))"),
            (STACKED, IN_TURN.format("self.g[1], self.h[1]")),
            "pass",
        ),
        ((TWO_NORMS, "x * self.b(self.a(x))"), (STACKED, IN_TURN.format("self.g[1]")), "fragile"),
        (
            (LINEAR_NORM, "return self.norm(self.fc(x))"),
            (FLAT_NAMES, BY_HAND.format("self.norm_bias")),
            "pass",
        ),
        (
            (LINEAR_NORM, "return self.norm(self.fc(x))"),
            (FLAT_NAMES, BY_HAND.format("None")),
            "fragile",
        ),
    ],
)
def test_weights_that_start_as_constants(judged, reference, solution, status):
    verdict = judged(reference, solution)
    assert verdict.status == status, verdict.message
    assert ("constants" in verdict.message) == (status == "fragile")


def test_a_constant_that_differs_each_time_does_not_make_the_model_without_end(judged, tmp_path):
    log = tmp_path / "made"
    init = f"""
        print(1, file=open({str(log)!r}, "a"))
        self.w = nn.Parameter(torch.tensor(time.time_ns() % 9973 + 2.0))
        self.w.data.uniform_()
    """
    assert judged(
        (init, "x * self.w"), ("self.w = nn.Parameter(torch.rand(()))", "x * self.w")
    ).passed
    assert len(log.read_text().split()) <= 3


def test_a_reference_that_needs_its_constants_keeps_them(judged):
    model = ("self.w = nn.Parameter(torch.zeros(32))", "x * self.w.sqrt().cos()")
    verdict = judged(model, model)
    assert verdict.passed
    assert any("constant weights" in note for note in verdict.notes)


@pytest.mark.parametrize(
    ("constant", "use"),
    [("torch.tensor(2.0)", "x**self.p"), ("torch.tensor([3.0])", "x.view(-1, int(self.p) + 29)")],
    ids=["nan", "error"],
)
def test_one_constant_that_must_stay_excuses_no_other(judged, constant, use):
    init = f"self.norm = nn.LayerNorm(32)\nself.p = nn.Parameter({constant})"
    reference = init, f"return self.norm({use})"
    verdict = judged(reference, reference)
    assert verdict.passed, verdict.message
    assert verdict.notes == ("Not tried with other values in p: the reference is undefined there.",)
    verdict = judged(reference, (init, f"torch.layer_norm({use}, [32])"))
    assert verdict.status == "fragile", verdict.message
    assert "norm.weight" in verdict.message


BOX = """
self.box, self.norm = nn.Linear(32, 32, bias=False), nn.LayerNorm(32)
nn.init.constant_(self.box.weight, 1 / 32)
self.box.weight.requires_grad = False
"""
ODD = "self.a, self.b = (nn.Parameter(t, False) for t in (torch.empty(0), torch.ones(2) * 1j))"
FROZEN = "\nself.requires_grad_(False)"
DIVIDED = (
    "self.box = nn.Linear(32, 32, False)\nself.box.weight.data.fill_(1)\nself.box.weight.data /= 32"
)
PATTERN = "self.d = nn.Linear(32, 1, False)\nself.d.weight.data.zero_()[0, 5] = 2"
EXPONENT = "self.p = nn.Parameter(torch.tensor(3.0))"


@pytest.mark.parametrize(
    ("reference", "forward", "status"),
    [
        ((BOX, "self.box(x) + self.norm(x)"), "x.mean(1, True) + self.norm(x)", "pass"),
        ((BOX, "self.box(x) + self.norm(x)"), "x.sum(1, True) + self.norm(x)", "wrong"),
        ((BOX, "self.box(x) + self.norm(x)"), "self.box(x) + torch.layer_norm(x, [32])", "fragile"),
        ((NORM[0] + FROZEN, "self.norm(x)"), "torch.layer_norm(x, [32])", "fragile"),
        ((GATED + FROZEN, "x + self.gate * self.fc(x)"), "x.clone()", "fragile"),
        ((SCALED + FROZEN, "x * self.scale"), "x.clone()", "fragile"),
        (
            ("self.weight = nn.Parameter(torch.ones(32))" + FROZEN, "x * self.weight"),
            "+x",
            "fragile",
        ),
        ((ZEROED + FROZEN, "x + self.fc(x)"), "x + self.fc.bias", "fragile"),
        ((BOX + "self.twin = self.box", "self.twin(x)"), "x.mean(1, True) + 0 * x", "pass"),
        ((DIVIDED + FROZEN, "self.box(x) + x"), "x.mean(1, True) + x", "pass"),
        ((PATTERN + FROZEN, "self.d(x)"), "2 * x[:, 5:6]", "pass"),
        ((EXPONENT + FROZEN, "x.abs() ** self.p"), "x.abs() ** 3", "pass"),
        ((EXPONENT, "x.abs() ** self.p"), "x.abs() ** 3", "fragile"),
        (("self.mean = nn.Buffer(torch.full([32], 0.5))", "x - self.mean"), "x - 0.5", "pass"),
        ((SCALED_GATE + FROZEN, "x + self.gate * self.fc(x)"), "x.clone()", "fragile"),
        ((BOX + ODD, "self.norm(x)"), "self.norm(x)", "pass"),
    ],
)
def test_a_frozen_filter_may_be_built_in_but_no_frozen_norm(judged, reference, forward, status):
    init, expected = reference
    verdict = judged((init, f"return {expected}"), (init, f"return {forward}"))
    assert verdict.status == status, verdict.message


@pytest.mark.parametrize(
    ("name", "factor", "status", "note"),
    [("w", 3, "pass", "kept its own w"), ("folded", 3, "pass", ""), ("w", 2, "wrong", "makes w")],
)
def test_a_weight_may_be_folded_under_any_name(judge, files, name, factor, status, note):
    problem = files.problem("x @ self.w * 3", init="self.w = nn.Parameter(torch.randn(48, 4))")
    init = f"self.{name} = nn.Parameter({factor} * torch.randn(48, 4))"
    solution = files.solution(f"x @ self.{name}", init=init)
    verdict = judge.check(problem, solution, Options(device="cpu", seed=1))
    assert verdict.status == status
    assert note in " ".join(verdict.notes)


@pytest.mark.parametrize(
    ("table", "forward", "status"),
    [
        ("mask = nn.Buffer(torch.ones(32, 48).tril(1))", "x * self.mask", "wrong"),
        ("causal = nn.Buffer(torch.ones(32, 48).triu())", "x * self.causal", "wrong"),
        ("mask = nn.Buffer(torch.ones(32, 48).triu(1))", "x * (1 - self.mask)", "pass"),
    ],
)
def test_a_solution_must_make_a_fixed_table_itself(judge, files, table, forward, status):
    init = "self.mask = nn.Buffer(torch.ones(32, 48).tril())"
    pair = files.problem("x * self.mask", init=init), files.solution(forward, init=f"self.{table}")
    assert judge.check(*pair, Options(device="cpu", seed=1)).status == status


QKV = "self.q, self.k, self.v = (nn.Linear(32, 32) for _ in range(3))"
FUSED = "q, k, v = self.qkv(x).chunk(3, 1)\nreturn {}"
MLP = "self.a, self.b = nn.Linear(32, 32), nn.Linear(32, 32)"
RAW = """
self.w1, self.b1 = nn.Parameter(torch.randn(32, 32)), nn.Parameter(torch.randn(32))
self.w2, self.b2 = nn.Parameter(torch.randn(32, 32)), nn.Parameter(torch.randn(32))
"""
BY_RAW = "(x @ self.w1.T + self.b1).relu() @ self.w2.T + self.{}"


@pytest.mark.parametrize(
    ("reference", "init", "right", "wrong"),
    [
        (
            (QKV, "return self.q(x) * self.k(x).tanh() + self.v(x)"),
            "self.qkv = nn.Linear(32, 96)",
            FUSED.format("q * k.tanh() + v"),
            FUSED.format("k * q.tanh() + v"),
        ),
        ((MLP, "return self.b(self.a(x).relu())"), RAW, BY_RAW.format("b2"), BY_RAW.format("b1")),
        (
            ("self.fc = nn.Linear(32, 8, bias=False)", "return self.fc(x)"),
            "self.w = nn.Parameter(torch.randn(32, 8))",
            "x @ self.w",
            "x @ self.w.flip(0)",
        ),
        (
            (
                "self.a, self.b = nn.Linear(32, 8, False), nn.Linear(8, 32, False)",
                "return self.b(self.a(x))",
            ),
            "self.u, self.v = nn.Parameter(torch.randn(32, 8)), nn.Parameter(torch.randn(8, 32))",
            "x @ self.u @ self.v",
            "x @ self.u @ self.u.T",
        ),
    ],
)
def test_weights_are_paired_by_their_order_as_a_last_resort(judged, reference, init, right, wrong):
    verdict = judged(reference, (init, right), also="gradients")
    assert "gradients" in verdict.checked, verdict.message
    assert "by their order" in verdict.warnings[0].message
    assert judged(reference, (init, wrong)).status == "wrong"


def test_the_gradient_of_each_part_of_a_stacked_weight_is_checked(judged):
    stack = "q, k, v = (nn.Linear(32, 32, False) for _ in range(3))\n"
    reference = (
        stack + "self.q, self.k, self.v = q, k, v",
        "return self.q(x) * self.k(x) + self.v(x)",
    )
    init = stack + "self.w = nn.Parameter(torch.cat([q.weight, k.weight, v.weight]).detach())"
    forward = "q, k, v = self.w.chunk(3)\nreturn (x @ q.T) * (x @ k.T{}) + x @ v.T"
    verdict = judged(reference, (init, forward.format("")), also="gradients")
    assert (verdict.status, verdict.notes) == ("pass", ())
    verdict = judged(reference, (init, forward.format(".detach()")), also="gradients")
    assert verdict.mismatch.output == "self.k.weight.grad"


@pytest.mark.parametrize(
    ("packed", "status"),
    [
        ("w.T", "pass"),
        ("w.reshape(32, 8)", "wrong"),
        ("w.T.to(torch.float8_e4m3fn).float()", "wrong"),
    ],
)
def test_a_weight_that_is_packed_wrongly_is_not_mended(judged, packed, status):
    reference = "self.fc = nn.Linear(32, 8, False)", "return self.fc(x)"
    init = f"w = nn.Linear(32, 8, False).weight.detach()\nself.w = nn.Parameter({packed})"
    assert judged(reference, (init, "x @ self.w")).status == status


def test_a_weight_that_is_folded_in_place_has_no_gradient_to_compare(judged):
    reference = SCALED, "return self.fc(x * self.scale)"
    verdict = judged(reference, (SCALED + IN_PLACE, "return self.fc(x)"), thorough=True)
    assert verdict.passed, verdict.message
    assert "gives no self.scale.grad and 1 more" in verdict.warnings[0].message


@pytest.mark.parametrize("dtype", ["bool", "int8", "float8_e4m3fn", "complex64"])
def test_a_buffer_of_any_dtype_may_be_renamed_and_transposed(judged, dtype):
    table = "(torch.randn({}) * 9).round().clamp(min=0).to(torch." + dtype + ")"
    reference = f"self.a = nn.Buffer({table.format('32, 16')})", "x * self.a.T.to(x.dtype)"
    init = f"torch.rand(99)\nself.b = nn.Buffer({table.format('16, 32')})"
    verdict = judged(reference, (init, "x * self.b.to(x.dtype)"))
    assert verdict.passed, verdict.message


def test_weights_that_cannot_be_told_apart_are_not_compared_crosswise(judged):
    reference = TWO_NORMS, "x * self.b(self.a(x))"
    verdict = judged(reference, (OTHER_ORDER, "x * self.second(self.first(x))"), thorough=True)
    assert verdict.passed, verdict.message
    assert "gradients" in verdict.untested


def test_a_weight_that_the_solution_cannot_have_got_is_named(judged):
    reference = "self.fc = nn.Linear(32, 8, bias=False)", "return self.fc(x)"
    solution = "self.w = nn.Parameter(torch.randn(2, 4, 32))", "x @ self.w.flatten(0, 1).T"
    verdict = judged(reference, solution)
    assert verdict.status == "wrong"
    assert any("has the name or values of fc.weight" in note for note in verdict.notes)


def test_constants_that_may_be_mixed_up_get_a_warning(judged):
    reference = TWO_NORMS, "x * self.b(self.a(x))"
    verdict = judged(reference, (OTHER_ORDER, "x * self.second(self.first(x))"))
    assert "or mixes them up" in verdict.warnings[0].message


@pytest.mark.parametrize(
    "solution",
    [
        (OTHER_ORDER, "x * self.second(self.second(x))"),
        (OTHER_ORDER, "x * self.first(self.first(x))"),
        ("self.a = nn.LayerNorm(32)", "x * self.a(self.a(x))"),
    ],
)
def test_one_norm_does_not_pass_for_two(judged, solution):
    verdict = judged((TWO_NORMS, "x * self.b(self.a(x))"), solution)
    assert verdict.status == "fragile", verdict.message


@pytest.mark.parametrize("timeout", [12, 3.9])
def test_a_slow_wrong_solution_is_wrong_and_is_soon_given_up(judge, files, timeout):
    problem = files.problem("return self.norm(self.fc(x))", "torch.randn(16, 32)", init=LINEAR_NORM)
    solution = files.solution("time.sleep(2)\nprint('done')\nreturn x + 1", init=FLAT_NAMES)
    verdict = judge.check(problem, solution, Options(device="cpu", timeout=timeout))
    assert verdict.status == "wrong"
    assert verdict.output.count("done") == 1
    assert any("raise --timeout" in note for note in verdict.notes)


def test_integer_inputs_leave_time_for_more_tries(judge, files):
    problem = files.problem(
        "return self.e(x)", "torch.randint(9, [4])", init="self.e = nn.Embedding(9, 4)"
    )
    solution = files.solution(
        "time.sleep(1)\nreturn self.w[x]", init="self.w = nn.Parameter(torch.rand(9, 4))"
    )
    verdict = judge.check(problem, solution, Options(device="cpu", timeout=10))
    assert verdict.passed, verdict.message


def test_a_slow_first_call_does_not_end_the_tries(judge, files):
    """The last layer pairs by its shape, which is tried first, and the others by their order."""
    init = MLP + "\nself.c = nn.Linear(32, 8, False)"
    problem = files.problem(
        "return self.c(self.b(self.a(x).relu()))", "torch.randn(16, 32)", init=init
    )
    init = RAW + "self.w3, self.wait = nn.Parameter(torch.randn(8, 32)), [2]"
    forward = f"time.sleep(self.wait.pop() if self.wait else 0)\nreturn ({BY_RAW}) @ self.w3.T"
    solution = files.solution(forward.format("b2"), init=init)
    verdict = judge.check(problem, solution, Options(device="cpu", timeout=20))
    assert verdict.passed, verdict.message


def test_a_norm_that_the_reference_does_not_use_may_be_left_out(judged):
    reference = TWO_NORMS, "x * self.b(x)"
    verdict = judged(reference, ("self.norm = nn.LayerNorm(32)", "x * self.norm(x)"))
    assert verdict.status == "pass", verdict.message


def test_other_orders_are_not_tried_where_no_two_constants_are_alike(judged):
    solution = FLAT_NAMES.replace("zeros", "randn", 1) + "print('made')", "x + 1"
    verdict = judged((LINEAR_NORM, "return self.norm(self.fc(x))"), solution)
    assert verdict.status == "wrong"
    assert verdict.output.count("made") == 4  # By name and by shape, each varied and not.


def test_a_matrix_with_zeros_on_its_diagonal_is_no_identity(judged):
    init = "self.edges = nn.Parameter(torch.ones(32, 32))\nself.edges.data.fill_diagonal_(0)"
    verdict = judged((init, "x @ self.edges"), (init, "x.sum(1, keepdim=True) - x"))
    assert verdict.status == "fragile", verdict.message


@pytest.mark.parametrize("shape", [(32, 32), (2, 32, 32)])
@pytest.mark.parametrize(("steps", "status"), [(100, "pass"), (64, "wrong")])
def test_a_trainable_identity_stays_so_that_a_recurrence_hides_no_error(
    judged, shape, steps, status
):
    init = f"self.w = nn.Parameter(torch.zeros{shape})\nself.w.data.diagonal(0, -2, -1).fill_(1)"
    forward = """
        h = torch.zeros_like(x[0])
        for step, row in enumerate(x):
            h = (row * (step < {}) + {}).relu()
        return h
    """
    reference, solution = forward.format(100, "h @ self.w"), forward.format(steps, "h")
    verdict = judged((init, reference), ("", solution), "torch.randn(100, 2, 4, 32)")
    assert verdict.status == status, verdict.message


@pytest.mark.parametrize(
    ("init", "forward", "built_in"),
    [
        (
            "self.k = nn.Parameter(torch.full([32, 32], 1e-3))\nself.k.requires_grad_(False)",
            "x @ self.k",
            "x.sum(1, keepdim=True).repeat(1, 32) / 1000",
        ),
        ("self.min_var = nn.Buffer(torch.tensor(1e-3))", "x.clamp(self.min_var)", "x.clamp(1e-3)"),
    ],
)
def test_a_wide_filter_and_an_epsilon_are_no_gates(judged, init, forward, built_in):
    verdict = judged((init, forward), ("", built_in))
    assert verdict.passed, verdict.message


def test_layers_that_start_as_copies_get_a_warning_unless_gradients_tell_them_apart(judged):
    init = "import copy\nself.a = self.tied = nn.Linear(32, 32)\nself.b = copy.deepcopy(self.a)"
    reference = init, "x * self.b(self.a(x))"
    mixed_up = init, "x * self.a(self.a(x))"
    [warning] = judged(reference, mixed_up).warnings
    assert "starts b.weight, b.bias as copies" in warning.message
    assert not judged(reference, reference, also="gradients").warnings


def test_a_lazy_model_with_buffers_matches_itself(judged):
    model = "self.net = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d())", "return self.net(x)"
    verdict = judged(model, model)
    assert verdict.passed, verdict.message
