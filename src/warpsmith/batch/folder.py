"""A batch's folder. Wherever a run stops, what it has written can be read and continued.

Logs only grow, by whole lines, and other files are replaced in one step.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from warpsmith.batch.programs import StoredSource
from warpsmith.batch.records import Record
from warpsmith.judge import Measurement, UsageError

FORMAT = 1
RESULTS = "results.jsonl"
PLAN = "batch.json"
SOLVE_PLAN = "run.json"

_BASELINES = "baselines.jsonl"
DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""What reading a damaged line can raise."""

Baselines = dict[str, Measurement]
T = TypeVar("T")


class FolderError(UsageError):
    """The folder can't be used: it is busy, full, read-only or of another kind."""


@dataclass(frozen=True)
class Plan:
    """What the latest command asked for. Results with other keys are history."""

    keys: list[str]
    unpaired: list[str]
    outdated: list[int]
    """The places in the log of records that have these keys, and did not hold all the same."""

    def current(self, log: Sequence[Record]) -> list[Record]:
        outdated = set(self.outdated)
        latest = {record.key: record for at, record in enumerate(log) if at not in outdated}
        return [latest[key] for key in self.keys if key in latest]


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder, and keeps other runs out. The kernel frees a dead run's claim."""
        with self._writing():
            if (self.path / SOLVE_PLAN).exists() and (self.path / "episodes").is_dir():
                raise FolderError(f"{self.path} holds a run of solve: give another --out")
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                hint = "wait for it, or give another --out"
                raise FolderError(f"another batch is running in {self.path}: {hint}") from None
            except OSError as error:
                hint = "give an --out on a file system that has locks"
                raise FolderError(f"can't lock {self.path}: {error.strerror}; {hint}") from None
            yield

    def records(self) -> list[Record]:
        """In the order in which they came."""
        return list(self._read_log(RESULTS, Record.from_json))

    def add_record(self, record: Record) -> None:
        self._append(RESULTS, record.to_json())

    def baselines(self) -> dict[str, Baselines]:
        """The references' timings, by the identity of their card."""

        def parse(line: Any) -> tuple[str, str, Measurement]:
            return line["card"], line["key"], Measurement.from_json(line["measurement"])

        found: dict[str, Baselines] = {}
        for card, key, measurement in self._read_log(_BASELINES, parse):
            found.setdefault(card, {})[key] = measurement
        return found

    def add_baselines(self, card: str, baselines: Baselines) -> None:
        for key, measurement in baselines.items():
            line = {"format": FORMAT, "card": card, "key": key, "measurement": asdict(measurement)}
            self._append(_BASELINES, line)

    def plan(self) -> Plan | None:
        try:
            data = json.loads((self.path / PLAN).read_bytes())
            return Plan(list(data["keys"]), list(data["unpaired"]), list(data["outdated"]))
        except (OSError, *DAMAGE):
            return None

    def set_plan(self, plan: Plan) -> None:
        self.write_json(PLAN, {"format": FORMAT, **asdict(plan)})

    def source(self, sha256: str | None) -> str | None:
        """A program as it was judged, whatever has become of its file."""
        if not sha256 or not sha256.isalnum():
            return None
        try:
            return (self.path / "sources" / f"{sha256}.py").read_text("utf-8", errors="replace")
        except OSError:
            return None

    def keep_source(self, program: StoredSource) -> None:
        name = f"sources/{program.sha256}.py"
        if program.source and not (self.path / name).exists():
            self.write(name, program.source.text)

    def write_json(self, name: str, data: object) -> None:
        self.write(name, json.dumps(data, indent=2) + "\n")

    def write(self, name: str, text: str) -> None:
        path = self.path / name
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        with self._writing():
            path.parent.mkdir(exist_ok=True)
            try:
                draft.write_text(text, "utf-8", errors="backslashreplace")
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    def mend(self) -> None:
        """Ends each log at a line's end, so that the next line does not join a torn one."""
        for path in filter(Path.is_file, (self.path / RESULTS, self.path / _BASELINES)):
            with self._writing(), path.open("r+b") as file:
                whole, newline, tail = file.read().rpartition(b"\n")
                try:
                    json.loads(tail)
                except DAMAGE:
                    file.truncate(len(whole + newline))
                else:
                    file.write(b"\n")

    def _append(self, name: str, data: Mapping[str, Any]) -> None:
        with self._writing(), (self.path / name).open("ab") as file:
            file.write(json.dumps(data).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def _read_log(self, name: str, parse: Callable[[Any], T]) -> Iterator[T]:
        """A damaged line is passed over, so its work is done again."""
        path = self.path / name
        try:
            lines = path.read_bytes().split(b"\n") if path.is_file() else []
        except OSError as error:
            raise FolderError(f"can't read {path}: {error.strerror}") from None
        for line in lines:
            with contextlib.suppress(*DAMAGE):
                data = json.loads(line)
                if data["format"] > FORMAT:
                    break
                yield parse(data)
        else:
            return
        raise FolderError(f"{path} is from a newer Warpsmith: upgrade, or use another folder")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            hint = "Nothing is lost: mend that, and run the same command again"
            raise FolderError(f"can't write in {self.path}: {error.strerror}. {hint}") from None
