"""Runs many episodes side by side, so that the GPU has work while a model thinks."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from warpsmith.agent import placement
from warpsmith.agent.chat import Endpoint
from warpsmith.agent.chat.client import Chat
from warpsmith.agent.chat.errors import ServerError
from warpsmith.agent.episode import CannotJudgeError, Episode, Event, Retrying
from warpsmith.agent.folder import Problem, claim, find_problems
from warpsmith.agent.settings import Settings
from warpsmith.agent.transcript import End, Start, Transcript
from warpsmith.common.report import FORMAT
from warpsmith.common.selection import EVERYTHING, Selection
from warpsmith.common.storage import FolderError
from warpsmith.executors.schedule import Lost
from warpsmith.judge import Judge, Options, Status, UsageError
from warpsmith.judge.api import DEFAULTS
from warpsmith.judge.job import SourceLike

EPISODES_PER_DEVICE = 8


@dataclass(frozen=True)
class Result:
    """One episode. It has an `end`, or else an `error` and can be resumed."""

    problem: str
    sample: int
    transcript: Path
    end: End | None = None
    error: str | None = None
    fault: Status = Status.UNAVAILABLE
    """The status, if there is no `end`."""
    model: str = ""
    folder: Path = Path()
    """The run's. `transcript` and the solution's path are relative to it."""
    label: str = ""
    """Tells it from the other episodes of the command."""

    @property
    def status(self) -> Status:
        """An episode that brought no solution to be judged counts as one that does not build."""
        if self.end is None:
            return self.fault
        return Status(self.end.status or Status.COMPILE_ERROR)

    @property
    def message(self) -> str:
        return self.end.message if self.end else f"Unfinished: {self.error}."

    def to_json(self) -> dict[str, Any]:
        end = dataclasses.asdict(self.end) if self.end else {}
        return end | {
            "model": self.model,
            "folder": str(self.folder),
            "problem": self.problem,
            "sample": self.sample,
            "transcript": str(self.transcript),
            "finished": self.end is not None,
            "status": self.status.value,
            "message": self.message,
            "speedup": self.end and self.end.speedup,
        }


Watcher = Callable[[str, Event | Result], None]
"""Gets an episode's label with each event, from that episode's thread."""


def solve(
    problems: Sequence[SourceLike],
    folder: Path,
    endpoint: Endpoint,
    settings: Settings,
    options: Options = DEFAULTS,
    parallel: int | None = None,
    watch: Watcher = lambda label, event: None,
    judge: Judge | None = None,
    *,
    selection: Selection = EVERYTHING,
    ray: str | None = None,
) -> list[Result]:
    """Plays the episodes that `folder` lacks, and gives the results of all. Raises `UsageError`.

    They spread over every GPU here, or at the address `ray`, unless a `judge` is given for them.
    """
    return sweep(
        problems,
        {folder: settings},
        endpoint,
        options,
        parallel,
        watch,
        judge,
        selection=selection,
        ray=ray,
    )


def sweep(
    problems: Sequence[SourceLike],
    runs: Mapping[Path, Settings],
    endpoint: Endpoint,
    options: Options = DEFAULTS,
    parallel: int | None = None,
    watch: Watcher = lambda label, event: None,
    judge: Judge | None = None,
    *,
    selection: Selection = EVERYTHING,
    ray: str | None = None,
) -> list[Result]:
    """`solve` for several runs at once, by their folders. They advance problem by problem."""
    if parallel is not None and parallel < 1:
        raise UsageError(f"--parallel must be at least 1, not {parallel}")
    found = [
        dataclasses.replace(problem, source=options.applied_to(problem.source))
        for problem in find_problems(problems, selection)
    ]
    if not runs:
        raise UsageError("name the model")
    stop = threading.Event()
    with contextlib.ExitStack() as stack:
        chats = {}
        for folder, settings in runs.items():
            stack.enter_context(claim(folder, settings, options, found))
            chats[folder] = stack.enter_context(contextlib.closing(Chat(endpoint, settings, stop)))
        plans = [
            (folder, problem, sample, _transcript(folder, problem, sample, endpoint))
            for sample in range(max(settings.samples for settings in runs.values()))
            for problem in found
            for folder, settings in runs.items()
            if sample < settings.samples
        ]
        judges = stack.enter_context(
            placement.start(judge, ray, options, stop, lambda t: watch("Ray", Retrying(t)))
        )

        def play(folder: Path, problem: Problem, sample: int, transcript: Transcript) -> Result:
            settings = runs[folder]
            label = problem.name + f" #{sample}" * (settings.samples > 1)
            label += f" by {settings.model}" * (len(runs) > 1)
            path = problem.transcript(sample)
            result = Result(
                problem.name, sample, path, model=settings.model, folder=folder, label=label
            )
            try:
                with contextlib.closing(placement.EpisodeTools(judges, problem.source)) as tools:
                    episode = Episode(
                        problem=problem,
                        sample=sample,
                        folder=folder,
                        transcript=transcript,
                        settings=settings,
                        options=options,
                        chat=chats[folder],
                        tools=tools,
                        notify=functools.partial(watch, label),
                        stop=stop,
                    )
                    result = dataclasses.replace(result, end=episode.run())
            except CannotJudgeError as error:
                result = dataclasses.replace(result, error=str(error), fault=error.status)
            except (ServerError, FolderError, OSError, Lost) as error:
                result = dataclasses.replace(result, error=endpoint.redact(str(error)))
            watch(label, result)
            return result

        parallel = parallel or EPISODES_PER_DEVICE * max(1, judges.devices())
        # Its threads are daemons, so Ctrl-C does not wait for a model to finish its thought.
        pool = stack.enter_context(ThreadPool(min(parallel, len(plans))))
        stack.callback(stop.set)
        return pool.starmap(play, plans, chunksize=1)


def summary(results: Sequence[Result], options: Options) -> dict[str, Any]:
    """The run as one verdict: the worst of its episodes', with each of them."""
    worst = max((result.status for result in results), key=lambda status: status.exit_code)
    solved = sum(result.status is Status.PASS for result in results)
    message = f"{solved} of {len(results)} episodes ended with a solution that passes."
    if unfinished := sum(result.end is None for result in results):
        message += f" Unfinished: {unfinished}. The same command resumes them."
    return {
        "format": FORMAT,
        "status": worst.value,
        "protocol": options.protocol.value,
        "message": message,
        "diagnostics": [],
        "episodes": [result.to_json() for result in results],
    }


def _transcript(folder: Path, problem: Problem, sample: int, endpoint: Endpoint) -> Transcript:
    transcript = Transcript(folder / problem.transcript(sample), endpoint.redact)
    for start in transcript.all(Start):
        same_helpers = start.helpers_digest in (None, problem.helpers_digest)
        if start.problem_source != endpoint.redact(problem.source.text) or not same_helpers:
            hint = "move that file away, or change --out"
            raise UsageError(f"{problem.name} has changed since {transcript.path} began: {hint}")
    return transcript
