"""A run's folder, and the names that its problems have there."""

import contextlib
import dataclasses
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warpsmith import problems
from warpsmith.agent.settings import Settings
from warpsmith.agent.transcript import FORMAT
from warpsmith.common import kernelbench_names as names
from warpsmith.common.source import Source
from warpsmith.common.storage import DAMAGE, locked, write_json
from warpsmith.judge import Options, UsageError
from warpsmith.judge.job import SourceLike, load_problem
from warpsmith.judge.verdict import Failure

# With one of these changed, the episodes that a folder holds would be of another experiment.
_RULES_OF_JUDGING = ("protocol", "precision", "tolerance", "tf32", "require_kernel")
_LATER_RULES = {"also": [], "thorough": False, "backward": False}  # As in a run that lacks them.
_FIXED = ("model", "backend", "tools", *_RULES_OF_JUDGING, *_LATER_RULES)


@dataclass(frozen=True)
class Problem:
    name: str
    source: Source
    level: int | None = None
    problem_id: int | None = None
    """Both are KernelBench's, from a path such as `level1/38_Name.py`."""

    def transcript(self, sample: int) -> Path:
        return Path("episodes", f"{self.name}_sample_{sample}.jsonl")

    def solution(self, sample: int) -> Path:
        if self.level is None or self.problem_id is None:
            return Path("solutions", names.named_solution(self.name, sample))
        return Path("solutions", names.numbered_solution(self.level, self.problem_id, sample))


def find_problems(programs: Sequence[SourceLike]) -> list[Problem]:
    """A folder stands for the problems under it. Raises `UsageError`."""
    loaded = dict.fromkeys(_load(program) for given in programs for program in _expand(given))
    uses = Counter(problem.name for problem in loaded)
    found: dict[Path, Problem] = {}
    for problem in loaded:
        if uses[problem.name] > 1 and problem.source.path:  # Such as a/problem.py and b/problem.py.
            name = _safe(f"{problem.source.path.parent.name}_{problem.name}")
            problem = dataclasses.replace(problem, name=name)
        if found.setdefault(problem.solution(0), problem).source.text != problem.source.text:
            raise UsageError(f"two problems would be saved as {problem.solution(0)}: rename one")
    if not found:
        raise UsageError("give at least one problem")
    return list(found.values())


@contextlib.contextmanager
def claim(
    folder: Path, settings: Settings, options: Options, wanted: Sequence[Problem]
) -> Iterator[None]:
    """Makes the folder or takes it over, for this process alone. Raises `UsageError`."""
    with locked(folder):
        episodes = [str(p.transcript(n)) for p in wanted for n in range(settings.samples)]
        _describe(folder, dataclasses.asdict(settings) | dataclasses.asdict(options), episodes)
        for name in ("episodes", "solutions"):
            (folder / name).mkdir(exist_ok=True)
        yield


def _describe(folder: Path, settings: dict[str, Any], episodes: Sequence[str]) -> None:
    path = folder / "run.json"
    settings.pop("extra_body")  # Some gateways take their credentials there.
    now = {"format": FORMAT, "kind": "solve", "settings": settings, "episodes": episodes}
    if (folder / "results.jsonl").exists():
        raise UsageError(f"{folder} holds a batch's results: change --out")
    if path.exists():
        try:
            before = json.loads(path.read_bytes())
            ours = (before["format"], before["kind"]) == (FORMAT, "solve")
            earlier = {name: (_LATER_RULES | before["settings"])[name] for name in _FIXED}
        except (OSError, *DAMAGE):
            ours = False
        if not ours:
            raise UsageError(f"{path} is not from this version's solve: change --out")
        for name, value in earlier.items():
            # A run that never got an answer, as with a mistyped model, has nothing to keep.
            if value != json.loads(json.dumps(settings[name])) and _has_turns(folder):
                flag = f"--{name.replace('_', '-')}"
                raise UsageError(
                    f"{folder} holds a run with {flag} {value}: keep to that, or change --out"
                )
    write_json(path, now)


def _has_turns(folder: Path) -> bool:
    return any(folder.glob("episodes/*.jsonl"))


def _expand(program: SourceLike) -> list[SourceLike]:
    if isinstance(program, Source) or not str(program) or not Path(program).is_dir():
        return [program]
    if program in problems.NAMES:
        return [program]
    files = list(_python_files(Path(program)))
    if not files:
        raise UsageError(f"there is no problem file under {program}")
    return [*sorted(files, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(9), str(path)))]


def _python_files(folder: Path) -> Iterator[Path]:
    """Not the hidden ones, nor those that a run wrote: its folder may lie among the problems."""
    for parent, folders, files in os.walk(folder):
        if {"run.json", "batch.json"} & set(files):
            folders[:] = [name for name in folders if name not in ("solutions", "sources")]
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in files:
            if name.endswith(".py") and not name.startswith(("_", ".")):
                yield Path(parent, name)


def _load(program: SourceLike) -> Problem:
    try:
        source = load_problem(program)
    except Failure as failure:
        raise UsageError(f"{program}: {failure.message}") from None
    path = source.path or Path("problem")
    name = _safe(str(program) if program in problems.NAMES else path.stem)
    level, number = names.level_of(path.parent.name), names.number_of(name)
    if level is not None and number is not None:
        return Problem(f"level{level}_{name}", source, level, number)
    return Problem(name, source)


def _safe(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)[:100].lstrip(".") or "problem"
