"""Output that is safe whatever the text, and errors with no traceback."""

import contextlib
import sys
from collections.abc import Iterator
from importlib import util

import typer

from warpsmith.common.diagnostics import printable
from warpsmith.judge import UsageError


def echo(text: str, err: bool = False) -> None:
    """Spells out control characters, and those that the stream can't encode."""
    encoding = (sys.stderr if err else sys.stdout).encoding or "utf-8"
    typer.echo(printable(text).encode(encoding, "backslashreplace").decode(encoding), err=err)


def show_progress(step: str) -> None:
    echo(f"{step}...", err=True)


@contextlib.contextmanager
def usage_errors() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None


def require(package: str, extra: str) -> None:
    if util.find_spec(package) is None:
        raise UsageError(
            f"this command needs {package}: in Warpsmith's folder, run pip install '.[{extra}]'"
        )
