"""A process that the server has forked for us."""

import contextlib
import json
import signal
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from warpsmith.judge.process.channel import Channel, GarbledError

Role = Literal["referee", "worker", "task"]

_TEARDOWN_SECONDS = 60.0  # A process that holds much GPU memory is slow to die.


@dataclass(frozen=True)
class Ending:
    code: int | None = None
    """The exit code, or minus the signal's number."""
    over_memory: bool = False
    machine_full: bool = False
    """Whether the kernel killed it because the machine, or its cgroup, had no memory left."""
    output: str = ""

    def __str__(self) -> str:
        if self.code is None:
            return "disappeared"
        if self.code >= 0:
            return f"exited with code {self.code}"
        return f"was killed by signal {-self.code} ({signal.strsignal(-self.code)})"


class Child:
    """The process and all its descendants die when this is closed, or when we die."""

    def __init__(
        self,
        server: socket.socket,
        role: Role,
        extra: socket.socket,
        memory_limit: float | None,
        environment: Mapping[str, str],
    ) -> None:
        """`extra` stays open until they are all dead. A referee gets it too, and a worker not."""
        request = {"role": role, "memory_limit": memory_limit, "environment": dict(environment)}
        control, far_control = socket.socketpair()
        channel, far_channel = socket.socketpair()
        self._control, self.channel = Channel(control), Channel(channel)
        self._ending: Ending | None = None
        # If the server has gone, the first use of the channel says so.
        with far_control, far_channel, contextlib.suppress(ConnectionError):
            fds = [far_control.fileno(), far_channel.fileno(), extra.fileno()]
            socket.send_fds(server, [json.dumps(request).encode()], fds)

    def kill(self) -> None:
        """Does not wait, and may be called from any thread."""
        with contextlib.suppress(OSError):
            self._control.socket.shutdown(socket.SHUT_WR)

    def close(self, grace: float = 0.0) -> Ending:
        """Waits `grace` seconds for an exit, kills what is left, and waits until it has gone."""
        if self._ending is None:
            with self._control.socket, self.channel.socket:
                ending = self._await_ending(grace)
                self.kill()
                self._ending = ending or self._await_ending(_TEARDOWN_SECONDS) or Ending()
                # The supervisors of a referee's workers hold its end of the channel to the last.
                with contextlib.suppress(EOFError, OSError, GarbledError):
                    while True:
                        self.channel.next_report(_TEARDOWN_SECONDS)
        return self._ending

    def _await_ending(self, seconds: float) -> Ending | None:
        try:
            return Ending(**self._control.next_report(seconds))
        except (EOFError, TimeoutError):
            return None
