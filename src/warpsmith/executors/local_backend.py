"""The builders and the judges of this machine."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from warpsmith.common.stored_source import StoredSource
from warpsmith.executors.devices import find_devices
from warpsmith.executors.executor import Baselines, Executor, Outcome, T, Work, builder_pool, cores
from warpsmith.executors.schedule import Built, Seat, Task
from warpsmith.judge.api import build_ahead
from warpsmith.judge.process.memory import available_memory

_BYTES_FOR_A_BUILD = 6 << 30  # One with PyTorch's own headers.


class Local:
    def __init__(
        self, executors: Mapping[Seat, Executor], builders: int, stack: contextlib.ExitStack
    ) -> None:
        self._executors = executors
        self._builders = builders
        self._building = builder_pool(builders)
        self._judging = ThreadPoolExecutor(sum(seat.jobs for seat in executors))
        for pool in (self._building, self._judging):
            stack.callback(pool.shutdown, wait=False, cancel_futures=True)

    def seats(self) -> Sequence[Seat]:
        return list(self._executors)

    def builders(self) -> int:
        return self._builders

    def build(self, task: Task) -> Future[Built]:
        return self._building.submit(lambda: Built(build_ahead(task.job)))

    def judge(self, task: Task, seat: Seat) -> Future[Outcome]:
        return self._judging.submit(self._executors[seat].run, task.job, seat.device)

    def call(self, seat: Seat, work: Work[T], problem: StoredSource) -> Future[T]:
        assert problem.source
        return self._judging.submit(self._executors[seat].call, work, problem.source, seat.device)


@contextlib.contextmanager
def local_workers(
    device: str | None, baselines: Mapping[str, Baselines], jobs: int | None, builders: int | None
) -> Iterator[Local]:
    """Raises `UsageError` if there is no such device."""
    with contextlib.ExitStack() as stack:

        def start() -> Executor:
            return stack.enter_context(contextlib.closing(Executor()))

        first = start()  # Its server imports torch while the devices are being found.
        devices = find_devices(device)
        executors: dict[Seat, Executor] = {}
        for found in devices:
            seat = Seat(found, jobs or found.jobs_at_once(cores() / len(devices)))
            executors[seat] = start() if executors else first
            executors[seat].remember(baselines.get(found.identity, {}))
        room = available_memory() // _BYTES_FOR_A_BUILD
        yield Local(executors, builders or max(1, min(cores() // 2, room)), stack)
