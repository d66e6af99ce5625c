"""`warpsmith check` and `warpsmith eval`."""

import json
from typing import Annotated

import typer

from warpsmith.cli.options import (
    SOLUTION_HELP,
    JsonOption,
    ProblemArgument,
    SolutionArgument,
    takes_judge_options,
)
from warpsmith.cli.printing import echo, show_progress
from warpsmith.judge import Judge, Options, Verdict
from warpsmith.judge.comparison import compare
from warpsmith.judge.summary import summarize


@takes_judge_options
def check(
    problem: ProblemArgument,
    solution: SolutionArgument = None,
    as_json: JsonOption = False,
    *,
    options: Options,
) -> None:
    """Build a solution, and check it against its problem."""
    with Judge() as judge:
        verdict = judge.check(problem, solution, options, show_progress)
    _finish(verdict, as_json)


@takes_judge_options
def eval_(
    problem: ProblemArgument,
    solutions: Annotated[
        list[str] | None, typer.Argument(metavar="[SOLUTION]...", help=SOLUTION_HELP)
    ] = None,
    as_json: JsonOption = False,
    *,
    options: Options,
) -> None:
    """Build a solution, check it, and time it beside the reference. Several are compared."""
    with Judge() as judge:
        if solutions and len(solutions) > 1:
            comparison = compare(judge, problem, solutions, options, show_progress)
            echo(json.dumps(comparison.to_json()) if as_json else comparison.summary())
            raise typer.Exit(comparison.status.exit_code)
        verdict = judge.evaluate(
            problem, solutions[0] if solutions else None, options, show_progress
        )
    _finish(verdict, as_json)


def _finish(verdict: Verdict, as_json: bool) -> None:
    echo(json.dumps(verdict.to_json()) if as_json else summarize(verdict))
    raise typer.Exit(verdict.status.exit_code)
