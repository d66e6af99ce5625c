"""One page for several runs, with no script: their curves, and each problem in each run."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path

from warpsmith.batch.folder import RESULTS, SOLVE_PLAN
from warpsmith.batch.report.curve import Curve
from warpsmith.batch.report.page import facts_of, fill
from warpsmith.batch.report.runs import Row, Run, by_problem, in_natural_order, read_run
from warpsmith.batch.scores import Scores, first_and_best, speedup_of
from warpsmith.common.diagnostics import shorten
from warpsmith.common.storage import FolderError, has_turns, write_atomically


def runs_in(folder: Path) -> list[Path]:
    """The runs of a sweep over several models, or else the folder itself."""
    # A run that never got an answer leaves its plan behind, and a sweep may follow it there.
    is_run = (folder / RESULTS).exists() or has_turns(folder)
    inner = [] if is_run else sorted(plan.parent for plan in folder.glob(f"*/{SOLVE_PLAN}"))
    return inner or [folder]


def write_comparison(
    folders: Sequence[Path], out: Path, note: Callable[[str], None] = lambda _: None
) -> Path:
    """`note` hears of damage. Raises `FolderError`."""
    names = [folder.resolve().name for folder in folders]
    names = names if len(set(names)) == len(names) else list(map(str, folders))
    runs, empty = {}, []
    for name, folder in zip(names, folders, strict=True):
        if (folder / SOLVE_PLAN).exists() and not has_turns(folder):
            empty.append(f"{name} has no turn yet, and is left out.")
        else:
            runs[name] = read_run(folder, note)
    if not runs:
        raise FolderError("none of the runs holds a result yet")
    cells: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for name, run in runs.items():
        for row in run.rows:
            cells[_problem(row)][name].append(row)
    page = fill(
        "comparison.html",
        runs=runs,
        facts={name: facts_of(run.rows) for name, run in runs.items()},
        scores={name: Scores.of(by_problem(run.rows)) for name, run in runs.items()},
        chart=Curve({name: first_and_best(by_problem(run.rows))[0] for name, run in runs.items()}),
        cells={problem: cells[problem] for problem in sorted(cells, key=in_natural_order)},
        differences=[*empty, *_differences(runs), *_unlike_problems(cells)],
        best=lambda rows: max(rows, key=lambda row: speedup_of(row.verdict)),
        cost=_cost,
    )
    write_atomically(out, page)
    return out


def _problem(row: Row) -> str:
    """A batch names it `level1/38_Name`, and `solve` `level1_38_Name`."""
    name = re.sub(r"^level\d+_", "", row.problem.rpartition("/")[2])
    return name if row.level is None else f"level{row.level}/{name}"


def _cost(rows: Sequence[Row]) -> str:
    totals = [row.episode.totals for row in rows if row.episode]
    tokens = sum(each["tokens_in"] + each["tokens_out"] for each in totals)
    times = (each[name] for each in totals for name in ("model_seconds", "tool_seconds"))
    seconds = sum(filter(math.isfinite, times))
    return f"{tokens:,.0f} tokens, {seconds:,.0f} s" if totals else ""


def _unlike_problems(cells: dict[str, dict[str, list[Row]]]) -> list[str]:
    def versions(rows: Iterable[Row]) -> set[object]:
        return {(row.problem_source, row.verdict.overrides) for row in rows if row.verdict.passed}

    names = [name for name, by_run in cells.items() if len(versions(chain(*by_run.values()))) > 1]
    listed = shorten(", ".join(names), 300)
    return [f"These problems differ between the runs, in their code or by --set: {listed}."] * bool(
        names
    )


def _differences(runs: dict[str, Run]) -> list[str]:
    """What keeps the runs' figures from being compared."""
    said = []
    for label, field in (
        ("protocols", "protocol"),
        ("GPUs", "device_name"),
        ("precisions", "precision"),
    ):
        values = {
            name: sorted({getattr(r.verdict, field) for r in run.rows if r.verdict.device_name})
            for name, run in runs.items()
        }
        if len({value for each in values.values() for value in each}) > 1:
            listed = "; ".join(f"{name} has {', '.join(v)}" for name, v in values.items() if v)
            said.append(f"The {label} differ, so the speedups don't compare: {listed}.")
    for name, run in runs.items():
        if stopped := sum(row.status == "unfinished" for row in run.rows):
            said.append(
                f"{name} has unfinished episodes ({stopped}). "
                "They count as failures until the run is resumed."
            )
    if len({frozenset(map(_problem, run.rows)) for run in runs.values()}) > 1:
        said.append("The runs have different problems, and each one's scores count only its own.")
    return said
