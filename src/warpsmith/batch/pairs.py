"""Finds which solution answers which problem."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from warpsmith.common import kernelbench_names as names
from warpsmith.common.selection import ProblemFile, Selection, files_in, list_problems, select
from warpsmith.common.source import CPP_SUFFIXES
from warpsmith.common.stored_source import Shared, StoredSource
from warpsmith.judge import Options


@dataclass(frozen=True)
class Pair:
    problem: StoredSource
    solution: StoredSource | None
    level: int | None
    problem_id: int | None
    sample_id: int


@dataclass(frozen=True)
class Pairing:
    pairs: tuple[Pair, ...]
    unpaired: tuple[str, ...]
    """The solutions that answer no problem."""

    def check_overrides(self, options: Options) -> None:
        """Raises `UsageError` if some problem lacks a constant that `--set` names."""
        for source in filter(None, {pair.problem.source for pair in self.pairs}):
            options.applied_to(source)


def find_pairs(problems: Path, solutions: Path, selection: Selection) -> Pairing:
    """Raises `UsageError` if a folder can't be read or nothing is selected."""
    # A C++ file answers a problem only where no Python file does, which may be what loads it.
    solution_names = [
        *files_in(solutions, "solutions"),
        *files_in(solutions, "solutions", CPP_SUFFIXES),
    ]
    known = _with_levels(list_problems(problems, selection), solution_names, selection)
    samples, unpaired = _assign(known, solution_names)

    shared: Shared = {}
    chosen = {p: StoredSource.read(p.path, p.name, shared) for p in select(known, selection)}
    helpers = {name for program in chosen.values() for name in _neighbours(program)}
    has_levels = any("/" in problem.name for problem in chosen)
    pairs = []
    for problem, program in chosen.items():
        found = samples[problem]
        beside_levels = has_levels and "/" not in problem.name and not found
        if (problem.name in helpers or beside_levels) and not _defines_problem(program):
            continue
        for sample in range(selection.samples) if selection.samples else sorted(found) or [0]:
            name = found.get(sample)
            solution = None if name is None else StoredSource.read(solutions / name, name, shared)
            pairs.append(Pair(program, solution, problem.level, problem.number, sample))
    used = {name for pair in pairs if pair.solution for name in _neighbours(pair.solution)}
    return Pairing(tuple(pairs), tuple(name for name in unpaired if name not in used))


def _with_levels(
    problems: list[ProblemFile], solution_names: list[str], selection: Selection
) -> list[ProblemFile]:
    """Numbered problems outside a `levelN` folder are of the one level that is spoken of."""
    numbered = (names.parse_numbered_solution(_as_python(name).name) for name in solution_names)
    levels = {level for level, _, _ in filter(None, numbered)}
    if selection.levels:
        levels &= set(selection.levels)
    implied = levels.pop() if len(levels) == 1 else None
    return [
        replace(p, level=implied) if p.level is None and p.number is not None else p
        for p in problems
    ]


def _assign(
    problems: list[ProblemFile], solution_names: list[str]
) -> tuple[dict[ProblemFile, dict[int, str]], list[str]]:
    """Each problem's solutions by sample, and the Python files that are left over."""
    by_number = {(p.level, p.number): p for p in reversed(problems)}
    by_name = {f"level{p.level}/{p.path.name}": p for p in problems} | {p.name: p for p in problems}
    uses = Counter(problem.path.name for problem in problems)
    by_name = {p.path.name: p for p in problems if uses[p.path.name] == 1} | by_name
    samples: dict[ProblemFile, dict[int, str]] = defaultdict(dict)
    unpaired = []
    for name in solution_names:
        path = _as_python(name)
        owner, sample = by_name.get(str(path)), 0
        if owner is None and (numbered := names.parse_numbered_solution(path.name)):
            owner, sample = by_number.get(numbered[:2]), numbered[2]
        elif owner is None and (named := names.parse_named_solution(str(path))):
            owner, sample = by_name.get(f"{named[0]}.py"), named[1]
        if owner is None or samples[owner].setdefault(sample, name) != name:
            unpaired += [name] * name.endswith(".py")
    return samples, unpaired


def _as_python(name: str) -> PurePosixPath:
    return PurePosixPath(name).with_suffix(".py")


def _neighbours(program: StoredSource) -> Iterator[str]:
    return (str(PurePosixPath(program.name).parent / name) for name in program.neighbours)


def _defines_problem(program: StoredSource) -> bool:
    return program.source is not None and "get_inputs" in program.source.text
