"""The files that KernelBench's scripts/benchmark_eval_analysis.py reads. Its times are in ms."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from warpsmith.batch.records import Record
from warpsmith.batch.scores import by_level, by_problem, score
from warpsmith.common.storage import write_json
from warpsmith.judge import Verdict

_NO_TIME = -1.0


def export(folder: Path, records: Sequence[Record]) -> None:
    """That format knows one level. So each has a folder, and the first that has solutions stands
    at the top too."""
    levels = by_level(records)
    solved = (group for group in levels.values() if any(record.solution for record in group))
    _export_level(folder, next(solved, levels[min(levels)]) if len(levels) > 1 else records)
    for level, group in levels.items():
        if len(levels) > 1 or (folder / f"level{level}/eval_results.json").exists():
            _export_level(folder / f"level{level}", group)


def _export_level(folder: Path, records: Sequence[Record]) -> None:
    problems = by_problem(records)
    numbers = [samples[0].problem_id for samples in problems]
    if None in numbers or len(set(numbers)) < len(numbers):
        numbers = _numbered(numbers)
    results = {str(n): list(map(_entry, group)) for n, group in zip(numbers, problems, strict=True)}
    write_json(folder / "eval_results.json", results)

    # The script leaves out a problem that has no baseline, so the unsolved need one too.
    baselines = {PurePosixPath(group[0].problem).name: _baseline(group) for group in problems}
    write_json(folder / "baseline_time.json", {f"level{records[0].level or 1}": baselines})

    scores = score(records)
    averages = {f"avg_pass@{k}": share for k, share in scores.pass_at_k.items()}
    totals = {"total_problems": scores.problems, "total_evaluated_samples": scores.solutions}
    write_json(folder / "pass_at_k_results.json", {"averages": averages, "metadata": totals})


def _numbered(numbers: list[int | None]) -> list[int | None]:
    """Problems without a number of their own get the next free ones."""
    last, given = max(number or 0 for number in numbers), list[int | None]()
    for number in numbers:
        if number is None or number in given:
            number = last = last + 1
        given.append(number)
    return given


def _entry(record: Record) -> dict[str, Any]:
    verdict = record.verdict
    runtime, stats = _times(verdict)[0], {}
    if runtime != _NO_TIME:
        calls = verdict.measurements["solution"].calls
        stats = {"mean": runtime, "num_trials": calls, "hardware": verdict.device_name}
    return {
        "sample_id": record.sample_id,
        "compiled": verdict.built,
        "correctness": verdict.passed,
        "metadata": {
            "problem": record.problem,
            "status": verdict.status.value,
            "message": verdict.message,
            "hardware": verdict.device_name,
            "device": verdict.device,
        },
        "runtime": runtime,
        "runtime_stats": stats,
    }


def _baseline(samples: Sequence[Record]) -> dict[str, Any]:
    verdict = next((r.verdict for r in samples if r.verdict.passed), samples[0].verdict)
    return {"mean": _times(verdict)[1], "hardware": verdict.device_name}


def _times(verdict: Verdict) -> tuple[float, float]:
    """The solution's and the reference's. Their ratio is the verdict's speedup."""
    if not verdict.passed or not verdict.speedup:
        return _NO_TIME, _NO_TIME
    runtime = (verdict.time_us or verdict.wall_time_us or 1e-3) / 1000
    return runtime, runtime * verdict.speedup
