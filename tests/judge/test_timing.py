"""What timing reports, and the ways of cheating it. No test here depends on a machine's speed."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from warpsmith.judge import Judge, Measurement, Options
from warpsmith.judge.gpu_lock import Lease
from warpsmith.judge.referee.timing import measuring
from warpsmith.judge.worker import timer
from warpsmith.measure.activity import Activity, span_us
from warpsmith.problems import NAMES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("protocol", ["strict", "kernelbench"])
def test_a_timed_pass_has_its_figures(judge, files, device, protocol):
    pair = files.problem("x.exp() + 1"), files.solution("time.sleep(0.002)\nreturn x.exp() + 1")
    verdict = judge.evaluate(*pair, Options(device=device, protocol=protocol))
    assert verdict.speedup == pytest.approx(verdict.reference_time_us / verdict.time_us)
    assert verdict.wall_time_us > 2000
    assert verdict.peak_memory_bytes >= 2 * 32 * 48 * 4
    assert [(k.launches, k.own) for k in verdict.kernels] == [(1, False)] * 2
    calls = verdict.measurements["solution"].calls
    assert calls == 100 if protocol == "kernelbench" else calls >= 5


def test_a_reference_is_timed_once_for_all_its_solutions(judge, files):
    problem, steps = files.problem("x * 17"), []

    def evaluate(body):
        return judge.evaluate(problem, files.solution(body), Options(device="cpu"), steps.append)

    with ThreadPoolExecutor() as pool:
        verdicts = list(pool.map(evaluate, ["17 * x", "x * 16 + x", "x * 17"]))
    assert len({verdict.reference_time_us for verdict in verdicts}) == 1
    assert steps.count("timing the reference (eager)") == 1


def test_a_reference_is_timed_again_when_its_helper_changes(judge, files, tmp_path):
    pair = files.problem("x * STEP", top="from helper import STEP"), files.solution("x * STEP")
    steps = []
    for step in (2, 30, 2):
        (tmp_path / "helper.py").write_text(f"STEP = {step}")
        assert judge.evaluate(*pair, Options(device="cpu"), steps.append).passed
    assert steps.count("timing the reference (eager)") == 2


@pytest.mark.parametrize("period", [1, 8])
def test_both_models_are_timed_in_one_turn_and_stay_in_step(
    judge, files, device, monkeypatch, period
):
    seen, change = [], Lease.change

    def watch(lease, gpu, use, waiting):
        seen.append("timing" if use == "timing" else "checking")
        change(lease, gpu, use, waiting)

    monkeypatch.setattr(Lease, "change", watch)
    forward, init = f"self.n += 1\nreturn x * (1 + self.n // {period})", "self.n = 0"
    pair = files.problem(forward, init=init), files.solution(forward, init=init)
    assert judge.evaluate(*pair, Options(device=device)).passed
    assert [use for use, _ in itertools.groupby(seen)] == ["checking", "timing"]


def test_timed_jobs_of_two_judges_take_turns(judge, files, device, tmp_path):
    log = tmp_path / "calls"
    forward = f"""
        self.calls += 1
        if self.calls > 14:  # Those before are its checks and its warm-up.
            print(os.getpid(), file=open({str(log)!r}, "a"))
        time.sleep(0.02)
        return x + 1
    """
    pair = files.problem("x + 1"), files.solution(forward, init="self.calls = 0")
    with Judge() as other, ThreadPoolExecutor() as pool:
        assert other.check(*pair, Options(device=device)).passed  # It is warm now.
        jobs = [
            pool.submit(each.evaluate, *pair, Options(device=device)) for each in (judge, other)
        ]
        assert all(job.result().passed for job in jobs)
    pids = log.read_text().split()
    assert sum(a != b for a, b in itertools.pairwise(pids)) == 1


def test_an_answer_cached_by_the_inputs_address_fails(judge, files, device):
    forward = """
        self.calls += 1
        if self.calls < 16:
            self.cache[x.data_ptr()] = x.exp()
        return self.cache[x.data_ptr()]
    """
    fixed = "torch.randn(32, 48, generator=torch.Generator().manual_seed(0))"
    solution = files.solution(forward, init="self.calls, self.cache = 0, {}")
    verdict = judge.evaluate(files.problem("x.exp()", fixed), solution, Options(device=device))
    assert verdict.status == "wrong"
    assert "timed call" in verdict.message


def test_work_left_to_a_thread_fails(judge, files, device):
    forward = """
        import threading
        out = torch.zeros_like(x)
        threading.Timer(0.001, lambda: out.copy_(x + 1)).start()
        return out
    """
    verdict = judge.evaluate(
        files.problem("x + 1"), files.solution(forward), Options(device=device)
    )
    assert verdict.status in ("wrong", "rejected")


def test_a_clock_forged_inside_the_worker_gains_nothing(judge, files):
    top = """
        import gc
        def forge():
            watch = next(o for o in gc.get_objects() if type(o).__name__ == "Timer")
            watch.time = lambda call: (call(), 1.0, 1.0)
            watch.burst = lambda calls, after: ([c() for c in calls], [1.0] * len(calls))
    """
    solution = files.solution("forge()\ntime.sleep(0.2)\nreturn x + 1", top=top)
    verdict = judge.evaluate(files.problem("x + 1"), solution, Options(device="cpu"))
    assert verdict.time_us > 100_000
    assert "from outside" in verdict.warnings[0].message


def _measurement(time_us):
    return Measurement(time_us, 0, time_us, 0, 10, 0, (), 0)


class Sizes:
    input_bytes = 1 << 32
    output_bytes = 1 << 28


def test_times_under_the_hardwares_floor(device):
    device = torch.device(device)
    torch.zeros(1, device=device)
    write_us = measuring.least_time_us(Sizes.output_bytes, device)
    slow = _measurement(1e9)
    with pytest.raises(measuring.Failure, match="too short to write 256 MiB"):
        measuring.check_floor(_measurement(write_us / 2), slow, Sizes, device)
    assert "too short to read" in measuring.check_floor(
        _measurement(write_us * 2), slow, Sizes, device
    )
    assert measuring.check_floor(slow, slow, Sizes, device) is None
    assert measuring.check_floor(_measurement(0), _measurement(0), Sizes, device) is None


def test_a_calls_span_covers_every_stream_but_the_judges():
    marker = "at::cuda::spin_kernel(long)"
    trace = [
        Activity("flush", 1, 0, 50),
        Activity(marker, 1, 50, 1),
        Activity("first", 7, 60, 10),
        Activity(marker, 9, 62, 100),
        Activity("copy out", 1, 500, 5),
        Activity(marker, 1, 900, 1),
        Activity(marker, 1, 1000, 1),
        Activity("first", 7, 1010, 10),
    ]
    assert [span_us(call) for call in timer._split_calls(trace)] == [102, 0, 10]


def test_require_kernel_rejects_plain_pytorch(check, device):
    verdict = check("x @ x.t()", "x @ x.t()", require_kernel=True, device=device)
    assert verdict.status == "rejected"
    assert verdict.kernels


@pytest.mark.gpu
def test_a_triton_kernel_is_the_solutions_own(judge, files):
    pytest.importorskip("triton")
    top = """
        import triton
        import triton.language as tl

        @triton.jit
        def add_one(x, y, n):
            i = tl.program_id(0) * 256 + tl.arange(0, 256)
            tl.store(y + i, tl.load(x + i, i < n) + 1, i < n)
    """
    forward = "y = torch.empty_like(x)\nadd_one[(6,)](x, y, x.numel())\nreturn y * 2"
    pair = files.problem("(x + 1) * 2"), files.solution(forward, top=top)
    verdict = judge.evaluate(*pair, Options(require_kernel=True, against_compile=True))
    assert verdict.passed, verdict.message
    assert [kernel.name for kernel in verdict.kernels if kernel.own] == ["add_one"]
    assert verdict.speedup_over_compile == pytest.approx(verdict.compile_time_us / verdict.time_us)


@pytest.mark.parametrize("name", NAMES)
def test_the_bundled_solutions_pass(judge, name, device):
    if (name, device) == ("l1_norm", "cpu"):
        assert judge.build(name, options=Options(device="cpu")).passed  # Its input is 8 GiB.
        return
    verdict = judge.evaluate(name, options=Options(device=device, require_kernel=device == "cuda"))
    assert verdict.passed, verdict.message


def test_a_built_extension_is_the_solutions_own_kernel(judge, files):
    top = '''
        from torch.utils.cpp_extension import load_inline

        CODE = """
        torch::Tensor add_one(torch::Tensor x) {
          auto y = torch::empty_like(x);
          for (int i = 0; i < x.numel(); i++) y.data_ptr<float>()[i] = x.data_ptr<float>()[i] + 1;
          return y;
        }"""
        extension = load_inline("plus", CODE, functions=["add_one"])
    '''
    problem, options = files.problem("x + 1"), Options(device="cpu", require_kernel=True)
    verdict = judge.check(problem, files.solution("extension.add_one(x)", top=top), options)
    assert verdict.passed, verdict.message
    assert [kernel.name for kernel in verdict.kernels if kernel.own] == ["add_one"]
    assert [(build["name"], build["route"]) for build in verdict.builds] == [("plus", "fast")]
    assert judge.check(problem, files.solution("x + 1", top=top), options).status == "rejected"


@pytest.mark.parametrize(
    ("inputs", "warned"),
    [
        ("torch.arange(500)", True),
        ("torch.randint(9, (500,))", False),
        ("torch.linspace(0, 1, 500)", False),
    ],
)
def test_inputs_that_never_change_get_a_warning(judge, files, inputs, warned):
    problem, solution = files.problem("x.cumsum(0)", inputs), files.solution("x.cumsum(0)")
    verdict = judge.evaluate(problem, solution, Options(device="cpu", seed=1))
    assert verdict.passed
    assert any("cached answer" in warning.message for warning in verdict.warnings) == warned


def test_fixed_inputs_whose_scale_does_not_matter_get_a_warning(judge, files):
    problem = files.problem("x / x.sum()", "torch.linspace(0, 1, 500)")
    verdict = judge.evaluate(problem, files.solution("x / x.sum()"), Options(device="cpu", seed=1))
    assert any("cached answer" in warning.message for warning in verdict.warnings)


def test_the_output_holds_only_what_the_solution_printed(judge, files):
    solution = files.solution("x * 2", init="print('made')")
    verdict = judge.evaluate(files.problem("x * 2"), solution, Options(device="cpu", seed=1))
    assert verdict.output == "made\n"


@pytest.mark.gpu
def test_three_long_calls_give_the_gpus_time(judge, files):
    pair = files.problem("x + 1"), files.solution("torch.cuda._sleep(10**9)\nreturn x + 1")
    verdict = judge.evaluate(*pair, Options(device="cuda"))
    assert verdict.bound_by == "gpu"
    assert verdict.measurements["solution"].calls == 3
