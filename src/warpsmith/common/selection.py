"""The problems in a folder, or in a checkout of KernelBench, and which of them are wanted."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from warpsmith.common import kernelbench_names as names
from warpsmith.common.report import UsageError

_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")


@dataclass(frozen=True)
class Selection:
    """What is left empty selects everything."""

    levels: Collection[int] = ()
    problems: Collection[str] = ()
    """Numbers, ranges such as `10-20`, and file names."""
    samples: int | None = None
    """Each problem must have samples 0 to N − 1, and later ones are left out."""
    variant: str | None = None
    """Where each level has folders of its own, such as `level1/original`, the one to take."""


EVERYTHING = Selection()


@dataclass(frozen=True)
class ProblemFile:
    name: str
    """Its path from the folder of problems."""
    path: Path
    level: int | None
    number: int | None


def list_problems(folder: Path, selection: Selection) -> list[ProblemFile]:
    """Those of the selection's variant, in KernelBench's order. Raises `UsageError`."""
    if (folder / "KernelBench").is_dir():  # A checkout of the repository.
        folder = folder / "KernelBench"
    home, files = folder.resolve(), list(files_in(folder, "problems"))
    variants = _variants(folder, selection.levels)
    if (chosen := selection.variant) is None:
        # A level's own files stand for it, whatever folders it has beside them.
        plain = {names.level_in((home / name).parent) for name in files if _is_numbered(name)}
        left = {
            variant: found
            for variant, all_found in variants.items()
            if (found := [n for n in all_found if names.level_in((home / n).parent) not in plain])
        }
        if len(left) > 1:
            raise UsageError(f"{folder} has several variants: give --variant {' or '.join(left)}")
        files += (name for found in left.values() for name in found)
    elif chosen in variants:
        files = variants[chosen]
    elif chosen != home.name:
        hint = f"use {' or '.join(variants)}" if variants else "leave out --variant"
        raise UsageError(f"{folder} has no variant {chosen!r}: {hint}")
    if not files:
        raise UsageError(f"{folder} holds no problem: give a folder of .py files, or of level1/…")
    problems = [
        ProblemFile(
            name,
            folder / name,
            names.level_in((home / name).parent),
            names.number_of(Path(name).name),
        )
        for name in files
    ]
    return sorted(problems, key=lambda p: (p.level or 0, p.number or 0, p.name))


def files_in(folder: Path, role: str, suffixes: tuple[str, ...] = (".py",)) -> Iterator[str]:
    """Those in the folder, and in its `levelN` folders."""
    try:
        for name in sorted(path.name for path in folder.iterdir()):
            if names.level_of(name) is not None and (folder / name).is_dir():
                yield from (f"{name}/{n}" for n in files_in(folder / name, role, suffixes))
            elif name.endswith(suffixes) and not name.startswith((".", "__")):
                yield name
    except OSError as error:
        raise UsageError(f"can't read the folder of {role} {folder}: {error.strerror}") from None


def _variants(folder: Path, levels: Collection[int]) -> dict[str, list[str]]:
    """The files of each folder of numbered problems in a level."""
    found: dict[str, list[str]] = {}
    is_level = names.level_of(folder.resolve().name) is not None
    for place in sorted(folder.glob("*/" if is_level else "level*/*/")):
        level = names.level_of(place.parent.resolve().name if is_level else place.parent.name)
        wanted = level is not None and (not levels or level in levels)
        if wanted and place.is_dir() and not place.name.startswith((".", "_")):
            files = [f"{place.relative_to(folder)}/{n}" for n in files_in(place, "problems")]
            if any(map(_is_numbered, files)):
                found.setdefault(place.name, []).extend(files)
    return dict(sorted(found.items()))


def _is_numbered(name: str) -> bool:
    return names.number_of(PurePosixPath(name).name) is not None


def select(problems: list[ProblemFile], selection: Selection) -> list[ProblemFile]:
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


def _matches(problem: ProblemFile, term: str) -> bool:
    path = PurePosixPath(problem.name)
    if problem.number is not None and (match := _RANGE.fullmatch(term)):
        return int(match[1]) <= problem.number <= int(match[2] or match[1])
    return term in (problem.name, path.name, path.stem)
