"""`warpsmith bench`."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import progress as rich
from rich.console import Console
from typer import Argument, Option

if TYPE_CHECKING:
    from warpsmith.bench.report import Report
    from warpsmith.bench.run import Progress

_UNWRAPPED = 200  # Columns for a file or a pipe, which has no width of its own.


def bench(
    operators: Annotated[
        list[str] | None, Argument(metavar="[OPERATOR]...", help="All, if none is named.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Small sizes, and no targets.")] = False,
    backward: Annotated[bool, Option("--backward", help="Check and time gradients.")] = False,
    sweep: Annotated[
        bool, Option("--sweep", help="Random workloads from the operators' whole range.")
    ] = False,
    programs: Annotated[
        bool, Option("--programs", help="Training steps that call the operators, in wall time.")
    ] = False,
    backend: Annotated[
        bool, Option("--backend", help="Plain PyTorch under our torch.compile backend.")
    ] = False,
    seed: Annotated[int, Option(help="Draws the data, and the workloads of the sweep.")] = 0,
    only: Annotated[
        list[str] | None,
        Option(
            "--only",
            "-k",
            metavar="WORDS",
            help="Keep the workloads whose name has all these words. Repeat it to keep more.",
        ),
    ] = None,
    list_names: Annotated[
        bool, Option("--list", help="Name the workloads, and run nothing.")
    ] = False,
    compile_peer: Annotated[
        bool | None,
        Option("--compile/--no-compile", help="Time torch.compile. On by default at full size."),
    ] = None,
    portable: Annotated[
        bool, Option("--portable", help="Force the kernels that use no Hopper features.")
    ] = False,
    device: Annotated[
        str | None, Option(metavar="cpu|cuda[:N]", help="A GPU, if there is one.")
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw a chart: .png, .svg or .pdf.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Store the JSON, after each workload.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the tables.")] = False,
) -> None:
    """Check the operators against float64, then time them beside PyTorch and the roofline."""

    from warpsmith.bench import run, suite, table
    from warpsmith.measure.device import DeviceError, choose_device

    selection = suite.Selection(
        operators or (), only or (), quick, sweep, seed, backward, portable, programs, backend
    )
    try:
        workloads = suite.select(run.fitted_to(selection, choose_device(device)))
    except (DeviceError, suite.SelectionError) as error:
        raise typer.BadParameter(str(error)) from None
    if list_names:
        if out or plot:
            print("--list writes no file: leave it out to get --out or --plot.", file=sys.stderr)
        names = [workload.case.name for workload in workloads]
        print(json.dumps({"format": 1, "workloads": names}) if as_json else "\n".join(names))
        return
    if plot:
        from warpsmith.bench import chart

        if plot.suffix.lower() not in chart.FORMATS:
            raise typer.BadParameter(f"--plot needs a file ending in {', '.join(chart.FORMATS)}")
        if out and out.resolve() == plot.resolve():
            raise typer.BadParameter("the chart would replace the JSON: give --out its own file")
    for path in filter(None, (plot, out)):
        _require_writable(path)

    with _progress(out) as progress, redirect_stdout(sys.stderr):
        report = run.run_benchmark(
            selection, device=device, compile_peer=compile_peer, progress=progress
        )
    if as_json:
        print(report.to_json())
    else:
        console = Console(width=None if sys.stdout.isatty() else _UNWRAPPED)
        for line in table.render(report, console.width):
            console.print(line)
    if out:
        report.save(out)
    if plot:
        try:
            chart.draw_chart(report, plot)
        except ValueError as error:
            print(f"No chart: {error}.", file=sys.stderr)
    raise typer.Exit(0 if report.passed else 1)


def _require_writable(path: Path) -> None:
    """Fails before the run rather than after it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        usable = not path.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)
    except OSError:
        usable = False
    if not usable:
        raise typer.BadParameter(f"can't write {str(path)!r}: name a file in a writable folder")


@contextmanager
def _progress(out: Path | None) -> Iterator["Progress"]:
    from warpsmith.bench import table

    console = Console(stderr=True)
    columns = rich.SpinnerColumn(), rich.BarColumn(), rich.MofNCompleteColumn()
    bar = rich.Progress(
        *columns,
        rich.TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        auto_refresh=False,  # A refreshing thread would take turns with the timed Python loops.
    )
    task = bar.add_task("")

    def show(report: "Report", total: int) -> None:
        done = len(report.results)
        line = table.one_line(report.results[-1]) if done else table.setting(report)
        console.print(line, soft_wrap=True, markup=False, highlight=False)
        bar.update(task, total=total, completed=done, refresh=True)
        if out and done:
            report.save(out)

    with bar:
        yield show
