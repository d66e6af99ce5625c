"""The command line: it parses and prints, and decides nothing.

Commands import what they need when they run, so that `--help` does not import torch.
"""

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _root() -> None:
    """Fused CUDA operators for PyTorch, and a workbench for writing the next kernel."""


def main() -> None:
    app(prog_name="warpsmith")
