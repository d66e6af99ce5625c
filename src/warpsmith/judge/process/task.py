"""Work that needs torch or the GPU and is no job, such as a profile. See `Judge.run_task`."""

import pkgutil
import socket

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
        report = {"error": shorten(str(error).partition("\n")[0] or type(error).__name__, 300)}
    channel.report(**report)
