"""Says whether a solution is right, and how fast it is.

    with Judge() as judge:
        verdict = judge.evaluate("problem.py", "solution.py")

A job runs in processes of its own, so the caller never imports torch:

    caller    api       holds the GPU's lock and the reference's timings
    server    server    has imported torch, and forks each of the others under a `supervisor`
    referee   referee   runs the problem, compares, and gives the verdict
    worker    worker    runs one model in a sandbox: the solution, then the reference for timing
"""

from warpsmith.common.report import UsageError
from warpsmith.judge.api import Judge, check, evaluate
from warpsmith.judge.job import Job, Options, Precision, Protocol, Stage
from warpsmith.judge.verdict import JUDGE_VERSION, Kernel, Measurement, Mismatch, Status, Verdict

__all__ = [
    "JUDGE_VERSION",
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
