"""`warpsmith check` and `warpsmith eval`."""

import json
import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

from warpsmith.common.diagnostics import printable
from warpsmith.judge import Judge, Options, Precision, Protocol, Stage, UsageError
from warpsmith.judge.summary import summarize
from warpsmith.problems import NAMES

_DEFAULTS = Options()

ProblemArgument = Annotated[
    str, Argument(metavar="PROBLEM", help=f"A file, or one of {', '.join(NAMES)}.")
]
SolutionArgument = Annotated[
    str | None,
    Argument(metavar="[SOLUTION]", help="A file with ModelNew. A bundled problem brings its own."),
]
DeviceOption = Annotated[str | None, Option(metavar="cpu|cuda[:N]", help="A GPU, if there is one.")]
PrecisionOption = Annotated[Precision, Option(help="The dtype of the inputs and the weights.")]
ProtocolOption = Annotated[Protocol, Option(help="Our rules, or KernelBench's.")]
SeedOption = Annotated[int | None, Option(help="Repeat a run. By default each has a fresh seed.")]
ToleranceOption = Annotated[float | None, Option(help="Replaces the tolerance of the dtype.")]
Tf32Option = Annotated[bool, Option("--tf32", help="Allow TF32, with a tolerance to match.")]
TimeoutOption = Annotated[
    float, Option(metavar="SECONDS", help="For the solution in all, apart from its builds.")
]
BuildTimeoutOption = Annotated[float, Option(metavar="SECONDS", help="For its builds.")]
MemoryOption = Annotated[
    float | None, Option(metavar="GIB", help="Its host memory. By default half of the machine's.")
]
RequireKernelOption = Annotated[
    bool, Option("--require-kernel", help="Reject a solution that launches no kernel of its own.")
]
StockBuildOption = Annotated[
    bool,
    Option("--stock-build", help="Build with PyTorch's headers and flags, not the fast route."),
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object.")]


def check(
    problem: ProblemArgument,
    solution: SolutionArgument = None,
    device: DeviceOption = None,
    precision: PrecisionOption = _DEFAULTS.precision,
    protocol: ProtocolOption = _DEFAULTS.protocol,
    seed: SeedOption = None,
    tolerance: ToleranceOption = None,
    tf32: Tf32Option = False,
    timeout: TimeoutOption = _DEFAULTS.timeout,
    build_timeout: BuildTimeoutOption = _DEFAULTS.build_timeout,
    memory_limit: MemoryOption = None,
    require_kernel: RequireKernelOption = False,
    stock_build: StockBuildOption = False,
    as_json: JsonOption = False,
) -> None:
    """Build a solution, and check it against its problem."""
    _judge(Stage.CHECK, **locals())


def evaluate(
    problem: ProblemArgument,
    solution: SolutionArgument = None,
    device: DeviceOption = None,
    precision: PrecisionOption = _DEFAULTS.precision,
    protocol: ProtocolOption = _DEFAULTS.protocol,
    seed: SeedOption = None,
    tolerance: ToleranceOption = None,
    tf32: Tf32Option = False,
    timeout: TimeoutOption = _DEFAULTS.timeout,
    build_timeout: BuildTimeoutOption = _DEFAULTS.build_timeout,
    memory_limit: MemoryOption = None,
    require_kernel: RequireKernelOption = False,
    stock_build: StockBuildOption = False,
    against_compile: Annotated[
        bool, Option("--compile", help="Also time the reference under torch.compile.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Build a solution, check it, and time it beside the reference."""
    _judge(Stage.EVAL, **locals())


def _judge(
    stage: Stage,
    problem: str,
    solution: str | None,
    memory_limit: float | None,
    as_json: bool,
    **settings: Any,
) -> None:
    try:
        limit = None if memory_limit is None else memory_limit * 2**30
        options = Options(memory_limit=limit, **settings)
        with Judge() as judge:
            run = judge.evaluate if stage is Stage.EVAL else judge.check
            verdict = run(problem, solution, options, _show_progress)
    except UsageError as error:
        typer.echo(f"error: {printable(str(error))}", err=True)
        raise typer.Exit(2) from None
    text = json.dumps(verdict.to_json()) if as_json else summarize(verdict)
    encoding = sys.stdout.encoding or "utf-8"
    typer.echo(text.encode(encoding, "backslashreplace").decode(encoding))
    raise typer.Exit(verdict.status.exit_code)


def _show_progress(step: str) -> None:
    typer.echo(f"{printable(step)}...", err=True)
