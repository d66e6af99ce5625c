"""Gives each episode a GPU, and runs its tools there."""

import contextlib
import dataclasses
import functools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import TypeVar

from warpsmith import executors
from warpsmith.agent.tools import CODE, Reply, Toolbox
from warpsmith.common.source import Source
from warpsmith.common.stored_source import StoredSource
from warpsmith.executors.executor import Work
from warpsmith.executors.schedule import MOST_LOSSES, Lost, Seat, Workers
from warpsmith.judge import Judge, Options, UsageError, Verdict

T = TypeVar("T")

_POLL_SECONDS = 0.5
_MOST_CALLS_ON_A_DEVICE = 64  # --parallel is the limit that is meant to bind.


@contextlib.contextmanager
def start(
    judge: Judge | None,
    ray: str | None,
    options: Options,
    stop: threading.Event,
    note: Callable[[str], None],
) -> Iterator["Placement"]:
    """On the caller's judge, or else on each device that the options allow. Raises `UsageError`."""
    if judge and ray:
        raise UsageError("give a judge or a Ray cluster, not both")
    judges: contextlib.AbstractContextManager[Judge | Workers]
    if judge:
        judges = contextlib.nullcontext(judge)
    elif ray is None and options.device not in (None, "cuda"):
        judges = Judge()
    else:
        judges = executors.start(ray, options.device, {}, _MOST_CALLS_ON_A_DEVICE, None, note)
    with judges as started:
        yield Placement(started, options, stop)


@dataclasses.dataclass(frozen=True, eq=False)
class EpisodeTools:
    """What one episode asks of a judge. Raises `Lost` if executor after executor dies under it."""

    placement: "Placement"
    problem: Source

    def call(self, tool: str, code: str | None) -> Reply:
        placement = self.placement
        return placement.run(self, functools.partial(_call_tool, tool, code, placement.options))

    def check_reference(self) -> Verdict:
        return self.placement.check_reference(self)

    def close(self) -> None:
        self.placement.release(self)


class Placement:
    """An episode takes the executor with the fewest others, and stays while that one lives.

    So its timings can be compared with each other, and its builds stay in one cache.
    """

    def __init__(self, judges: Judge | Workers, options: Options, stop: threading.Event) -> None:
        self.options = options
        self._judges = judges
        self._stop = stop
        self._mutex = threading.Lock()  # A cluster expects one caller at a time.
        self._seats: dict[EpisodeTools, Seat] = {}
        self._references: dict[object, Verdict] = {}
        self._checking: dict[object, threading.Lock] = defaultdict(threading.Lock)

    def devices(self) -> int:
        with self._mutex:
            return 1 if isinstance(self._judges, Judge) else len(self._judges.seats())

    def run(self, episode: EpisodeTools, work: Work[T], losses: int = 0) -> T:
        if isinstance(self._judges, Judge):
            return work(self._judges, self.options.device, episode.problem)
        problem = StoredSource.of(episode.problem)
        with self._mutex:
            answer = self._judges.call(self._seat(self._judges, episode), work, problem)
        try:
            return answer.result()
        except Lost as loss:
            if losses + 1 == MOST_LOSSES:
                raise Lost(f"a tool's call was lost {MOST_LOSSES} times: {loss}") from None
            return self.run(episode, work, losses + 1)

    def check_reference(self, episode: EpisodeTools) -> Verdict:
        """The problem judged against itself, once for each kind of GPU."""
        with self._mutex:
            seat = None if isinstance(self._judges, Judge) else self._seat(self._judges, episode)
            key = episode.problem, seat and seat.device.name
            checking = self._checking[key]
        with checking:
            if key not in self._references:
                work = functools.partial(_check_reference, self.options)
                self._references[key] = self.run(episode, work)
            return self._references[key]

    def release(self, episode: EpisodeTools) -> None:
        with self._mutex:
            self._seats.pop(episode, None)

    def _seat(self, workers: Workers, episode: EpisodeTools) -> Seat:
        while not (seats := workers.seats()):
            if self._stop.wait(_POLL_SECONDS):
                raise CancelledError("the run was stopped")
        if self._seats.get(episode) not in seats:
            self._seats[episode] = min(seats, key=Counter(self._seats.values()).__getitem__)
        return self._seats[episode]


# These run beside the judge, which may be on another node.


def _call_tool(
    tool: str, code: str | None, options: Options, judge: Judge, device: str | None, problem: Source
) -> Reply:
    toolbox = _toolbox(judge, dataclasses.replace(options, device=device))
    return toolbox.call(tool, {CODE: code}, problem)


@functools.lru_cache(maxsize=64)
def _toolbox(judge: Judge, options: Options) -> Toolbox:
    """It keeps what it has measured of the GPU."""
    return Toolbox(judge, options=options)


def _check_reference(
    options: Options, judge: Judge, device: str | None, problem: Source
) -> Verdict:
    options = dataclasses.replace(
        options, device=device, require_kernel=False, also=(), thorough=False, backward=False
    )
    return judge.check(problem, Source("ModelNew = Model"), options)
