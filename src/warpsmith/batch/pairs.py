"""Finds which solution answers which problem."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from warpsmith.common import kernelbench_names as names
from warpsmith.common.stored_source import StoredSource
from warpsmith.judge import UsageError

_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")


@dataclass(frozen=True)
class Selection:
    """What is left empty selects everything."""

    levels: Collection[int] = ()
    problems: Collection[str] = ()
    """Numbers, ranges such as `10-20`, and file names."""
    samples: int | None = None
    """Each problem must have samples 0 to N − 1, and later ones are left out."""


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


@dataclass(frozen=True)
class _Problem:
    name: str
    level: int | None
    number: int | None


def find_pairs(problems: Path, solutions: Path, selection: Selection) -> Pairing:
    """Raises `UsageError` if a folder can't be read or nothing is selected."""
    if (problems / "KernelBench").is_dir():  # A checkout of the repository.
        problems = problems / "KernelBench"
    solution_names = list(_python_files(solutions, "solutions"))
    known = _find_problems(problems, solution_names, selection)
    samples, unpaired = _assign(known, solution_names)

    chosen = {p: StoredSource.read(problems / p.name, p.name) for p in _select(known, selection)}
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
            solution = None if name is None else StoredSource.read(solutions / name, name)
            pairs.append(Pair(program, solution, problem.level, problem.number, sample))
    used = {name for pair in pairs if pair.solution for name in _neighbours(pair.solution)}
    return Pairing(tuple(pairs), tuple(name for name in unpaired if name not in used))


def _python_files(folder: Path, role: str) -> Iterator[str]:
    """Those in the folder, and in its `levelN` folders."""
    try:
        for name in sorted(path.name for path in folder.iterdir()):
            if names.level_of(name) is not None and (folder / name).is_dir():
                yield from (f"{name}/{inner}" for inner in _python_files(folder / name, role))
            elif name.endswith(".py") and not name.startswith((".", "__")):
                yield name
    except OSError as error:
        raise UsageError(f"can't read the folder of {role} {folder}: {error.strerror}") from None


def _find_problems(folder: Path, solution_names: list[str], selection: Selection) -> list[_Problem]:
    # Numbered problems outside a `levelN` folder are of the one level that is spoken of.
    numbered = (names.parse_numbered_solution(Path(name).name) for name in solution_names)
    levels = {level for level, _, _ in filter(None, numbered)}
    if selection.levels:
        levels &= set(selection.levels)
    implied = levels.pop() if len(levels) == 1 else None
    problems = []
    for name in _python_files(folder, "problems"):
        path = PurePosixPath(name)
        home = path.parent.name or folder.resolve().name
        level, number = names.level_of(home), names.number_of(path.name)
        if level is None and number is not None:
            level = implied
        problems.append(_Problem(name, level, number))
    if not problems:
        raise UsageError(f"{folder} holds no problem: give a folder of .py files, or of level1/…")
    return sorted(problems, key=lambda p: (p.level or 0, p.number or 0, p.name))


def _assign(
    problems: list[_Problem], solution_names: list[str]
) -> tuple[dict[_Problem, dict[int, str]], list[str]]:
    """Each problem's solutions by sample, and the solutions that are left over."""
    by_number = {(p.level, p.number): p for p in reversed(problems)}
    by_name = {p.name: p for p in problems}
    file_names = [PurePosixPath(p.name).name for p in problems]
    for problem, file_name in zip(problems, file_names, strict=True):
        if file_names.count(file_name) == 1:
            by_name.setdefault(file_name, problem)
    samples: dict[_Problem, dict[int, str]] = defaultdict(dict)
    unpaired = []
    for name in solution_names:
        owner, sample = by_name.get(name), 0
        if owner is None and (numbered := names.parse_numbered_solution(PurePosixPath(name).name)):
            owner, sample = by_number.get(numbered[:2]), numbered[2]
        elif owner is None and (named := names.parse_named_solution(name)):
            owner, sample = by_name.get(f"{named[0]}.py"), named[1]
        if owner is None or samples[owner].setdefault(sample, name) != name:
            unpaired.append(name)
    return samples, unpaired


def _select(problems: list[_Problem], selection: Selection) -> list[_Problem]:
    if selection.samples is not None and selection.samples < 1:
        raise UsageError(f"the number of samples must be 1 or more, not {selection.samples}")
    levels = sorted({problem.level for problem in problems if problem.level is not None})
    for level in selection.levels:
        if level not in levels:
            hint = f"use {' or '.join(map(str, levels))}" if levels else "leave out --level"
            raise UsageError(f"no problem is of level {level}: {hint}")
    problems = [p for p in problems if not selection.levels or p.level in selection.levels]
    for term in selection.problems:
        if not any(_matches(problem, term) for problem in problems):
            hint = "give numbers, ranges or file names, such as 1,5-9,softmax"
            raise UsageError(f"no problem matches {term!r}: {hint}")
    terms = selection.problems
    return [p for p in problems if not terms or any(_matches(p, term) for term in terms)]


def _matches(problem: _Problem, term: str) -> bool:
    path = PurePosixPath(problem.name)
    if problem.number is not None and (match := _RANGE.fullmatch(term)):
        return int(match[1]) <= problem.number <= int(match[2] or match[1])
    return term in (problem.name, path.name, path.stem)


def _neighbours(program: StoredSource) -> Iterator[str]:
    return (str(PurePosixPath(program.name).parent / name) for name in program.neighbours)


def _defines_problem(program: StoredSource) -> bool:
    return program.source is not None and "get_inputs" in program.source.text
