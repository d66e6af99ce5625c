"""Where a problem's own model spends its time, and which part of it is most worth a kernel."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from warpsmith.common.decoding import decode
from warpsmith.common.diagnostics import first_few, printable, shorten
from warpsmith.common.report import Report, Status
from warpsmith.common.source import Source
from warpsmith.judge.api import DEFAULTS, Judge, Progress
from warpsmith.judge.job import Job, Options, SourceLike, load_problem
from warpsmith.judge.process.task import TaskError
from warpsmith.judge.verdict import Failure

_RECORD = "warpsmith.judge.profile.operators:record"
_MOST_PARTS = 200
_MOST_SHOWN = 12
_LEAST_GAIN = 0.05


@dataclass(frozen=True, kw_only=True)
class Operator:
    name: str
    module: str
    line: int | None
    shapes: tuple[tuple[int, ...], ...]
    reads: Mapping[int, int]
    writes: Mapping[int, int]
    """Bytes, by a number for each value."""
    arithmetic_us: float
    time_us: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Part:
    """Operators that run one after another, over all the times that they run in a call."""

    module: str
    lines: tuple[int, ...]
    text: str | None
    """That of its first line."""
    operators: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    """Of the inputs of its longest operator."""
    calls: int
    time_us: float
    share: float
    limit_us: float
    """What one kernel for it would take at the hardware's nominal peaks."""
    limit_share: float


@dataclass(frozen=True, kw_only=True)
class ModelProfile(Report):
    device_name: str | None = None
    time_us: float | None = None
    parts: tuple[Part, ...] = ()
    """One for each module and line, the longest first."""
    best: Part | None = None
    """Where a kernel could save the most."""

    def summary(self) -> str:
        lines = [super().summary()]
        if self.parts:
            lines.append(f"{'time µs':>12}{'share':>7}{'roofline':>10}  where")
            lines += (row for part in self.parts[:_MOST_SHOWN] for row in _rows(part))
            if rest := self.parts[_MOST_SHOWN:]:
                lines.append(f"and {len(rest)} more, {sum(part.share for part in rest):.0%} in all")
            lines.append(self._advice())
        return printable("\n".join(lines))

    def _advice(self) -> str:
        if not (best := self.best):
            return "No kernel could save much: each part is near the limit, or takes little time."
        gain = best.share * (1 - best.limit_share)
        return (
            f"Most worth a kernel: {_where(best)}, with {first_few(best.operators, 6)}. That takes "
            f"{best.time_us:,.1f} µs, and one kernel at the limit would take {best.limit_us:,.1f}: "
            f"up to {gain:.0%} of the model's time."
        )


def profile_model(
    judge: Judge, problem: SourceLike, options: Options = DEFAULTS, progress: Progress | None = None
) -> ModelProfile:
    """Raises `UsageError` for a file that can't be read."""
    try:
        job = Job(load_problem(problem), Source(""), options=options)
        if progress:
            progress("profiling the model")
        found = judge.run_task(_RECORD, job, options, options.timeout + options.build_timeout)
    except Failure as failure:
        return ModelProfile(status=failure.status, message=failure.message)
    except TaskError as error:
        return ModelProfile(
            status=Status.UNAVAILABLE, message=f"The model can't be profiled: {error}."
        )
    return decode(ModelProfile, found)


def summarize(
    operators: Sequence[Operator], us_per_byte: float, problem: Source, device_name: str
) -> ModelProfile:
    total_us = sum(operator.time_us for operator in operators)
    last_reads = {value: at for at, operator in enumerate(operators) for value in operator.reads}

    def limit_us(run: Sequence[tuple[int, Operator]]) -> float:
        """A value that is made and used up within the run need never reach the memory."""
        (end, last), moved = run[-1], dict[int, int]()
        made = {value: size for _, operator in run for value, size in operator.writes.items()}
        for _, operator in run:
            moved |= {value: size for value, size in operator.reads.items() if value not in made}
        moved |= {v: size for v, size in made.items() if last_reads.get(v, end + 1) > end}
        arithmetic = sum(operator.arithmetic_us for _, operator in run)
        return max(sum({**moved, **last.writes}.values()) * us_per_byte, arithmetic)

    def parts(joins: Callable[[Operator], Hashable]) -> list[Part]:
        """Neighbours with one key make a run, and the runs at one place in the code make a part."""
        places = defaultdict(list)
        for _, group in itertools.groupby(enumerate(operators), lambda pair: joins(pair[1])):
            run = list(group)
            places[tuple(dict.fromkeys((*_place(op), joins(op) is True) for _, op in run))].append(
                run
            )
        return [
            _part(
                [op for run in runs for _, op in run],
                len(runs),
                sum(map(limit_us, runs)),
                total_us,
                problem,
            )
            for runs in places.values()
        ]

    by_line = sorted(parts(lambda op: (op.module, op.line)), key=lambda part: -part.time_us)
    # A matrix product is left to its library, and all between two of them could be one kernel.
    products = {operator.name for operator in operators if operator.arithmetic_us}
    between = parts(lambda operator: operator.name in products)
    fusible = [part for part in between if not products & set(part.operators)]
    best = max(fusible, key=lambda part: part.time_us - part.limit_us, default=None)
    worthwhile = best and best.share * (1 - best.limit_share) >= _LEAST_GAIN
    return ModelProfile(
        status=Status.PASS,
        message=f"It runs {len(operators):,} operators in {total_us:,.1f} µs on the {device_name}.",
        device_name=device_name,
        time_us=total_us,
        parts=tuple(by_line[:_MOST_PARTS]),
        best=best if worthwhile else None,
    )


def _place(operator: Operator) -> tuple[str, int | None]:
    """The layers of a stack count as one."""
    return re.sub(r"(?<!\w)\d+\b", "*", operator.module), operator.line


def _part(
    operators: list[Operator], calls: int, limit_us: float, total_us: float, problem: Source
) -> Part:
    time_us = sum(operator.time_us for operator in operators)
    lines = sorted({operator.line for operator in operators if operator.line})
    return Part(
        module=", ".join(dict.fromkeys(filter(None, (_place(op)[0] for op in operators)))),
        lines=tuple(lines),
        text=problem.at(lines[0], "").text if lines else None,
        operators=tuple(dict.fromkeys(operator.name for operator in operators)),
        shapes=max(operators, key=lambda operator: operator.time_us).shapes[:8],
        calls=calls,
        time_us=round(time_us, 3),
        share=time_us / total_us if total_us else 0.0,
        limit_us=round(limit_us, 3),
        limit_share=min(limit_us / time_us, 1.0) if time_us else 1.0,
    )


def _rows(part: Part) -> Iterator[str]:
    figures = f"{part.time_us:12,.1f}{part.share:7.0%}{part.limit_share:10.0%}  "
    yield figures + shorten(_where(part) + (f": {part.text}" if part.text else ""), 110)
    shapes = shorten(", ".join(map(str, part.shapes)), 70)
    details = first_few(part.operators, 6) + f" on {shapes}" * bool(shapes)
    yield " " * (len(figures) + 2) + details + f", {part.calls:,} times" * (part.calls > 1)


def _where(part: Part) -> str:
    lines = ""
    if part.lines:
        first, last = part.lines[0], part.lines[-1]
        lines = f"line {first}" if first == last else f"lines {first} to {last}"
    return ", ".join(filter(None, (lines, shorten(part.module, 80)))) or "the model"
