"""A batch from start to end."""

import time
from collections.abc import Collection, Sequence
from pathlib import Path

from warpsmith import executors
from warpsmith.batch import kernelbench
from warpsmith.batch.folder import Folder, Plan
from warpsmith.batch.pairs import Pair, find_pairs
from warpsmith.batch.records import Record, key_of
from warpsmith.batch.scores import Summary, by_level, score
from warpsmith.common.selection import EVERYTHING, Selection
from warpsmith.common.storage import write_json
from warpsmith.executors.devices import Device
from warpsmith.executors.schedule import Task, schedule
from warpsmith.judge import Job, Options, Stage, Status, UsageError, Verdict
from warpsmith.judge.api import DEFAULTS


class Observer:
    """Hears of a run's progress, in the caller's thread. This one ignores it."""

    def start(self, total: int, kept: Sequence[Record]) -> None:
        pass

    def record(self, record: Record) -> None:
        """Called once the record is on disk."""

    def note(self, text: str) -> None:
        pass


def run_batch(
    problems: str | Path,
    solutions: str | Path,
    out: str | Path,
    options: Options = DEFAULTS,
    selection: Selection = EVERYTHING,
    *,
    ray: str | None = None,
    jobs: int | None = None,
    builders: int | None = None,
    observer: Observer | None = None,
) -> Summary:
    """Judges whatever `out` has no standing verdict for, and scores the whole selection.

    `ray` is a cluster's address, or `local`. `jobs` is how many share a GPU, and `builders` how
    many builds run at once. Raises `UsageError` and `FolderError`.
    """
    started, observer = time.monotonic(), observer or Observer()
    if any(count is not None and count < 1 for count in (jobs, builders)):
        raise UsageError("the numbers of jobs and of builders must be 1 or more")
    pairing = find_pairs(Path(problems), Path(solutions), selection)
    for name in pairing.unpaired:
        observer.note(f"{name} pairs with no problem, and is left out")
    pairing.check_overrides(options)
    pairs = {key_of(pair, options): pair for pair in pairing.pairs}

    folder = Folder(Path(out), lambda fault: observer.note(f"{fault}, and is passed over"))
    with folder.claimed():
        baselines = folder.baselines()
        with executors.start(
            ray, options.device, baselines, jobs, builders, observer.note
        ) as workers:
            devices = [seat.device for seat in workers.seats()]
            records = _resume(folder, pairs, pairing.unpaired, options, devices)
            kept = len(records)
            observer.start(len(pairs), list(records.values()))

            def finish(pair: Pair, verdict: Verdict, device: Device) -> None:
                record = Record.of(pair, options, verdict, device)
                for program in filter(None, (pair.problem, pair.solution)):
                    folder.keep_source(program)
                folder.add_record(record)
                records[record.key] = record
                observer.record(record)

            tasks = {}
            for pair in [pair for key, pair in pairs.items() if key not in records]:
                match _prepare(pair, options):
                    case Job() as job:
                        assert pair.solution
                        tasks[Task(pair.problem, pair.solution, job)] = pair
                    case verdict:
                        finish(pair, verdict, devices[0])
            for task, outcome, seat in schedule(list(tasks), workers):
                device = seat.device if seat else devices[0]
                folder.add_baselines(device.identity, outcome.baselines)
                finish(tasks[task], outcome.verdict, device)

        ordered = tuple(records[key] for key in pairs)
        summary = Summary(
            scores=score(ordered),
            levels={level: score(group) for level, group in by_level(ordered).items()},
            records=ordered,
            unpaired=pairing.unpaired,
            judged=len(ordered) - kept,
            seconds=time.monotonic() - started,
        )
        kernelbench.export(folder.path, ordered)
        write_json(folder.path / "summary.json", summary.to_json())
    return summary


def _resume(
    folder: Folder,
    keys: Collection[str],
    unpaired: Sequence[str],
    options: Options,
    devices: Sequence[Device],
) -> dict[str, Record]:
    """The verdicts that can be kept. One that a later line hides is written again, so that the last
    line for a sample is always the one that counts."""
    log = folder.records()
    outdated = [at for at, r in enumerate(log) if r.key in keys and not r.holds(options, devices)]
    plan = Plan(list(keys), list(unpaired), outdated)
    folder.set_plan(plan)
    kept, last = plan.current(log), {(r.problem, r.sample_id): r for r in log}
    for record in kept:
        if last[record.problem, record.sample_id] is not record:
            folder.add_record(record)
    return {record.key: record for record in kept}


def _prepare(pair: Pair, options: Options) -> Job | Verdict:
    """A verdict, where the files alone decide it."""
    problem, solution = pair.problem, pair.solution
    if solution is None:
        return Verdict(status=Status.MISSING, message="There is no solution's file.")
    if problem.source is None:
        message = f"The problem can't be read. {problem.fault}"
        return Verdict(status=Status.BAD_PROBLEM, message=message)
    if solution.source is None:
        message = f"The solution can't be read. {solution.fault}"
        return Verdict(status=Status.COMPILE_ERROR, message=message)
    return Job(problem.source, solution.source, Stage.EVAL, options)
