"""`warpsmith batch`."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from typer import Argument, Option

from warpsmith.batch import Observer, Record, Scores, Summary, run_batch
from warpsmith.batch.pairs import Pairing, find_pairs
from warpsmith.cli.options import (
    JsonOption,
    LevelOption,
    ListOption,
    ProblemsOption,
    VariantOption,
    read_selection,
    takes_judge_options,
)
from warpsmith.cli.printing import echo
from warpsmith.common.diagnostics import first_few, printable
from warpsmith.common.report import FORMAT
from warpsmith.judge import Options, Status, UsageError

_MOST_NAMED = 5


@takes_judge_options
def batch(
    problems: Annotated[
        Path, Argument(metavar="PROBLEMS", help="A folder of problems, or of level1/, level2/…")
    ],
    solutions: Annotated[
        Path,
        Argument(
            metavar="SOLUTIONS",
            help="A folder of level_1_problem_38_sample_0_kernel.py, or of the problems' names.",
        ),
    ],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For the results. A run there is continued.")
    ] = None,
    level: LevelOption = None,
    only: ProblemsOption = None,
    variant: VariantOption = None,
    list_only: ListOption = False,
    samples: Annotated[
        int | None, Option(metavar="N", help="Expect samples 0 to N-1 of every problem.")
    ] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Ray cluster's address, or `local`.")
    ] = None,
    jobs: Annotated[int | None, Option(metavar="N", help="Checks that share a GPU.")] = None,
    builders: Annotated[int | None, Option(metavar="N", help="Builds at once.")] = None,
    as_json: JsonOption = False,
    *,
    options: Options,
) -> None:
    """Evaluate a folder of solutions. The same command continues a run that was stopped."""
    selection = read_selection(level, only, variant, samples)
    if list_only:
        return _list(find_pairs(problems, solutions, selection), options, as_json)
    if out is None:
        raise UsageError("give --out DIR, for the results")
    with _Display() as bar:
        workers: dict[str, Any] = {"ray": ray, "jobs": jobs, "builders": builders}
        summary = run_batch(problems, solutions, out, options, selection, observer=bar, **workers)
    echo(json.dumps(summary.to_json()) if as_json else "\n".join(_describe(summary, out)))
    raise typer.Exit(2 if Status.UNAVAILABLE in summary.scores.counts else 0)


def _list(pairing: Pairing, options: Options, as_json: bool) -> None:
    pairing.check_overrides(options)
    rows = [
        {"problem": pair.problem.name, "solution": pair.solution and pair.solution.name}
        for pair in pairing.pairs
    ]
    lines = [f"{row['problem']}: {row['solution'] or 'no solution'}" for row in rows]
    lines += (f"{name} pairs with no problem" for name in pairing.unpaired)
    listing = {"format": FORMAT, "pairs": rows, "unpaired": pairing.unpaired}
    echo(json.dumps(listing) if as_json else "\n".join(lines))


class _Display(Observer):
    """A bar on a terminal, and else a line for each verdict."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._counts: Counter[Status] = Counter()
        self._total = 0
        self._bar = Progress(
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            speed_estimate_period=600,
            disable=not self._console.is_interactive,
        )
        self._task = self._bar.add_task("starting", total=None)

    def __enter__(self) -> "_Display":
        self._bar.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if kind is KeyboardInterrupt:
            self.note("Stopped. The same command goes on from here.")

    def start(self, total: int, kept: Sequence[Record]) -> None:
        self._total = total
        self._counts.update(record.verdict.status for record in kept)
        self._bar.reset(self._task, total=total, completed=len(kept), description=self._tally())
        if kept:
            self.note(f"keeping {len(kept)} of {total} verdicts from an earlier run")

    def record(self, record: Record) -> None:
        verdict = record.verdict
        self._counts[verdict.status] += 1
        self._bar.update(self._task, advance=1, description=self._tally())
        if self._bar.disable:
            speedup = f" {verdict.speedup:.3g}x" if verdict.passed and verdict.speedup else ""
            speedup += " (degenerate problem)" * verdict.degenerate
            done, name = f"{self._counts.total()}/{self._total}", record.solution or record.problem
            self.note(f"{done} {name}: {verdict.status.value}{speedup} ({self._tally()})")

    def note(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    def _tally(self) -> str:
        return ", ".join(f"{self._counts[s]} {s.value}" for s in Status if self._counts[s])


def _describe(summary: Summary, out: Path) -> Iterator[str]:
    facts, scores = summary.to_json(), summary.scores
    yield ", ".join([*facts["cards"], facts["precision"], facts["protocol"]])
    yield ", ".join(f"{count} {status}" for status, count in scores.counts.items())
    columns = {"all": scores}
    if len(summary.levels) > 1:
        columns |= {f"level {level}": part for level, part in summary.levels.items()}
    tables = [_rows(part, scores.solutions > scores.problems) for part in columns.values()]
    yield ""
    yield " " * 20 + "".join(f"{title:>10}" for title in columns)
    for label in tables[0]:
        yield f"{label:20}" + "".join(f"{table.get(label, '-'):>10}" for table in tables)
    yield ""
    for level, part in summary.levels.items():
        if len(summary.levels) > 1 and set(part.counts) == {Status.MISSING}:
            yield f"Level {level} has no solutions, and counts as failed. --level leaves it out."
    if names := summary.unpaired:
        yield f"Paired with no problem: {first_few(names, _MOST_NAMED)}"
    if stuck := [r.verdict for r in summary.records if r.verdict.status is Status.UNAVAILABLE]:
        yield f"{len(stuck)} could not be judged here, and the next run tries them again."
        yield f"  {stuck[0].message}"
    yield f"Judged {summary.judged} in {summary.seconds:.0f} s, and kept {facts['kept']}."
    yield f"The results are in {out}: `warpsmith report` shows them."


def _rows(scores: Scores, with_best: bool) -> dict[str, str]:
    shares = {"built": scores.built, "right": scores.correct}
    shares |= {f"fast_{p}": share for p, share in scores.fast_p.items()}
    if with_best:
        shares["fast_1, best sample"] = scores.fast_p_best["1"]
    shares |= {f"pass@{k}": share for k, share in scores.pass_at_k.items()}
    speedup = scores.geomean_speedup
    return {
        "problems": str(scores.problems),
        "solutions": str(scores.solutions),
        **{label: f"{share:.1%}" for label, share in shares.items()},
        "geomean speedup": f"{speedup:.3g}x" if speedup else "-",
    }
