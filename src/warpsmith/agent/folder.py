"""A run's folder, and the names that its problems have there."""

import contextlib
import dataclasses
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warpsmith import problems
from warpsmith.agent.settings import Settings
from warpsmith.common import kernelbench_names as names
from warpsmith.common.selection import EVERYTHING, Selection, list_problems, select
from warpsmith.common.source import Source
from warpsmith.common.storage import DAMAGE, has_turns, locked, write_json
from warpsmith.common.stored_source import StoredSource, find_neighbours
from warpsmith.judge import Options, UsageError
from warpsmith.judge.job import SourceLike, load_problem
from warpsmith.judge.verdict import Failure

FORMAT = 1
PLAN = "run.json"

# With one of these changed, the episodes that a folder holds would be of another experiment.
_RULES_OF_JUDGING = ("protocol", "precision", "tolerance", "tf32", "require_kernel")
_FIXED = (
    "model",
    "backend",
    "tools",
    "instructions",
    *_RULES_OF_JUDGING,
    "also",
    "overrides",
    "thorough",
    "backward",
)
_OTHER = {"instructions": "another --prompt-file", "overrides": "other values for --set"}


@dataclass(frozen=True)
class Problem:
    name: str
    source: Source
    level: int | None = None
    problem_id: int | None = None
    """Both are KernelBench's, from a path such as `level1/38_Name.py`."""

    @property
    def helpers_digest(self) -> str | None:
        """Of the files that it imports or names, if there are any."""
        neighbours = find_neighbours(self.source)
        return StoredSource("", neighbours=neighbours).digest if neighbours else None

    def transcript(self, sample: int) -> Path:
        return Path("episodes", f"{self.name}_sample_{sample}.jsonl")

    def solution(self, sample: int) -> Path:
        if self.level is None or self.problem_id is None:
            return Path("solutions", names.named_solution(self.name, sample))
        return Path("solutions", names.numbered_solution(self.level, self.problem_id, sample))


def find_problems(
    programs: Sequence[SourceLike], selection: Selection = EVERYTHING
) -> list[Problem]:
    """A folder stands for its problems, as far as they are selected. Raises `UsageError`."""
    folders = [p for p in programs if not isinstance(p, Source) and Path(p).is_dir()]
    if (selection.levels or selection.problems or selection.variant) and not folders:
        raise UsageError("--level, --problems and --variant select from a folder: give one")
    loaded = dict.fromkeys(_load(each) for given in programs for each in _expand(given, selection))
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


def run_folders(out: Path, models: Sequence[str]) -> dict[str, Path]:
    """One model's run is `out` itself. Several get a folder each in it. Raises `UsageError`."""
    folders = {model: out / _safe(model) for model in models}
    if len(folders) == 1:
        [(model, inner)] = folders.items()
        joins_a_sweep = any(out.glob(f"*/{PLAN}")) and not has_turns(out)
        return {model: inner if joins_a_sweep else out}
    if has_turns(out) or (out / "results.jsonl").exists():
        raise UsageError(f"{out} holds a single run: give several models another --out")
    for folder, uses in Counter(folders.values()).items():
        if uses > 1:
            raise UsageError(f"two models would share {folder}: run one with another --out")
    return folders


@contextlib.contextmanager
def claim(
    folder: Path, settings: Settings, options: Options, wanted: Sequence[Problem]
) -> Iterator[None]:
    """Makes the folder or takes it over, for this process alone. Raises `UsageError`."""
    with locked(folder):
        episodes = [str(p.transcript(n)) for p in wanted for n in range(settings.samples)]
        _describe(folder, _as_stored(settings, options), episodes)
        for name in ("episodes", "solutions"):
            (folder / name).mkdir(exist_ok=True)
        yield


def _as_stored(settings: Settings, options: Options) -> dict[str, Any]:
    fields = dataclasses.asdict(settings) | dataclasses.asdict(options)
    del fields["extra_body"]  # Some gateways take their credentials there.
    return dict(json.loads(json.dumps(fields)))


def _describe(folder: Path, settings: dict[str, Any], episodes: Sequence[str]) -> None:
    path = folder / PLAN
    now = {"format": FORMAT, "kind": "solve", "settings": settings, "episodes": episodes}
    if (folder / "results.jsonl").exists():
        raise UsageError(f"{folder} holds a batch's results: change --out")
    if path.exists():
        try:
            before = json.loads(path.read_bytes())
            ours = (before["format"], before["kind"]) == (FORMAT, "solve")
            stored = _as_stored(Settings(model=before["settings"]["model"]), Options())
            stored |= before["settings"]  # A setting that is newer than the run had its default.
        except (OSError, *DAMAGE):
            ours = False
        if not ours:
            raise UsageError(f"{path} is not from this version's solve: change --out")
        for name in _FIXED:
            # A run that never got an answer, as with a mistyped model, has nothing to keep.
            if stored[name] != settings[name] and has_turns(folder):
                was = _OTHER.get(name) or f"--{name.replace('_', '-')} {stored[name]}"
                raise UsageError(f"{folder} holds a run with {was}: keep to that, or change --out")
    write_json(path, now)


def _expand(program: SourceLike, selection: Selection) -> list[SourceLike]:
    """Files that are no problems, such as their helpers, are left out."""
    if (
        isinstance(program, Source)
        or program in ("", *problems.NAMES)
        or not Path(program).is_dir()
    ):
        return [program]
    files = select(list_problems(Path(program), selection), selection)
    found = [
        problem.source
        for file in files
        if "get_inputs" in (problem := _load(file.path)).source.text
    ]
    if not found:
        raise UsageError(f"there is no problem file in {program}")
    return [*found]


def _load(program: SourceLike) -> Problem:
    try:
        source = load_problem(program)
    except Failure as failure:
        raise UsageError(f"{program}: {failure.message}") from None
    path = source.path or Path("problem")
    name = _safe(str(program) if program in problems.NAMES else path.stem)
    level, number = names.level_in(path.parent), names.number_of(name)
    if level is not None and number is not None:
        return Problem(f"level{level}_{name}", source, level, number)
    return Problem(name, source)


def _safe(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)[:100].lstrip(".") or "problem"
