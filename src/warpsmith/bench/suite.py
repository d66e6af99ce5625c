"""Chooses the workloads of a run."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from warpsmith.bench.compiled import Compiled
from warpsmith.bench.operators import OPERATORS
from warpsmith.bench.programs import Program
from warpsmith.bench.targets import AS_FAST_AS_COMPILED, AS_FAST_AS_EAGER
from warpsmith.bench.workload import Case, Workload

_SWEEP_BYTES = 1 << 30
_QUICK_SWEEP_BYTES = 1 << 18
_LOOP_BELOW_BYTES = 1 << 20


class SelectionError(ValueError):
    """The options name no workload."""


@dataclass(frozen=True)
class Selection:
    operators: Sequence[str] = ()
    """Empty for all."""
    only: Sequence[str] = ()
    """Keeps the workloads whose name has every word of one of these patterns."""
    quick: bool = False
    sweep: bool = False
    seed: int = 0
    backward: bool = False
    portable: bool = False
    programs: bool = False
    """Whole training steps in place of single operators."""
    backend: bool = False
    """Plain PyTorch under the torch.compile backend, in place of the operators."""


def select(selection: Selection) -> list[Workload]:
    """The workloads to run, with the targets that apply to this kind of run in `targets`."""
    for operator in selection.operators:
        if operator not in OPERATORS:
            raise SelectionError(f"{operator!r} is no operator: choose from {', '.join(OPERATORS)}")
    if selection.programs and selection.backend:
        raise SelectionError("--programs and --backend are two suites: run one at a time")
    entries = [OPERATORS[name] for name in OPERATORS if name in (selection.operators or OPERATORS)]
    if selection.programs or selection.backend:
        flag = "programs" if selection.programs else "backend"
        entries = [Program if selection.programs else Compiled]
        if selection.sweep or selection.operators:
            raise SelectionError(
                f"--{flag} takes no operator and no --sweep: choose among them by -k"
            )
    workloads = [
        workload
        for entry in entries
        for workload in _of_operator(entry, selection)
        if not selection.only or any(_matches(workload.case.name, p) for p in selection.only)
    ]
    if not workloads:
        patterns = " or ".join(map(repr, selection.only))
        quick = ", which differ with --quick and on a CPU" if selection.quick else ""
        raise SelectionError(
            f"no workload's name matches {patterns}: --list shows the names{quick}"
        )
    if selection.quick:
        return [replace(workload, targets=()) for workload in workloads]
    if selection.portable:
        return [replace(workload, targets=(AS_FAST_AS_EAGER,)) for workload in workloads]
    return workloads


def _of_operator(entry: type[Case], selection: Selection) -> list[Workload]:
    if selection.sweep:
        return _sweep(entry, selection)
    if selection.backend:  # Each function is timed one way only, at any size.
        workloads = Compiled.workloads(small=selection.quick)
        ways = [(w, w.backward_targets if selection.backward else w.targets) for w in workloads]
        return [replace(workload, targets=targets) for workload, targets in ways if targets]
    if selection.quick:
        return [Workload(case) for case in entry.quick()]
    if selection.backward:
        return [
            replace(w, targets=w.backward_targets) for w in entry.standard() if w.backward_targets
        ]
    return entry.standard()


def _sweep(entry: type[Case], selection: Selection) -> list[Workload]:
    # Each operator has its own stream of numbers, so that it draws the same cases when run alone.
    rng = random.Random(f"{selection.seed} {entry.operator}")
    max_bytes = _QUICK_SWEEP_BYTES if selection.quick else _SWEEP_BYTES
    cases = list(dict.fromkeys(entry.sweep(rng, max_bytes)))
    compiled = set(rng.sample(cases, len(cases) // entry.compile_one_in))
    return [
        Workload(
            case,
            (
                AS_FAST_AS_EAGER,
                *([AS_FAST_AS_COMPILED] if case in compiled else []),
                *(() if selection.backward else case.sweep_targets()),
            ),
            timer="loop" if case.input_bytes < _LOOP_BELOW_BYTES else "device",
            headline=case in compiled,
        )
        for case in cases
    ]


def _matches(name: str, pattern: str) -> bool:
    def plain(text: str) -> str:
        return text.lower().replace("×", "x")

    # A dtype must match whole, or "f16" would select bf16 too.
    *_, dtype = name.split()
    return all(
        word == dtype if word == "f16" else word in plain(name) for word in plain(pattern).split()
    )
