"""Says whether a solution is right, and how fast it is.

    with Judge() as judge:
        verdict = judge.evaluate("problem.py", "solution.py")

A job runs in processes of its own, so the caller never imports torch:

    process      code                    does
    caller       api.py                  holds the GPU's lock and the references' timings
    server       server.py               imports torch once, and forks the processes below
    supervisor   process/supervisor.py   enforces one child's limits, and cleans up after it
    referee      referee/                runs the problem, compares, and decides the verdict
    worker       worker/                 runs one model in a sandbox: the solution or the reference

The referee and the worker share only model/, which loads models and exchanges their tensors.
"""

from warpsmith.common.report import UsageError
from warpsmith.judge.api import Judge, check, evaluate
from warpsmith.judge.job import FurtherCheck, Job, Options, Precision, Protocol, Stage
from warpsmith.judge.verdict import JUDGE_VERSION, Kernel, Measurement, Mismatch, Status, Verdict

__all__ = [
    "JUDGE_VERSION",
    "FurtherCheck",
    "Job",
    "Judge",
    "Kernel",
    "Measurement",
    "Mismatch",
    "Options",
    "Precision",
    "Protocol",
    "Stage",
    "Status",
    "UsageError",
    "Verdict",
    "check",
    "evaluate",
]
