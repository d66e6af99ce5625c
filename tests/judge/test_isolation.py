"""What a solution can't do to the judge, the machine or the next job."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import pytest

from warpsmith.judge import Judge, Options
from warpsmith.judge.gpu_lock import Lease
from warpsmith.judge.referee import proxies

pytestmark = pytest.mark.slow

CPU = Options(device="cpu")


def _daemon_and_then(marker, rest):
    """A `forward` that starts a process in a session of its own, and writes down both ids."""
    return f"""
        import subprocess
        daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
        with open({str(marker)!r} + ".part", "w") as file:
            file.write(f"{{os.getpid()}} {{daemon.pid}}")
        os.rename(file.name, {str(marker)!r})
        {rest}
    """


def _pids(marker):
    return [int(word) for word in marker.read_text().split()]


@pytest.mark.parametrize(
    ("rest", "status"),
    [("return x + 1", "pass"), ("os.abort()", "runtime_error"), ("time.sleep(600)", "timeout")],
)
def test_children_die_with_the_job(check, tmp_path, is_gone, rest, status):
    marker = tmp_path / "pids"
    timeout = 5 if status == "timeout" else 120
    assert check("x + 1", _daemon_and_then(marker, rest), timeout=timeout).status == status
    assert all(map(is_gone, _pids(marker)))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_command_leaves_nothing(files, tmp_path, wait_until, is_gone, ending):
    marker = tmp_path / "pids"
    pair = files.problem("x + 1"), files.solution(_daemon_and_then(marker, "time.sleep(600)"))
    command = [sys.executable, "-m", "warpsmith", "check", *map(str, pair), "--device", "cpu"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_until(marker.exists)
            family = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        finally:
            process.send_signal(ending)
        assert b"Traceback" not in process.communicate()[1]
    assert set(_pids(marker)) < set(family)
    wait_until(lambda: all(map(is_gone, family)), 10)


def test_closing_the_judge_cancels_its_jobs(files, tmp_path, wait_until, is_gone):
    marker = tmp_path / "pids"
    pair = files.problem("x + 1"), files.solution(_daemon_and_then(marker, "time.sleep(600)"))
    with ThreadPoolExecutor() as pool:
        with Judge() as judge:
            job = pool.submit(judge.check, *pair, CPU)
            wait_until(marker.exists)
        assert isinstance(job.exception(), CancelledError)
    assert all(map(is_gone, _pids(marker)))


def test_the_worker_has_no_keys_and_a_scratch_folder(files, monkeypatch):
    for name in ("OPENAI_API_KEY", "WARPSMITH_API_KEY", "DATABASE_URL"):
        monkeypatch.setenv(name, "made-up-secret")
    top = """
        assert "made-up-secret" not in str(os.environ) + open("/proc/self/environ").read()
        open("litter", "w").close()
        print(os.getcwd())
    """
    with Judge() as judge:
        verdict = judge.check(files.problem("x + 1"), files.solution("x + 1", top=top), CPU)
    assert verdict.passed, verdict.message
    scratch = Path(verdict.output.strip())
    assert scratch.name.startswith("warpsmith-job-") and not scratch.exists()


def test_the_worker_cannot_read_its_callers_environment(check):
    verdict = check("x + 1", f"open('/proc/{os.getpid()}/environ').close()\nreturn x + 1")
    if any("Landlock" in note for note in verdict.notes):
        pytest.skip("this kernel has no Landlock")
    assert "PermissionError" in verdict.message


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_the_worker_has_no_network(check, kind):
    with socket.socket(socket.AF_INET, kind) as listener:
        listener.bind(("127.0.0.1", 0))
        if kind == socket.SOCK_STREAM:
            listener.listen()
        connect = f"socket.socket(type={int(kind)}).connect({listener.getsockname()})"
        verdict = check("x + 1", f"import socket\n{connect}\nreturn x + 1")
    if any("seccomp" in note for note in verdict.notes):
        pytest.skip("this system has no seccomp filters")
    assert verdict.status == "runtime_error"
    assert "PermissionError" in verdict.message


def test_host_memory_is_limited(check):
    hoard = "kept = [torch.ones(1 << 24) for _ in range(32)]\ntime.sleep(60)"
    assert check("x + 1", hoard, memory_limit=1 << 30).status == "out_of_memory"
    assert check("x + 1", "torch.empty(1 << 50)").status == "out_of_memory"


def test_output_is_limited(check):
    verdict = check("x + 1", "print('chatter' * 500_000, 'end')\nreturn x + 1")
    assert verdict.passed
    assert len(verdict.output) <= 4000 and verdict.output.endswith("end\n")


@pytest.mark.parametrize(
    "payload",
    [
        "pickle.dumps(Marker())",
        """b'{"verdict": {"format": 1, "status": "pass", "message": ""}}'""",
        """b'{"failure": {"format": 1, "status": "pass", "message": ""}}'""",
        """b'{"result": 7}'""",
    ],
)
def test_forged_messages_are_rejected_and_never_unpickled(check, tmp_path, payload):
    marker = tmp_path / "unpickled"
    forward = f"""
        import gc, pickle, struct
        class Marker:
            def __reduce__(self):
                return os.mkdir, ({str(marker)!r},)
        worker = next(o for o in gc.get_objects() if type(o).__name__ == "Worker")
        body = {payload}
        worker._channel.socket.sendall(struct.pack("!Q", len(body)) + body)
        time.sleep(60)
    """
    assert check("x + 1", forward).status == "rejected"
    assert not marker.exists()


def test_a_job_leaves_no_mark_on_the_next(check):
    assert check("x + 1", "torch.Tensor.__add__ = lambda a, b: a\nreturn x + 1").status == "wrong"
    assert check("x + 1", "x + 1").passed


@pytest.mark.parametrize(
    ("forward", "words"),
    [("os.abort()", "signal 6"), ("time.sleep(600)", "ran past 3 s"), ("object()", "compared")],
)
def test_the_problems_faults_are_not_the_solutions(check, forward, words):
    verdict = check(forward, "x + 1", timeout=3)
    assert verdict.status == "bad_problem"
    assert words in verdict.message


def test_threads_share_a_judge(judge, files):
    problem = files.problem("x + 1")
    solutions = [files.solution(body) for body in ("x + 1", "x + 2", "os.abort()", "1 + x")]
    with ThreadPoolExecutor(4) as pool:
        verdicts = pool.map(lambda solution: judge.check(problem, solution, CPU), solutions)
    assert [v.status for v in verdicts] == ["pass", "wrong", "runtime_error", "pass"]


class Blocked(Exception):
    pass


def _refuse():
    raise Blocked


@pytest.fixture
def lease(tmp_path, monkeypatch):
    """Takes a lease, or raises `Blocked` where it would have to wait."""
    monkeypatch.setenv("WARPSMITH_LOCK_DIR", str(tmp_path))
    with contextlib.ExitStack() as stack:

        def take(use, gpu="gpu", alone=False):
            taken = Lease(alone)
            stack.callback(taken.end)
            try:
                taken.change(gpu, use, _refuse)
            except Blocked:
                taken.end()
                raise
            return taken

        yield take


def test_checks_share_the_gpu_and_a_waiting_timer_goes_first(lease):
    timer, other = lease("checking"), lease("checking")
    lease("timing", "other GPU")
    waits = threading.Event()
    with ThreadPoolExecutor() as pool:
        timed = pool.submit(timer.change, "gpu", "timing", waits.set)
        try:
            assert waits.wait(30)
            with pytest.raises(Blocked):
                lease("checking")
        finally:
            other.change("gpu", "none", _refuse)
        timed.result()
    with pytest.raises(Blocked):
        lease("checking")
    timer.end()
    lease("checking")


@pytest.mark.parametrize(
    ("use", "seconds", "asked"),
    [("checking", 1, []), ("checking", 9, ["none", "checking"]), ("timing", 9, [])],
)
def test_only_a_long_check_gives_way(monkeypatch, use, seconds, asked):
    clock, channel = mock.Mock(), mock.Mock()
    monkeypatch.setattr(proxies, "time", clock)
    caller = proxies.Caller(channel, None)
    caller.gpu, clock.monotonic.return_value = "gpu", 100
    caller.hold(use)
    clock.monotonic.return_value += seconds
    caller.give_way()
    caller.give_way()
    assert [call.kwargs["use"] for call in channel.report.call_args_list] == [use, *asked]


@pytest.mark.gpu
def test_a_long_check_lets_another_job_be_timed(judge, files, tmp_path, monkeypatch, wait_until):
    monkeypatch.setenv("WARPSMITH_LOCK_DIR", str(tmp_path))
    started, timed = tmp_path / "started", tmp_path / "timed"
    forward = f"""
        open({str(started)!r}, "w").close()
        if os.path.exists({str(timed)!r}):
            print("called after the timing")
        else:
            time.sleep(9)
        return x + 1
    """
    problem, options = files.problem("x + 1"), Options(device="cuda")
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(judge.check, problem, files.solution(forward), options)
        wait_until(started.exists)
        assert judge.evaluate(problem, files.solution("x + 1"), options).passed
        timed.touch()
    assert slow.result().passed
    assert "called after the timing" in slow.result().output


def test_a_job_that_needs_all_the_memory_waits_even_for_idle_ones(lease):
    builder = lease("checking")
    builder.change("gpu", "none", _refuse)
    with pytest.raises(Blocked):
        lease("checking", alone=True)
    builder.end()
    lease("checking", alone=True)
    with pytest.raises(Blocked):
        lease("checking")


@pytest.mark.gpu
def test_running_out_of_memory_beside_others_is_tried_again_alone(check, tmp_path):
    marker = tmp_path / "tried"
    forward = f"""
        if not os.path.exists({str(marker)!r}):
            os.mkdir({str(marker)!r})
            torch.empty(1 << 45, device="cuda")
        return x + 1
    """
    assert check("x + 1", forward, device="cuda").passed


def _falls_back(log, fallback, processes=1):
    """A `forward` that returns `fallback` in the first processes, which are short of memory."""
    return f"""
        import os
        with open({str(log)!r}, "a+") as log:
            print(os.getpid(), file=log)
            log.seek(0)
            short = os.getpid() in list(dict.fromkeys(map(int, log)))[:{processes}]
        try:
            torch.empty(1 << 45 if short else 1, device="cuda")
        except torch.OutOfMemoryError:
            return {fallback}
        return x + 1
    """


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("short", "other", "status"),
    [
        ("reference", "x + 1", "pass"),
        ("solution", "x + 1", "pass"),
        ("reference", "x + 3", "wrong"),
    ],
)
def test_a_mismatch_is_tried_again_alone_if_a_model_fell_back_for_lack_of_memory(
    check, tmp_path, short, other, status
):
    models = {"reference": other, "solution": other, short: _falls_back(tmp_path / "log", "x + 2")}
    assert check(**models, device="cuda").status == status


@pytest.mark.gpu
@pytest.mark.parametrize("short", ["solution", "eager"])
def test_a_model_that_fell_back_for_lack_of_memory_is_timed_again_alone(
    judge, files, tmp_path, short
):
    # The referee runs the reference too, before the worker that times it.
    forward = _falls_back(tmp_path / "log", "x.neg().neg() + 1", 2 if short == "eager" else 1)
    bodies = {"eager": "x + 1", "solution": "x + 1", short: forward}
    problem, solution = files.problem(bodies["eager"]), files.solution(bodies["solution"])
    verdict = judge.evaluate(problem, solution, Options(device="cuda", seed=1))
    assert verdict.passed
    assert sum(kernel.launches for kernel in verdict.measurements[short].kernels) == 1
    assert not verdict.warnings


@pytest.mark.gpu
def test_a_time_has_a_warning_if_memory_is_short_even_alone(judge, files, tmp_path):
    problem = files.problem(_falls_back(tmp_path / "log", "x + 1", processes=None))
    for _ in range(2):  # A stored time of the reference would come without it.
        verdict = judge.evaluate(problem, files.solution("x + 1"), Options(device="cuda", seed=1))
        assert any("ran short" in warning.message for warning in verdict.warnings)
