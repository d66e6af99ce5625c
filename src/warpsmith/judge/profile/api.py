"""Judges a solution, records its launches, and joins the two."""

import dataclasses
from collections.abc import Sequence
from enum import StrEnum

from warpsmith.common.diagnostics import ToolchainError, shorten
from warpsmith.common.source import Source
from warpsmith.compiler.explain.kernel_lines import locate_kernel_line
from warpsmith.compiler.toolchain.discovery import find_tool
from warpsmith.judge.api import DEFAULTS, Judge, Progress
from warpsmith.judge.job import Job, Options, SourceLike, load_problem, load_solution
from warpsmith.judge.process.task import TaskError
from warpsmith.judge.profile import ncu
from warpsmith.judge.profile.bottleneck import diagnose
from warpsmith.judge.profile.launch import Launch, Samples
from warpsmith.judge.profile.report import CostlyLine, KernelProfile, Profile
from warpsmith.judge.profile.specs import Specs, find_empty_kernel_us, find_specs
from warpsmith.judge.verdict import Kernel, Status, Verdict

_SUBJECT = "warpsmith.judge.profile.target"
_SHORT_US = 10.0  # An empty kernel's time is a fair part of this.
_MOST_LINES = 3
_LEAST_SHARE = 0.05
_LEAST_SAMPLES = 100  # With fewer, the shares are mostly chance.
_ESTIMATES = "Occupancy is the most that a launch allows, and bandwidth counts inputs and outputs."


class Profiler(StrEnum):
    AUTO = "auto"
    NCU = "ncu"
    PYTORCH = "pytorch"


def profile(
    judge: Judge,
    problem: SourceLike,
    solution: SourceLike | None = None,
    options: Options = DEFAULTS,
    profiler: Profiler = Profiler.AUTO,
    progress: Progress | None = None,
) -> Profile:
    """Evaluates a solution, and profiles it if it passes. Raises as `Judge.evaluate` does."""
    verdict = judge.evaluate(problem, solution, options, progress)
    report = _from_verdict(verdict)
    if not verdict.passed:
        return report
    try:
        gpu = find_specs(judge, options)
        if isinstance(gpu, str):
            raise TaskError(gpu)
        if progress:
            progress("profiling")
        options = dataclasses.replace(options, seed=verdict.seed)
        job = Job(load_problem(problem), load_solution(solution, problem), options=options)
        used, launches, samples, notes = _record(judge, job, profiler)
        short = any(k.own and k.time_us < _SHORT_US * k.launches for k in verdict.kernels)
        empty_kernel_us = find_empty_kernel_us(judge, options) if short else None
    except TaskError as error:
        if profiler == Profiler.NCU:
            message = f"ncu can't run here: {error}. Use --profiler pytorch."
            return dataclasses.replace(report, status=Status.UNAVAILABLE, message=message)
        return dataclasses.replace(report, notes=(f"There are no counters, since {error}.",))
    report = with_launches(verdict, launches, gpu)
    kernels = tuple(
        dataclasses.replace(kernel, lines=costly_lines(kernel.name, samples, job.solution))
        for kernel in report.kernels
    )
    return dataclasses.replace(
        report,
        profiler=used.value,
        kernels=kernels,
        empty_kernel_us=empty_kernel_us,
        notes=tuple(notes),
    )


def with_launches(verdict: Verdict, launches: Sequence[Launch], gpu: Specs) -> Profile:
    """The times stay the judge's, since a profiler that replays a kernel distorts them."""
    report = _from_verdict(verdict)
    longest = {_key(x.name): x for x in sorted(launches, key=lambda launch: launch.time_us)}
    busy_us = sum(kernel.time_us for kernel in verdict.kernels)
    launches_in_all = sum(kernel.launches for kernel in verdict.kernels)
    kernels = []
    for kernel in verdict.kernels:
        # With no counters, only a kernel that does nearly all the work is known to move the data.
        alone = kernel.time_us > 0.9 * busy_us
        gbps = _gbps(verdict, kernel.time_us) if alone else None
        kernels.append(_kernel(kernel, longest.get(_key(kernel.name)), gbps, gpu, launches_in_all))
    return dataclasses.replace(
        report,
        kernels=tuple(kernels),
        peak_gbps=gpu.peak_gbps,
        share_of_limit=_share(report.bandwidth_gbps, gpu),
    )


def costly_lines(
    kernel: str, samples: Sequence[Samples], solution: Source
) -> tuple[CostlyLine, ...]:
    """Those of the solution's own code. Lines of libraries' headers count only in the total."""
    own = sorted((s for s in samples if _key(s.kernel) == _key(kernel)), key=lambda s: -s.warps)
    if (total := sum(s.warps for s in own)) < _LEAST_SAMPLES:
        return ()
    places = (
        (locate_kernel_line(solution, kernel, s.file, s.line), s.warps / total)
        for s in own
        if s.warps >= _LEAST_SHARE * total
    )
    lines = [
        CostlyLine(line=at.line, file=at.file, text=at.text, share=share)
        for at, share in places
        if at
    ]
    return tuple(lines[:_MOST_LINES])


def _record(
    judge: Judge, job: Job, wanted: Profiler
) -> tuple[Profiler, list[Launch], list[Samples], list[str]]:
    """The profiler that could run, what it saw, and notes on how to read that."""
    options, notes = job.options, []
    seconds = options.timeout + options.build_timeout
    if wanted != Profiler.PYTORCH:
        try:
            launches, samples = _record_by_ncu(judge, job, seconds)
        except TaskError as error:
            if wanted == Profiler.NCU:
                raise
            notes.append(f"ncu can't run here: {error}.")
        else:
            if len(launches) == ncu.MOST_LAUNCHES:
                notes.append(f"ncu saw only the first {ncu.MOST_LAUNCHES} launches.")
            return Profiler.NCU, launches, samples, notes
    seen = judge.run_task(f"{_SUBJECT}:under_pytorch", job, options, seconds)
    return Profiler.PYTORCH, [Launch(**fields) for fields in seen], [], [*notes, _ESTIMATES]


def _record_by_ncu(judge: Judge, job: Job, seconds: float) -> tuple[list[Launch], list[Samples]]:
    try:
        tool = find_tool("ncu")
    except ToolchainError:
        raise TaskError("it is not installed (it comes with the CUDA toolkit)") from None
    log, samples = judge.run_task(f"{_SUBJECT}:under_ncu", (tool, job), job.options, seconds)
    if launches := ncu.parse(log):
        return launches, [Samples(*fields) for fields in samples]
    raise TaskError(shorten(ncu.complaint(log) or "it saw no kernel", 300))


def _from_verdict(verdict: Verdict) -> Profile:
    report = Profile(
        status=verdict.status,
        message=verdict.message,
        protocol=verdict.protocol,
        diagnostics=verdict.diagnostics,
        warnings=verdict.warnings,
        device=verdict.device,
        device_name=verdict.device_name,
    )
    if not verdict.passed:
        return report
    return dataclasses.replace(
        report,
        profiler=Profiler.PYTORCH.value,
        time_us=verdict.time_us,
        reference_time_us=verdict.reference_time_us,
        speedup=verdict.speedup,
        limit_us=verdict.limit_us,
        largest_error=verdict.largest_error,
        bandwidth_gbps=_gbps(verdict, verdict.gpu_time_us or verdict.time_us),
        kernels=tuple(KernelProfile(**dataclasses.asdict(kernel)) for kernel in verdict.kernels),
    )


def _kernel(
    kernel: Kernel, launch: Launch | None, gbps: float | None, gpu: Specs, launches_in_all: int
) -> KernelProfile:
    known = KernelProfile(**dataclasses.asdict(kernel))
    if launch is None:
        return known
    if launch.counters:
        gbps = launch.counters.dram_bytes / launch.time_us / 1e3
    else:
        launch = dataclasses.replace(launch, occupancy=gpu.occupancy(launch))
    share = _share(gbps, gpu)
    bottleneck = diagnose(launch, gpu, kernel.time_us / kernel.launches, share, launches_in_all)
    return dataclasses.replace(
        known,
        bandwidth_gbps=gbps,
        share_of_limit=share,
        occupancy=launch.occupancy,
        bottleneck=bottleneck.kind,
        explanation=bottleneck.explanation,
        launch=launch,
    )


def _key(name: str) -> str:
    """Demanglers differ in their spaces, and the judge cuts long names short."""
    return name.replace(" ", "")[:240]


def _gbps(verdict: Verdict, time_us: float | None) -> float | None:
    moved = (verdict.input_bytes or 0) + (verdict.output_bytes or 0)
    return moved / time_us / 1e3 if time_us else None


def _share(gbps: float | None, gpu: Specs) -> float | None:
    return gbps / gpu.peak_gbps if gbps is not None and gpu.peak_gbps else None
