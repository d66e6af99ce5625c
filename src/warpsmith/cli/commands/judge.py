"""`warpsmith check` and `warpsmith eval`."""

import json

import typer

from warpsmith.cli.options import JsonOption, ProblemArgument, SolutionArgument, takes_judge_options
from warpsmith.cli.printing import echo, show_progress
from warpsmith.judge import Judge, Options, Verdict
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
    solution: SolutionArgument = None,
    as_json: JsonOption = False,
    *,
    options: Options,
) -> None:
    """Build a solution, check it, and time it beside the reference."""
    with Judge() as judge:
        verdict = judge.evaluate(problem, solution, options, show_progress)
    _finish(verdict, as_json)


def _finish(verdict: Verdict, as_json: bool) -> None:
    echo(json.dumps(verdict.to_json()) if as_json else summarize(verdict))
    raise typer.Exit(verdict.status.exit_code)
