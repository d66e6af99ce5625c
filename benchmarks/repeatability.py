"""How well the judge's speedups repeat on the small bundled problems, beside a Python loop's."""

import argparse
import functools
import runpy
import statistics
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


def show(name: str, by: str, speedups: list[float]) -> None:
    figures = statistics.median(speedups), min(speedups), max(speedups)
    print(f"{name:20} {by:5}", *(f"{figure:6.2f}" for figure in figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--evaluations", type=int, default=10, help="of each problem")
    args = parser.parse_args()
    if args.evaluations < 1:
        parser.error("--evaluations must be 1 or more")
    device, rounds = torch.device(args.device), range(args.evaluations)
    options = Options(device=args.device)
    print(f"{'problem':20} {'by':5} median  least   most")
    for name in NAMES:  # The loop's own range shows how much of the judge's is the host's doing.
        show(name, "loop", [loop_speedup(name, device) for _ in rounds])
    # On a GPU the problems are judged side by side, as a batch's jobs are.
    with Judge() as judge, ThreadPoolExecutor(len(NAMES) if device.type == "cuda" else 1) as pool:
        rows = pool.map(lambda name: [judged_speedup(judge, name, options) for _ in rounds], NAMES)
        for name, speedups in zip(NAMES, rows, strict=True):
            show(name, "judge", speedups)


if __name__ == "__main__":
    main()
