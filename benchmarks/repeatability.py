"""How well the judge's speedups repeat on the small bundled problems, beside a Python loop's."""

import argparse
import contextlib
import functools
import runpy
import statistics
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from warpsmith.judge import Judge, Options
from warpsmith.measure.timing import time_loop
from warpsmith.problems import problem_path, solution_path

NAMES = ("logsumexp", "importance_sampling", "pairwise_readout")


@torch.no_grad()
def loop_speedup(name: str, device: torch.device) -> float:
    """The models take turns, since a host's speed drifts."""
    problem, solution = (runpy.run_path(str(path(name))) for path in (problem_path, solution_path))
    inputs = [x.to(device) if torch.is_tensor(x) else x for x in problem["get_inputs"]()]
    classes = problem["Model"], solution["ModelNew"]
    models = [make(*problem["get_init_inputs"]()).to(device) for make in classes]
    calls = [functools.partial(model, *inputs) for model in models]
    turns = [[time_loop(call, device, batches=3).median_us for call in calls] for _ in range(9)]
    return statistics.median(plain / ours for plain, ours in turns)


def judged_speedup(judge: Judge, name: str, options: Options) -> float:
    judge.baselines.clear()  # A user's next evaluation times the reference again.
    verdict = judge.evaluate(problem_path(name), solution_path(name), options)
    if not verdict.speedup:
        raise SystemExit(f"{name}: {verdict.message}")
    return verdict.speedup


@contextlib.contextmanager
def checking_meanwhile(judge: Judge, options: Options, jobs: int) -> Iterator[None]:
    done = threading.Event()

    def check(name: str) -> None:
        while not done.is_set():
            judge.check(problem_path(name), solution_path(name), options)

    with ThreadPoolExecutor(jobs + 1) as pool:
        try:
            checks = pool.map(check, (NAMES * jobs)[:jobs])
            yield
        finally:
            done.set()
        list(checks)


def show(name: str, by: str, speedups: list[float]) -> None:
    figures = statistics.median(speedups), min(speedups), max(speedups)
    print(f"{name:20} {by:5}", *(f"{figure:6.2f}" for figure in figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--evaluations", type=int, default=10, help="of each problem")
    parser.add_argument("--other-jobs", type=int, default=2, help="that are checked meanwhile")
    args = parser.parse_args()
    if args.evaluations < 1 or args.other_jobs < 0:
        parser.error("--evaluations must be 1 or more, and --other-jobs 0 or more")
    options, rounds = Options(device=args.device), range(args.evaluations)
    print(f"{'problem':20} {'by':5} median  least   most")
    with Judge() as judge:
        for name in NAMES:
            # The loop's own range shows how much of the judge's is the host's doing.
            show(name, "loop", [loop_speedup(name, torch.device(args.device)) for _ in rounds])
            with checking_meanwhile(judge, options, args.other_jobs):
                show(name, "judge", [judged_speedup(judge, name, options) for _ in rounds])


if __name__ == "__main__":
    main()
