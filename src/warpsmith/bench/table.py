"""A report as text."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from warpsmith.bench.report import Report, Result
from warpsmith.bench.rivals import LIBRARIES
from warpsmith.bench.targets import Target

_RIVALS = {name: library.title for name, library in LIBRARIES.items()}
BASELINES = {"eager": "eager", "compiled": "torch.compile", **_RIVALS}

_PASSES = {"forward": "", "backward": "bwd", "forward+backward": "fwd+bwd"}
_MEASURED = {
    "limit_share": "{:.1%}",
    "median_limit_share": "{:.1%}",
    "eager_memory_share": "{:.1%}",
    "launches": "{:g}",
    "extra_mib": "{:.1f}",
}


def render(report: Report, width: int) -> Iterator[Text]:
    """The lines of a report's tables and summary. Of a sweep, only the ten worst workloads."""
    results = report.results
    if report.suite == "sweep":
        results = report.worst()
        yield Text(f"The {len(results)} worst of {len(report.results)} workloads", "bold")
    yield from _measurements(results, report, width)
    targets = [(r, Text("  ").join(map(_verdict, r.targets))) for r in results if r.targets]
    yield from _table(Text("target (measured)"), targets, width)
    yield Text()
    for result in report.results:
        yield from (Text(f"{result.name}: {problem}", "yellow") for problem in _problems(result))
    yield from (_verdict(target) for target in report.targets)
    yield Text(_totals(report), "bold" if report.passed else "bold red")
    yield Text(setting(report))


def setting(report: Report) -> str:
    """Where the figures come from."""
    torch = f"torch {report.versions['torch']}"
    if report.card is None or report.ceilings is None:
        return (
            f"No GPU was used: these are small sizes on the CPU, on the PyTorch path ({torch}). "
            "They say nothing about the CUDA kernels."
        )
    path = ", portable path forced" if report.path == "portable" else ""
    bandwidth = f"{report.ceilings.copy_gbps:,.0f} GB/s"
    return f"{report.card.name}, {torch}{path}. A large copy moves {bandwidth}."


def one_line(result: Result) -> Text:
    """A finished workload, for showing progress."""
    metrics = result.metrics
    figures = [] if result.time_us() is None else [f"{microseconds(result.time_us())} µs"]
    if result.timer == "device" and "limit_share" in metrics:
        figures.append(f"{metrics['limit_share']:.1%} of roofline")
    figures += [
        f"{times(metrics[f'vs_{p}'])} {BASELINES[p]}" for p in BASELINES if f"vs_{p}" in metrics
    ]
    style = "dim" if result.status == "pass" else "red"
    return Text(f"{result.name}: {', '.join([*figures, *_problems(result)])}", style)


def microseconds(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def times(value: float) -> str:
    return f"{value:,.{(value < 100) + (value < 10)}f}×"


def _measurements(results: Sequence[Result], report: Report, width: int) -> Iterator[Text]:
    rows = [_cells(result, report) for result in results]
    widths = {
        header: max(len(header), *(len(row[header]) for row in rows))
        for header in (rows[0] if rows else ())
        if any(row[header] for row in rows)
    }

    def line(cells: dict[str, str]) -> Text:
        return Text("  ".join(cells[header].rjust(size) for header, size in widths.items()))

    header = line({header: header for header in widths})
    yield from _table(header, list(zip(results, map(line, rows), strict=True)), width)


def _cells(result: Result, report: Report) -> dict[str, str]:
    metrics = result.metrics

    def metric(name: str, form: str) -> str:
        return form.format(metrics[name]) if name in metrics else ""

    def baseline(name: str) -> str:
        if f"vs_{name}" in metrics:
            return f"{microseconds(result.time_us(name))} {times(metrics[f'vs_{name}']):>5}"
        return _words(result.measurements[name].status) if name in result.measurements else ""

    if result.timer != "device":
        rate, share = "in a loop" if result.timer == "loop" else "first call", ""
    else:
        share = metric("limit_share", "{:.1%}")
        rate = metric("gbps", "{:,.0f} GB/s" if report.card and result.bytes else "")
        if result.bound_by == "compute":
            rate = metric("tflops", "{:.1f} TFLOP/s")
    return {
        "pass": _PASSES[result.timed],
        "ours µs": microseconds(result.time_us()) or _words(result.status),
        "rate": rate,
        "of roofline": share,
        "eager µs": baseline("eager"),
        "compile µs": baseline("compiled"),
        **{f"{title} µs": baseline(name) for name, title in _RIVALS.items()},
        "error": "" if result.error is None else f"{result.error:.0e}",
        "+MiB": metric("extra_mib", "{:,.1f}"),
    }


def _table(header: Text, rows: Sequence[tuple[Result, Text]], width: int) -> Iterator[Text]:
    """Each row beside its workload's name, or under it where the two don't fit on a line."""
    if not rows:
        return
    names = max(len(result.name) for result, _ in rows) + 2
    figures = max(len(header), *(len(row) for _, row in rows))
    beside = names + figures <= width
    indent = names if beside else 2
    yield Text()
    yield Text.assemble("workload".ljust(indent) if beside else "  ", header, style="bold")
    yield Text("─" * min(width, indent + figures), "dim")
    for result, row in rows:
        name = Text(result.name.ljust(indent), "cyan" if result.status == "pass" else "red")
        yield Text.assemble(name, "" if beside else "\n  ", row)


def _verdict(target: Target) -> Text:
    goal = f"stretch {target}" if target.stretch else str(target)
    if target.measured is None:
        return Text(f"? {goal}", "dim")
    measured = _MEASURED.get(target.metric, "{:.2f}").format(target.measured)
    mark, style = ("✓", "green") if target.met else ("✗", "red")
    return Text(f"{mark} {goal} ({measured})", style)


def _problems(result: Result) -> Iterator[str]:
    if result.status != "pass":
        yield f"{result.status.upper()}: {result.message}"
    for name, measurement in result.measurements.items():
        if measurement.status != "pass" and measurement.message != result.message:
            yield f"{BASELINES.get(name, name)} failed: {measurement.message}"


def _totals(report: Report) -> str:
    right = sum(result.status == "pass" for result in report.results)
    totals = f"{right} of {len(report.results)} workloads ran and match float64."
    verdicts = [target.met for result in report.results for target in result.targets]
    verdicts += [target.met for target in report.targets]
    if verdicts:
        totals += f" Targets: {verdicts.count(True)} met, {verdicts.count(False)} missed"
        totals += f", {verdicts.count(None)} not measured." if None in verdicts else "."
    return totals


def _words(status: str) -> str:
    return status.replace("_", " ")
