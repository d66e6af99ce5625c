"""The referee and a worker in the caller's process, on models and inputs that it holds.

The checks are the usual ones. There is no sandbox, no time limit and no lock on the GPU.
"""

import contextlib
import copy
import functools
import os
import sys
import types
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from warpsmith.common.source import Source
from warpsmith.judge.gpu_lock import Use
from warpsmith.judge.job import Job, Options, Stage
from warpsmith.judge.model import exceptions
from warpsmith.judge.model.copies import copy_of
from warpsmith.judge.model.ipc import Region
from warpsmith.judge.model.weights import Constant, ConstantWeights, attributes, state, weights
from warpsmith.judge.referee.context import Attempt, Context, Retry
from warpsmith.judge.referee.inputs.nests import Inputs, dense_leaves
from warpsmith.judge.referee.main import Referee
from warpsmith.judge.referee.proxies import Caller, WorkerProxy
from warpsmith.judge.referee.reference import Reference
from warpsmith.judge.verdict import Status, Verdict
from warpsmith.judge.worker.main import Worker
from warpsmith.judge.worker.timer import Timer

_timer = functools.cache(Timer)  # Each has a stream, which nothing frees.


@dataclass
class Case:
    candidate: Any
    reference: Any
    inputs: Inputs
    error: BaseException | None = None
    """The last that the candidate raised."""
    reference_error: BaseException | None = None


def check(case: Case, options: Options) -> Verdict:
    """Works on copies of the modules and the inputs. The options must have a seed."""
    job = Job(Source(""), Source(""), Stage.CHECK, options)
    attempt: dict[str, Any] = {"alone": True, "constants": [] if may_fold(case) else None}
    while True:
        try:
            return Referee(_Context(case, job, Attempt(**attempt))).verdict()
        except Retry as retry:
            attempt |= retry.changes


def may_fold(case: Case) -> bool:
    """Whether it may hold something made from the weights, which other weights would not change."""
    if not isinstance(case.candidate, torch.nn.Module):
        return True
    return not state(case.candidate).keys() <= state(case.reference).keys()


def _copy(model: Any) -> Any:
    """Of a module, or of its method. What can't be copied, such as an extension, is shared."""
    owner = getattr(model, "__self__", model)
    if not isinstance(owner, torch.nn.Module):
        return model
    shared = {}
    for value in attributes(owner).values():
        try:
            copy_of(value)
        except Exception:
            shared[id(value)] = value
    twin = copy_of(model, shared)
    # TorchScript copies a parameter by `clone`, which gives no leaf.
    for old, new in zip(
        owner.parameters(), getattr(twin, "__self__", twin).parameters(), strict=True
    ):
        if not new.is_leaf or new.requires_grad != old.requires_grad:
            new.detach_().requires_grad_(old.requires_grad)
    return twin


class _Caller(Caller):
    def __init__(self) -> None:
        self.gpu, self.use = "cpu", "none"

    def say(self, progress: str) -> None:
        pass

    def hold(self, use: Use) -> None:
        pass


class _Context(Context):
    in_process = True

    def __init__(self, case: Case, job: Job, attempt: Attempt) -> None:
        super().__init__(_Caller(), job, attempt)
        self._case = case

    def choose_device(self) -> None:
        self.device = device_of(self._case)

    def start_reference(self, seed: int) -> Reference:
        return _Reference(self._case, self.job, self.device, seed)

    def start_worker(self, contestant: str, seconds: float) -> WorkerProxy:
        return _Proxy(_Worker(self._case, self.job, self.device))


def device_of(case: Case) -> torch.device:
    tensors = [*dense_leaves(case.inputs).values(), *weights(case.reference).values()]
    return next((t.device for t in tensors if t.is_cuda), torch.device("cpu"))


class _Reference(Reference):
    def __init__(self, case: Case, job: Job, device: torch.device, seed: int) -> None:
        self._case = case
        super().__init__(job, device, seed)

    def construct(
        self, only: Container[Constant] | None, any_order: bool = False, apart: int | None = None
    ) -> None:
        constants = ConstantWeights(self.seed, only, any_order=any_order, apart=apart)
        self.model = constants.vary(_copy(self._case.reference))
        self.constants, self.varied_weights = constants.constants, constants.starts_in(self.model)
        self.has_repeats = constants.has_repeats

    def tables(self) -> list[str]:
        """It can't be made again, so these are what a checkpoint would leave out."""
        return list(weights(self.model).keys() - self.model.state_dict().keys())

    @contextlib.contextmanager
    def problem_code(self, what: str, detail: str = "") -> Iterator[None]:
        with super().problem_code(what, detail):
            try:
                yield
            except Exception as error:
                self._case.reference_error = error
                raise

    def _import_problem(self) -> tuple[Any, list[Any]]:
        def cut_loose(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach().requires_grad_(tensor.requires_grad)

        inputs = tree_map_only(torch.Tensor, cut_loose, self._case.inputs)
        return types.SimpleNamespace(get_inputs=lambda: copy.deepcopy(inputs)), []

    def _set_alarm(self, seconds: float) -> None:
        pass


class _Worker(Worker):
    def __init__(self, case: Case, job: Job, device: torch.device) -> None:
        super().__init__(None, job, "solution", device)  # type: ignore[arg-type]
        self._case = case

    def obey(self, order: str, fds: Sequence[int], arguments: dict[str, Any]) -> Any:
        self._fds = list(map(os.dup, fds))
        try:
            return getattr(self, order)(**arguments)
        except Exception as error:
            self._case.error = error
            on_gpu = self._device.type == "cuda"
            raise exceptions.explain(error, self._source, Status.RUNTIME_ERROR, on_gpu) from None

    def load(self, seed: int, only: Collection[Constant] | None) -> list[Constant]:
        return self.construct(seed, ())

    def construct(
        self,
        seed: int,
        only: Collection[Constant] | None,
        any_order: bool = False,
        apart: int | None = None,
        copied: Collection[Constant] = (),
    ) -> list[Constant]:
        """The varied weights come from the reference, by name."""
        self._model = _copy(self._case.candidate)
        return []

    def place(self) -> None:
        if isinstance(self._model, torch.nn.Module):
            self._model.to(self._device)
        self._timer = _timer(self._device)

    def share(self, name: str, region: Region) -> None:
        self._regions[name] = region.storage


class _Proxy(WorkerProxy):
    seconds_left = sys.float_info.max

    def __init__(self, worker: _Worker) -> None:
        self._worker = worker
        self._attached = {}
        self.gaps, self.imported = [], True

    def close(self) -> str:
        return ""

    def start(self, order: str, fds: Sequence[int] = (), /, **arguments: Any) -> None:
        self._result = self._worker.obey(order, fds, arguments)

    def finish(self) -> Any:
        return self._result

    def attach(self, name: str, region: Region) -> None:
        self._attached[name] = region
        self._worker.share(name, region)
