"""Several solutions of one problem, timed in turns, and which of their differences are real."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from warpsmith.common.diagnostics import printable, shorten
from warpsmith.common.report import Report
from warpsmith.common.source import Source
from warpsmith.judge.api import DEFAULTS, Judge, Progress
from warpsmith.judge.job import Options, SourceLike, load_solution
from warpsmith.judge.summary import summarize
from warpsmith.judge.verdict import Failure, Verdict

ROUNDS = 5
_STUDENT_T = 3.355  # Two-sided at 99%, for the 8 degrees of freedom of two sets of five rounds.
_LEAST_NOISE = 0.02  # A GPU's clock drifts this much, however well a few rounds agree.


@dataclass(frozen=True)
class Entry:
    name: str
    verdict: Verdict
    """That of its median round, or of the round in which it failed."""
    times_us: tuple[float, ...] = ()
    """One for each round. Empty if it failed."""


@dataclass(frozen=True)
class Difference:
    faster: str
    slower: str
    ratio: float
    """The slower one's median time over the faster one's."""
    noise: float
    """The ratio that chance alone could give, less 1."""
    exceeds_noise: bool


@dataclass(frozen=True, kw_only=True)
class Comparison(Report):
    """Its status is `pass` if every solution passed, and else that of the gravest failure."""

    solutions: tuple[Entry, ...]
    differences: tuple[Difference, ...]
    """For every pair of solutions that passed, those of the fastest first."""

    def to_json(self) -> dict[str, Any]:
        """Each solution is a verdict's object, with `name` and `times_us` added."""
        solutions = [
            {"name": entry.name, "times_us": list(entry.times_us), **entry.verdict.to_json()}
            for entry in self.solutions
        ]
        return super().to_json() | {"solutions": solutions}

    def summary(self) -> str:
        parts = [f"{entry.name}\n{summarize(entry.verdict)}" for entry in self.solutions]
        rows = [*self._table(), *map(_describe, self.differences), self.message]
        return printable("\n\n".join([*parts, "\n".join(rows)]))

    def _table(self) -> Iterator[str]:
        if ranked := _ranked(self.solutions):
            yield f"{'median µs':>12}{'fastest':>12}{'slowest':>12}{'speedup':>10}  solution"
        for entry in ranked:
            times = (entry.verdict.time_us, min(entry.times_us), max(entry.times_us))
            cells = "".join(f"{time_us:12,.1f}" for time_us in times)
            yield f"{cells}{entry.verdict.speedup:9.3g}×  {shorten(entry.name, 200)}"


def compare(
    judge: Judge,
    problem: SourceLike,
    solutions: Sequence[SourceLike],
    options: Options = DEFAULTS,
    progress: Progress | None = None,
) -> Comparison:
    """Evaluates each solution once in each round. Raises as `Judge.evaluate` does.

    Every turn is a whole job, since times differ more between processes than within one.
    """
    say = progress or (lambda _: None)
    programs = _read(problem, solutions)
    options = options.seeded()
    rounds: dict[str, list[Verdict]] = {name: [] for name in programs}
    running = list(programs)
    for number in range(ROUNDS):
        for name in running[:: -1 if number % 2 else 1]:  # A drift then favours no solution.
            say(f"round {number + 1} of {ROUNDS}: {name}")
            rounds[name].append(judge.evaluate(problem, programs[name], options))
        running = [name for name in running if rounds[name][-1].passed]
        if len(running) < 2:
            break
    entries = tuple(itertools.starmap(_entry, rounds.items()))
    differences = tuple(itertools.starmap(_difference, itertools.combinations(_ranked(entries), 2)))
    return Comparison(
        status=max((entry.verdict.status for entry in entries), key=lambda s: s.exit_code),
        message=_conclusion(entries, differences),
        protocol=options.protocol.value,
        solutions=entries,
        differences=differences,
    )


def _read(problem: SourceLike, solutions: Sequence[SourceLike]) -> dict[str, SourceLike]:
    """By distinct names. A missing file is reported before any other is judged."""
    programs: dict[str, SourceLike] = {}
    for number, solution in enumerate(solutions, 1):
        name = solution.filename if isinstance(solution, Source) else str(solution)
        name = f"{name} ({number})" if name in programs else name
        try:
            programs[name] = load_solution(solution, problem)
        except Failure:  # Its own verdict will say why.
            programs[name] = solution
    return programs


def _entry(name: str, rounds: list[Verdict]) -> Entry:
    if not rounds[-1].passed:
        return Entry(name, rounds[-1])
    median = sorted(rounds, key=lambda verdict: verdict.time_us or 0.0)[len(rounds) // 2]
    return Entry(name, median, tuple(verdict.time_us or 0.0 for verdict in rounds))


def _ranked(entries: Sequence[Entry]) -> list[Entry]:
    return sorted((e for e in entries if e.times_us), key=lambda e: statistics.median(e.times_us))


def _difference(faster: Entry, slower: Entry) -> Difference:
    """A t-test on the logarithms of the times, since noise is a share of a time."""
    logs = [[math.log(max(us, 1e-3)) for us in entry.times_us] for entry in (faster, slower)]
    ratio = math.exp(statistics.median(logs[1]) - statistics.median(logs[0]))
    error = math.sqrt(sum(statistics.variance(each) / len(each) for each in logs))
    noise = max(math.expm1(_STUDENT_T * error), _LEAST_NOISE)
    return Difference(faster.name, slower.name, ratio, noise, ratio > 1 + noise)


def _describe(difference: Difference) -> str:
    verb = "exceeds" if difference.exceeds_noise else "is within"
    return (
        f"{difference.slower} takes {difference.ratio - 1:.1%} longer than {difference.faster}, "
        f"which {verb} the noise of {difference.noise:.1%}."
    )


def _conclusion(entries: Sequence[Entry], differences: Sequence[Difference]) -> str:
    ranked = _ranked(entries)
    passed = f"{len(ranked)} of {len(entries)} solutions pass."
    if not differences:
        return passed
    best = ranked[0].name
    if ties := [d.slower for d in differences if d.faster == best and not d.exceeds_noise]:
        return f"{passed} Noise hides which is the fastest of {', '.join([best, *ties])}."
    return f"{passed} {best} is the fastest."
