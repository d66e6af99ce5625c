"""`assert_matches`, which runs the judge's checks in the caller's process."""

import copy
import doctest
import random
import runpy
import tomllib
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from warpsmith import testing
from warpsmith.testing import assert_matches

FOLDER = Path(__file__).with_name("cases")
# These show only in timed calls, in a build, or in a process that may die or be patched.
NEED_THE_JUDGE = (
    "failing/",
    "patches_",
    "own_inputs",
    "stops_working",
    "cuda",
    "needs_",
    "invented_",
    "cpp",
)


def _cases():
    for folder in (FOLDER, FOLDER / "gaps"):
        for case in tomllib.loads((folder / "cases.toml").read_text())["cases"]:
            if not (case.get("gpu") or any(word in case["solution"] for word in NEED_THE_JUDGE)):
                name = "-".join(filter(None, (case["problem"], case["solution"], case.get("also"))))
                yield pytest.param(folder, case, id=name)


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "case"), list(_cases()))
def test_it_agrees_with_the_judge(folder, case):
    problem = runpy.run_path(folder / f"problems/{case['problem']}.py")
    solution = runpy.run_path(folder / f"solutions/{case['solution']}.py", problem)
    models = []
    for make in (solution["ModelNew"], problem["Model"]):
        torch.manual_seed(0)
        models.append(make(*problem["get_init_inputs"]()))
    status = "pass"
    try:
        with warnings.catch_warnings(action="ignore"):
            assert_matches(*models, *problem["get_inputs"](), also=case.get("also", ()), seed=0)
    except AssertionError as error:
        status = str(error).partition(":")[0]
    assert status in case["status"]


def test_a_failure_has_the_judges_message_and_the_seed(device):
    x = torch.randn(8, 9, device=device)
    with pytest.raises(AssertionError, match=r"(?s)fragile: .* larger values.*seed=7"):
        assert_matches(lambda x: x.exp().sum(1).log(), lambda x: x.logsumexp(1), x, seed=7)
    with pytest.raises(AssertionError, match="all NaN"):
        assert_matches(torch.empty_like, torch.zeros_like, x)


def test_the_candidates_error_keeps_its_traceback():
    with pytest.raises(AssertionError, match="runtime_error") as caught:
        assert_matches(lambda x: x.mull(2), torch.neg, torch.randn(3))
    assert isinstance(caught.value.__cause__, AttributeError)


def test_the_references_error_keeps_its_traceback():
    with pytest.raises(AssertionError, match="bad_problem") as caught:
        assert_matches(torch.neg, lambda x: x.mull(2), torch.randn(3))
    assert isinstance(caught.value.__cause__, AttributeError)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_gives_its_gradients():
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()), torch.randn(4, 8)
    scripted, frozen = torch.jit.script(model), copy.deepcopy(model).requires_grad_(False)
    assert_matches(scripted, model, x, also="gradients")
    assert_matches(scripted.forward, model, x)
    frozen[0].bias.requires_grad_()
    with pytest.raises(AssertionError, match=r"weight\.grad"):
        assert_matches(frozen, scripted, x, also="gradients")


def test_a_tolerance_lets_an_approximation_pass():
    pair = (nn.GELU("tanh"), nn.GELU(), torch.linspace(-4, 4, 999))
    with pytest.raises(AssertionError):
        assert_matches(*pair)
    assert_matches(*pair, tolerance=1e-2)


def test_a_function_may_use_the_references_own_weights(device):
    norm = nn.LayerNorm(9, device=device)
    x = torch.randn(8, 9, device=device)
    with pytest.warns(UserWarning, match="one constant throughout weight, bias"):
        assert_matches(lambda x: torch.layer_norm(x, [9], norm.weight, norm.bias), norm, x)


def test_frozen_constants_are_not_varied_and_get_a_warning(device):
    norm = nn.LayerNorm(9, device=device).requires_grad_(False)
    norm.phases = nn.Parameter(torch.full([4], 1j, device=device), requires_grad=False)
    with pytest.warns(UserWarning, match="one constant throughout weight, bias,"):
        assert_matches(norm, norm, torch.randn(8, 9, device=device))


def test_statistics_and_a_scalar_gate_that_a_function_may_ignore_get_a_warning():
    norm = nn.BatchNorm1d(9, affine=False).eval()
    norm.gate = nn.Parameter(torch.zeros(1))
    with pytest.warns(UserWarning, match="throughout gate, running_mean, running_var,"):
        assert_matches(torch.clone, norm, torch.randn(8, 9))
    with pytest.warns(UserWarning, match="throughout gate, so"):
        assert_matches(nn.BatchNorm1d(9, affine=False).forward, norm.train(), torch.randn(8, 9))


def test_a_recurrent_module_may_have_run_with_autograd():
    class Recurrent(nn.GRUCell):
        h = None

        def forward(self, x):
            self.h = super().forward(x, self.h)
            return self.h

    model, x = Recurrent(9, 9), torch.randn(8, 9)
    state = model(x)
    assert_matches(model, model, x)
    assert model.h is state


def test_a_buffer_that_no_checkpoint_holds_stays_the_candidates_own():
    class Scaled(nn.Module):
        def __init__(self, step):
            super().__init__()
            self.table = nn.Buffer(torch.arange(9.0) * step, persistent=False)

        def forward(self, x):
            return x * self.table

    with pytest.raises(AssertionError, match="wrong"):
        assert_matches(Scaled(2), Scaled(1), torch.randn(8, 9))


def test_the_callers_things_stay_as_they_were(device):
    def model():
        return nn.Sequential(nn.ReLU(True), nn.Linear(9, 9), nn.BatchNorm1d(9), nn.Dropout())

    def snapshot():
        tensors = [x, torch.get_rng_state(), *(t for m in models for t in m.state_dict().values())]
        flags = torch.is_grad_enabled(), torch.backends.cudnn.allow_tf32
        return [t.tolist() for t in tensors], random.getstate(), np.random.get_state()[2], flags

    models, x = [model().to(device), model().to(device)], torch.randn(8, 9, device=device)
    before = snapshot()
    assert_matches(*models, x, also="buffers,gradients")
    assert snapshot() == before
    assert all(parameter.grad is None for m in models for parameter in m.parameters())


def test_a_module_may_hold_what_cannot_be_copied_and_a_method_is_of_a_copy():
    norm = nn.BatchNorm1d(9)
    norm.extension = torch.nn.functional
    assert_matches(norm.forward, norm.forward, torch.randn(8, 9))
    assert norm.num_batches_tracked == 0


def test_what_goes_unchecked_is_warned_of():
    x, ours = torch.randn(8, 9), nn.BatchNorm1d(9).eval()
    ours.running_mean += 1
    with pytest.warns(UserWarning, match="buffer running_mean differs"):
        assert_matches(ours, nn.BatchNorm1d(9).eval(), x)
    with pytest.warns(UserWarning, match="parameters are not checked"):
        assert_matches(nn.LayerNorm(9), lambda x: torch.layer_norm(x, [9]), x, also="gradients")
    with pytest.warns(UserWarning, match="whole numbers alone"):
        assert_matches(torch.abs, torch.relu, torch.arange(9.0))


def test_what_it_cannot_do_is_refused():
    with pytest.raises(ValueError, match="warpsmith check"):
        assert_matches(torch.neg, torch.neg, torch.ones(2), also="sanitizer")
    with pytest.raises(TypeError, match="candidate must be a function"):
        assert_matches(torch.ones(2), torch.ones(2))


def test_its_example_runs():
    assert doctest.testmod(testing) == (0, 1)
