"""The process that runs a solution. It obeys the referee, and is believed as little as possible."""

import contextlib
import dataclasses
import functools
import os
import socket
from collections.abc import Collection, Iterator
from typing import Any, Literal

import torch
import torch.utils.cpp_extension  # Loaded before the fork, so no solution waits for it.
from torch.utils._pytree import tree_leaves

from warpsmith.compiler.inline import intercept
from warpsmith.compiler.lint import constructor_misfit
from warpsmith.judge.job import Job
from warpsmith.judge.model import exceptions, ipc, loading
from warpsmith.judge.model.calls import Call, Holder, Watch
from warpsmith.judge.model.ipc import Handle
from warpsmith.judge.model.outputs import Index, Leaf, sample, tensors
from warpsmith.judge.model.weights import Constant, ConstantWeights
from warpsmith.judge.process import sandbox
from warpsmith.judge.process.channel import Channel
from warpsmith.judge.verdict import Failure, Status
from warpsmith.judge.worker.adoption import adopt, indistinct, restore_spare_constants
from warpsmith.judge.worker.guards import Guards
from warpsmith.judge.worker.poison import mallopt, poisoned_memory
from warpsmith.judge.worker.spawn import make_importable
from warpsmith.judge.worker.tamper import Seal
from warpsmith.judge.worker.timer import Timer
from warpsmith.measure.timing import synchronize

Contestant = Literal["solution", "eager", "compiled"]
Mode = Literal["check", "time", "burst", "list_kernels"]

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def main(channel: Channel, tether: socket.socket) -> None:
    tether.close()
    gaps = sandbox.confine()
    # Left to adapt, malloc gives one process fresh pages for every output and the next not, and
    # their times then differ by the page faults.
    mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    (job, contestant, device), _ = channel.next_order()
    channel.report(gaps=gaps)
    Worker(channel, job, contestant, torch.device(device)).serve()


class Worker:
    """Each public method but `serve` is an order. It returns plain data."""

    def __init__(
        self, channel: Channel, job: Job, contestant: Contestant, device: torch.device
    ) -> None:
        self._channel = channel
        self._job = job
        self._contestant = contestant
        self._device = device
        self._source = job.solution if contestant == "solution" else job.problem
        self._fds: list[int] = []
        self._regions: dict[str, torch.UntypedStorage] = {}
        self._outputs: list[dict[str, torch.Tensor]] = []
        self._samples: dict[str, torch.Tensor] = {}
        self._holders: dict[str, Holder] = {}
        self._has_repeats = False
        self._starts: dict[str, float] = {}
        self._cotangents: dict[str, torch.Tensor] = {}
        self._reuses_outputs = True
        self._builds: list[Any] = []
        self._blame = Status.RUNTIME_ERROR
        self._model: Any = None

    def serve(self) -> None:
        seal, pid = Seal(), os.getpid()
        torch.set_grad_enabled(False)
        while True:
            (name, arguments), self._fds = self._channel.next_order()
            try:
                report = {"result": getattr(self, name)(**arguments)}
                seal.inspect()
            except BaseException as error:
                on_gpu = self._device.type == "cuda"
                failure = exceptions.explain(error, self._source, self._blame, on_gpu)
                report = {"failure": failure.verdict().to_json()}
            if os.getpid() != pid:  # The solution forked, and its child came back here.
                os._exit(0)
            self._channel.report(**report)

    def load(self, seed: int, only: Collection[Constant] | None) -> list[Constant]:
        """Imports the model's file, and makes the model."""
        options = self._job.options
        make_importable(self._job, seed)
        loading.set_tf32(options)
        if self._device.type == "cuda":
            torch.cuda._lazy_call(lambda: self._ask("gpu"))
        self._builds = intercept(
            self._source, stock=options.stock_build, while_building=self._building
        )
        with torch.enable_grad():
            problem, self._arguments = loading.import_problem(self._job.problem, seed)
            self._model_class = problem.Model
            if self._contestant == "solution":
                self._blame = Status.COMPILE_ERROR
                self._model_class = loading.import_solution(self._source, problem)
                self._blame = Status.RUNTIME_ERROR
                self._ask("imported")
        return self.construct(seed, only)

    def construct(
        self,
        seed: int,
        only: Collection[Constant] | None,
        any_order: bool = False,
        apart: int | None = None,
        copied: Collection[Constant] = (),
    ) -> list[Constant]:
        """Returns the constant weights that were varied: all that there are, or `only` these."""
        dtype = loading.forced_dtype(self._job.options)
        arguments = loading.cast(self._arguments, dtype, self._device)
        make = functools.partial(loading.construct, self._model_class, arguments, seed)
        self._model = None
        constants = ConstantWeights(seed, only, any_order=any_order, apart=apart, copied=copied)
        try:
            self._model = constants.vary_in(make)
        except TypeError:
            if misfit := constructor_misfit(self._source, self._job.problem):
                raise Failure(Status.COMPILE_ERROR, misfit.message, [misfit]) from None
            raise
        self._starts, self._has_repeats = constants.starts_in(self._model), constants.has_repeats
        return list(constants.touched)

    def list_builds(self) -> list[dict[str, Any]]:
        return [dataclasses.asdict(build) for build in self._builds]

    def take_weights(
        self,
        handle: Handle,
        layout: Any,
        starts: dict[str, float],
        has_repeats: bool,
        withheld: list[str],
        by_shape: bool,
        in_order: bool,
    ) -> dict[str, Any]:
        """`starts` has the constant that each of the reference's varied weights had."""
        theirs = ipc.views(layout, ipc.attach(handle, self._fds))
        adoption = adopt(
            self._model, theirs, starts, withheld, by_shape=by_shape, in_order=in_order
        )
        restore_spare_constants(self._model, self._starts, theirs, adoption)
        unsure = indistinct(theirs, starts) - {*adoption.by_name}
        self._holders = {n: holder for n, holder in adoption.holders.items() if n not in unsure}
        as_theirs = all(n in adoption.by_name and n not in adoption.replaced for n in starts)
        return {
            "replaced": adoption.replaced,
            "by_shape": adoption.by_shape,
            "in_order": adoption.in_order,
            "unpaired": adoption.unpaired,
            "same_order": as_theirs or not (has_repeats or self._has_repeats),
        }

    def place(self) -> None:
        loading.place(self._model, self._device, loading.forced_dtype(self._job.options))
        if self._contestant == "compiled":
            self._model = torch.compile(self._model)
        self._timer = Timer(self._device)

    def attach(self, name: str, handle: Handle) -> None:
        self._regions[name] = ipc.attach(handle, self._fds)

    def call(
        self,
        layouts: list[Any],
        seeds: list[int],
        watch: Watch,
        mode: Mode,
        sizes: list[int],
        reseed: bool,
    ) -> dict[str, Any]:
        """Calls the model on each set of shared inputs, and keeps its outputs for `read`.

        Only a burst has more than one set. Seeding between its calls would cool the host's caches,
        so that is done only with `reseed`.
        """
        inputs = ipc.views(layouts, self._regions["inputs"])
        forms, report = _forms(inputs), dict[str, Any]()
        with self._timer.off_the_record():
            calls = [
                Call(
                    self._model,
                    arguments,
                    watch,
                    seed,
                    self._holders,
                    self._cotangents if watch.has_gradients else {},
                )
                for arguments, seed in zip(inputs, seeds, strict=True)
            ]
        loading.seed_everything(seeds[0])
        results: list[dict[str, Leaf]]
        if mode == "burst":
            results, report = self._burst(calls, seeds if reseed else None)
        else:
            output, report = self._call_once(calls[0], mode, sizes)
            results = [calls[0].leaves(output)]
        self._cotangents = calls[-1].cotangents or self._cotangents
        self._keep([tensors(leaves) for leaves in results])
        kinds = [{path: leaf.kind for path, leaf in leaves.items()} for leaves in results]
        report["was_short_of_memory"] = exceptions.was_short_of_memory(self._device)
        return report | {"kinds": kinds, "reshaped": _forms(inputs) != forms}

    def read(self, call: int, path: str, index: Index) -> None:
        """Copies a slice of an output to the shared window."""
        piece = self._outputs[call][path][index]
        with self._timer.off_the_record():
            ipc.window(self._regions["window"], piece.dtype, piece.shape).copy_(piece)

    def release(self, trim: bool) -> None:
        """Drops the last call's outputs, and with `trim` gives their memory back to the GPU."""
        for path, before in self._samples.items():
            if not torch.allclose(before, sample(self._outputs[-1][path]), 0, 0, equal_nan=True):
                message = f"The solution was still writing {path} after forward had returned."
                raise Failure(Status.REJECTED, message)
        self._outputs, self._samples = [], {}
        if trim and self._device.type == "cuda":
            torch.cuda.empty_cache()

    def synchronize(self) -> None:
        """Fails if an earlier error has left the GPU unusable."""
        synchronize(self._device)

    def start_trace(self) -> None:
        self._timer.start_trace()

    def stop_trace(self) -> dict[str, list[float]]:
        return self._timer.stop_trace()

    def time_as_kernelbench(self, layout: Any) -> list[float]:
        inputs, model = ipc.views(layout, self._regions["inputs"]), self._model
        with torch.enable_grad():  # KernelBench checks under no_grad, but does not time under it.
            return self._timer.kernelbench(lambda: model(*inputs))

    def _call_once(self, call: Call, mode: Mode, sizes: list[int]) -> tuple[Any, dict[str, Any]]:
        if mode == "time":
            output, host_us, wall_us = self._timer.time(call.run)
            return output, {"host_us": [host_us], "wall_us": wall_us}
        if mode == "list_kernels":
            extensions = [build.name for build in self._builds]
            output, kernels, peak = self._timer.list_kernels(call.run, extensions)
            return output, {"kernels": [dataclasses.asdict(k) for k in kernels], "peak": peak}
        guards = Guards(sizes if self._job.options.strict else ())
        with poisoned_memory(self._device, sizes, guards):
            output = call.run()
        synchronize(self._device)
        guards.inspect()
        return output, {"overwrites_cotangent": call.overwrote_a_cotangent()}

    def _burst(
        self, calls: list[Call], seeds: list[int] | None
    ) -> tuple[list[dict[str, Leaf]], dict[str, Any]]:
        """A model may give every result in one buffer, as a CUDA graph does. Those are copied."""
        copies: list[dict[str, Leaf]] = []
        places: list[int] = []
        must_copy = self._reuses_outputs

        def after(number: int, output: Any) -> None:
            calls[number].detach_state()
            if must_copy:
                leaves = calls[number].leaves(output)
                _reject_subclasses(tensors(leaves))
                places.extend({t.data_ptr() for t in tensors(leaves).values()} - {0})
                copies.append({path: leaf.copy() for path, leaf in leaves.items()})
            if seeds and number + 1 < len(seeds):
                loading.seed_everything(seeds[number + 1])

        outputs, host_us = self._timer.burst([call.run for call in calls], after)
        self._reuses_outputs = must_copy and len(set(places)) < len(places)
        results = copies or [call.leaves(out) for call, out in zip(calls, outputs, strict=True)]
        return results, {"host_us": host_us}

    def _keep(self, outputs: list[dict[str, torch.Tensor]]) -> None:
        for each in outputs:
            _reject_subclasses(each)
        self._outputs = outputs
        if self._device.type == "cpu" and self._job.options.strict:
            # No trace shows the work of a thread that outlives the call, but its writes do.
            self._samples = {p: sample(t) for p, t in outputs[-1].items() if t.element_size() > 1}

    def _ask(self, event: str) -> None:
        """Tells the referee, and waits for its leave to go on."""
        self._channel.report(event=event)
        self._channel.next_order()

    @contextlib.contextmanager
    def _building(self) -> Iterator[None]:
        self._ask("building")
        try:
            yield
        finally:
            self._ask("built")


def _reject_subclasses(outputs: dict[str, torch.Tensor]) -> None:
    for path, tensor in outputs.items():
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            message = (
                f"{path} is a {type(tensor).__name__}. Return a plain tensor: a subclass "
                "could put off its work until the timer has stopped."
            )
            raise Failure(Status.REJECTED, message)


def _forms(inputs: Any) -> list[object]:
    dense = filter(ipc.is_dense, tree_leaves(inputs))
    return [(t.shape, t.stride(), t.dtype, t.data_ptr()) for t in dense]
