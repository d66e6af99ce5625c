"""Reads a batch's folder or a `solve` run's as rows of one kind."""

import dataclasses
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from warpsmith.batch.folder import RESULTS, SOLVE_PLAN, Folder
from warpsmith.common.decoding import decode
from warpsmith.common.storage import DAMAGE, FolderError, Log
from warpsmith.judge import Status, Verdict

_TRANSCRIPT_FORMAT = 2
_TOTALS = ("tokens_in", "tokens_out", "model_seconds", "tool_seconds")


@dataclass(frozen=True)
class Episode:
    model: str
    events: list[dict[str, Any]]
    """Its `round`, `turn` and `outcome` records."""
    totals: dict[str, float]
    message: str


@dataclass(frozen=True, kw_only=True)
class Row:
    problem: str
    level: int | None
    sample: int
    status: str
    """The verdict's, or `unfinished`."""
    verdict: Verdict
    file: str | None
    source: str | None
    problem_source: str | None
    episode: Episode | None = None

    @property
    def marks(self) -> list[str]:
        """Why a pass is not to be taken at its face value."""
        flags = {"degenerate": self.verdict.degenerate, "warning": self.verdict.warnings}
        return [mark for mark in flags if flags[mark] and self.verdict.passed]


@dataclass(frozen=True)
class Run:
    rows: list[Row]
    pending: int = 0
    unpaired: Sequence[str] = ()
    damaged: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Event:
    """The fields of a transcript's line that are computed with. The page shows the others."""

    type: str
    problem: str = ""
    level: int | None = None
    sample: int = 0
    model: str = ""
    calls: tuple[dict[str, Any], ...] = ()
    tokens_in: int = 0
    tokens_out: int = 0
    model_seconds: float = 0
    tool_seconds: float = 0
    verdict: Verdict | None = None


def read_run(path: Path, note: Callable[[str], None] = lambda _: None) -> Run:
    """The run may be unfinished, or still going. Raises `FolderError`."""
    if not path.is_dir():
        raise FolderError(f"{path} is not a folder: give the --out of a batch or of solve")
    damaged = []

    def on_damage(fault: str) -> None:
        damaged.append(fault.replace(f"{path}/", ""))
        note(fault)

    is_batch = (path / RESULTS).exists()
    run = _read_batch(Folder(path, on_damage)) if is_batch else _read_episodes(path, on_damage)
    if not run.rows:
        raise FolderError(f"{path} holds no result yet: give the --out of a batch or of solve")
    return dataclasses.replace(run, damaged=damaged)


def by_problem(rows: Iterable[Row]) -> list[list[Verdict]]:
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.sample):
        groups[row.problem].append(row.verdict)
    return list(groups.values())


def _read_batch(folder: Folder) -> Run:
    plan, log = folder.plan(), folder.records()
    if plan:
        records = plan.current(log)
    else:
        records = list({(record.problem, record.sample_id): record for record in log}.values())
    rows = [
        Row(
            problem=record.problem.removesuffix(".py"),
            level=record.level,
            sample=record.sample_id,
            status=record.verdict.status.value,
            verdict=record.verdict,
            file=record.solution,
            source=folder.source(record.solution_sha256),
            problem_source=folder.source(record.problem_sha256),
        )
        for record in records
    ]
    return Run(rows, len(plan.keys) - len(rows), plan.unpaired) if plan else Run(rows)


def _read_episodes(path: Path, on_damage: Callable[[str], None]) -> Run:
    files = sorted(path.glob("episodes/*.jsonl"), key=lambda file: in_natural_order(file.name))
    return Run([row for f in files if (row := _read_episode(f, on_damage))], _not_begun(path))


def _not_begun(path: Path) -> int:
    """An episode has no file until its first turn ends."""
    try:
        planned = json.loads((path / SOLVE_PLAN).read_bytes())["episodes"]
        return sum(not (path / name).exists() for name in planned)
    except (OSError, *DAMAGE):
        return 0


def _read_episode(file: Path, on_damage: Callable[[str], None]) -> Row | None:
    log = Log(file, lambda line: line | vars(decode(_Event, line)), _TRANSCRIPT_FORMAT)
    records = log.read(on_damage)

    def of_type(*types: str) -> list[dict[str, Any]]:
        return [record for record in records if record["type"] in types]

    if not of_type("start"):
        on_damage(f"{file} does not say which problem it is about")
        return None
    start, turns, ends = of_type("start")[0], of_type("turn"), of_type("end")
    end = ends[-1] if ends else {}
    message = str(end.get("message") or "") if ends else "The episode was stopped before its end."
    # As for `solve` itself, an episode that ends with no code is one that does not build.
    no_code = Verdict(status=Status.COMPILE_ERROR if ends else Status.MISSING, message=message)
    verdict = end.get("verdict") or no_code
    totals = {name: sum(turn[name] for turn in turns) for name in _TOTALS}
    totals |= {"turns": len(turns), "calls": sum(len(turn["calls"]) for turn in turns)}
    events = [
        event | {"verdict": event["verdict"] and event["verdict"].to_json()}
        for event in of_type("round", "turn", "outcome")
    ]
    return Row(
        problem=start["problem"],
        level=start["level"],
        sample=start["sample"],
        status=verdict.status.value if ends else "unfinished",
        verdict=verdict,
        file=end.get("solution"),
        source=end.get("code"),
        problem_source=start.get("problem_source"),
        episode=Episode(start["model"], events, totals, message),
    )


def in_natural_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
