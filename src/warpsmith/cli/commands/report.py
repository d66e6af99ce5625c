"""`warpsmith report`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from warpsmith.batch.folder import FORMAT
from warpsmith.cli.options import JsonOption
from warpsmith.cli.printing import echo
from warpsmith.judge import UsageError


def report(
    folders: Annotated[
        list[Path], Argument(metavar="DIR...", help="The --out of a batch, or of solve.")
    ],
    out: Annotated[Path | None, Option(metavar="FILE", help="By default DIR/report.html.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a page that works offline. Several runs are compared."""
    from warpsmith.batch.report import comparison, write_report
    from warpsmith.batch.report.page import NAME

    def warn(fault: str) -> None:
        echo(f"warning: {fault}", err=True)

    if out is None and len(folders) > 1:
        raise UsageError("give --out FILE, for the page that compares the runs")
    if out and out.is_dir():
        raise UsageError(f"--out takes a file, such as {out / NAME}")
    found = (run for folder in folders for run in comparison.runs_in(folder))
    runs = list({run.resolve(): run for run in found}.values())
    page = out or folders[0] / NAME
    if len(runs) > 1:
        comparison.write_comparison(runs, page, warn)
    else:
        write_report(runs[0], warn, page)
    echo(json.dumps({"format": FORMAT, "report": str(page)}) if as_json else str(page))
