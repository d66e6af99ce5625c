"""The builders and the judges of this machine."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import psutil

from warpsmith.batch.executor import Outcome, Station, builder_pool, cores, jobs_at_once
from warpsmith.batch.folder import Baselines
from warpsmith.batch.machine import find_cards
from warpsmith.batch.schedule import Built, Seat, Task
from warpsmith.judge.api import build_ahead

_BYTES_FOR_A_BUILD = 6 << 30  # One with PyTorch's own headers.


class Local:
    def __init__(
        self, stations: Mapping[Seat, Station], builders: int, stack: contextlib.ExitStack
    ) -> None:
        self._stations = stations
        self._builders = builders
        self._building = builder_pool(builders)
        self._judging = ThreadPoolExecutor(sum(seat.jobs for seat in stations))
        for pool in (self._building, self._judging):
            stack.callback(pool.shutdown, wait=False, cancel_futures=True)

    def seats(self) -> Sequence[Seat]:
        return list(self._stations)

    def builders(self) -> int:
        return self._builders

    def build(self, task: Task) -> Future[Built]:
        return self._building.submit(lambda: Built(build_ahead(task.job)))

    def judge(self, task: Task, seat: Seat) -> Future[Outcome]:
        return self._judging.submit(self._stations[seat].run, task.job, seat.card)


@contextlib.contextmanager
def local_workers(
    device: str | None, baselines: Mapping[str, Baselines], jobs: int | None, builders: int | None
) -> Iterator[Local]:
    """Raises `UsageError` if there is no such device."""
    with contextlib.ExitStack() as stack:

        def start() -> Station:
            return stack.enter_context(contextlib.closing(Station()))

        first = start()  # Its server imports torch while the cards are being found.
        cards = find_cards(device)
        stations: dict[Seat, Station] = {}
        for card in cards:
            seat = Seat(card, jobs or jobs_at_once(card, cores() / len(cards)))
            stations[seat] = start() if stations else first
            stations[seat].remember(baselines.get(card.identity, {}))
        room = psutil.virtual_memory().available // _BYTES_FOR_A_BUILD
        yield Local(stations, builders or max(1, min(cores() // 2, room)), stack)
