import sys
from types import SimpleNamespace

import pytest
import torch

import warpsmith as ws
from warpsmith.bench import run
from warpsmith.bench.chart import draw_chart
from warpsmith.bench.operators import LogSumExp, MixtureLogProb
from warpsmith.bench.report import Result, load_report
from warpsmith.bench.rivals import LIBRARIES
from warpsmith.bench.run import run_benchmark
from warpsmith.bench.suite import Selection
from warpsmith.bench.table import render
from warpsmith.measure.timing import Timing
from warpsmith.runtime.cache import cache_root

CASES = [LogSumExp((4, 50), (1,)), LogSumExp((5, 50), (1,))]


@pytest.fixture(autouse=True)
def two_tiny_cases(monkeypatch):
    monkeypatch.setattr(LogSumExp, "quick", lambda: CASES)


def results(compile_peer=None, **options) -> list[Result]:
    selection = Selection(["logsumexp"], **options)
    return run_benchmark(selection, device="cpu", compile_peer=compile_peer).results


def break_first(monkeypatch, fault):
    right = ws.logsumexp
    monkeypatch.setattr(ws, "logsumexp", lambda x, dim: fault(x) if len(x) == 4 else right(x, dim))


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


@pytest.mark.parametrize(("backward", "timed"), [(False, "forward"), (True, "backward")])
def test_ours_and_eager_are_timed(backward, timed):
    for result in results(backward=backward):
        assert (result.status, result.timed) == ("pass", timed)
        assert result.error < result.error_bound
        assert list(result.measurements) == ["ours", "eager"]
        assert result.metrics["vs_eager"] == result.time_us("eager") / result.time_us("ours")


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        (lambda x: x.amax(1), "wrong", "output 0 has error"),
        (lambda x: x.amax(1) * torch.nan, "wrong", "has error inf"),
        (lambda x: x, "error", "has shape (4, 50), not (4,)"),
        (raising(RuntimeError("did not build")), "error", "RuntimeError: did not build"),
        (raising(torch.OutOfMemoryError()), "out_of_memory", "out of memory"),
    ],
)
def test_a_failure_is_not_timed_and_the_run_goes_on(monkeypatch, fault, status, message):
    break_first(monkeypatch, fault)
    first, second = results()
    assert (first.status, first.measurements, second.status) == (status, {}, "pass")
    assert message in first.message


def test_a_failing_baseline_leaves_our_result_standing(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: raising(torch.OutOfMemoryError()))
    for result in results(compile_peer=True):
        assert result.status == "pass"
        assert result.measurements["compiled"].status == "out_of_memory"
        assert "vs_compiled" not in result.metrics


def test_the_baseline_is_the_fastest_plain_form_that_runs(monkeypatch):
    forms = [raising(torch.OutOfMemoryError()), *[lambda x, us=us: us for us in (9.0, 2.0, 5.0)]]
    monkeypatch.setattr(LogSumExp, "plain_forms", lambda _: forms)
    monkeypatch.setattr(
        run, "time_device", lambda call, _: Timing((torch.as_tensor(call()).max().item(),))
    )
    assert [result.time_us("eager") for result in results()] == [2.0, 2.0]


def test_the_plain_forms_of_a_mixture_agree():
    case = MixtureLogProb(50, 7, 5)
    inputs = [x.double() for x in case.inputs(torch.Generator().manual_seed(0))]
    direct, expanded = (form(*inputs) for form in case.plain_forms())
    torch.testing.assert_close(expanded, direct)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_programs_are_checked_with_gradients_and_timed_by_the_wall(device, tmp_path):
    report = run_benchmark(Selection(programs=True, quick=True), device=device)
    assert report.passed, [result.message for result in report.results]
    assert {(r.timed, r.timer) for r in report.results} == {("forward+backward", "loop")}
    assert all("vs_eager" in result.metrics for result in report.results)
    report.save(tmp_path / "programs.json")
    assert load_report(tmp_path / "programs.json").suite == "programs"


def test_a_program_with_new_shapes_is_timed_on_no_shape_twice(monkeypatch):
    shapes, right = [], ws.logsumexp
    monkeypatch.setattr(ws, "logsumexp", lambda x, dim: shapes.append(x.shape) or right(x, dim))
    (result,) = run_benchmark(Selection(programs=True, only=["new"]), device="cpu").results
    timed = shapes[-result.measurements["ours"].repeats :]
    assert len(timed) > 1
    assert all(shapes.count(shape) == 1 for shape in timed)


def test_nothing_runs_after_the_gpu_is_lost(monkeypatch):
    lost = raising(RuntimeError("an illegal memory access was encountered"))
    break_first(monkeypatch, lost)
    monkeypatch.setattr(run, "synchronize", lost)
    assert [result.status for result in results()] == ["error", "skipped"]


@pytest.mark.gpu
@pytest.mark.parametrize("backward", [False, True])
def test_quick_run_on_the_gpu(backward):
    report = run_benchmark(Selection(quick=True, backward=backward))
    assert report.passed, [result.message for result in report.results]
    assert all({"limit_share", "extra_mib"} <= set(result.metrics) for result in report.results)


def test_installed_rivals_are_timed_on_a_copy_and_a_refusal_is_shown(monkeypatch, tmp_path):
    def overwriting(x):
        seen.append(x.data_ptr())
        return x.zero_()

    seen, ours = [], ws.softmax
    monkeypatch.setattr(ws, "softmax", lambda x: seen.insert(0, x.data_ptr()) or ours(x))
    modules = {
        "quack": SimpleNamespace(softmax=raising(ValueError("\x1b[91mN\x1b[0m must be even"))),
        "liger": SimpleNamespace(liger_softmax=overwriting),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, LIBRARIES[name].module, module)
    monkeypatch.setattr("warpsmith.bench.run._rivals", lambda _: dict.fromkeys(modules, "1.0"))
    report = run_benchmark(Selection(["softmax"]), device="cpu")
    (result,) = report.results
    assert (report.passed, report.versions["quack"]) == (True, "1.0")
    assert result.metrics["vs_liger"] > 0
    assert seen[0] != seen[-1]
    assert "quack failed: ValueError: N must be even" in "".join(map(str, render(report, 200)))
    draw_chart(report, tmp_path / "chart.svg")
    assert "quack fails" in (tmp_path / "chart.svg").read_text()


def test_a_cold_compilation_is_timed_once_under_each_backend_with_empty_caches(
    monkeypatch, tmp_path
):
    def compile_(function, backend="inductor", **_):
        return lambda *inputs: calls.append((backend, cache_root())) or function(*inputs)

    calls, warm = [], cache_root()
    monkeypatch.setattr(torch, "compile", compile_)
    selection = Selection(only=["cold softmax", "layer"], backend=True)
    report = run_benchmark(selection, device="cpu", compile_peer=True)
    layer, cold = report.results
    assert (report.passed, report.suite, layer.timer) == (True, "backend", "device")
    assert (cold.timer, cold.measurements["compiled"].repeats) == ("cold", 1)
    assert [backend for backend, cache in calls if cache != warm] == [ws.backend, "inductor"]
    assert "first call" in "".join(map(str, render(report, 200)))
    report.save(tmp_path / "run.json")
    draw_chart(tmp_path / "run.json", tmp_path / "chart.svg")
    assert "Cold compilation" in (tmp_path / "chart.svg").read_text()
