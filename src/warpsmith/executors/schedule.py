"""Keeps the builders and the judges busy, and gives each task exactly one verdict."""

import dataclasses
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, Protocol

from warpsmith.common.stored_source import StoredSource
from warpsmith.executors.devices import Device
from warpsmith.executors.executor import Outcome, T, Work
from warpsmith.judge import Job, Status, Verdict

MOST_LOSSES = 3

_BUILDS_AHEAD = 200  # More could leave the build cache before their turn.
_POLL_SECONDS = 0.5


class Lost(Exception):
    """The process or the node that had the work is gone."""


@dataclass(frozen=True, eq=False)
class Seat:
    """An executor, as the scheduler sees it."""

    device: Device
    jobs: int
    """How many it takes at once."""


@dataclass(frozen=True)
class Built:
    verdict: Verdict
    parcel: bytes = b""
    """The builds, for a judge that does not share the builder's cache."""


@dataclass(eq=False)
class Task:
    problem: StoredSource
    solution: StoredSource
    job: Job
    built: Built | None = None
    losses: int = 0


class Workers(Protocol):
    """This machine, or a cluster. A future may raise `Lost`."""

    def seats(self) -> Sequence[Seat]:
        """The judges that are ready now. They may come and go."""

    def builders(self) -> int: ...

    def build(self, task: Task) -> Future[Built]: ...

    def judge(self, task: Task, seat: Seat) -> Future[Outcome]: ...

    def call(self, seat: Seat, work: Work[T], problem: StoredSource) -> Future[T]:
        """For work that is no single job. Whatever it builds, it builds beside the judge."""


def schedule(
    tasks: Sequence[Task], workers: Workers
) -> Iterator[tuple[Task, Outcome, Seat | None]]:
    """Yields each task once, as it ends. It has no seat if no judge gave its verdict."""
    return _Schedule(tasks, workers).run()


class _Schedule:
    def __init__(self, tasks: Sequence[Task], workers: Workers) -> None:
        self._workers = workers
        self._problems = len({task.problem.name for task in tasks})
        self._unbuilt = deque(tasks)
        self._ready: list[Task] = []
        self._running: dict[Future[Any], tuple[Task, Seat | None]] = {}
        self._homes: dict[str, Seat] = {}

    def run(self) -> Iterator[tuple[Task, Outcome, Seat | None]]:
        while self._unbuilt or self._ready or self._running:
            self._start_builds()
            self._start_jobs()
            # With no judge there may be nothing to wait for, and a future that never ends naps.
            done, _ = wait([*self._running, Future()], _POLL_SECONDS, FIRST_COMPLETED)
            for future in done:
                task, seat = self._running.pop(future)
                if outcome := self._collect(future, task):
                    yield task, outcome, seat

    def _start_builds(self) -> None:
        free = self._workers.builders() - self._load()[None]
        for _ in range(min(free, len(self._unbuilt), _BUILDS_AHEAD - len(self._ready))):
            task = self._unbuilt.popleft()
            self._running[self._workers.build(task)] = task, None

    def _start_jobs(self) -> None:
        """A problem stays with one GPU, so that its reference is timed once, beside its samples.

        Only where that would leave GPUs with no problem at all does each GPU time it.
        """
        seats, load = self._workers.seats(), self._load()
        for task in list(self._ready):
            problem = task.problem.name
            home = self._homes.get(problem)
            allowed = [home] if home and home in seats and self._problems >= len(seats) else seats
            if free := [seat for seat in allowed if load[seat] < seat.jobs]:
                seat = self._homes[problem] = min(free, key=load.__getitem__)
                self._ready.remove(task)
                self._running[self._workers.judge(task, seat)] = task, seat
                load[seat] += 1

    def _load(self) -> Counter[Seat | None]:
        return Counter(seat for _, seat in self._running.values())

    def _collect(self, future: Future[Built | Outcome], task: Task) -> Outcome | None:
        """None if the task goes on."""
        try:
            result = future.result()
        except Lost as loss:
            task.losses += 1
            if task.losses == MOST_LOSSES:
                return _unavailable(f"The job was lost {MOST_LOSSES} times: {loss}")
            (self._ready if task.built else self._unbuilt).insert(0, task)
            return None
        except Exception as error:  # Whatever a file provokes, it does not stop the others.
            return _unavailable(f"The judge failed: {type(error).__name__}: {error}"[:400])
        if isinstance(result, Outcome):
            built, task.built = task.built, None  # A parcel is large.
            return _with_costs(result, built)
        if result.verdict.status.exit_code == 1:
            return Outcome(result.verdict, {})
        task.built = result  # If the builder lacks a compiler, the judge may still have one.
        self._ready.append(task)
        return None


def _unavailable(message: str) -> Outcome:
    return Outcome(Verdict(status=Status.UNAVAILABLE, message=message), {})


def _with_costs(outcome: Outcome, built: Built | None) -> Outcome:
    """The judge found the builds in the cache; say what they really cost."""
    costs = {build["key"]: build for build in built.verdict.builds} if built else {}
    builds = tuple(costs.get(build["key"], build) for build in outcome.verdict.builds)
    return Outcome(dataclasses.replace(outcome.verdict, builds=builds), outcome.baselines)
