"""The builders and the judges of a Ray cluster. Files and builds travel with their jobs."""

import contextlib
import dataclasses
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from warpsmith.common.diagnostics import shorten
from warpsmith.common.stored_source import StoredSource
from warpsmith.compiler.toolchain import cache
from warpsmith.executors.devices import Device, find_devices
from warpsmith.executors.executor import Baselines, Executor, Outcome, T, Work, builder_pool
from warpsmith.executors.ray_session import session
from warpsmith.executors.schedule import Built, Lost, Seat, Task
from warpsmith.judge import JUDGE_VERSION, Job, UsageError
from warpsmith.judge.api import build_ahead

_LOOK_SECONDS = 1.0
_STRAGGLER_SECONDS = 30.0
_NO_JUDGE_SECONDS = 600.0  # Time for an autoscaler to replace a node.
_MOST_FAILED_STARTS = 3


@contextlib.contextmanager
def cluster_workers(
    address: str,
    device: str | None,
    baselines: Mapping[str, Baselines],
    jobs: int | None,
    builders: int | None,
    note: Callable[[str], None],
) -> Iterator["Cluster"]:
    """Raises `UsageError` if the cluster can't be reached, or has no judge to offer."""
    if device and ":" in device:
        raise UsageError(f"Ray chooses the GPUs, so {device} means nothing there: use cuda")
    with session(address, device):
        has_gpus = bool(ray.cluster_resources().get("GPU"))
        if device == "cuda" and not has_gpus:
            raise UsageError(f"the cluster at {address} has no GPU: use --device cpu")
        device = device or ("cuda" if has_gpus else "cpu")
        with contextlib.closing(Cluster(device, baselines, jobs, builders, note)) as cluster:
            cluster.wait_for_judges()
            yield cluster


@dataclass(eq=False)
class _Judge:
    """An actor. It takes jobs once it has answered a greeting."""

    node: str
    actor: Any
    greeting: Future[Device] | None
    cores: float
    seat: Seat | None = None


class Cluster:
    """Keeps one judge on each GPU, or with `cpu` on each node, as nodes come and go."""

    def __init__(
        self,
        device: str,
        baselines: Mapping[str, Baselines],
        jobs: int | None,
        builders: int | None,
        note: Callable[[str], None],
    ) -> None:
        self._device = device
        self._baselines = baselines
        self._jobs = jobs
        self._builders = builders
        self._note = note
        self._judges: list[_Judge] = []
        self._suspects: list[str] = []  # Nodes that have lost a job. Ray's threads add to it.
        self._failed_starts: Counter[str] = Counter()
        self._last_failure = "no node has a CPU or a GPU"
        self._cores = 0
        self._arch: str | None = None
        self._next_look = 0.0
        self._last_staffed = time.monotonic()

    def wait_for_judges(self) -> None:
        """For the first, and a little longer for the rest."""
        self._note("waiting for the cluster's judges")
        while not self.seats():
            if not self._judges:
                raise UsageError(f"the cluster can't judge: {self._last_failure}")
            time.sleep(0.1)
        deadline = time.monotonic() + _STRAGGLER_SECONDS
        while len(self.seats()) < len(self._judges) and time.monotonic() < deadline:
            time.sleep(0.1)

    def seats(self) -> Sequence[Seat]:
        """After a loss, the node's judges must answer again. So a job that runs again does not go
        to each dead judge in turn, before Ray has given the node up."""
        while self._suspects:
            node = self._suspects.pop()
            for judge in self._judges:
                if judge.node == node and judge.seat and not judge.greeting:
                    self._note(f"lost a judge on {judge.seat.device.host}: its jobs run again")
                    judge.greeting = _future(judge.actor.greet.remote())
        self._hear_greetings()
        now = time.monotonic()
        if now >= self._next_look:
            self._staff_nodes()
            self._next_look = now + _LOOK_SECONDS
        if self._judges:
            self._last_staffed = now
        elif now - self._last_staffed > _NO_JUDGE_SECONDS:
            hint = "The same command goes on from here"
            raise UsageError(f"the cluster has no judge left: {self._last_failure}. {hint}")
        return [judge.seat for judge in self._judges if judge.seat and not judge.greeting]

    def builders(self) -> int:
        return self._builders or max(1, self._cores // 2)

    def build(self, task: Task) -> Future[Built]:
        build = _build.options(num_cpus=min(1, self._cores))
        return _future(build.remote(task, self._arch))

    def judge(self, task: Task, seat: Seat) -> Future[Outcome]:
        return self._ask(seat, "run", task)

    def call(self, seat: Seat, work: Work[T], problem: StoredSource) -> Future[T]:
        return self._ask(seat, "call", work, problem)

    def _ask(self, seat: Seat, method: str, *arguments: object) -> Future[Any]:
        judge = next(judge for judge in self._judges if judge.seat is seat)
        answer = getattr(judge.actor, method).remote(*arguments)
        return _future(answer, lambda: self._suspects.append(judge.node))

    def close(self) -> None:
        for judge in self._judges:
            ray.kill(judge.actor)

    def _hear_greetings(self) -> None:
        for judge in list(self._judges):
            if judge.greeting is None or not judge.greeting.done():
                continue
            if error := judge.greeting.exception():
                self._dismiss(judge, _last_line(error))
                continue
            found, judge.greeting = judge.greeting.result(), None
            if found.judge_version != JUDGE_VERSION:
                self._dismiss(judge, f"{found.host} has another version of Warpsmith")
                continue
            judge.seat = judge.seat or Seat(found, self._jobs or found.jobs_at_once(judge.cores))
            self._arch = self._arch or found.arch

    def _dismiss(self, judge: _Judge, cause: str) -> None:
        ray.kill(judge.actor)
        self._judges.remove(judge)
        self._last_failure = cause
        self._next_look = 0.0
        if not judge.seat:
            self._failed_starts[judge.node] += 1
            self._note(f"a judge did not start: {cause}")

    def _staff_nodes(self) -> None:
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        self._cores = int(sum(resources.get("CPU", 0) for resources in nodes.values()))
        staff = Counter(judge.node for judge in self._judges)
        on_gpus = self._device == "cuda"
        for node, resources in nodes.items():
            if self._failed_starts[node] >= _MOST_FAILED_STARTS:
                continue
            cores = resources.get("CPU", 0)
            wanted = int(resources.get("GPU", 0)) if on_gpus else int(cores > 0)
            for _ in range(wanted - staff[node]):
                actor = _Actor.options(  # type: ignore[attr-defined]
                    num_gpus=int(on_gpus),
                    scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
                ).remote(self._device, self._baselines)
                greeting = _future(actor.greet.remote())
                self._judges.append(_Judge(node, actor, greeting, cores / wanted))


def build_and_pack(task: Task, arch: str | None) -> Built:
    with _on_this_node(task) as job, builder_pool(1) as pool:
        verdict = pool.submit(build_ahead, job, arch).result()
    return Built(verdict, cache.pack(build["key"] for build in verdict.builds))


# Ray retries nothing: the scheduler does, so that a job has one owner and one verdict.
_build = ray.remote(max_retries=0)(build_and_pack)


@ray.remote(num_cpus=0, max_concurrency=64)  # type: ignore[call-overload]
class _Actor:
    def __init__(self, device: str, baselines: Mapping[str, Baselines]) -> None:
        self._executor = Executor()
        self._device = device
        self._baselines = baselines
        self._found: Device | None = None

    def greet(self) -> Device:
        """The device is found here, since Ray buries an error that a constructor raises."""
        if self._found is None:
            self._found = find_devices(self._device)[0]
            self._executor.remember(self._baselines.get(self._found.identity, {}))
        return self._found

    def run(self, task: Task) -> Outcome:
        assert task.built
        cache.unpack(task.built.parcel)
        with _on_this_node(task) as job:
            return self._executor.run(job, self.greet())

    def call(self, work: Work[T], problem: StoredSource) -> T:
        with tempfile.TemporaryDirectory(prefix="warpsmith-files-") as folder:
            return self._executor.call(work, problem.copied_to(Path(folder)), self.greet())


@contextlib.contextmanager
def _on_this_node(task: Task) -> Iterator[Job]:
    with tempfile.TemporaryDirectory(prefix="warpsmith-files-") as folder:
        problem = task.problem.copied_to(Path(folder, "problem"))
        solution = task.solution.copied_to(Path(folder, "solution"))
        yield dataclasses.replace(task.job, problem=problem, solution=solution)


def _future(reference: Any, on_loss: Callable[[], None] = lambda: None) -> Future[Any]:
    """Raises what the remote code raised, and `Lost` for every failure of Ray's own."""
    outer: Future[Any] = Future()

    def relay(inner: Future[Any]) -> None:
        error = inner.exception()
        if error is None:
            outer.set_result(inner.result())
        elif isinstance(error, RayError) and not isinstance(error, RayTaskError):
            on_loss()
            outer.set_exception(Lost(_last_line(error)))
        else:
            outer.set_exception(getattr(error, "cause", error))

    reference.future().add_done_callback(relay)
    return outer


def _last_line(error: BaseException) -> str:
    """Ray puts a traceback before the cause."""
    return shorten(str(error).strip().rpartition("\n")[2].strip(), 300)
