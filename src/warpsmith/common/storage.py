"""The files of a run's folder. Wherever the run stops, they can be read and it can be continued."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from filelock import FileLock, Timeout

from warpsmith.common.diagnostics import shorten
from warpsmith.common.report import UsageError

DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""What reading a damaged file can raise."""

T = TypeVar("T")


class FolderError(UsageError):
    """The folder can't be used: it is busy, full, read-only, damaged or of another kind."""


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps other runs out. The lock of a run that dies is freed."""
    with _writing_in(folder):
        try:
            held = FileLock(folder / ".lock").acquire(blocking=False)
        except Timeout:
            raise FolderError(f"another run is using {folder}: wait, or change --out") from None
    with held:
        yield


def has_turns(folder: Path) -> bool:
    """Whether `solve` has stored any episode there."""
    return any(folder.glob("episodes/*.jsonl"))


def write_atomically(path: Path, text: str) -> None:
    """A reader finds the old text or the new, and never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with _writing_in(path.parent):
        try:
            draft.write_text(text, "utf-8", errors="backslashreplace")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def write_json(path: Path, data: object) -> None:
    write_atomically(path, json.dumps(data, indent=2) + "\n")


@dataclass(frozen=True)
class Log(Generic[T]):
    """A JSON object a line. It only grows, but a crash or a full disk may tear its last line."""

    path: Path
    parse: Callable[[Any], T]
    format: int
    """The newest that `parse` knows."""

    def read(self, on_damage: Callable[[str], None] | None = None) -> list[T]:
        """Passes over blank lines and a torn one. A damaged line raises, or goes to `on_damage`."""
        entries = []
        for number, line in enumerate(self._lines(), 1):
            if not line.strip() or _is_torn(line):
                continue
            try:
                data = json.loads(line)
                if data.get("format", self.format) > self.format:
                    raise FolderError(f"{self.path} is from a newer Warpsmith: upgrade")
                entries.append(self.parse(data))
            except FolderError:
                raise
            except DAMAGE as error:
                fault = f"line {number} of {self.path} can't be read ({_cause(error)})"
                if on_damage is None:
                    raise FolderError(f"{fault}: mend it, or move the file away") from None
                on_damage(fault)
        return entries

    def append(self, line: str) -> None:
        """Returns once the line is on the disk."""
        with _writing_in(self.path.parent), self.path.open("a+b") as file:
            size = file.tell()
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                *_, last = self._lines()
                if _is_torn(last):
                    file.truncate(size - len(last))
                else:
                    file.write(b"\n")
            file.write(f"{line}\n".encode())
            file.flush()
            os.fsync(file.fileno())

    def _lines(self) -> Iterator[bytes]:
        try:
            if self.path.is_file():
                with self.path.open("rb") as file:
                    yield from file
        except OSError as error:
            raise FolderError(f"can't read {self.path}: {error.strerror}") from None


def _is_torn(line: bytes) -> bool:
    """An editor may drop the last newline too, but it leaves the JSON whole."""
    try:
        line.endswith(b"\n") or json.loads(line)
    except DAMAGE:
        return True
    return False


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not JSON at column {error.pos + 1}"
    return shorten(f"it lacks {error}" if isinstance(error, KeyError) else str(error), 200)


@contextlib.contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        hint = "Nothing is lost: mend that, and run the same command again"
        raise FolderError(f"can't write in {folder}: {error.strerror}. {hint}") from None
