"""A report as a picture. In every panel, longer or higher is faster."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from warpsmith.bench.report import Report, Result, load_report
from warpsmith.bench.table import microseconds, times

FORMATS = (".png", ".svg", ".pdf")

_INK, _MUTED, _RULE = "#1f2933", "#616e7c", "#e4e7eb"
_SERIES = {
    "ours": ("Warpsmith", "#e8590c"),
    "quack": ("quack", "#2b8a3e"),
    "liger": ("Liger", "#9c36b5"),
    "compiled": ("torch.compile", "#52718f"),
    "eager": ("eager PyTorch", "#bcc6d0"),
}
_OPERATOR_COLOURS = ("#e8590c", "#1c7ed6", "#2b8a3e", "#9c36b5", "#e6b400", "#0ca6a6")
_OPERATOR_MARKERS = "os^Dv"
_STYLE: Any = {
    "font.size": 10,
    "text.color": _INK,
    "text.parse_math": False,
    "axes.edgecolor": _RULE,
    "axes.labelcolor": _MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": _RULE,
    "xtick.color": _MUTED,
    "ytick.color": _MUTED,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.minor.size": 0,
    "ytick.minor.size": 0,
    "svg.hashsalt": "warpsmith",
}

# The layout, in inches.
_WIDTH, _MARGIN, _HEADER, _PANEL_TITLE, _ROW = 12.0, 0.25, 0.85, 0.62, 0.56
_MOST_ROWS = 8  # A lone panel with more takes two columns.


@dataclass(frozen=True)
class _Panel:
    title: str
    subtitle: str
    results: list[Result]
    as_share: bool = False


def draw_chart(report: Report | Path | str, path: Path | str) -> None:
    """Draws a report, or a stored report's file, to a .png, .svg or .pdf file."""
    if not isinstance(report, Report):
        report = load_report(report)
    if not any(result.time_us() for result in report.results):
        raise ValueError("no workload was timed, so there is nothing to draw")
    with matplotlib.rc_context(_STYLE):
        figure = _sweep(report) if report.suite == "sweep" else _bars(report)
        figure.savefig(path, dpi=150, facecolor="white")


def _bars(report: Report) -> Figure:
    timed = [result for result in report.results if result.time_us()]
    shown = [result for result in timed if result.headline] or timed
    large = [result for result in shown if result.timer == "device"]
    panels = [
        _Panel(
            "Memory-bound",
            "share of the GPU's measured bandwidth",
            [result for result in large if result.bound_by == "memory"],
            as_share=True,
        ),
        _Panel(
            _other_work(report),
            "relative speed, and time",
            [result for result in large if result.bound_by != "memory"],
        ),
        _Panel(
            "Programs" if report.suite == "programs" else "Small inputs",
            "relative speed, and wall time for a call in a Python loop",
            [result for result in shown if result.timer == "loop"],
        ),
        _Panel(
            "Cold compilation",
            "relative speed, and wall time of the first call",
            [result for result in shown if result.timer == "cold"],
        ),
    ]
    first, *others = (panel for panel in panels if panel.results)
    if not others and len(first.results) > _MOST_ROWS:
        half = (len(first.results) + 1) // 2
        others = [replace(first, title="", subtitle="", results=first.results[half:])]
        first = replace(first, results=first.results[:half])
    columns = [[first], others] if others else [[first]]
    present = [name for name in _SERIES if any(result.time_us(name) for result in shown)]
    bars = max(len(present), 3)
    least_row = _ROW * bars / 3
    body = max(
        sum(_PANEL_TITLE + least_row * len(panel.results) for panel in column) for column in columns
    )
    height = _HEADER + body + _MARGIN
    figure = Figure((_WIDTH, height))
    width = (_WIDTH - _MARGIN) / len(columns)
    for index, column in enumerate(columns):
        left, top = _MARGIN + index * width, height - _HEADER
        row = min(
            1.3 * least_row,
            (body - _PANEL_TITLE * len(column)) / sum(len(p.results) for p in column),
        )
        labels = 0.3 + 0.066 * max(len(_caption(r)) for p in column for r in p.results)
        for panel in column:
            _heading(figure, left, top - 0.3, panel.title, panel.subtitle, size=11.5)
            top -= _PANEL_TITLE + row * len(panel.results)
            axes = _axes(figure, left + labels, top, width - labels - 0.3, row * len(panel.results))
            _draw_panel(axes, panel, labels, 0.81 / bars)
    passes = "Backward passes" if report.backward else "Forward passes"
    passes = "Training steps" if report.suite == "programs" else passes
    handles = [Patch(label=_SERIES[name][0], color=_SERIES[name][1]) for name in present]
    _header(figure, report, f"{passes}: longer is faster", handles)
    return figure


def _other_work(report: Report) -> str:
    if not report.card:
        return "PyTorch path"
    return "Programs" if report.suite == "backend" else "Compute-bound"


def _draw_panel(axes: Axes, panel: _Panel, labels: float, pitch: float) -> None:
    longest = 1.0
    for row, result in enumerate(panel.results):
        timed = {name: time for name in _SERIES if (time := result.time_us(name))}
        scale = result.limit_us if panel.as_share and result.limit_us else min(timed.values())
        tried = [name for name in _SERIES if name in result.measurements]
        for bar, name in enumerate(tried):
            y = row + pitch * (bar - (len(tried) - 1) / 2)
            time = timed.get(name, math.inf)
            length = scale / time
            longest = max(longest, length)
            axes.barh(y, length, height=0.87 * pitch, color=_SERIES[name][1], zorder=2)
            text = f"{length:.0%}" if panel.as_share else f"{microseconds(time)} µs"
            if name not in timed:
                text = f"{_SERIES[name][0]} fails"
            elif name != "ours" and not panel.as_share and time > 1.05 * timed["ours"]:
                text += f"  ({times(time / timed['ours'])} as long)"
            axes.annotate(
                text,
                # A label that would cross the roofline's line goes beyond it.
                (max(length, 1) if length > 0.88 else length, y),
                (4, -0.5),
                textcoords="offset points",
                va="center",
                size=9 if name == "ours" else 8,
                color=_SERIES[name][1] if name == "ours" else _MUTED,
                weight="bold" if name == "ours" else "normal",
            )
        for text, rise, style in (
            (result.operator, 6, {"size": 9.5}),
            (_caption(result), -7, {"size": 8, "color": _MUTED}),
        ):
            axes.annotate(
                text,
                (0, row),
                (-72 * labels, rise),
                textcoords="offset points",
                va="center",
                annotation_clip=False,
                **style,
            )
    if panel.as_share:
        axes.axvline(1, color=_INK, linewidth=0.8, linestyle=(0, (3, 3)), zorder=3)
        axes.text(1, -0.56, "roofline", ha="center", va="bottom", size=8.5)
    axes.set(xlim=(0, longest * (1.12 if panel.as_share else 1.34)))
    axes.set(ylim=(len(panel.results) - 0.5, -0.5))
    axes.set_axis_off()


def _caption(result: Result) -> str:
    label = ", ".join((result.label, result.dtype))
    return f"{label}, fwd+bwd" if result.timed == "forward+backward" else label


def _sweep(report: Report) -> Figure:
    panels = [("Share of the roofline", "limit_share")] if report.ceilings else []
    panels.append(("Speedup over eager PyTorch", "vs_eager"))
    figure = Figure((_WIDTH, 5.4))
    width = (_WIDTH - _MARGIN) / len(panels)
    handles: list[Line2D] = []
    for index, (title, metric) in enumerate(panels):
        left = _MARGIN + index * width
        _heading(figure, left, 5.4 - _HEADER - 0.3, title, "", size=11.5)
        axes = _axes(figure, left + 0.55, 0.65, width - 0.9, 3.4)
        handles = _scatter(axes, report.results, metric)
        if metric == "limit_share":
            axes.set_ylim(bottom=0)
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        else:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{y:g}×"))
            axes.yaxis.set_minor_formatter(NullFormatter())
    _header(figure, report, f"{len(report.results)} random workloads, seed {report.seed}", handles)
    return figure


def _scatter(axes: Axes, results: Sequence[Result], metric: str) -> list[Line2D]:
    lines = []
    operators = dict.fromkeys(result.operator for result in results)
    styles = zip(itertools.cycle(_OPERATOR_COLOURS), itertools.cycle(_OPERATOR_MARKERS))
    for operator, (colour, marker) in zip(operators, styles, strict=False):
        shown = [r for r in results if r.operator == operator and r.metrics.get(metric)]
        xs, ys = [r.input_bytes for r in shown], [r.metrics[metric] for r in shown]
        lines += axes.plot(xs, ys, marker, color=colour, label=operator, ms=5.5, mew=0, alpha=0.75)
    axes.axhline(1, color=_INK, linewidth=0.8, linestyle=(0, (3, 3)))
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_locator(LogLocator(base=32))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: _size(x)))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("input size")
    axes.grid()
    return lines


def _size(count: float) -> str:
    for unit in "B", "KiB", "MiB":
        if count < 1024:
            return f"{count:g} {unit}"
        count /= 1024
    return f"{count:g} GiB"


def _header(figure: Figure, report: Report, title: str, handles: Sequence[Any]) -> None:
    where = report.card.name if report.card else "CPU, so no CUDA kernel ran"
    facts = [where, f"torch {report.versions['torch']}", "our results checked against float64"]
    if report.path == "portable":
        facts.insert(1, "portable path")
    height = figure.get_figheight()
    _heading(figure, _MARGIN, height - 0.42, title, " · ".join(facts), size=15)
    figure.legend(
        handles=handles,
        loc="center right",
        bbox_to_anchor=(1 - _MARGIN / _WIDTH, 1 - 0.36 / height),
        ncols=len(handles),
        frameon=False,
        handlelength=1.1,
        handletextpad=0.5,
        columnspacing=1.4,
    )


def _heading(figure: Figure, x: float, y: float, title: str, subtitle: str, size: float) -> None:
    inches = figure.dpi_scale_trans
    figure.text(x, y, title, size=size, weight="bold", transform=inches)
    figure.text(x, y - size / 60, subtitle, size=9, color=_MUTED, transform=inches)


def _axes(figure: Figure, left: float, bottom: float, width: float, height: float) -> Axes:
    across, up = figure.get_figwidth(), figure.get_figheight()
    return figure.add_axes((left / across, bottom / up, width / across, height / up))
