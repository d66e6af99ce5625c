import contextlib
import ipaddress
import json
import secrets
import shutil
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from warpsmith.batch import Selection, run_batch
from warpsmith.batch.pairs import find_pairs
from warpsmith.compiler.toolchain import cache
from warpsmith.executors.schedule import Task
from warpsmith.judge import Job, Options, Status, UsageError
from warpsmith.judge.api import build_ahead

pytest.importorskip("ray", reason="needs Ray: in Warpsmith's folder, run pip install '.[ray]'")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]


def family(pid):
    with contextlib.suppress(psutil.Error):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def test_a_lost_node_loses_no_verdict_and_counts_none_twice(work, python, wait_for):
    stuck, gate = work.root / "stuck", work.root / "gate"
    # Whichever problem the worker node gets, one of its jobs stays there until the node dies.
    expected = work.mixed(f"""
if os.environ["WARPSMITH_CACHE_DIR"].endswith("worker"):
    open({str(stuck)!r}, "w").close()
    time.sleep(600)
while not os.path.exists({str(gate)!r}): time.sleep(0.05)""")
    env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    script = Path(__file__).with_name("two_nodes.py")
    nodes = python(script, work.root, env=env, stdin=subprocess.PIPE, stderr=None)
    cluster = json.loads(next(line for line in nodes.stdout if line.startswith("{")))
    assert cluster["address"].startswith("127.0.0.1:")

    batch = python("-m", "warpsmith", *work.arguments("--ray", cluster["address"]), env=env)
    wait_for(work.out.exists, batch)
    for folder in (work.problems, work.solutions):  # The nodes can't read them now.
        shutil.rmtree(folder)
    wait_for(stuck.exists, batch)
    for process in [member for pid in cluster["worker"] for member in family(pid)]:
        with contextlib.suppress(psutil.Error):
            process.kill()
    gate.touch()

    _, progress = batch.communicate(timeout=600)
    assert batch.returncode == 0, progress
    assert "lost a judge" in progress
    assert work.statuses() == expected
    assert len({line["reference_time_us"] for line in work.lines() if "speedup" in line}) <= 2
    nodes.communicate(timeout=120)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_local_cluster_gives_the_same_verdicts_and_stays_on_loopback(
    work, python, wait_for, device
):
    expected = work.mixed()
    arguments = work.arguments("--ray", "local", "--device", device, "--json")
    batch = python("-m", "warpsmith", *arguments, env={"HOME": str(work.root)})
    addresses, commands, seen = set(), set(), set()

    def look():
        for process in family(batch.pid):
            with contextlib.suppress(psutil.Error):
                seen.add(process)
                commands.add(" ".join(process.cmdline()[:4]))
                for link in process.net_connections():
                    addresses.update(end.ip for end in (link.laddr, link.raddr) if end)
        return batch.poll() is not None

    wait_for(look)
    summary, progress = batch.communicate()
    assert batch.returncode == 0, progress
    assert json.loads(summary)["judged"] == len(expected) and work.statuses() == expected
    assert addresses
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)
    assert not any("dashboard.py" in command for command in commands)
    assert not (work.root / ".ray").exists()

    def lives(process):
        with contextlib.suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    wait_for(lambda: not any(map(lives, seen)), seconds=60)


def test_a_cluster_whose_judges_cannot_start_says_why(work, python):
    work.problem(1), work.solution(1)
    script = f"""
import ray
from warpsmith.executors.ray_session import loopback_only, node_settings
from warpsmith.cli import app
with loopback_only():
    ray.init("local", **node_settings(cpus=1, gpus=1))
    app({work.arguments("--ray", "auto")!r})"""
    # Ray is told of a GPU that no judge will find.
    env = {"RAY_AUTH_TOKEN": secrets.token_hex(), "CUDA_VISIBLE_DEVICES": "99"}
    batch = python("-c", script, env=env)
    _, errors = batch.communicate(timeout=600)
    assert batch.returncode == 2
    assert "error: the cluster can't judge: PyTorch" in errors
    assert work.lines() == []


def test_a_build_travels_to_a_node_with_another_cache(work, monkeypatch):
    from warpsmith.executors import ray_backend

    work.problem(1)
    cases = Path(__file__).parents[1] / "judge/cases"
    work.solution(1).write_text((cases / "solutions/honest/cuda.py").read_text())
    [pair] = find_pairs(work.problems, work.solutions, Selection()).pairs
    job = Job(pair.problem.source, pair.solution.source)

    built = ray_backend.build_and_pack(Task(pair.problem, pair.solution, job), "sm_90")
    if built.verdict.status is Status.UNAVAILABLE:
        pytest.skip(built.verdict.message)
    [build] = built.verdict.builds
    assert build_ahead(job, "sm_90").builds[0]["key"] == build["key"]
    monkeypatch.setenv("WARPSMITH_CACHE_DIR", str(work.root / "judge"))
    assert not cache.find(build["key"])
    cache.unpack(built.parcel)
    assert cache.find(build["key"])


def test_a_wrong_address_is_refused_at_once(work):
    work.problem(1)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        causes = {f"127.0.0.1:{deaf.getsockname()[1]}": "no Ray cluster answers", "x": "HOST:PORT"}
        for address, cause in causes.items():
            with pytest.raises(UsageError, match=cause):
                run_batch(work.problems, work.solutions, work.out, ray=address)
    with pytest.raises(UsageError, match="Ray chooses the GPUs"):
        run_batch(work.problems, work.solutions, work.out, Options(device="cuda:1"), ray="local")
