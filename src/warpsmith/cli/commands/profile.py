"""`warpsmith profile`."""

import json
from typing import Annotated

import typer
from typer import Option

from warpsmith.cli.options import JsonOption, ProblemArgument, SolutionArgument, takes_judge_options
from warpsmith.cli.printing import echo, show_progress
from warpsmith.common.report import Report
from warpsmith.judge import Judge, Options
from warpsmith.judge.job import is_bundled
from warpsmith.judge.profile import Profiler
from warpsmith.judge.profile import profile as profile_solution
from warpsmith.judge.profile.breakdown import profile_model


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
    """Show where a solution's time goes, by kernel; or with no solution, where the model's does."""
    with Judge() as judge:
        report: Report
        if solution is None and not is_bundled(problem):
            report = profile_model(judge, problem, options, show_progress)
        else:
            report = profile_solution(judge, problem, solution, options, profiler, show_progress)
    echo(json.dumps(report.to_json()) if as_json else f"{report.status}: {report.summary()}")
    raise typer.Exit(report.status.exit_code)
