"""Lets a `spawn` pool find a model's functions, though its file was never imported by name."""

import multiprocessing
import os
import pickle
import signal
import sys
from pathlib import Path

from warpsmith.compiler.inline import intercept
from warpsmith.judge.job import Job
from warpsmith.judge.model import exceptions, loading

_STUB = f"from {__name__} import import_again\n\nimport_again(__name__, __file__)\n"


def make_importable(job: Job, seed: int) -> None:
    """Puts stubs for both files on `sys.path`, which a spawned process inherits."""
    folder = Path(".modules").absolute()
    folder.mkdir()
    (folder / "job.pickle").write_bytes(pickle.dumps((job, seed, os.getpid())))
    for name in ("warpsmith_problem", "warpsmith_solution"):
        (folder / f"{name}.py").write_text(_STUB)
    sys.path.append(str(folder))


def import_again(name: str, stub: str) -> None:
    """Runs in a spawned process, and replaces the stub in `sys.modules` by the real module."""
    job, seed, worker = pickle.loads(Path(stub).with_name("job.pickle").read_bytes())
    source = job.solution if name == "warpsmith_solution" else job.problem
    intercept(source, stock=job.options.stock_build)
    # As while Python imports a main module again: a pool that starts now would recur for ever.
    state = vars(multiprocessing.current_process())
    state["_inheriting"] = True
    try:
        problem, _ = loading.import_problem(job.problem, seed)
        if source is job.solution:
            loading.import_solution(source, problem)
    except Exception as error:
        fault = exceptions.diagnose(error, source)
        cause = " ".join(fault.message.split())
        print(f"A spawned process imports the file again, and fails at line {fault.line}: {cause}")
        os.kill(worker, signal.SIGTERM)  # A pool would start another such process, without end.
        os._exit(1)
    del state["_inheriting"]
