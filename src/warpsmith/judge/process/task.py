"""Work that needs torch or the GPU and is no job, such as a profile. See `Judge.run_task`."""

import pkgutil
import socket
from typing import Any

from warpsmith.common.diagnostics import shorten
from warpsmith.judge.process.channel import Channel, GarbledError
from warpsmith.judge.process.child import Child


class TaskError(RuntimeError):
    """The function gave no result. The message is a clause that says why."""


def run(child: Child, function: str, argument: object, timeout: float) -> Any:
    """Has a task's process call `module:function`, and closes it. Raises `TaskError`."""
    try:
        child.channel.order((function, argument))
        if "result" not in (report := child.channel.next_report(timeout)):
            raise TaskError(report.get("error"))
        return report["result"]
    except TimeoutError:
        raise TaskError(f"it ran past {timeout:g} s") from None
    except (EOFError, GarbledError):
        raise TaskError(f"its process {child.close(grace=5)}") from None
    finally:
        child.close()


def main(channel: Channel, server: socket.socket) -> None:
    server.close()
    (function, argument), _ = channel.next_order()
    try:
        report = {"result": pkgutil.resolve_name(function)(argument)}
    except Exception as error:
        report = {"error": shorten(str(error).partition("\n")[0] or type(error).__name__, 300)}
    channel.report(**report)
