"""What a batch's verdicts add up to."""

import dataclasses
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from warpsmith.batch.folder import FORMAT
from warpsmith.batch.records import Record
from warpsmith.judge import Status, Verdict

THRESHOLDS = (0, 0.5, 0.8, 1, 1.5, 2)

_USUAL_KS = (1, 2, 3, 4, 5, 8, 10, 16, 20, 32, 50, 64, 100)


@dataclass(frozen=True)
class Scores:
    """A missing solution counts as one that failed."""

    problems: int
    solutions: int
    counts: dict[str, int]
    built: float
    correct: float
    fast_p: dict[str, float]
    """The share of problems whose first sample is right and more than p times faster."""
    fast_p_best: dict[str, float]
    """The same for each problem's best sample."""
    geomean_speedup: float | None
    """Over the solutions that are right, apart from those of degenerate problems."""
    pass_at_k: dict[str, float]

    @classmethod
    def of(cls, problems: Sequence[Sequence[Verdict]]) -> Self:
        """Takes each problem's verdicts, in the order of its samples."""
        verdicts = [verdict for samples in problems for verdict in samples]
        counts = Counter(verdict.status for verdict in verdicts)
        first, best = first_and_best(problems)
        right = [speedup for v in verdicts if (speedup := speedup_of(v)) and not v.degenerate]
        most = max(map(len, problems), default=0)
        return cls(
            problems=len(problems),
            solutions=len(verdicts),
            counts={status.value: counts[status] for status in Status if counts[status]},
            built=_mean(verdict.built for verdict in verdicts),
            correct=_mean(verdict.passed for verdict in verdicts),
            fast_p={f"{p:g}": _mean(speedup > p for speedup in first) for p in THRESHOLDS},
            fast_p_best={f"{p:g}": _mean(speedup > p for speedup in best) for p in THRESHOLDS},
            geomean_speedup=statistics.geometric_mean(right) if right else None,
            pass_at_k={
                str(k): _mean(pass_at(k, [v.passed for v in samples]) for samples in problems)
                for k in range(1, most + 1)
                if k in _USUAL_KS or k == most
            },
        )


@dataclass(frozen=True)
class Summary:
    scores: Scores
    levels: dict[int, Scores]
    records: tuple[Record, ...]
    unpaired: tuple[str, ...]
    judged: int
    """How many verdicts this run gave. The others were kept from earlier runs."""
    seconds: float

    def to_json(self) -> dict[str, Any]:
        verdicts = [record.verdict for record in self.records]
        return {
            "format": FORMAT,
            "protocol": verdicts[0].protocol,
            "precision": verdicts[0].precision,
            "cards": sorted({verdict.device_name or "" for verdict in verdicts}),
            **dataclasses.asdict(self.scores),
            "levels": {str(n): dataclasses.asdict(scores) for n, scores in self.levels.items()},
            "unpaired": list(self.unpaired),
            "judged": self.judged,
            "kept": len(self.records) - self.judged,
            "seconds": round(self.seconds, 1),
        }


def by_problem(records: Iterable[Record]) -> list[list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[record.problem].append(record)
    return [sorted(group, key=lambda record: record.sample_id) for group in groups.values()]


def by_level(records: Sequence[Record]) -> dict[int, list[Record]]:
    levels = sorted({record.level for record in records if record.level is not None})
    return {level: [record for record in records if record.level == level] for level in levels}


def score(records: Iterable[Record]) -> Scores:
    return Scores.of([[record.verdict for record in group] for group in by_problem(records)])


def speedup_of(verdict: Verdict) -> float:
    """0 unless the solution is right."""
    speedup = verdict.speedup or 0.0
    return speedup if verdict.passed and 0 < speedup < math.inf else 0.0


def first_and_best(problems: Sequence[Sequence[Verdict]]) -> tuple[list[float], list[float]]:
    """Each problem's speedup, by its first sample and by its best."""
    speedups = [list(map(speedup_of, samples)) for samples in problems]
    return [samples[0] for samples in speedups], [max(samples) for samples in speedups]


def pass_at(k: int, passed: Sequence[bool]) -> float:
    """The chance that k samples, drawn without replacement, include a right one."""
    k = min(k, len(passed))
    return 1 - math.comb(passed.count(False), k) / math.comb(len(passed), k)


def _mean(values: Iterable[float]) -> float:
    return statistics.fmean(list(values) or [0])
