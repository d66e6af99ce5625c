"""A verdict as a few lines of plain text."""

from collections.abc import Iterator

from warpsmith.common.diagnostics import printable, render, shorten
from warpsmith.judge.job import FurtherCheck
from warpsmith.judge.verdict import Kernel, Status, Verdict

_MOST_KERNELS = 6
_OUTPUT_LINES = 8


def summarize(verdict: Verdict) -> str:
    """Safe to print: control characters from the solution are spelled out."""
    lines = [f"{verdict.status.value}: {verdict.message}"]
    if news := [d for d in verdict.diagnostics if d.line or d.hint]:
        lines.append(render(news))
    lines += _times(verdict)
    lines += _kernels(verdict.kernels, timed=bool(verdict.time_us) and verdict.device != "cpu")
    lines += _untested(verdict.untested)
    lines += (f"warning: {warning}" for warning in verdict.warnings)
    lines += (f"note: {note}" for note in verdict.notes)
    lines += (_build(dict(build)) for build in verdict.builds)
    if verdict.status in (Status.RUNTIME_ERROR, Status.TIMEOUT) and verdict.output.strip():
        printed = verdict.output.strip().splitlines()[-_OUTPUT_LINES:]
        lines += ["it printed:", *(f"  {shorten(line, 200)}" for line in printed)]
    if verdict.device_name:
        facts = [verdict.device_name, verdict.precision, verdict.protocol, f"seed {verdict.seed}"]
        facts += (f"--set {override}" for override in verdict.overrides)
        if verdict.tolerance is not None:
            facts.append(f"tolerance {verdict.tolerance:.2g}")
        if verdict.passed and verdict.max_error is not None:
            facts.append(f"largest error {verdict.max_error:.2g}")
        lines.append(", ".join(facts))
    return printable("\n".join(lines))


def _untested(kinds: tuple[str, ...]) -> Iterator[str]:
    if kinds:
        names = ("more than one rank" if kind == "distributed" else kind for kind in kinds)
        how = " (see --also)" if set(kinds) & set(FurtherCheck) else ""
        yield f"not tested: {', '.join(names)}{how}"


def _times(verdict: Verdict) -> Iterator[str]:
    width = 2 + max(map(len, verdict.measurements), default=0)
    split = any(m.bound_by for m in verdict.measurements.values())
    if verdict.measurements:
        parts = f"{'host µs':>12}{'GPU µs':>12}" if split else f"{'wall µs':>12}"
        yield f"{'':{width}}{'time µs':>12}{'spread':>8}{parts}{'peak MiB':>11}{'launches':>10}"
    for name, m in verdict.measurements.items():
        times = (m.host_time_us, m.gpu_time_us) if split else (m.wall_time_us,)
        parts = "".join(f"{'-' if us is None else f'{us:,.1f}':>12}" for us in times)
        launches = sum(kernel.launches for kernel in m.kernels)
        yield (
            f"{name:{width}}{m.time_us:12,.1f}{m.spread:8.1%}{parts}"
            f"{m.peak_memory_bytes / 2**20:11,.1f}{launches:10}"
        )
    if verdict.bound_by and verdict.limit_us and verdict.limit_share:
        side = "the host" if verdict.bound_by == "host" else "the GPU"
        yield (
            f"bound by {side}, at {verdict.limit_share:.1%} of the roofline limit "
            f"({verdict.limit_us:,.3f} µs)"
        )
    if verdict.speedup_over_compile is not None:
        yield f"speedup over torch.compile: {verdict.speedup_over_compile:.3g}×"
    if verdict.backward_speedup is not None:
        yield f"speedup with the backward pass: {verdict.backward_speedup:.3g}×"


def _kernels(kernels: tuple[Kernel, ...], *, timed: bool) -> Iterator[str]:
    """Their times are not the judge's in a job that was not timed, nor under a CPU's profiler."""
    for own, title in ((True, "its own kernels"), (False, "PyTorch's kernels")):
        group = [kernel for kernel in kernels if kernel.own is own]
        if group:
            yield f"{title}:"
        for kernel in group[:_MOST_KERNELS]:
            name = shorten(kernel.name.removeprefix("void "), 70)
            yield f"{kernel.time_us:12,.1f} µs " * timed + f"{kernel.launches:4}× {name}"
        if len(group) > _MOST_KERNELS:
            yield f"  and {len(group) - _MOST_KERNELS} more"


def _build(build: dict[str, object]) -> str:
    how = "from the cache" if build.get("cached") else f"in {str(build.get('seconds'))[:4]} s"
    why = f" ({build['reason']})" if build.get("reason") else ""
    return shorten(f"built {build.get('name')} by the {build.get('route')} route {how}{why}", 300)
