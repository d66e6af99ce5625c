"""Runs a solution under a profiler. Both functions are tasks, each in a scratch folder."""

import dataclasses
import json
import math
import os
import pickle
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
from warpsmith.judge.referee.reference import Reference

_WARM_UP_CALLS = 2


def under_ncu(order: tuple[str, Job]) -> str:
    """ncu's log. It can't attach to a running process, so this module is run afresh."""
    tool, job = order
    log = Path("ncu.log").absolute()
    program = [sys.executable, "-P", "-m", __name__, "job.pickle"]
    Path(program[-1]).write_bytes(pickle.dumps(job))
    code = subprocess.call(ncu.command(tool, str(log), program), env={**os.environ, "LC_ALL": "C"})
    text = log.read_text(errors="replace") if log.exists() else ""
    return f"{text}\n==ERROR== it exited with code {code}" if code else text


def under_pytorch(job: Job) -> list[dict[str, Any]]:
    """The fields of each `Launch`. Only the exported trace has a launch's size and resources."""
    recording = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    _run(job, lambda: recording)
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


def _run(job: Job, recording: Callable[[], AbstractContextManager[object]]) -> None:
    """Makes the model as a worker does, and records one warm call with the GPU to itself."""
    options, seed, device = job.options, job.options.seed or 0, torch.device("cuda", 0)
    dtype = loading.forced_dtype(options)
    loading.set_tf32(options)
    intercept(job.solution, stock=options.stock_build)
    with holding("checking"):
        torch.cuda.synchronize()  # ncu connects to this process when CUDA starts.
        sandbox.confine()
        reference = Reference(job, device, seed)
        problem, arguments = loading.import_problem(job.problem, seed)
        model_class = loading.import_solution(job.solution, problem)
        model = loading.construct(model_class, loading.cast(arguments, dtype, device), seed)
        loading.place(model, device, dtype)
        torch.set_grad_enabled(False)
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
    _run(pickle.loads(Path(sys.argv[1]).read_bytes()), torch.cuda.profiler.profile)
