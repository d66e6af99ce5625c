"""`warpsmith report`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument

from warpsmith.batch.folder import FORMAT
from warpsmith.cli.options import JsonOption
from warpsmith.cli.printing import echo


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out of a batch, or of solve.")],
    as_json: JsonOption = False,
) -> None:
    """Write DIR/report.html, a page that works offline."""
    from warpsmith.batch.report import write_report

    page = write_report(folder, lambda fault: echo(f"warning: {fault}", err=True))
    echo(json.dumps({"format": FORMAT, "report": str(page)}) if as_json else str(page))
