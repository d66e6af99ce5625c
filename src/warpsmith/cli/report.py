"""`warpsmith report`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument

from warpsmith.batch.folder import FORMAT, FolderError
from warpsmith.cli.batch import fail, say
from warpsmith.cli.judge import JsonOption


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out of a batch, or of solve.")],
    as_json: JsonOption = False,
) -> None:
    """Write DIR/report.html, a page that works offline."""
    from warpsmith.batch.report import write_report

    try:
        page = write_report(folder)
    except FolderError as error:
        fail(str(error))
    say(json.dumps({"format": FORMAT, "report": str(page)}) if as_json else str(page))
