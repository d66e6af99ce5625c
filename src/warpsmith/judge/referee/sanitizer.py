"""Runs a solution's own kernels under compute-sanitizer, and reads what it reports."""

import re
from dataclasses import dataclass

from warpsmith.common.diagnostics import Diagnostic, ToolchainError, shorten
from warpsmith.common.source import Source
from warpsmith.compiler.explain.kernel_lines import base_name, locate_kernel_line
from warpsmith.compiler.toolchain.discovery import find_tool
from warpsmith.judge.job import FurtherCheck
from warpsmith.judge.process import task
from warpsmith.judge.referee.checks import OWN, Checks
from warpsmith.judge.referee.context import Context
from warpsmith.judge.referee.further.kinds import FurtherChecks
from warpsmith.judge.referee.inputs.nests import bytes_of
from warpsmith.judge.referee.inputs.shapes import Cut, Place, crop
from warpsmith.judge.referee.reference import Reference
from warpsmith.judge.referee.timing.measuring import read_kernels
from warpsmith.judge.verdict import Failure, Kernel, Status

_TARGET = "warpsmith.judge.profile.target:under_sanitizer"
_SMALL_BYTES = 1 << 20
_LEAST_SIZE = 128  # Few kernels have larger tiles.
_PLACE = re.compile(r"\bat (?P<kernel>.+?)\+0x[0-9a-f]+(?: in (?P<file>.+?):(?P<line>\d+))?")
_HINTS = {
    "race": "Put __syncthreads() between the two accesses, or __syncwarp() within one warp.",
    "memory": "Check the index against the tensor's size, and the pointer's alignment.",
}


@dataclass(frozen=True)
class Fault:
    diagnostic: Diagnostic
    certain: bool
    """False for a race within one warp, whose threads mostly do run in step."""


class Sanitizer:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._options = context.job.options
        self._cut: Cut = {}

    @property
    def applies(self) -> bool:
        """Kernels are listed only when they are timed or asked for; until then any may be there."""
        kernels = self._context.findings.fields.get("kernels")
        on_gpu = self._context.device.type == "cuda"
        return self._options.strict and on_gpu and (kernels is None or bool(_own_names(kernels)))

    @property
    def wanted(self) -> bool:
        return self._options.asks_for(FurtherCheck.SANITIZER) and self.applies

    def cut_inputs(self, reference: Reference, checks: Checks, further: FurtherChecks) -> None:
        """Finds smaller inputs on which the solution is right, and launches the same kernels."""
        cut: dict[Place, int] = {}
        size = reference.traits.input_bytes
        for dimension in further.dimensions():
            if size <= _SMALL_BYTES or cut.keys() & dimension.places:
                continue
            batch = all(axis == 0 for _, axis in dimension.places) and dimension.size < 1 << 16
            least = max(2 if batch else _LEAST_SIZE, dimension.size * _SMALL_BYTES // size)
            if (step := dimension.cut(smaller_size(dimension.size, least))) and checks.expect(
                further.cut_trial(cut | {**step})
            ):
                reference.undo()
                cut |= step
                size = bytes_of(crop(checks.draw(), cut))
        if not cut or not (expected := checks.expect(trial := further.cut_trial(cut))):
            return
        try:
            kernels, _ = read_kernels(checks.run(trial, expected, "list_kernels"))
        except Failure:
            return
        if _own_names(kernels) == _own_names(self._context.findings.fields["kernels"]):
            self._cut = cut

    def run(self) -> bool:
        """Whether it could be run. Raises `Failure` at a fault."""
        context = self._context
        context.caller.hold("checking")
        context.caller.say("running compute-sanitizer")
        try:
            logs = self._record()
            faults = [fault for log in logs for fault in read_log(log, context.job.solution)]
            if (
                not faults
                and (log := next((g for g in logs if not _is_clean(g)), None)) is not None
            ):
                raise task.TaskError(shorten(_complaint(log), 200))
        except (ToolchainError, task.TaskError) as error:
            cause = "it is not installed" if isinstance(error, ToolchainError) else error
            self.give_up(str(cause))
            return False
        if certain := [fault.diagnostic for fault in faults if fault.certain]:
            message = f"Right on {OWN}, but compute-sanitizer finds a fault: {certain[0].message}"
            raise Failure(Status.FRAGILE, message, certain[:3])
        for fault in faults[:1]:
            where = f" at line {fault.diagnostic.line}" if fault.diagnostic.line else ""
            context.findings.warnings.append(f"Within one warp{where}: {fault.diagnostic.message}")
        return True

    def give_up(self, cause: str) -> None:
        message = f"compute-sanitizer can't run here: {cause}."
        if self._options.requires(FurtherCheck.SANITIZER):
            raise Failure(Status.UNAVAILABLE, message)
        self._context.findings.notes.append(message)

    def _record(self) -> list[str]:
        context, options = self._context, self._options
        names = sorted(_own_names(context.findings.fields["kernels"]))
        order = (
            find_tool("compute-sanitizer"),
            context.job,
            names,
            self._cut,
            context.seed_for("varied"),
        )
        child = context.caller.start_child("task", context.job)
        return list(
            map(str, task.run(child, _TARGET, order, options.timeout + options.build_timeout))
        )


def smaller_size(size: int, least: int) -> int:
    """One of `least` or more. Where halving does not get near it, the last tile stays as ragged."""
    while size % 2 == 0 and size // 2 >= least:
        size //= 2
    return size if size < 2 * least else least + (size - least) % _LEAST_SIZE


def read_log(log: str, solution: Source) -> list[Fault]:
    faults = []
    for record in re.split(r"\n=+ *\n", log):
        rows = [row.lstrip("= ") for row in record.splitlines() if row.startswith("=====")]
        rows = [row for row in rows if not row.startswith(("COMPUTE-SANITIZER", "Program hit"))]
        if not (places := [found for row in rows if (found := _PLACE.search(row))]):
            continue
        lines = [_line(place, solution) for place in places]
        kernel = base_name(places[0]["kernel"])
        if "Race reported" in rows[0]:
            kinds = [kind.lower() for kind in re.findall(r"(Read|Write) access", record)]
            ats = [f" at line {line}" if line else "" for line in lines]
            pair = " and ".join(f"a {kind}{at}" for kind, at in zip(kinds[:2], ats, strict=False))
            message, hint = f"{kernel} has a race in shared memory, between {pair}.", _HINTS["race"]
        else:
            details = [
                row for row in rows if row.startswith(("by thread", "Address", "Access", "and is"))
            ]
            told = re.sub(r" (at |to )?0x[0-9a-f]+", "", " ".join(details)).replace(
                " Address", ": it"
            )
            message, hint = f"{rows[0]} in {kernel} {told}".strip() + ".", _HINTS["memory"]
        line = next(filter(None, lines), None)
        faults.append(
            Fault(solution.at(line, shorten(message, 300), hint), not rows[0].startswith("Warning"))
        )
    return list(dict.fromkeys(faults))


def _line(place: re.Match[str], solution: Source) -> int | None:
    found = locate_kernel_line(
        solution, place["kernel"], place["file"] or "", int(place["line"] or 0)
    )
    return found.line if found and not found.file else None


def _is_clean(log: str) -> bool:
    return bool(re.search(r"SUMMARY: 0 (errors|hazards)", log)) and "== Error:" not in log


def _complaint(log: str) -> str:
    errors = re.findall(r"== Error: (.*)", log)
    return errors[-1].rstrip(".") if errors else "it gave no summary"


def _own_names(kernels: tuple[Kernel, ...]) -> set[str]:
    return {base_name(kernel.name) for kernel in kernels if kernel.own} - {""}
