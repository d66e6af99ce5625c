"""The command line: it parses and prints, and decides nothing.

Commands import what they need when they run, so that `--help` does not import torch.
"""

from typing import Annotated

import typer

from warpsmith import __version__
from warpsmith.cli.commands.batch import batch
from warpsmith.cli.commands.bench import bench
from warpsmith.cli.commands.compile import compile_, disassemble, lint
from warpsmith.cli.commands.gpu import gpu
from warpsmith.cli.commands.judge import check, evaluate
from warpsmith.cli.commands.mcp import mcp
from warpsmith.cli.commands.profile import profile
from warpsmith.cli.commands.report import report
from warpsmith.cli.commands.solve import solve

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"warpsmith {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Fused CUDA operators for PyTorch, and a workbench for writing the next kernel."""


app.command()(bench)
app.command()(gpu)
app.command("compile")(compile_)
app.command()(lint)
app.command()(disassemble)
app.command()(check)
app.command("eval")(evaluate)
app.command()(profile)
app.command()(solve)
app.command()(mcp)
app.command()(batch)
app.command()(report)


def main() -> None:
    app(prog_name="warpsmith")
