"""Runs a solution under a profiler or compute-sanitizer, as a task in a scratch folder."""

import dataclasses
import json
import math
import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from warpsmith.compiler.inline import intercept
from warpsmith.judge.job import Job
from warpsmith.judge.model import loading
from warpsmith.judge.process import sandbox
from warpsmith.judge.profile import ncu
from warpsmith.judge.profile.launch import Launch
from warpsmith.judge.profile.specs import holding
from warpsmith.judge.referee.inputs.shapes import Cut, crop
from warpsmith.judge.referee.reference import Reference

_WARM_UP_CALLS = 2
_MOST_SANITIZED = 256  # Launches. A recurrence repeats its kernels thousands of times.


def under_ncu(order: tuple[str, Job]) -> tuple[str, list[list[Any]]]:
    """ncu's log with its table of counters, and the fields of each `Samples`."""
    tool, job = order
    log, report = Path("ncu.log").absolute(), Path("launches.ncu-rep").absolute()
    program = _program(_profile, job, torch.cuda.profiler.profile)
    environment = os.environ | {"LC_ALL": "C"}
    code = subprocess.call(ncu.command(tool, str(log), str(report), program), env=environment)
    text = log.read_text(errors="replace") if log.exists() else ""
    text += f"\n==ERROR== it exited with code {code}" * bool(code)
    if not report.exists():
        return text, []
    table, listing = (
        subprocess.run(command, env=environment, capture_output=True, errors="replace").stdout
        for command in ncu.print_commands(tool, str(report))
    )
    return f"{text}\n{table}", [list(samples) for samples in ncu.parse_samples(listing)]


def under_sanitizer(order: tuple[str, Job, list[str], Cut, int]) -> list[str]:
    """The logs of memcheck and of racecheck, which run side by side on the named kernels."""
    tool, job, kernels, cut, seed = order
    options = ["--report-api-errors=no", "--show-backtrace=device", "--print-limit=8"]
    options += ["--target-processes=application-only"]  # Not the compilers that it starts.
    options += [f"--launch-count={_MOST_SANITIZED}", *(f"--kernel-name=kns={k}" for k in kernels)]
    # With the cache, a tensor's end would lie inside a larger block.
    variables = {"memcheck": {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, "racecheck": {}}
    program, runs = _program(_call_once, job, cut, seed), {}
    for check, added in variables.items():
        log = Path(f"{check}.log").absolute()
        command = [tool, f"--tool={check}", f"--log-file={log}", *options, *program]
        with log.with_suffix(".err").open("w") as errors:
            runs[log] = subprocess.Popen(command, env=os.environ | added, stderr=errors)
    return [_sanitizer_log(log, run.wait()) for log, run in runs.items()]


def _sanitizer_log(log: Path, code: int) -> str:
    text = log.read_text(errors="replace")[: 1 << 16] if log.exists() else ""
    said = re.findall(
        r"(?:what\(\):|Error:) +(.{1,150})", log.with_suffix(".err").read_text(errors="replace")
    )
    ending = f"{log.stem} exited with code {code}" + (f" ({said[-1]})" if said else "")
    return f"{text}\n========= Error: {ending}" if code else text


def under_pytorch(job: Job) -> list[dict[str, Any]]:
    """The fields of each `Launch`. Only the exported trace has a launch's size and resources."""
    recording = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    _profile(job, lambda: recording)
    trace = Path("trace.json").absolute()
    recording.export_chrome_trace(str(trace))
    launches = [
        Launch(
            name=event["name"],
            time_us=event["dur"],
            blocks=math.prod(event["args"]["grid"]),
            threads=math.prod(event["args"]["block"]),
            registers=event["args"]["registers per thread"],
            shared_bytes=event["args"]["shared memory"],
        )
        for event in json.loads(trace.read_bytes(), strict=False)["traceEvents"]
        if event.get("cat") == "kernel"
    ]
    longest = {launch.name: launch for launch in sorted(launches, key=lambda x: x.time_us)}
    return [dataclasses.asdict(launch) for launch in longest.values()]


def _program(function: Callable[..., None], *arguments: object) -> list[str]:
    """NVIDIA's tools can't attach to a running process, so this module is run afresh."""
    Path("call.pickle").write_bytes(pickle.dumps((function, arguments)))
    return [sys.executable, "-P", "-m", __name__, "call.pickle"]


def _load(job: Job) -> tuple[Any, Reference]:
    """Makes the model as a worker does. The reference is there to draw its inputs."""
    options, seed, device = job.options, job.options.seed or 0, torch.device("cuda", 0)
    dtype = loading.forced_dtype(options)
    loading.set_tf32(options)
    intercept(job.solution, stock=options.stock_build)
    torch.cuda.synchronize()  # A tool connects to this process when CUDA starts.
    sandbox.confine()
    reference = Reference(job, device, seed)
    problem, arguments = loading.import_problem(job.problem, seed)
    model_class = loading.import_solution(job.solution, problem)
    model = loading.construct(model_class, loading.cast(arguments, dtype, device), seed)
    torch.set_grad_enabled(False)
    return loading.place(model, device, dtype), reference


def _call_once(job: Job, cut: Cut, seed: int) -> None:
    """The referee that asked for this holds the GPU's lock."""
    model, reference = _load(job)
    inputs = crop(reference.draw(seed), cut) if cut else reference.draw(seed)
    signal.setitimer(signal.ITIMER_REAL, job.options.timeout)
    model(*inputs)
    torch.cuda.synchronize()


def _profile(job: Job, recording: Callable[[], AbstractContextManager[object]]) -> None:
    """Records one warm call, with the GPU to itself."""
    options, seed = job.options, job.options.seed or 0
    with holding("checking"):
        model, reference = _load(job)
        for _ in range(_WARM_UP_CALLS):
            model(*reference.draw(seed))
        inputs = reference.draw(seed)
        torch.cuda.synchronize()
    with holding("timing"):
        signal.setitimer(signal.ITIMER_REAL, options.timeout)  # Others are waiting for the GPU.
        with recording():
            model(*inputs)
            torch.cuda.synchronize()
        signal.setitimer(signal.ITIMER_REAL, 0)


if __name__ == "__main__":
    function, arguments = pickle.loads(Path(sys.argv[1]).read_bytes())
    function(*arguments)
