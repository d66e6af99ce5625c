"""Judging and building on one machine. They are the same in this process and under Ray."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from warpsmith.common.cancellation import Cancellation
from warpsmith.common.source import Source
from warpsmith.executors.devices import Device
from warpsmith.judge import Job, Judge, Measurement, Verdict

Baselines = dict[str, Measurement]
"""The references' timings on one device."""

T = TypeVar("T")
Work = Callable[[Judge, str | None, Source], T]
"""Any use of a judge, given its device and a problem. On a cluster it is pickled."""


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    baselines: Baselines
    """The references' timings that no earlier outcome has carried."""


class Executor:
    """One device's judge."""

    def __init__(self) -> None:
        self._judge = Judge()
        self._calls = Cancellation()
        self._mutex = threading.Lock()
        self._reported: set[str] = set()

    def remember(self, baselines: Baselines) -> None:
        self._judge.baselines.update(baselines)
        self._reported.update(baselines)

    def run(self, job: Job, device: Device) -> Outcome:
        options = dataclasses.replace(job.options, device=device.torch_name)
        verdict = self._judge.run(dataclasses.replace(job, options=options))
        with self._mutex:
            known = dict(self._judge.baselines)
            fresh = {key: known[key] for key in known.keys() - self._reported}
            self._reported.update(fresh)
        return Outcome(verdict, fresh)

    def call(self, work: Work[T], problem: Source, device: Device) -> T:
        return self._calls.run(lambda: work(self._judge, device.torch_name, problem))

    def close(self) -> None:
        self._calls.cancel()
        self._judge.close()


def builder_pool(size: int) -> ThreadPoolExecutor:
    """Builds must not slow a timing. On Linux a thread has its own priority, and hands it down."""

    def give_way() -> None:
        with contextlib.suppress(OSError):
            os.nice(10)

    return ThreadPoolExecutor(size, initializer=give_way)


def cores() -> int:
    return len(os.sched_getaffinity(0))
