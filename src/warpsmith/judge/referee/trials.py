"""One trial: the same inputs go to the reference and to a worker, and the outputs are compared."""

import functools
import gc
import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path

from warpsmith.common.diagnostics import Diagnostic, shorten
from warpsmith.judge.model import ipc
from warpsmith.judge.model.calls import Watch
from warpsmith.judge.model.ipc import SLICE_ELEMENTS, Placed, SharedTensors
from warpsmith.judge.model.outputs import Leaf, tensors
from warpsmith.judge.referee.accuracy.assessor import Assessor
from warpsmith.judge.referee.accuracy.compare import Comparison
from warpsmith.judge.referee.context import Context
from warpsmith.judge.referee.inputs.nests import Inputs
from warpsmith.judge.referee.proxies import WorkerProxy, garbled
from warpsmith.judge.referee.reference import LARGE_BYTES, Kind, Reference, Trial
from warpsmith.judge.verdict import Failure, LargestError, Mismatch, Status
from warpsmith.measure.timing import synchronize

Report = dict[str, Any]
"""The worker's. `round_trip_us` is by our own clock, and `absent` has the leaves that it lacks."""

_RANDOM_HINT = (
    "The reference draws random numbers. A kernel with its own stream of them can't match: "
    "draw them with the same PyTorch calls, in the same order."
)
_KERNELBENCH_RANDOM_HINT = (
    "The reference draws random numbers, and KernelBench gives the solution other ones, so no "
    "solution can match. --protocol strict gives both the same."
)


class Trials:
    """Holds the shared memory, and what the trials of one job have shown so far."""

    def __init__(self, context: Context, reference: Reference) -> None:
        self._caller = context.caller
        self._reference = reference
        self._traits = reference.traits
        self._options = context.job.options
        self._device = device = context.device
        self._fingerprints: dict[int, list[int]] = {}
        self._passed_shapes: set[object] = set()
        self.assessor = Assessor(context, reference)
        self.shared = SharedTensors(device, private=context.in_process)
        self._window = self.shared.allocate(1)
        self.max_error: float | None = None
        self.largest_error: LargestError | None = None

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of the inputs that were shared last."""
        return tuple(p.shape for p in tree_leaves(self.shared.layout[0]) if isinstance(p, Placed))

    def share(self, calls: list[Inputs], *, guarded: bool = False) -> None:
        self.shared.put(calls, guarded=guarded)
        if self._options.strict:
            self._fingerprints = self.shared.fingerprints()

    def expect(self, trial: Trial) -> dict[str, Leaf]:
        """Puts the inputs in shared memory, and runs the reference."""
        self.assessor.accuracy.forget()
        synchronize(self._device)
        self._caller.give_way()
        guarded = self._options.strict and trial.kind is not Kind.TIMED
        self.share([inputs := trial.make()], guarded=guarded)
        if self._traits.input_bytes > LARGE_BYTES and not self._traits.writes:
            # A private copy is safer from the worker, but it is one large tensor more.
            inputs = ipc.views(self.shared.layout[0], self.shared.region.storage)
            # Give its block back now: a small tensor that is cut from it would pin all of it.
            gc.collect()
            self.make_room()
        return self._reference(inputs, trial)

    def call(
        self,
        worker: WorkerProxy,
        seeds: list[int],
        mode: str,
        watch: Watch,
        sizes: Sequence[int] = (),
    ) -> Report:
        """Calls the worker's model on the shared inputs. `sizes` are the outputs', in bytes."""
        self.make_room()
        worker.attach("inputs", self.shared.region)
        order = {"layouts": self.shared.layout, "seeds": seeds, "watch": watch, "sizes": sizes}
        started = time.perf_counter_ns()
        report = worker("call", mode=mode, reseed=self._traits.draws_random, **order)
        round_trip_us = (time.perf_counter_ns() - started) / 1e3
        kinds = report.get("kinds") if isinstance(report, dict) else None
        if not isinstance(kinds, list) or [type(each) for each in kinds] != [dict] * len(seeds):
            raise garbled()
        worker.was_short_of_memory = bool(report.get("was_short_of_memory"))
        return dict(report, round_trip_us=round_trip_us)

    def make_room(self) -> None:
        """Finishes our work on the GPU, and gives back the memory that our allocator has spare."""
        if self._device.type == "cuda":
            synchronize(self._device)
            if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > LARGE_BYTES:
                torch.cuda.empty_cache()

    def run(
        self,
        worker: WorkerProxy,
        trial: Trial,
        mode: str = "check",
        expected: dict[str, Leaf] | None = None,
        *,
        trusted: bool = False,
    ) -> Report:
        """Raises `Failure` at a fault. A `trusted` worker takes the same steps unjudged."""
        expected = self.expect(trial) if expected is None else expected
        # KernelBench seeds once for both calls, so the solution's draws follow the reference's.
        other_stream = not self._options.strict and self._traits.draws_random
        sizes = [tensor.nbytes for tensor in tensors(expected).values()]
        watch = self._reference.watch(trial)
        report = self.call(worker, [trial.seed + other_stream], mode, watch, sizes)
        if self._options.strict:
            self._check_inputs(report)
        report["absent"] = self._compare(worker, trial, 0, expected, report["kinds"][0], trusted)
        worker("release", trim=mode == "check" and self._traits.output_bytes > LARGE_BYTES)
        return report

    def burst(self, worker: WorkerProxy, trials: list[Trial], *, trusted: bool) -> Report:
        """The worker makes the calls back to back, and then each of them is checked."""
        self.share(calls := [trial.make() for trial in trials])
        seeds, watch = [trial.seed for trial in trials], self._reference.watch(trials[0])
        try:
            report = self.call(worker, seeds, "burst", watch)
        except Failure as failure:
            if failure.status is Status.RUNTIME_ERROR and not trusted:
                for inputs, trial in zip(calls, trials, strict=True):
                    self._reference(inputs, trial)  # It may fail too, as when a cache is full.
            raise
        if not trusted:
            self._check_inputs(report)
            for number, trial in enumerate(trials):
                expected = self._reference(calls[number], trial)
                self._compare(worker, trial, number, expected, report["kinds"][number], False)
        worker("release", trim=False)
        return report

    def _check_inputs(self, report: Report) -> None:
        after, layouts = self.shared.fingerprints(), self.shared.layout
        may_change = {
            leaves[i].start
            for leaves in map(tree_leaves, layouts)
            for i in self._traits.writes
            if i < len(leaves) and isinstance(leaves[i], Placed)
        }
        for i, (path, leaf) in enumerate(tree_leaves_with_path(layouts)):
            name = f"inputs{keystr(path[1:])}"
            if i in after and (side := self.shared.overrun(leaf)):
                message = f"The solution writes just {side} of {name}. Check its bounds."
                raise Failure(Status.REJECTED, message)
            if after.get(i) != self._fingerprints.get(i) and leaf.start not in may_change:
                message = (
                    f"The solution changes {name}, which the reference leaves alone. "
                    "Write the result to a new tensor."
                )
                raise Failure(Status.REJECTED, message)
        if report.get("reshaped") and not self._traits.writes:
            message = "The solution changes an input's shape or storage in place. Make a view."
            raise Failure(Status.REJECTED, message)

    def _compare(
        self,
        worker: WorkerProxy,
        trial: Trial,
        call: int,
        expected: dict[str, Leaf],
        got: dict[str, Any],
        trusted: bool,
    ) -> list[str]:
        """Returns the gradients and the state that the solution does not have."""
        absent = self._check_structure(trial, expected, got)
        values = tensors({path: leaf for path, leaf in expected.items() if path not in absent})
        for path in (
            _returned_inputs(values) if len(tree_leaves(self.shared.layout[0])) == 1 else ()
        ):
            del values[path]
            self.assessor.accuracy.notes[path] = (
                f"The reference writes its output into {path}, which the solution may leave alone."
            )
        for path, output in values.items():
            size = min(output.numel(), SLICE_ELEMENTS) * output.element_size()
            if size > self._window.handle.size:
                self._window = self.shared.allocate(1 << (size - 1).bit_length())
            worker.attach("window", self._window)
            near = ipc.at_hand(output)
            read = functools.partial(worker.read, call, path, like=near)
            result = self.assessor.compare(trial, path, near, read, trusted=trusted)
            if result.wrong and not trusted:
                raise self._wrong_values(trial, path, result)
            larger = not self.largest_error or self.largest_error.size < result.worst
            if larger and not trusted and math.isfinite(result.worst):
                self.largest_error = LargestError(result.worst, trial.name)
            if trial.kind is Kind.OWN:
                self.max_error = max(self.max_error or 0.0, result.worst)
        self.assessor.accuracy.forget()
        self._passed_shapes.add(self.shapes)
        return absent

    def _check_structure(
        self, trial: Trial, expected: dict[str, Leaf], got: dict[str, Any]
    ) -> list[str]:
        wanted, given = ([p for p in paths if p.startswith("output")] for paths in (expected, got))
        if set(wanted) != set(given):
            ours, theirs = (shorten(", ".join(paths), 150) for paths in (wanted, given))
            raise self._wrong(trial, f"the solution returns {theirs}, and the reference {ours}")
        absent = [path for path in expected if path not in got]
        if absent and trial.kind is not Kind.VARIED:
            raise self._wrong(trial, f"the solution gives no {absent[0]}")
        for path, leaf in expected.items():
            if got.get(path, leaf.kind) != leaf.kind:
                raise self._wrong(
                    trial, f"{path} is {shorten(str(got[path]), 150)}, not {leaf.kind}"
                )
        return absent

    def _wrong_values(self, trial: Trial, path: str, result: Comparison) -> Failure:
        total, pattern = math.prod(result.shape), result.pattern
        element = path + (str(list(result.index)) if result.index else "")
        fault = f"{element} is {result.got}, expected {result.expected}"
        if total > 1:
            verb = "are" if result.wrong > 1 else "is"
            fault += f"; {result.wrong:,} of {total:,} elements {verb} wrong"
        if pattern:
            fault += f" ({pattern})"
        worst = result.index, result.expected, result.got
        mismatch = Mismatch(trial.name, path, *worst, result.wrong, total, pattern, self.shapes)
        return self._wrong(trial, fault, mismatch)

    def _wrong(self, trial: Trial, fault: str, mismatch: Mismatch | None = None) -> Failure:
        status, hint = Status.WRONG, None
        if trial.kind is Kind.VARIED:
            status = Status.FRAGILE
            message = f"Right on the problem's own inputs, but wrong with {trial.name}: {fault}."
        else:
            message = f"Wrong on {trial.name}: {fault}."
        message += self.describe_shapes()
        if trial.kind is Kind.TIMED and self.shapes in self._passed_shapes:
            hint = "Inputs change between calls, so each call must do its work afresh."
        elif mismatch and _is_input(mismatch.output):
            hint = "The reference writes to this input, so the solution must do the same."
        elif mismatch and mismatch.got == "nan" and self._options.strict and trial.kind is Kind.OWN:
            hint = (
                "Memory that was never written holds NaN here, as does that just outside an input."
            )
        if mismatch and self._traits.draws_random:
            message += f" {_RANDOM_HINT if self._options.strict else _KERNELBENCH_RANDOM_HINT}"
        return Failure(status, message, [Diagnostic(None, fault, hint)], mismatch)

    def describe_shapes(self) -> str:
        """A sentence that starts with a space, or nothing."""
        lead = " The input has shape" if len(self.shapes) == 1 else " The inputs have shapes"
        return f"{lead} {shorten(', '.join(map(str, self.shapes)), 200)}." if self.shapes else ""


def _is_input(path: str) -> bool:
    return path.startswith("inputs") and not path.endswith(".grad")


def _returned_inputs(values: dict[str, torch.Tensor]) -> list[str]:
    """A function that returns its only argument, as `relu_` does, merely saves memory by that."""
    outputs = {(t.data_ptr(), t.numel()) for path, t in values.items() if path.startswith("output")}
    return [p for p, t in values.items() if _is_input(p) and (t.data_ptr(), t.numel()) in outputs]
