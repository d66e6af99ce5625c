"""The names of problems' and solutions' files: `solve` writes those that `batch` reads."""

import re
from pathlib import PurePath


def level_of(folder_name: str) -> int | None:
    """1 for `level1`."""
    return int(match[1]) if (match := re.fullmatch(r"level_?([0-9]+)", folder_name)) else None


def level_in(folder: PurePath) -> int | None:
    """1 for `level1`, and for a variant such as `level1/original`."""
    levels = (level_of(name) for name in (folder.name, folder.parent.name))
    return next((level for level in levels if level is not None), None)


def number_of(file_name: str) -> int | None:
    """38 for `38_L1Norm.py`."""
    return int(match[1]) if (match := re.match(r"([0-9]+)_", file_name)) else None


def numbered_solution(level: int, number: int, sample: int) -> str:
    return f"level_{level}_problem_{number}_sample_{sample}_kernel.py"


def parse_numbered_solution(file_name: str) -> tuple[int, int, int] | None:
    """The level, the problem's number and the sample."""
    pattern = r"level_([0-9]+)_problem_([0-9]+)(?:_sample_([0-9]+))?_kernel\.py"
    match = re.fullmatch(pattern, file_name)
    return (int(match[1]), int(match[2]), int(match[3] or 0)) if match else None


def named_solution(problem: str, sample: int) -> str:
    """For a problem that has no level and number."""
    return f"{problem}_sample_{sample}.py" if sample else f"{problem}.py"


def parse_named_solution(file_name: str) -> tuple[str, int] | None:
    """The problem's name and the sample, where the file's name gives one."""
    match = re.fullmatch(r"(.+)_sample_([0-9]+)\.py", file_name)
    return (match[1], int(match[2])) if match else None
