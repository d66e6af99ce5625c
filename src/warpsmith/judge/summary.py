"""A verdict as a few lines of plain text."""

from collections.abc import Iterator

from warpsmith.common.diagnostics import printable, render, shorten
from warpsmith.judge.verdict import Kernel, Status, Verdict

_MOST_KERNELS = 6
_OUTPUT_LINES = 8


def summarize(verdict: Verdict) -> str:
    """Safe to print: control characters from the solution are spelled out."""
    lines = [f"{verdict.status.value}: {verdict.message}"]
    if news := [d for d in verdict.diagnostics if d.line or d.hint]:
        lines.append(render(news))
    lines += _times(verdict)
    lines += _kernels(verdict.kernels)
    lines += (f"warning: {warning}" for warning in verdict.warnings)
    lines += (f"note: {note}" for note in verdict.notes)
    lines += (_build(dict(build)) for build in verdict.builds)
    if verdict.status in (Status.RUNTIME_ERROR, Status.TIMEOUT) and verdict.output.strip():
        printed = verdict.output.strip().splitlines()[-_OUTPUT_LINES:]
        lines += ["it printed:", *(f"  {shorten(line, 200)}" for line in printed)]
    if verdict.device_name:
        facts = [verdict.device_name, verdict.precision, verdict.protocol, f"seed {verdict.seed}"]
        if verdict.tolerance is not None:
            facts.append(f"tolerance {verdict.tolerance:.2g}")
        if verdict.passed and verdict.max_error is not None:
            facts.append(f"largest error {verdict.max_error:.2g}")
        lines.append(", ".join(facts))
    return printable("\n".join(lines))


def _times(verdict: Verdict) -> Iterator[str]:
    if verdict.measurements:
        yield f"{'':10}{'time µs':>12}{'spread':>8}{'wall µs':>12}{'peak MiB':>11}{'launches':>10}"
    for name, m in verdict.measurements.items():
        launches = sum(kernel.launches for kernel in m.kernels)
        yield (
            f"{name:10}{m.time_us:12,.1f}{m.spread:8.1%}{m.wall_time_us:12,.1f}"
            f"{m.peak_memory_bytes / 2**20:11,.1f}{launches:10}"
        )
    if verdict.speedup_over_compile is not None:
        yield f"speedup over torch.compile: {verdict.speedup_over_compile:.3g}×"


def _kernels(kernels: tuple[Kernel, ...]) -> Iterator[str]:
    for own, title in ((True, "its own kernels"), (False, "PyTorch's kernels")):
        group = [kernel for kernel in kernels if kernel.own is own]
        if group:
            yield f"{title}:"
        for kernel in group[:_MOST_KERNELS]:
            name = shorten(kernel.name.removeprefix("void "), 70)
            yield f"{kernel.time_us:12,.1f} µs {kernel.launches:4}× {name}"
        if len(group) > _MOST_KERNELS:
            yield f"  and {len(group) - _MOST_KERNELS} more"


def _build(build: dict[str, object]) -> str:
    how = "from the cache" if build.get("cached") else f"in {str(build.get('seconds'))[:4]} s"
    why = f" ({build['reason']})" if build.get("reason") else ""
    return shorten(f"built {build.get('name')} by the {build.get('route')} route {how}{why}", 300)
