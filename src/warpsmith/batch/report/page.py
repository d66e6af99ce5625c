"""Fills the page's template.

Text from solutions and models reaches the page in two ways: through the template, which escapes
it, and as JSON that the script puts in text nodes. Besides, the page's policy lets only that one
script run, and lets nothing load.
"""

import base64
import hashlib
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from warpsmith.batch.report import curve, episodes
from warpsmith.batch.report.runs import Row, Run, by_problem, read_run
from warpsmith.batch.scores import Scores, first_and_best
from warpsmith.common.diagnostics import printable, shorten
from warpsmith.common.storage import write_atomically
from warpsmith.judge import Status

NAME = "report.html"

_NOT_SHOWN = ("format", "judge_version", "measurements", "versions")


def write_report(
    folder: str | Path, note: Callable[[str], None] = lambda _: None, out: Path | None = None
) -> Path:
    """Writes `out`, or the folder's `report.html`. `note` hears of damage. Raises `FolderError`."""
    folder = Path(folder)
    write_atomically(
        out := out or folder / NAME, render(read_run(folder, note), folder.resolve().name)
    )
    return out


def fill(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: _visible(value) if type(value) is str else value,
    )
    environment.filters |= {"share": "{:.1%}".format, "number": _number, "shorten": shorten}
    size = (curve.WIDTH, curve.HEIGHT)
    return environment.get_template(template).render(
        **values, size=size, style=_asset("report.css")
    )


def render(run: Run, title: str) -> str:
    rows, script = run.rows, _asset("report.js")
    scores = {"all": Scores.of(by_problem(rows))}
    levels = sorted({row.level for row in rows if row.level is not None})
    for level in levels if len(levels) > 1 else ():
        scores[f"level {level}"] = Scores.of(by_problem(r for r in rows if r.level == level))
    first, best = first_and_best(by_problem(rows))
    lines = {"first": first} | ({"best": best} if len(rows) > len(first) else {})
    chart = curve.Curve(lines)
    counts = Counter(row.status for row in rows)
    return fill(
        "report.html",
        title=title,
        run=run,
        facts=facts_of(rows),
        has_episodes=any(row.episode for row in rows),
        scores=scores,
        levels=levels,
        counts={str(s): counts[s] for s in (*Status, "unfinished") if counts[s]},
        chart=chart,
        marks=Counter(mark for row in rows for mark in row.marks),
        link=_link,
        data=_visible({**_details(rows), "curve": {"range": chart.range, "lines": lines}}),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _link(row: Row) -> str:
    """It holds as the run grows, which a row's number would not."""
    return f"#{quote(row.problem, errors='replace')}/{row.sample}"


def facts_of(rows: Sequence[Row]) -> list[str]:
    judged = [row.verdict for row in rows if row.verdict.device_name]
    facts = [row.episode.model for row in rows if row.episode]
    facts += (verdict.device_name or "" for verdict in judged)
    facts += (verdict.precision for verdict in judged)
    facts += (f"{verdict.protocol} protocol" for verdict in judged)
    facts += (f"torch {v.versions['torch']}" for v in judged if v.versions.get("torch"))
    return list(filter(None, dict.fromkeys(facts)))


def _details(rows: Sequence[Row]) -> dict[str, Any]:
    """What the script shows when a row is opened. A source is stored once, however often used."""
    sources: dict[str, int] = {}

    def stored(text: object) -> int | None:
        return sources.setdefault(text, len(sources)) if isinstance(text, str) else None

    packed = iter(episodes.pack([row.episode.events for row in rows if row.episode], _visible))
    details = [
        {
            "problem": row.problem,
            "sample": row.sample,
            "status": row.status,
            "file": row.file,
            "source": stored(row.source),
            "problem_source": stored(row.problem_source),
            "verdict": {k: v for k, v in row.verdict.to_json().items() if k not in _NOT_SHOWN},
            "marks": row.marks,
            "episode": row.episode and vars(row.episode) | {"events": next(packed)},
        }
        for row in rows
    ]
    return {"rows": details, "sources": list(sources)}


def _visible(value: Any) -> Any:
    """Spells out control characters, such as those that reorder text."""
    if isinstance(value, str):
        return printable(re.sub(r"\r\n?", "\n", value))
    if isinstance(value, float) and not math.isfinite(value):  # JSON has no such number.
        return None
    if isinstance(value, Mapping):
        return {key: _visible(item) for key, item in value.items()}
    return list(map(_visible, value)) if isinstance(value, list | tuple) else value


def _number(value: float | None) -> str:
    """At least three digits, and no exponent."""
    if value is None:
        return ""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 else 3}f}"


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")
