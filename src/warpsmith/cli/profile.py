"""`warpsmith profile`."""

import json
from typing import Annotated

import typer
from typer import Option

from warpsmith.cli import judge as shared
from warpsmith.cli.printing import echo, usage_errors
from warpsmith.judge import Judge, Options
from warpsmith.judge.api import DEFAULTS
from warpsmith.judge.profile import Profiler
from warpsmith.judge.profile import profile as profile_solution


def profile(
    problem: shared.ProblemArgument,
    solution: shared.SolutionArgument = None,
    profiler: Annotated[
        Profiler, Option(help="auto: ncu where it may run, else PyTorch's.")
    ] = Profiler.AUTO,
    device: shared.DeviceOption = None,
    precision: shared.PrecisionOption = DEFAULTS.precision,
    protocol: shared.ProtocolOption = DEFAULTS.protocol,
    seed: shared.SeedOption = None,
    tolerance: shared.ToleranceOption = None,
    tf32: shared.Tf32Option = False,
    timeout: shared.TimeoutOption = DEFAULTS.timeout,
    build_timeout: shared.BuildTimeoutOption = DEFAULTS.build_timeout,
    stock_build: shared.StockBuildOption = False,
    as_json: shared.JsonOption = False,
) -> None:
    """Show each kernel's time, share of the limit, occupancy and likely bottleneck."""
    with usage_errors():
        options = Options(
            device=device,
            precision=precision,
            protocol=protocol,
            seed=seed,
            tolerance=tolerance,
            tf32=tf32,
            timeout=timeout,
            build_timeout=build_timeout,
            stock_build=stock_build,
        )
        with Judge() as judge:
            report = profile_solution(
                judge,
                problem,
                solution,
                options,
                profiler,
                lambda step: echo(f"{step}...", err=True),
            )
    echo(json.dumps(report.to_json()) if as_json else f"{report.status}: {report.summary()}")
    raise typer.Exit(report.status.exit_code)
