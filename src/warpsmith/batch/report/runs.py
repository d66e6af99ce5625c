"""Reads a batch's folder or a `solve` run's as rows of one kind."""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from warpsmith.batch.folder import DAMAGE, FORMAT, RESULTS, SOLVE_PLAN, Folder, FolderError
from warpsmith.judge import Status, Verdict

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


@dataclass(frozen=True)
class Run:
    rows: list[Row]
    pending: int = 0
    unpaired: Sequence[str] = ()
    damaged: list[str] = field(default_factory=list)


def read_run(path: Path) -> Run:
    """The run may be unfinished, or still going. Raises `FolderError`."""
    if not path.is_dir():
        raise FolderError(f"{path} is not a folder: give the --out of a batch or of solve")
    run = _read_batch(Folder(path)) if (path / RESULTS).exists() else _read_episodes(path)
    if not run.rows:
        raise FolderError(f"{path} holds no result yet: give the --out of a batch or of solve")
    return run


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


def _read_episodes(path: Path) -> Run:
    run = Run([], _not_begun(path))
    for file in sorted(path.glob("episodes/*.jsonl"), key=_in_natural_order):
        try:
            run.rows.append(_read_episode(file))
        except FolderError:
            raise
        except (OSError, *DAMAGE):
            run.damaged.append(f"episodes/{file.name}")
    return run


def _not_begun(path: Path) -> int:
    """An episode has no file until its first turn ends."""
    try:
        planned = json.loads((path / SOLVE_PLAN).read_bytes())["episodes"]
        return sum(not (path / name).exists() for name in planned)
    except (OSError, *DAMAGE):
        return 0


def _read_episode(file: Path) -> Row:
    records = []
    for line in file.read_bytes().split(b"\n"):
        with contextlib.suppress(*DAMAGE):
            records.append(dict(json.loads(line, parse_constant=lambda _: None)))

    def of_type(*types: str) -> list[dict[str, Any]]:
        return [record for record in records if record.get("type") in types]

    start, turns, ends = of_type("start")[0], of_type("turn"), of_type("end")
    if start["format"] > FORMAT:
        raise FolderError(f"{file} was written by a newer Warpsmith: upgrade")
    end = ends[-1] if ends else {}
    message = str(end.get("message") or "") if ends else "The episode was stopped before its end."
    # As for `solve` itself, an episode that ends with no code is one that does not build.
    verdict = Verdict(status=Status.COMPILE_ERROR if ends else Status.MISSING, message=message)
    if end.get("verdict"):
        verdict = Verdict.from_json(end["verdict"])
    totals = {name: sum(turn.get(name) or 0 for turn in turns) for name in _TOTALS}
    totals |= {"turns": len(turns), "calls": sum(len(turn.get("calls") or ()) for turn in turns)}
    return Row(
        problem=str(start["problem"]),
        level=None if start.get("level") is None else int(start["level"]),
        sample=int(start.get("sample") or 0),
        status=verdict.status.value if ends else "unfinished",
        verdict=verdict,
        file=end.get("solution"),
        source=end.get("code"),
        problem_source=start.get("problem_source"),
        episode=Episode(
            str(start.get("model") or ""), of_type("round", "turn", "outcome"), totals, message
        ),
    )


def _in_natural_order(file: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", file.name)]
