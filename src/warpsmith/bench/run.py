"""Runs the benchmark: checks each workload, then times it beside its baselines."""

import gc
import math
import time
import warnings
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

import torch
from rich.text import Text

from warpsmith.bench.check import as_tuple, check, evaluate, gradients, with_grad
from warpsmith.bench.compiled import Compiled, empty_caches
from warpsmith.bench.report import Measurement, Report, Result, Suite
from warpsmith.bench.rivals import installed_rivals
from warpsmith.bench.suite import Selection, select
from warpsmith.bench.workload import DTYPE_NAMES, Case, Function, Tensors, Workload
from warpsmith.measure.activity import peak_memory, trace
from warpsmith.measure.device import choose_device, describe_gpu, software_versions
from warpsmith.measure.roofline import Roofline, float32_products, measure_roofline
from warpsmith.measure.timing import Timing, synchronize, time_device, time_loop, time_steps
from warpsmith.runtime import gpu

Progress = Callable[[Report, int], None]
"""Called before the first workload and after each, with the report so far and their number."""


def run_benchmark(
    selection: Selection | None = None,
    *,
    device: str | None = None,
    compile_peer: bool | None = None,
    progress: Progress = lambda report, total: None,
) -> Report:
    """Checks and times the selected workloads. One that fails is reported, and the run goes on.

    A CPU always gets the quick sizes. torch.compile is timed by default at the full sizes only.
    """
    started = time.perf_counter()
    where = choose_device(device)
    on_gpu = where.type == "cuda"
    selection = fitted_to(selection or Selection(), where)
    workloads = select(selection)
    if compile_peer is None:
        compile_peer = not selection.quick

    with ExitStack() as stack:
        stack.enter_context(float32_products("highest"))
        if on_gpu:
            stack.enter_context(torch.cuda.device(where))
        if selection.portable:
            stack.enter_context(gpu.portable())
        rivals = _rivals(where)
        report = Report(
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            device=str(where),
            card=describe_gpu(where) if on_gpu else None,
            versions=software_versions() | rivals,
            ceilings=measure_roofline(where) if on_gpu else None,
            suite=_suite(selection),
            path="pytorch" if not on_gpu else "portable" if selection.portable else "kernels",
            backward=selection.backward,
            seed=selection.seed,
        )
        runner = _Runner(where, selection, compile_peer, report.ceilings, rivals)
        progress(report, len(workloads))
        for workload in workloads:
            report.results.append(runner.run(workload))
            report.judge()
            progress(report, len(workloads))
        # Last, because the profiler slows every launch after it.
        for workload, result in zip(workloads, report.results, strict=True):
            if any(target.metric == "launches" for target in workload.targets):
                runner.count_launches(workload.case, result)
    report.judge()
    report.seconds = round(time.perf_counter() - started, 1)
    return report


def fitted_to(selection: Selection, device: torch.device) -> Selection:
    """The selection as it will run: quick on a CPU, and portable if that is already forced."""
    return replace(
        selection,
        quick=selection.quick or device.type == "cpu",
        portable=selection.portable or gpu.portable_forced,
        backward=selection.backward or selection.programs,
    )


def _rivals(device: torch.device) -> dict[str, str]:
    return installed_rivals() if device.type == "cuda" else {}


def _suite(selection: Selection) -> Suite:
    if selection.programs:
        return "programs"
    if selection.backend:
        return "backend"
    return "sweep" if selection.sweep else "quick" if selection.quick else "standard"


@dataclass
class _Runner:
    device: torch.device
    selection: Selection
    compile_peer: bool
    roofline: Roofline | None
    rivals: Collection[str]
    device_lost: bool = False

    def run(self, workload: Workload) -> Result:
        result = self._describe(workload)
        if self.device_lost:
            result.status = "skipped"
            result.message = "an earlier CUDA error ended this process's use of the GPU"
            return result
        with self._recording_failure(result):
            self._check_and_time(workload, result)
        if self.device.type == "cuda" and not self.device_lost:
            torch.cuda.empty_cache()
        return result

    def count_launches(self, case: Case, result: Result) -> None:
        if result.status != "pass" or self.device_lost:
            return
        inputs = case.inputs(self._generator(case))
        for name, function in ("ours", case.ours), ("eager", case.plain):
            measurement = result.measurements[name]
            with self._recording_failure(measurement), torch.no_grad():
                function(*inputs)
                # An empty trace means that the profiler can't see the GPU, as under another one.
                measurement.launches = len(trace(partial(function, *inputs), self.device)) or None

    def _describe(self, workload: Workload) -> Result:
        case, backward = workload.case, self.selection.backward
        cost = case.cost(backward)
        result = Result(
            name=case.name,
            operator=case.operator,
            label=case.label,
            dtype=DTYPE_NAMES[case.dtype],
            timed="forward",
            timer=workload.timer,
            headline=workload.headline,
            input_bytes=case.input_bytes,
            bytes=cost.bytes,
            flops=cost.flops,
            targets=list(workload.targets),
        )
        if backward:
            result.timed = "backward" if case.times_backward_alone else "forward+backward"
            result.timer = "loop" if self.selection.programs else "device"
        if isinstance(case, Compiled) and case.cold:
            result.timer = "cold"
        if self.roofline and cost.bytes and not self.selection.programs:
            memory_us, compute_us = cost.memory_us(self.roofline), cost.compute_us(self.roofline)
            result.limit_us = max(memory_us, compute_us)
            result.bound_by = "memory" if memory_us >= compute_us else "compute"
        return result

    def _generator(self, case: Case) -> torch.Generator:
        seed = zlib.crc32(f"{self.selection.seed} {case.name}".encode())
        return torch.Generator(self.device).manual_seed(seed)

    def _check_and_time(self, workload: Workload, result: Result) -> None:
        case = workload.case
        if self.selection.backend:
            torch.compiler.reset()
        generator = self._generator(case)
        inputs = case.inputs(generator)
        cotangents = None
        if self.selection.backward:
            cotangents = case.cotangents(generator, evaluate(case, case.ours, inputs, None))

        accuracy = check(case, inputs, cotangents)
        result.error = accuracy.error if math.isfinite(accuracy.error) else None
        result.error_bound = accuracy.bound
        if not accuracy.right:
            result.status = "wrong"
            result.message = (
                f"{accuracy.part} has error {accuracy.error:.2g}, over {accuracy.bound:.2g}"
            )
            return

        def measure(function: Function, inputs: Tensors = inputs) -> Measurement:
            measurement = Measurement()
            with self._recording_failure(measurement):
                self._measure(case, function, inputs, cotangents, result, measurement)
            return measurement

        def fastest(forms: Iterable[Function]) -> Measurement:
            return min(map(measure, forms), key=lambda measured: measured.time_us or math.inf)

        ours = result.measurements["ours"] = measure(case.ours)
        if ours.status != "pass":
            result.status, result.message = ours.status, ours.message
            return
        if result.timer != "cold":
            result.measurements["eager"] = fastest(case.plain_forms())
        if self.compile_peer and workload.headline and not self.device_lost:
            # Without the reset, Dynamo would reach its limit of recompilations and run eagerly.
            torch.compiler.reset()
            with warnings.catch_warnings(action="ignore"):  # Inductor's advice, such as on TF32.
                result.measurements["compiled"] = fastest(
                    torch.compile(form, dynamic=False, fullgraph=True)
                    for form in case.plain_forms()
                )
        for rival in case.rivals():
            if rival.compiles and not (self.compile_peer and workload.headline):
                continue
            if rival.library in self.rivals and not self.device_lost:
                result.measurements[rival.library] = measure(
                    rival, tuple(x.clone() for x in inputs)
                )

    def _measure(
        self,
        case: Case,
        function: Function,
        inputs: Tensors,
        cotangents: Tensors | None,
        result: Result,
        measurement: Measurement,
    ) -> None:
        whole = partial(evaluate, case, function, inputs, cotangents)
        if self.device.type == "cuda":
            held = torch.cuda.memory_allocated(self.device)
            torch.cuda.reset_peak_memory_stats(self.device)
            try:
                whole()  # The first call compiles and tunes, which takes memory of its own.
                measurement.extra_bytes = _extra_bytes(whole, self.device)
            except torch.OutOfMemoryError:
                measurement.extra_bytes = torch.cuda.max_memory_allocated(self.device) - held
                raise

        timer = time_loop if result.timer == "loop" else time_device
        if result.timer == "cold":
            with empty_caches():
                timing = time_steps([whole], self.device)
        elif steps := case.steps(self._generator(case)):
            calls = (partial(evaluate, case, function, step, cotangents) for step in steps)
            timing = time_steps(calls, self.device)
        elif cotangents is None:
            with torch.no_grad():
                timing = timer(partial(function, *inputs), self.device)
        elif case.times_backward_alone:
            timing = _time_backward(function, with_grad(case, inputs), cotangents, self.device)
        else:
            timing = timer(whole, self.device)
        measurement.time_us = round(timing.median_us, 2)
        measurement.spread = round(timing.spread, 4)
        measurement.repeats = len(timing.samples_us)

    @contextmanager
    def _recording_failure(self, record: Result | Measurement) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
            record.status = "out_of_memory" if out_of_memory else "error"
            record.message = "out of memory" if out_of_memory else _summary(error)
        else:
            return
        gc.collect()  # The traceback's frames held tensors.
        try:
            synchronize(self.device)
        except RuntimeError:
            self.device_lost = True


def _time_backward(
    function: Function, leaves: Tensors, cotangents: Tensors, device: torch.device
) -> Timing:
    graphs: list[Tensors] = []
    with torch.enable_grad():
        return time_device(
            lambda: gradients(graphs.pop(), leaves, cotangents),
            device,
            setup=lambda: graphs.append(as_tuple(function(*leaves))),
        )


def _extra_bytes(call: Callable[[], Tensors], device: torch.device) -> int:
    results, peak = peak_memory(call, device)
    return max(0, peak - sum(result.nbytes for result in results))


def _summary(error: Exception) -> str:
    lines = Text.from_ansi(str(error)).plain.strip().splitlines()  # Some libraries colour theirs.
    return f"{type(error).__name__}: {' '.join(lines[:3])[:400]}"
