"""Joins a Ray cluster, or starts one that stays on this machine."""

import contextlib
import logging
import os
import re
import secrets
import socket
from collections.abc import Iterator
from typing import Any
from unittest import mock

import ray

from warpsmith.common.diagnostics import shorten
from warpsmith.executors.devices import find_devices
from warpsmith.executors.executor import cores
from warpsmith.judge import UsageError

LOOPBACK = "127.0.0.1"

_OBJECT_STORE_BYTES = 512 << 20
_CONNECT_SECONDS = 10


@contextlib.contextmanager
def session(address: str, device: str | None) -> Iterator[None]:
    """A caller that has already joined a cluster stays in it. Raises `UsageError`."""
    if ray.is_initialized():
        yield
        return
    with contextlib.ExitStack() as stack:
        settings: dict[str, Any] = {}
        if address == "local":
            gpus = sum(found.torch_name != "cpu" for found in find_devices(device))
            settings = node_settings(cores(), gpus)
            # Other users of the machine reach loopback too. Ray would leave a token in $HOME.
            stack.enter_context(mock.patch.dict(os.environ, RAY_AUTH_TOKEN=secrets.token_hex()))
        if address == "local" or _reach(address) in (LOOPBACK, "::1"):
            stack.enter_context(loopback_only())
        stack.callback(ray.shutdown)
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **settings)
        except (OSError, RuntimeError, ValueError, ImportError) as error:
            raise UsageError(f"can't use Ray at {address}: {shorten(str(error), 400)}") from None
        yield


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Within it, Ray binds to loopback, reports nothing, and asks no outside address.

    By default it finds its own address by a route to 8.8.8.8. And with the dashboard and the usage
    reports both off, it still starts the dashboard's process, which asks the cloud providers'
    metadata servers where it is. No setting turns that off.
    """
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        mock.patch.dict(os.environ, settings),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server", lambda *_, **__: None),
    ):
        yield


def node_settings(cpus: int, gpus: int) -> dict[str, Any]:
    """Accelerators are given, since Ray would ask a metadata server about a TPU that it found."""
    return {
        "num_cpus": cpus,
        "num_gpus": gpus,
        "resources": {"TPU": 0},
        "object_store_memory": _OBJECT_STORE_BYTES,
        "include_dashboard": False,
    }


def _reach(address: str) -> str | None:
    """The head's IP address. Ray itself would try a wrong one for many minutes."""
    if address == "auto":
        return None
    match = re.fullmatch(r"(?:ray://)?\[?(.+?)\]?:([0-9]{1,5})", address)
    if not match or int(match[2]) > 65535:
        raise UsageError(f"{address!r} is not a Ray address: use HOST:PORT, auto or local")
    try:
        with socket.create_connection((match[1], int(match[2])), _CONNECT_SECONDS) as connection:
            return str(connection.getpeername()[0])
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"no Ray cluster answers at {address}: {cause}") from None
