"""Records each operator that a problem's model runs, as a task: its place, time and data."""

import bisect
import contextlib
import dataclasses
import itertools
import statistics
import sys
import traceback
from typing import Any

import torch
from torch.autograd.profiler import profile, record_function

from warpsmith.judge.job import Job
from warpsmith.judge.model import loading
from warpsmith.judge.model.calls import Observer
from warpsmith.judge.profile.breakdown import Operator, summarize
from warpsmith.judge.profile.specs import holding
from warpsmith.judge.referee.inputs.nests import dense_leaves
from warpsmith.judge.referee.reference import SHAPE_SEED, Reference
from warpsmith.judge.referee.timing.limit import arithmetic_us, least_time_us
from warpsmith.judge.verdict import Failure
from warpsmith.measure.activity import gpu_activities, raw_events
from warpsmith.measure.device import DeviceError, choose_device

_RANGE = "warpsmith operator"
_CALLS = 4  # The first warms up.


def record(job: Job) -> dict[str, Any]:
    """A `ModelProfile` as JSON, or the verdict on a problem that does not run."""
    try:
        device = choose_device(job.options.device and job.options.device.split(":")[0])
    except DeviceError as error:
        raise RuntimeError(str(error)) from None
    loading.set_tf32(job.options)
    torch.set_grad_enabled(False)
    try:
        reference = Reference(job, device, job.options.seed or 0)
        reference.construct(only=())
        with holding("timing") if device.type == "cuda" else contextlib.nullcontext():
            reference.place()
            calls = [_record_call(reference, job.problem.filename) for _ in range(_CALLS)]
    except Failure as failure:
        return failure.verdict().to_json()
    alike = [call for call in calls[1:] if len(call) == len(calls[-1])]
    operators = [
        dataclasses.replace(same[-1], time_us=statistics.median(each.time_us for each in same))
        for same in zip(*alike, strict=True)
    ]
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    us_per_byte = least_time_us(1 << 30, device, cached=False) / (1 << 30)
    return summarize(operators, us_per_byte, job.problem, name).to_json()


def _record_call(reference: Reference, filename: str) -> list[Operator]:
    inputs, on_gpu = reference.draw(SHAPE_SEED), reference.device.type == "cuda"
    recorder = _Recorder(filename, reference.device)

    def model(*arguments: Any) -> Any:
        with recorder.following(reference.model), recorder:
            return reference.model(*arguments)

    with profile(use_device="cuda" if on_gpu else None, use_kineto=True) as recording:
        reference.call(model, inputs, SHAPE_SEED)
    events = [event for event in raw_events(recording) if event.device_type().name == "CPU"]
    ranges = sorted((e.start_ns(), e.duration_ns()) for e in events if e.name() == _RANGE)
    times = [0.0 if on_gpu else duration / 1e3 for _, duration in ranges]
    starts = {e.correlation_id(): e.start_ns() for e in events if "::" in e.name()}
    for activity in gpu_activities(recording) if on_gpu else ():
        if start := starts.get(activity.operator):
            times[max(bisect.bisect(ranges, (start, sys.maxsize)) - 1, 0)] += activity.duration_us
    pairs = zip(recorder.operators, times, strict=False)
    return [dataclasses.replace(operator, time_us=us) for operator, us in pairs]


class _Recorder(Observer):
    def __init__(self, filename: str, device: torch.device) -> None:
        super().__init__()
        self._filename = filename
        self._device = device
        self._modules = [""]
        self._numbers = itertools.count()
        self._values: dict[int, int] = {}
        """By its address, a number for what a storage holds now."""
        self.operators: list[Operator] = []

    def following(self, model: Any) -> contextlib.ExitStack:
        """Keeps track of the module that is running."""
        stack = contextlib.ExitStack()
        for name, module in model.named_modules() if isinstance(model, torch.nn.Module) else ():
            label = f"{name} ({type(module).__name__})" if name else ""

            def enter(*_: object, label: str = label) -> None:
                self._modules.append(label)

            def leave(*_: object) -> None:
                self._modules.pop()

            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(enter))
                stack.enter_context(module.register_forward_hook(leave))
        return stack

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func.overloadpacket.__name__.startswith(("empty", "_unsafe_view")):
            return func(*args, **kwargs)
        read = list(dense_leaves([args, kwargs]).values())
        reads = dict(self._value(tensor, written=False) for tensor in read)
        with record_function(_RANGE):
            result = func(*args, **kwargs)
        frames = traceback.walk_stack(sys._getframe())
        self.operators.append(
            Operator(
                name=func.overloadpacket.__name__,
                module=self._modules[-1],
                line=next((n for f, n in frames if f.f_code.co_filename == self._filename), None),
                shapes=tuple(tuple(tensor.shape) for tensor in read if tensor.dim()),
                reads=reads,
                writes=dict(self._value(t, written=True) for t in dense_leaves(result).values()),
                arithmetic_us=arithmetic_us(func, args, kwargs, result, self._device),
            )
        )
        return result

    def _value(self, tensor: torch.Tensor, *, written: bool) -> tuple[int, int]:
        """Its number, and its bytes."""
        storage = tensor.untyped_storage()
        if written or storage.data_ptr() not in self._values:
            self._values[storage.data_ptr()] = next(self._numbers)
        return self._values[storage.data_ptr()], min(tensor.nbytes, storage.nbytes())
