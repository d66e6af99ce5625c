"""`warpsmith profile`."""

import json
from typing import Annotated

import typer
from typer import Option

from warpsmith.cli.options import JsonOption, ProblemArgument, SolutionArgument, takes_judge_options
from warpsmith.cli.printing import echo, show_progress
from warpsmith.judge import Judge, Options
from warpsmith.judge.profile import Profiler
from warpsmith.judge.profile import profile as profile_solution


@takes_judge_options
def profile(
    problem: ProblemArgument,
    solution: SolutionArgument = None,
    profiler: Annotated[
        Profiler, Option(help="auto: ncu where it may run, else PyTorch's.")
    ] = Profiler.AUTO,
    as_json: JsonOption = False,
    *,
    options: Options,
) -> None:
    """Show each kernel's time, share of the limit, occupancy and likely bottleneck."""
    with Judge() as judge:
        report = profile_solution(judge, problem, solution, options, profiler, show_progress)
    echo(json.dumps(report.to_json()) if as_json else f"{report.status}: {report.summary()}")
    raise typer.Exit(report.status.exit_code)
