"""Work that needs torch or the GPU and is no job, such as a profile. See `Judge.run_task`."""

import pkgutil
import socket
from collections.abc import Mapping
from typing import Any

from warpsmith.common.diagnostics import shorten
from warpsmith.judge.process.channel import Channel


class TaskError(RuntimeError):
    """The function gave no result. The message is a clause that says why."""


def main(channel: Channel, server: socket.socket) -> None:
    server.close()
    (function, argument), _ = channel.next_order()
    try:
        report = {"result": pkgutil.resolve_name(function)(argument)}
    except Exception as error:
        report = {"error": str(error) or type(error).__name__}
    channel.report(**report)


def result_of(report: Mapping[str, Any]) -> Any:
    if "result" not in report:
        raise TaskError(shorten(str(report.get("error")).partition("\n")[0], 300))
    return report["result"]
