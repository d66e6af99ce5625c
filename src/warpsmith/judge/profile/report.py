"""A profile, as data and as a few lines of text."""

from collections.abc import Iterator
from dataclasses import dataclass

from warpsmith.common.diagnostics import printable, shorten
from warpsmith.common.report import Report
from warpsmith.judge.profile.launch import Launch
from warpsmith.judge.verdict import LargestError

_MOST_OVERHEAD = 1.25  # A CPU's profiler adds tens to hundreds of µs to an operator.


@dataclass(frozen=True, kw_only=True)
class CostlyLine:
    line: int | None
    file: str | None
    """None means the solution's own."""
    text: str | None
    share: float
    """Of the time that the kernel's warps spend, running or waiting."""


@dataclass(frozen=True, kw_only=True)
class KernelProfile:
    """`time_us` is of all its launches in one call. What follows it is of the longest."""

    name: str
    own: bool
    launches: int
    time_us: float
    bandwidth_gbps: float | None = None
    share_of_limit: float | None = None
    """Of the memory's nominal bandwidth, from 0 to 1."""
    occupancy: float | None = None
    bottleneck: str | None = None
    explanation: str | None = None
    launch: Launch | None = None
    lines: tuple[CostlyLine, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Profile(Report):
    """A solution that does not pass has only the judge's status, message and diagnostics."""

    profiler: str | None = None
    device: str | None = None
    device_name: str | None = None
    time_us: float | None = None
    reference_time_us: float | None = None
    speedup: float | None = None
    limit_us: float | None = None
    empty_kernel_us: float | None = None
    """Measured only if one of the solution's kernels is short."""
    largest_error: LargestError | None = None
    bandwidth_gbps: float | None = None
    """The bytes of the inputs and outputs, over the call's time."""
    peak_gbps: float | None = None
    share_of_limit: float | None = None
    kernels: tuple[KernelProfile, ...] = ()
    notes: tuple[str, ...] = ()

    def summary(self, most_kernels: int = 10) -> str:
        lines = [super().summary()]
        if self.bandwidth_gbps is not None:
            rate = _rate(self.bandwidth_gbps, self.share_of_limit)
            lines.append(f"Inputs and outputs move at {rate} on the {self.device_name}.")
        if self.limit_us:
            lines.append(f"The roofline allows {self.limit_us:,.3f} µs for the whole call.")
        if self.empty_kernel_us:
            lines.append(f"An empty kernel takes {self.empty_kernel_us:,.1f} µs.")
        total_us = sum(kernel.time_us for kernel in self.kernels) or 1.0
        timed = self.device != "cpu" or total_us <= _MOST_OVERHEAD * (self.time_us or total_us)
        for kernel in self.kernels[:most_kernels]:
            lines += _describe(kernel, total_us, timed)
        if rest := self.kernels[most_kernels:]:
            in_all = f", {sum(k.time_us for k in rest):,.1f} µs in all" * timed
            lines.append(f"and {len(rest)} more{in_all}")
        lines += (f"note: {note}" for note in self.notes)
        if not timed:
            lines.append("note: The kernels' times are left out: the profiler distorts them.")
        return printable("\n".join(lines))


def _describe(kernel: KernelProfile, total_us: float, timed: bool) -> Iterator[str]:
    yield shorten(kernel.name.removeprefix("void "), 90) + ("" if kernel.own else " [PyTorch]")
    time = f"{kernel.time_us:,.1f} µs ({kernel.time_us / total_us:.0%}), " * timed
    facts = [f"{time}{kernel.launches}×"]
    if kernel.bandwidth_gbps is not None:
        facts.append(_rate(kernel.bandwidth_gbps, kernel.share_of_limit))
    if kernel.occupancy is not None:
        facts.append(f"occupancy {kernel.occupancy:.0%}")
    if launch := kernel.launch:
        facts.append(f"{launch.blocks:,} × {launch.threads} threads, {launch.registers} registers")
    yield f"  {'; '.join(facts)}"
    if launch and launch.counters and (waiting := sum(launch.counters.stalls.values())):
        main = sorted(launch.counters.stalls.items(), key=lambda stall: -stall[1])[:3]
        shares = (f"{reason} ({warps / waiting:.0%})" for reason, warps in main if warps)
        yield f"  warps wait for: {', '.join(shares)}"
    for costly in kernel.lines:
        place = f"{costly.file}:{costly.line}" if costly.file else f"line {costly.line}"
        yield f"  {costly.share:.0%} at {place}: {costly.text}"
    if kernel.bottleneck:
        yield f"  bottleneck: {kernel.bottleneck}. {kernel.explanation}"


def _rate(gbps: float, share: float | None) -> str:
    rate = f"{gbps:,.0f} GB/s" if gbps >= 10 else f"{gbps:.2g} GB/s"
    return rate if share is None else f"{rate} ({share:.0%} of peak)"
