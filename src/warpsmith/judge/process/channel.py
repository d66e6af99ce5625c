"""Messages between two processes.

Orders go down as pickles, from a process that is trusted more to one that is trusted less.
Reports come back as JSON of bounded size: nothing that a solution sends is ever unpickled.
"""

import json
import pickle
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any

_HEADER = struct.Struct("!Q")
_MAX_REPORT_BYTES = 1 << 24
_MAX_FDS = 4
_LONGEST_WAIT = 1e6  # Seconds; a socket refuses timeouts that are much longer.


class GarbledError(ValueError):
    """What came is not a report."""


class Channel:
    """One end of a stream socket. A peer that has gone shows as `EOFError`."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def order(self, value: object, fds: Sequence[int] = (), timeout: float | None = None) -> None:
        self._send(pickle.dumps(value), fds, timeout)

    def report(self, **fields: object) -> None:
        self._send(json.dumps(fields).encode(), (), None)

    def next_order(self) -> tuple[Any, list[int]]:
        """The order, and the file descriptors that came with it."""
        self.socket.settimeout(None)
        try:
            start, fds, _, _ = socket.recv_fds(self.socket, _HEADER.size, _MAX_FDS)
        except ConnectionError:
            raise EOFError from None
        (size,) = _HEADER.unpack(start + self._read(_HEADER.size - len(start), None))
        return pickle.loads(self._read(size, None)), fds

    def next_report(self, timeout: float | None = None) -> dict[str, Any]:
        deadline = None if timeout is None else time.monotonic() + timeout
        (size,) = _HEADER.unpack(self._read(_HEADER.size, deadline))
        if size > _MAX_REPORT_BYTES:
            raise GarbledError("the report is too long")
        try:
            report = json.loads(self._read(size, deadline))
        except (ValueError, RecursionError) as error:
            raise GarbledError("the report is not JSON") from error
        if not isinstance(report, dict):
            raise GarbledError("the report is not an object")
        return report

    def _send(self, body: bytes, fds: Sequence[int], timeout: float | None) -> None:
        data = _HEADER.pack(len(body)) + body
        self._wait_at_most(timeout)
        try:
            sent = socket.send_fds(self.socket, [data], fds) if fds else 0
            if sent < len(data):
                self.socket.sendall(data[sent:], socket.MSG_NOSIGNAL)
        except ConnectionError:
            raise EOFError from None

    def _read(self, size: int, deadline: float | None) -> bytes:
        data = bytearray()
        while len(data) < size:
            self._wait_at_most(None if deadline is None else deadline - time.monotonic())
            try:
                piece = self.socket.recv(min(size - len(data), 1 << 20))
            except ConnectionError:
                raise EOFError from None
            if not piece:
                raise EOFError
            data += piece
        return bytes(data)

    def _wait_at_most(self, seconds: float | None) -> None:
        if seconds is not None and seconds <= 0:
            raise TimeoutError
        self.socket.settimeout(None if seconds is None else min(seconds, _LONGEST_WAIT))
