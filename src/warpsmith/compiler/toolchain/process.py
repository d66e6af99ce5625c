"""Runs compilers side by side, and leaves none behind."""

import contextlib
import math
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

from warpsmith.common.cancellation import on_cancel
from warpsmith.common.diagnostics import ToolchainError

_MAX_OUTPUT = 4_000_000
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")  # A solution's flags may ask for it.


def remaining(deadline: float | None) -> float | None:
    """The seconds left until a time on the monotonic clock."""
    return None if deadline is None else max(0.0, deadline - time.monotonic())


@contextlib.contextmanager
def started(
    command: Sequence[str], folder: Path, output: IO[bytes] | int, environment: Mapping[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """A child that is killed with its descendants if it outlives the block.

    It stays in our process group, so that Ctrl-C, or whoever kills that group, reaches it.
    """
    try:
        child = subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    except OSError as error:
        raise ToolchainError(f"Can't run {Path(command[0]).name}: {error.strerror}.") from None

    def kill() -> None:
        if child.poll() is None:
            _kill_tree(child.pid)

    try:
        with on_cancel(kill):
            yield child
    finally:
        kill()
        child.wait()


def wait(child: subprocess.Popen[bytes], deadline: float | None) -> int:
    try:
        return child.wait(remaining(deadline))
    except subprocess.TimeoutExpired:
        raise TimeoutError("The build ran out of time.") from None


def run_all(
    commands: Sequence[Sequence[str]], folder: Path, deadline: float | None = None
) -> list[tuple[int, str]]:
    """The exit status and output of each command. Their temporary files stay in `folder`.

    Once one has failed, the others get as long again to find errors of their own, which compilers
    do early. Any that are still running then are killed, and count as silent successes.
    """
    start, patience = time.monotonic(), math.inf
    environment = {**os.environ, "LC_ALL": "C", "TMPDIR": "."}
    results = []
    with contextlib.ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in commands]
        children = [
            stack.enter_context(started(command, folder, log, environment))
            for command, log in zip(commands, logs, strict=True)
        ]
        while None in (statuses := [child.poll() for child in children]):
            elapsed = time.monotonic() - start
            if any(statuses):
                patience = min(patience, 2 * elapsed)
            if elapsed > patience:
                break
            if remaining(deadline) == 0:
                raise TimeoutError("The build ran out of time.")
            time.sleep(0.005)
        for status, log in zip(statuses, logs, strict=True):
            log.seek(0)
            text = "" if status is None else log.read(_MAX_OUTPUT).decode(errors="replace")
            results.append((status or 0, _COLOUR.sub("", text)))
    return results


def output_of(*command: str, environment: Mapping[str, str] | None = None) -> str:
    """The standard output of a quick tool."""
    name = Path(command[0]).name
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=environment
        )
    except OSError as error:
        raise ToolchainError(f"Can't run {name}: {error.strerror}.") from None
    if done.returncode:
        raise ToolchainError(f"{name} failed: {done.stderr.strip()[:300]}")
    return done.stdout


def _kill_tree(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        process.suspend()  # Or it could start another child while we list them.
        try:
            for child in process.children():
                _kill_tree(child.pid)
        finally:
            process.kill()
