"""Models that carry something over from one call to the next, or only seem to."""

import pytest
import torch
from torch import nn

from warpsmith.judge.model.copies import copy_of

slow = pytest.mark.slow


class Closures(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.seen = nn.Linear(4, 4), []
        self.fc.register_forward_hook(lambda _, __, out, sign=-1: self.seen.append(sign * out))
        self.gate = lambda x: x * self.fc.bias

    def forward(self, x):
        self.fc(x)
        return self.gate(self.seen[-1])


def test_the_hooks_and_lambdas_of_a_copy_use_the_copy():
    model, x = Closures(), torch.randn(3, 4, dtype=torch.float64)
    twin = copy_of(model).double()
    twin.fc.bias.data.fill_(2)
    torch.testing.assert_close(twin(x), -2 * (x @ twin.fc.weight.T + 2))
    assert model.seen == []
    torch.testing.assert_close(model.gate(1), model.fc.bias)


@slow
@pytest.mark.parametrize(("layer", "status"), [("self.net[:2]", "pass"), ("self.net[0]", "wrong")])
def test_a_reference_may_collect_features_with_a_hook(judged, layer, status):
    net = "self.net = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))"
    hook = """
self.features = {}
self.net[1].register_forward_hook(lambda _, __, out: self.features.update(hidden=out))"""
    reference = net + hook, "return self.net(x) + self.features['hidden']"
    verdict = judged(reference, (net, f"return self.net(x) + {layer}(x)"), thorough=True)
    assert verdict.status == status, verdict.message


@slow
@pytest.mark.parametrize(
    "count",
    ["self.step = 0", "self.register_buffer('step', torch.tensor(0))"],
    ids=["int", "buffer"],
)
def test_a_reference_may_update_a_large_parameter_after_a_warm_up(judged, count):
    init = f"self.student, self.teacher = nn.Linear(32, 4096), nn.Linear(32, 4096)\n{count}"
    forward = """
        self.step += 1
        if self.step > 5:
            self.teacher.weight.data.lerp_(self.student.weight.data, 0.1)
        return self.student(x) - self.teacher(x)
    """
    verdict = judged((init, forward), (init, forward), timed=True, thorough=True)
    assert verdict.passed, verdict.message


@slow
@pytest.mark.parametrize(
    ("init", "update"),
    [
        ("self.seen = torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1)", "self.seen(x)"),
        (
            "self.register_buffer('top', None)",
            "self.top = x.amax(0) if self.top is None else x.amax(0).maximum(self.top)",
        ),
        (
            "self.register_buffer('use', torch.zeros(32))\nself.step = 0",
            "self.step += 1\nif self.step % 2 == 0: self.use.lerp_(x.detach().mean(0), 0.1)",
        ),
    ],
    ids=["resized", "None at first", "in every second call"],
)
def test_a_dropped_update_of_a_buffer_is_caught(judged, init, update):
    model = init, f"{update}\nreturn x + 1"
    assert "buffers" in judged(model, model, also="buffers").checked
    assert judged(model, (init, "x + 1"), also="buffers").status == "fragile"


@slow
def test_a_solution_need_not_keep_a_table_that_the_reference_caches(judged):
    forward = """
        if self.table is None:
            self.table = torch.arange(32, device=x.device).cos()
        return x * self.table
    """
    reference = "self.register_buffer('table', None)", forward
    verdict = judged(reference, ("", "x * torch.arange(32, device=x.device).cos()"), also="buffers")
    assert verdict.passed, verdict.message


@slow
@pytest.mark.parametrize(("epsilon", "status"), [(0, "pass"), (1e-4, "fragile")])
def test_other_shapes_that_jam_a_queue_cost_no_other_check(judged, epsilon, status):
    init = "self.register_buffer('queue', torch.randn(32, 32))\nself.at = 0"
    forward = """
        keys = x / (x.norm(dim=1, keepdim=True) + {})
        scores = keys @ self.queue.T
        self.queue[self.at : self.at + len(x)] = keys
        self.at = (self.at + len(x)) % 32
        return scores
    """
    models = (init, forward.format(0)), (init, forward.format(epsilon))
    plain, more = judged(*models), judged(*models, also="shapes")
    assert plain.status == more.status == status, more.message
    assert set(plain.checked) <= set(more.checked)
    assert not more.passed or "shapes" in more.checked


@slow
def test_a_cache_that_fills_up_while_it_is_timed_is_the_problems_fault(judged):
    init = "self.register_buffer('cache', torch.zeros(45, 16, 32))\nself.at = 0"
    model = init, "self.cache[self.at] = x\nself.at += 1\nreturn x + 1"
    verdict = judged(model, model, timed=True)
    assert verdict.status == "bad_problem", verdict.message
    assert "keeps a state" in verdict.message


@slow
def test_a_weight_that_is_made_anew_in_each_call_is_no_state(judged):
    model = (
        "self.fc = nn.utils.weight_norm(nn.Linear(32, 32))",
        "return self.fc(nn.functional.normalize(x))",
    )
    verdict = judged(model, model, "torch.linspace(-1, 1, 512).view(16, 32)", timed=True)
    assert any("cached answer" in warning.message for warning in verdict.warnings)
