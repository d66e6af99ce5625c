"""The backend under Inductor itself. Most graphs leave it no code to build, which takes long."""

import copy
import os
import subprocess
import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters

import warpsmith as ws
from warpsmith.bench.compiled import causal_model

from .comparing import count_launches

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("backend")]

ROOT = Path(__file__).parents[2]
KEPT_CACHE = "WARPSMITH_TEST_INDUCTOR_CACHE"
FORCED = {"warpsmith.force": True}


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    """An emulated graph must not be taken for a plain one of the CPU."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", os.environ.get(KEPT_CACHE, str(tmp_path)))


def normalize(x):
    return x / x.abs().mean(-1, keepdim=True)


def assert_launches(count, compiled, function, *inputs):
    ours, launches = count_launches(lambda: compiled(*inputs))
    torch.testing.assert_close(ours, function(*inputs), check_stride=True)
    assert launches == count


def test_the_entry_point_is_the_backend():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["torch_dynamo_backends"]["warpsmith"]
    assert EntryPoint("warpsmith", value, "torch_dynamo_backends").load() is ws.backend


def test_a_compiled_module_can_be_copied():
    copy.deepcopy(torch.compile(torch.nn.Softmax(1), backend=ws.backend))


def test_one_graph_serves_every_size(device):
    compiled = torch.compile(normalize, backend=ws.backend, options=FORCED, dynamic=True)
    compiled(torch.randn(5, 3, 64, device=device).transpose(0, 1))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = torch.randn(4, 7, 56, device=device).transpose(0, 1)
        assert_launches(1, compiled, normalize, x)


def test_one_graph_serves_every_temperature(device):
    def sample(x, temperature):
        return (x / temperature).softmax(-1)

    compiled = torch.compile(sample, backend=ws.backend, options=FORCED)
    x = torch.randn(6, 2048, device=device)
    for temperature, stance in (0.7, "default"), (0.8, "default"), (1.5, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_launches(1, compiled, sample, x, temperature)


def test_options_and_the_users_own_pass_reach_inductor(device):
    seen = []
    options = FORCED | {"post_grad_custom_pre_pass": seen.append}
    compiled = torch.compile(normalize, backend=ws.backend, options=options)
    assert_launches(1, compiled, normalize, torch.randn(15, 64, device=device))
    assert len(seen) == 1
    with pytest.raises(Exception, match="Unexpected optimization option"):
        torch.compile(torch.sin, backend=ws.backend, options={"no_such": 1})(torch.ones(1))


def test_logsumexp_is_traced_as_plain_pytorch_but_exported_as_an_operator(device):
    module, x, graphs = ws.nn.LogSumExp(1), torch.randn(3, 4, device=device), []
    torch.compile(module, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert "torch.ops.warpsmith" not in graphs[0].code
    assert "torch.ops.warpsmith" in torch.export.export(module, (x,), strict=True).graph_module.code


@pytest.mark.parametrize("backend", ["aot_eager", "inductor", ws.backend])
def test_a_compiled_logsumexp_keeps_its_corners(device, backend):
    x = torch.randn(4, 5, device=device)
    x[0], x[1], x[2, 0] = -torch.inf, 3e8, -torch.inf
    compiled = torch.compile(lambda x: ws.logsumexp(x, 1).mul_(2), backend=backend, fullgraph=True)
    out = compiled(x.requires_grad_())
    out.backward(torch.ones_like(out))
    torch.testing.assert_close(out, 2 * x.logsumexp(1))
    torch.testing.assert_close(x.grad, 2 * x.softmax(1).nan_to_num())


def test_a_compiled_logsumexp_takes_a_slice_as_its_gradient(device):
    def both(logsumexp, a, b):
        return torch.stack([logsumexp(a, 1), logsumexp(b, 1)])

    inputs = [torch.randn(4, 5, 6, device=device, requires_grad=True) for _ in range(2)]
    outputs = torch.compile(both)(ws.logsumexp, *inputs), both(torch.logsumexp, *inputs)
    gradient = torch.randn_like(outputs[0])
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, gradient) for out in outputs))


@pytest.mark.parametrize("backend", ["inductor", ws.backend])
def test_a_compiled_logsumexp_trains_on_every_size(device, backend):
    compiled = torch.compile(lambda x: ws.logsumexp(x, 0), backend=backend, dynamic=True)
    for shape, stance in ((3, 4, 5), "default"), ((6, 2, 7), "fail_on_recompile"):
        x = torch.randn(shape, device=device, requires_grad=True)
        with torch.compiler.set_stance(stance):
            out = compiled(x)
        out.backward(torch.ones_like(out))
        torch.testing.assert_close((out, x.grad), (x.logsumexp(0), x.softmax(0)))


def test_a_traced_logsumexp_has_second_derivatives(device):
    x = torch.randn(3, 4, device=device, requires_grad=True)

    def second(logsumexp):
        (first,) = torch.autograd.grad(logsumexp(x, 1).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    traced = torch.compile(ws.logsumexp, backend="eager", fullgraph=True)
    torch.testing.assert_close(second(traced), second(torch.logsumexp))


def test_a_cpu_has_no_regions():
    (region,) = ws.explain(normalize, torch.randn(15, 64)).regions
    assert region.reason == "no kernels serve torch.float32 on cpu"


def test_a_cached_graph(device):
    """It also serves as the new process of the next test."""
    hits = counters["inductor"]["fxgraph_cache_hit"]
    compiled = torch.compile(normalize, backend=ws.backend, options=FORCED)
    assert_launches(1, compiled, normalize, torch.randn(15, 64, device=device))
    assert counters["inductor"]["fxgraph_cache_hit"] - hits == (KEPT_CACHE in os.environ)


def test_a_cached_graph_loads_in_a_new_process(device, tmp_path):
    # Back to the default: it is part of the cache's key, and an earlier test may have set it.
    torch.backends.cuda.matmul.fp32_precision = "none"
    test_a_cached_graph(device)
    command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::test_a_cached_graph[{device}]"]
    subprocess.run(command, env=os.environ | {KEPT_CACHE: str(tmp_path)}, cwd=ROOT, check=True)


def overwrite(x):
    before = x.clone()
    x.div_(x.abs().mean(-1, keepdim=True))
    return before, x[1:], x.softmax(-1).T


@pytest.mark.gpu
def test_inputs_are_changed_in_place_and_views_stay_views():
    x = torch.randn(15, 64, device="cuda")
    ours, eager = x.clone(), x.clone()
    compiled = torch.compile(overwrite, backend=ws.backend, options=FORCED)
    results, launches = count_launches(lambda: compiled(ours))
    torch.testing.assert_close((ours, results), (eager, overwrite(eager)), check_stride=True)
    assert launches
    assert results[1].data_ptr() == ours[1].data_ptr()


@pytest.mark.gpu
def test_training_under_autocast_in_cuda_graphs():
    def loss(hidden, weight, target):
        return torch.nn.functional.cross_entropy(hidden @ weight.T, target)

    skips = counters["inductor"]["cudagraph_skips"]
    compiled = torch.compile(loss, backend=ws.backend, mode="reduce-overhead")
    weight = torch.randn(32000, 64, device="cuda").div(8).requires_grad_()
    for _ in range(4):  # A warm-up, the recording, and replays.
        torch.compiler.cudagraph_mark_step_begin()
        inputs = torch.randn(2048, 64).cuda(), weight, torch.randint(32000, (2048,)).cuda()
        with torch.autocast("cuda", torch.bfloat16):
            losses = compiled(*inputs), loss(*inputs)
        ours, eager = ((value, *torch.autograd.grad(value, weight)) for value in losses)
        torch.testing.assert_close(ours, eager, rtol=2e-2, atol=1e-4)
    assert counters["inductor"]["cudagraph_skips"] == skips
    with torch.autocast("cuda", torch.bfloat16):
        assert ws.explain(loss, *inputs).regions[0].taken


@pytest.mark.gpu
def test_a_language_model_trains_as_under_inductor():
    pytest.importorskip("transformers")
    tokens = torch.randint(150_000, (4, 256), device="cuda")
    model = causal_model(128, 150_000, "cuda")
    compiled = [torch.compile(model, backend=backend) for backend in ("inductor", ws.backend)]
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=1), []

    def loss_and_gradient(function, narrow=True):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=narrow):
            loss = function(tokens, labels=tokens).loss
        loss.backward()
        return loss.item(), torch.cat([weight.grad.flatten() for weight in model.parameters()])

    # All take each step from the same weights, since two runs drift apart by their roundings.
    for _ in range(5):
        _, exact = loss_and_gradient(model, narrow=False)
        their_loss, theirs = loss_and_gradient(compiled[0])
        (loss, ours), launches = count_launches(lambda: loss_and_gradient(compiled[1]))
        assert launches
        assert loss == pytest.approx(their_loss, abs=5e-4)
        assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()
        optimizer.step()
        losses.append(loss)
    assert losses[-1] < losses[0] - 0.1
