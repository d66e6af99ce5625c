"""What a batch keeps in its folder."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from warpsmith.batch.records import Record
from warpsmith.common.decoding import decode
from warpsmith.common.storage import DAMAGE, FolderError, Log, locked, write_atomically, write_json
from warpsmith.common.stored_source import StoredSource
from warpsmith.executors.executor import Baselines
from warpsmith.judge import Measurement

FORMAT = 1
RESULTS = "results.jsonl"
PLAN = "batch.json"
SOLVE_PLAN = "run.json"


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
    """`note` hears of each damaged line. Such a line is passed over, so its work is done again."""

    def __init__(self, path: Path, note: Callable[[str], None] | None = None) -> None:
        self.path = path
        self._note = note
        self._results = Log(path / RESULTS, Record.from_json, FORMAT)
        self._baselines = Log(path / "baselines.jsonl", _parse_baseline, FORMAT)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        if (self.path / SOLVE_PLAN).exists() and (self.path / "episodes").is_dir():
            raise FolderError(f"{self.path} holds a run of solve: give another --out")
        with locked(self.path):
            yield

    def records(self) -> list[Record]:
        """In the order in which they came."""
        return self._results.read(self._note)

    def add_record(self, record: Record) -> None:
        self._results.append(json.dumps(record.to_json()))

    def baselines(self) -> dict[str, Baselines]:
        """The references' timings, by the identity of their device."""
        found: dict[str, Baselines] = {}
        for device, key, measurement in self._baselines.read(self._note):
            found.setdefault(device, {})[key] = measurement
        return found

    def add_baselines(self, device: str, baselines: Baselines) -> None:
        for key, timing in baselines.items():
            line = {"format": FORMAT, "card": device, "key": key, "measurement": asdict(timing)}
            self._baselines.append(json.dumps(line))

    def plan(self) -> Plan | None:
        try:
            return decode(Plan, json.loads((self.path / PLAN).read_bytes()))
        except (OSError, *DAMAGE):
            return None

    def set_plan(self, plan: Plan) -> None:
        write_json(self.path / PLAN, {"format": FORMAT, **asdict(plan)})

    def source(self, sha256: str | None) -> str | None:
        """A program as it was judged, whatever has become of its file."""
        if not sha256 or not sha256.isalnum():
            return None
        try:
            return (self.path / "sources" / f"{sha256}.py").read_text("utf-8", errors="replace")
        except OSError:
            return None

    def keep_source(self, program: StoredSource) -> None:
        path = self.path / "sources" / f"{program.sha256}.py"
        if program.source and not path.exists():
            write_atomically(path, program.source.text)


def _parse_baseline(line: Any) -> tuple[str, str, Measurement]:
    return str(line["card"]), str(line["key"]), Measurement.from_json(line["measurement"])
