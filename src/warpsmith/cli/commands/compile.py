"""`warpsmith compile`, `warpsmith lint` and `warpsmith disassemble`."""

import json
import signal
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from warpsmith import problems
from warpsmith.cli.options import JsonOption
from warpsmith.cli.printing import echo
from warpsmith.common.diagnostics import CompileError
from warpsmith.common.report import Report, Status, UsageError
from warpsmith.common.source import Source, read_source
from warpsmith.compiler import lint as linter
from warpsmith.compiler import sass
from warpsmith.compiler.solution import compile_solution

SolutionArgument = Annotated[
    str, Argument(metavar="SOLUTION", help="A file with ModelNew, or a .cu or .cpp file.")
]
ProblemOption = Annotated[
    str | None,
    Option(metavar="FILE|NAME", help="The problem, for its constants and its constructor."),
]
ArchOption = Annotated[
    str | None, Option(metavar="sm_90", help="By default the local GPU's, else sm_90.")
]
StockBuildOption = Annotated[
    bool, Option("--stock-build", help="Build against PyTorch's own headers.")
]
RunOption = Annotated[
    bool,
    Option("--import/--no-import", help="Import the file if need be, in a child process."),
]
TimeoutOption = Annotated[float, Option(metavar="SECONDS", min=0.001, max=1e6, help="In all.")]


def compile_(
    solution: SolutionArgument,
    problem: ProblemOption = None,
    arch: ArchOption = None,
    stock_build: StockBuildOption = False,
    run: RunOption = True,
    timeout: TimeoutOption = 600,
    log: Annotated[bool, Option("--log", help="Also print the compilers' full output.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Build a solution, and report its kernels or its first errors. Needs no GPU."""
    source, reference = _read(solution, problem, as_json)
    report = compile_solution(source, arch, stock_build, reference, timeout, run)
    _finish(report, report.to_json(log) if as_json else None, report.log if log else "")


def lint(
    solution: SolutionArgument, problem: ProblemOption = None, as_json: JsonOption = False
) -> None:
    """Find known mistakes in a solution, with no build."""
    report = linter.lint(*_read(solution, problem, as_json))
    _finish(report, report.to_json() if as_json else None)


def disassemble(
    solution: SolutionArgument,
    problem: ProblemOption = None,
    arch: ArchOption = None,
    kernel: Annotated[str, Option(metavar="TEXT", help="Only kernels with this in the name.")] = "",
    summary: Annotated[bool, Option("--summary", help="Leave out the SASS.")] = False,
    stock_build: StockBuildOption = False,
    run: RunOption = True,
    timeout: TimeoutOption = 600,
    as_json: JsonOption = False,
) -> None:
    """Show each kernel's registers, spills, instruction mix and SASS. Needs no GPU."""
    source, reference = _read(solution, problem, as_json)
    report = sass.disassemble(source, arch, stock_build, reference, timeout, run, kernel)
    _finish(report, report.to_json() if as_json else None, "" if summary else report.sass())


def _read(solution: str, problem: str | None, as_json: bool) -> tuple[Source, Source | None]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as after Ctrl-C.
    status = Status.BAD_PROBLEM
    try:
        reference = None
        if problem:
            bundled = problem in problems.NAMES and not Path(problem).is_file()
            reference = read_source(problems.problem_path(problem) if bundled else problem)
        status = Status.COMPILE_ERROR
        return read_source(solution), reference
    except OSError as error:
        raise UsageError(f"Can't read {error.filename}: {error.strerror}.") from None
    except CompileError as error:
        report = Report(status=status, message="A file is refused.", diagnostics=error.diagnostics)
        _finish(report, report.to_json() if as_json else None)


def _finish(report: Report, data: dict[str, Any] | None, more: str = "") -> NoReturn:
    echo(json.dumps(data) if data else f"{report.status}: {report.summary()}\n\n{more}".rstrip())
    raise typer.Exit(report.status.exit_code)
