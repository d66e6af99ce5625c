"""Runs many episodes side by side, so that the GPU has work while a model thinks."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from warpsmith.agent.chat.client import Chat, Endpoint, ServerError
from warpsmith.agent.episode import CannotJudgeError, Episode, Event
from warpsmith.agent.folder import Problem, claim, find_problems
from warpsmith.agent.settings import Settings
from warpsmith.agent.tools import Toolbox
from warpsmith.agent.transcript import FORMAT, End, Start, Transcript
from warpsmith.common.selection import EVERYTHING, Selection
from warpsmith.common.source import Source
from warpsmith.common.storage import FolderError
from warpsmith.judge import Judge, Options, Status, UsageError, Verdict
from warpsmith.judge.api import DEFAULTS
from warpsmith.judge.job import SourceLike

PARALLEL = 8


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
    parallel: int = PARALLEL,
    watch: Watcher = lambda label, event: None,
    judge: Judge | None = None,
    selection: Selection = EVERYTHING,
) -> list[Result]:
    """Plays the episodes that `folder` lacks, and gives the results of all. Raises `UsageError`."""
    if parallel < 1:
        raise UsageError(f"--parallel must be at least 1, not {parallel}")
    found = [
        dataclasses.replace(problem, source=options.applied_to(problem.source))
        for problem in find_problems(problems, selection)
    ]
    stop = threading.Event()
    with contextlib.ExitStack() as stack:
        stack.enter_context(claim(folder, settings, options, found))
        plans = [
            (problem, sample, _transcript(folder, problem, sample, endpoint))
            for sample in range(settings.samples)
            for problem in found
        ]
        judge = judge or stack.enter_context(Judge())
        chat = stack.enter_context(contextlib.closing(Chat(endpoint, settings, stop)))
        toolbox = Toolbox(judge, options=options)
        references = {problem.name: _once(judge, problem, options) for problem in found}

        def play(problem: Problem, sample: int, transcript: Transcript) -> Result:
            label = f"{problem.name} #{sample}" if settings.samples > 1 else problem.name
            episode = Episode(
                problem=problem,
                sample=sample,
                folder=folder,
                transcript=transcript,
                settings=settings,
                options=options,
                chat=chat,
                toolbox=toolbox,
                check_reference=references[problem.name],
                notify=functools.partial(watch, label),
                stop=stop,
            )
            result = Result(problem.name, sample, problem.transcript(sample))
            try:
                result = dataclasses.replace(result, end=episode.run())
            except CannotJudgeError as error:
                result = dataclasses.replace(result, error=str(error), fault=error.status)
            except (ServerError, FolderError, OSError) as error:
                result = dataclasses.replace(result, error=endpoint.redact(str(error)))
            watch(label, result)
            return result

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


def _once(judge: Judge, problem: Problem, options: Options) -> Callable[[], Verdict]:
    """The problem judged against itself, once, before any token is spent on it."""
    options = dataclasses.replace(
        options, require_kernel=False, also=(), thorough=False, backward=False
    )
    mutex = threading.Lock()
    check = functools.cache(judge.check)

    def verdict() -> Verdict:
        with mutex:
            return check(problem.source, Source("ModelNew = Model"), options)

    return verdict


def _transcript(folder: Path, problem: Problem, sample: int, endpoint: Endpoint) -> Transcript:
    transcript = Transcript(folder / problem.transcript(sample), endpoint.redact)
    for start in transcript.all(Start):
        same_helpers = start.helpers_digest in (None, problem.helpers_digest)
        if start.problem_source != endpoint.redact(problem.source.text) or not same_helpers:
            hint = "move that file away, or change --out"
            raise UsageError(f"{problem.name} has changed since {transcript.path} began: {hint}")
    return transcript
