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
from warpsmith.cli.commands.judge import check, eval_
from warpsmith.cli.commands.mcp import mcp
from warpsmith.cli.commands.profile import profile
from warpsmith.cli.commands.report import report
from warpsmith.cli.commands.solve import solve
from warpsmith.cli.printing import usage_errors
from warpsmith.cli.usage import Command, Group

app = typer.Typer(
    cls=Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)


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


_WORKBENCH = (compile_, lint, disassemble, check, eval_, profile, solve, mcp, batch, report)
for _command in (bench, gpu, *_WORKBENCH):
    app.command(_command.__name__.rstrip("_"), cls=Command)(usage_errors()(_command))


def main() -> None:
    app(prog_name="warpsmith")
