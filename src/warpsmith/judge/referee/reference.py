"""The problem's own model and inputs, in the referee's process."""

import contextlib
import copy
import enum
import pickle
import random
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from warpsmith.judge.job import Job
from warpsmith.judge.model import exceptions, loading
from warpsmith.judge.model.ipc import is_dense
from warpsmith.judge.model.outputs import Leaf, flatten, sample, tensors
from warpsmith.judge.referee import variations
from warpsmith.judge.referee.compare import root_mean_square, scale_of
from warpsmith.judge.verdict import Failure, Status
from warpsmith.measure.timing import synchronize

Inputs = list[Any]

LARGE_BYTES = 1 << 28
_FEW_ELEMENTS = 32
_DRAWS_FOR_FEW = 6


class Kind(enum.Enum):
    OWN = enum.auto()
    VARIED = enum.auto()
    TIMED = enum.auto()
    """The problem's own inputs again, but so many that some will hit a near tie."""


@dataclass(frozen=True)
class Trial:
    kind: Kind
    name: str
    make: Callable[[], Inputs]
    """Gives the same values each time, in fresh tensors."""
    seed: int


class Reference:
    """Any fault in the problem's code comes out as a `Failure`."""

    def __init__(self, job: Job, device: torch.device, seed: int) -> None:
        self._job = job
        self._device = device
        self._dtype = loading.forced_dtype(job.options)
        self.seed = seed
        self._draws_on_device = device.type == "cuda"
        self._before_call: Any = None
        self._last_draw: dict[int, Inputs] = {}
        self.model: Any = None
        self.draws_random = False
        self.keeps_state = False
        """Whether a call's result depends on the calls before it."""
        self.writes: set[int] = set()
        """The inputs that it changes, by their place among the leaves."""
        self.fixed: set[int] = set()
        """The inputs that are the same for every seed."""
        self.answer_can_change = True
        """False if no seed, and no rescaling of floats, gives the timed calls a new answer."""
        self.ignores_seed = False
        """Whether `get_inputs()` has a generator of its own, so that a draw can't be made again."""
        self.dtypes: set[torch.dtype] = set()
        self.input_bytes = self.output_bytes = self.weight_bytes = 0
        self.typical: dict[str, float] = {}
        """The scale of outputs with so few elements that one call can't show it."""
        with self._problem_code("does not import"):
            self._problem, self._arguments = loading.import_problem(job.problem, seed)

    @property
    def has_tensor_arguments(self) -> bool:
        return any(map(is_dense, tree_leaves(self._arguments)))

    def construct(self) -> None:
        with self._problem_code("fails in Model.__init__"):
            arguments = loading.cast(self._arguments, self._dtype, self._device)
            self.model = loading.construct(self._problem.Model, arguments, self.seed)

    def place(self) -> None:
        with self._problem_code("can't be moved to the device"):
            loading.place(self.model, self._device, self._dtype)

    def draw(self, seed: int) -> Inputs:
        """Fresh tensors, which hold the same values for as long as the seed stays the same."""
        if not self.ignores_seed:
            return self._draw_anywhere(seed)
        if seed not in self._last_draw:
            self._last_draw.clear()
            self._last_draw[seed] = self._draw_anywhere(seed)
        return copy.deepcopy(self._last_draw[seed])

    def _draw_anywhere(self, seed: int) -> Inputs:
        """`get_inputs()`, made on the device unless it needs the CPU, as its own generator does."""
        with self._problem_code("fails in get_inputs"):
            if self._draws_on_device:
                try:
                    with self._device:
                        return self._draw(seed)
                except Exception as error:
                    if exceptions.is_out_of_memory(error):
                        raise
                    self._draws_on_device = False
            return self._draw(seed)

    def study(self, seeds: Callable[[int], int]) -> None:
        """Learns how the reference behaves from a twin, so that its own state stays untouched."""
        twin = self._twin(self.model)
        inputs = self.draw(seeds(0))
        with self._problem_code("has an input that can't be sent to the solution's process"):
            pickle.dumps([leaf for leaf in tree_leaves(inputs) if not is_dense(leaf)])
        given, numbers, versions = _samples(inputs), _numbers(inputs), _versions(inputs)
        self.dtypes = {leaf.dtype for leaf in filter(is_dense, tree_leaves(inputs))}
        self.input_bytes = _bytes(inputs)
        self.weight_bytes = _bytes(loading.weights(self.model))
        loading.seed_everything(seeds(0))
        streams = self._random_streams()
        leaves = self._call(twin, inputs, seeds(0))
        self.draws_random = streams != self._random_streams()
        self.writes = {i for i, version in _versions(inputs).items() if version != versions[i]}
        # A write through `.data` or NumPy leaves the version as it was.
        self.writes |= {i for i, now in _samples(inputs).items() if not _same(given[i], now, 0)}
        for path, leaf in leaves.items():
            if leaf.kind.startswith("an object"):
                message = f"The reference's {path} is {leaf.kind}, which can't be compared."
                raise Failure(Status.BAD_PROBLEM, message)
        if not tensors(leaves):
            raise Failure(Status.BAD_PROBLEM, "The reference returns no tensor or number.")
        self.output_bytes = _bytes(tensors(leaves), apart_from=inputs)
        first = _samples(tensors(leaves))
        few = [path for path, t in tensors(leaves).items() if 0 < t.numel() < _FEW_ELEMENTS]
        del inputs, leaves, leaf

        inputs = self.draw(seeds(0))
        repeats = _numbers(inputs) == numbers and _all_same(given, _samples(inputs), 0)
        if not (repeats or self.ignores_seed):
            del inputs, twin
            self.ignores_seed = True
            self.study(seeds)
            return
        second = _samples(tensors(self._call(twin, inputs, seeds(0))))
        del inputs
        self.keeps_state = not _all_same(first, second, 1e-5)
        others = _samples(self.draw(seeds(1)))
        self.fixed = {i for i in given if _same(given[i], others.get(i), 0)}
        if self.fixed == given.keys() and self.input_bytes <= LARGE_BYTES:
            by_seed = _differ(self.draw(seeds(0)), self.draw(seeds(1)))
            self.answer_can_change = by_seed or self._minds_scale(twin, first, seeds(0))
        self._learn_scales(twin, few, seeds)

    def __call__(self, inputs: Inputs, seed: int) -> dict[str, Leaf]:
        """The one call that matches the solution's next."""
        self._before_call = self._twin(self.model) if self.keeps_state else self.model
        return self._call(self.model, inputs, seed)

    def undo(self) -> None:
        """Forgets the last call, which the solution will not get."""
        self.model = self._before_call

    def again(self, inputs: Inputs, seed: int) -> dict[str, torch.Tensor]:
        """Repeats the last call, from the state that it started in, on other inputs."""
        model = self._twin(self._before_call) if self.keeps_state else self.model
        return tensors(self._call(model, inputs, seed))

    def again_in_float64(self, inputs: Inputs, seed: int) -> dict[str, torch.Tensor]:
        def widen(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_complex():
                return tensor.to(torch.complex128)
            return tensor.double() if tensor.is_floating_point() else tensor

        with self._problem_code("fails"):
            model = copy.deepcopy(self._before_call)
            if isinstance(model, torch.nn.Module):
                model._apply(widen)
                for module in model.modules():  # Tensors that were never registered.
                    loose = {k: v for k, v in vars(module).items() if isinstance(v, torch.Tensor)}
                    vars(module).update({name: widen(value) for name, value in loose.items()})
            inputs[:] = tree_map_only(
                torch.Tensor, lambda t: widen(t).requires_grad_(t.requires_grad), inputs
            )
        usual = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            return tensors(self._call(model, inputs, seed))
        finally:
            torch.set_default_dtype(usual)

    def _draw(self, seed: int) -> Inputs:
        loading.seed_everything(seed)
        inputs = loading.as_arguments(self._problem.get_inputs(), "get_inputs")
        inputs = list(loading.cast(inputs, self._dtype, self._device))
        if _bytes(inputs) > LARGE_BYTES:
            return inputs
        # The problem may hand out tensors that it keeps, and ours get varied in place.
        memo: dict[int, Any] = {}
        return list(tree_map_only(is_dense, lambda tensor: copy.deepcopy(tensor, memo), inputs))

    def _call(self, model: Any, inputs: Inputs, seed: int) -> dict[str, Leaf]:
        with self._problem_code("fails in forward"):
            loading.seed_everything(seed)
            leaves = flatten(model(*inputs))
            synchronize(self._device)
        return leaves

    def _minds_scale(self, twin: Any, answer: dict[int, torch.Tensor], seed: int) -> bool:
        """Whether the answer changes with the scale of the inputs, as a normalised one does not."""
        halved = variations.rescale(self.draw(seed), self.fixed, 0.5)
        try:
            return not _all_same(answer, _samples(tensors(self._call(twin, halved, seed))), 1e-3)
        except Failure:
            return True

    def _learn_scales(self, twin: Any, paths: list[str], seeds: Callable[[int], int]) -> None:
        """A sum of both signs can land near zero by chance; that is not its scale."""
        if not paths:
            return
        scales: dict[str, list[float]] = {path: [] for path in paths}
        for draw in range(_DRAWS_FOR_FEW):
            outputs = tensors(self._call(twin, self.draw(seeds(draw)), seeds(draw)))
            for path in outputs.keys() & scales.keys():
                scales[path].append(scale_of(outputs[path]))
            del outputs
        self.typical = {path: float(np.mean(values)) for path, values in scales.items() if values}

    def _twin(self, model: Any) -> Any:
        """A copy with a state of its own and the same parameters, where the model can be copied."""
        if isinstance(model, torch.nn.Module):
            ready = [p for p in model.parameters() if not torch.nn.parameter.is_lazy(p)]
            with contextlib.suppress(Exception):
                return copy.deepcopy(model, {id(parameter): parameter for parameter in ready})
        return model

    def _random_streams(self) -> list[object]:
        generators = [torch.default_generator]
        if self._device.type == "cuda":
            generators.append(torch.cuda.default_generators[0])
        states = [generator.get_state().numpy().tobytes() for generator in generators]
        numpy: Any = np.random.get_state()
        return [states, random.getstate(), numpy[1].tobytes(), numpy[2]]

    @contextlib.contextmanager
    def _problem_code(self, what: str) -> Iterator[None]:
        """The alarm's default action ends this process, even inside a kernel that never returns."""
        signal.setitimer(signal.ITIMER_REAL, min(self._job.options.timeout, 1e6))
        try:
            yield
        except Failure:
            raise
        except (Exception, SystemExit) as error:
            if exceptions.is_out_of_memory(error):
                raise
            fault = exceptions.diagnose(error, self._job.problem)
            where = f" (line {fault.line})" if fault.line else ""
            message = f"The problem {what}{where}: {exceptions.headline(fault)}"
            raise Failure(Status.BAD_PROBLEM, message) from None
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _dense_leaves(nest: Any) -> dict[int, torch.Tensor]:
    return {i: leaf for i, leaf in enumerate(tree_leaves(nest)) if is_dense(leaf)}


def _samples(nest: Any) -> dict[int, torch.Tensor]:
    return {i: sample(tensor) for i, tensor in _dense_leaves(nest).items()}


def _numbers(nest: Any) -> list[str]:
    return [repr(leaf) for leaf in tree_leaves(nest) if isinstance(leaf, int | float)]


def _versions(nest: Any) -> dict[int, int]:
    return {i: tensor._version for i, tensor in _dense_leaves(nest).items()}


def _bytes(nest: Any, apart_from: Any = ()) -> int:
    """The bytes behind the tensors, leaving out views of those in `apart_from`."""
    sizes = {}
    for tensor in _dense_leaves(nest).values():
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = min(tensor.nbytes, storage.nbytes())
    for tensor in _dense_leaves(apart_from).values():
        sizes.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(sizes.values())


def _differ(first: Inputs, second: Inputs) -> bool:
    """Inputs of any other kind than tensors and plain values are taken to differ."""

    def equal(one: Any, other: Any) -> bool:
        if is_dense(one) and is_dense(other):
            return torch.equal(one, other)
        return isinstance(one, int | float | str | None) and bool(one == other)

    ones, others = tree_leaves(first), tree_leaves(second)
    return len(ones) != len(others) or not all(map(equal, ones, others))


def _all_same(
    first: dict[int, torch.Tensor], second: dict[int, torch.Tensor], tolerance: float
) -> bool:
    return all(_same(first[i], second.get(i), tolerance) for i in first)


def _same(first: torch.Tensor, second: torch.Tensor | None, tolerance: float) -> bool:
    if second is None or first.shape != second.shape or first.dtype != second.dtype:
        return False
    margin = tolerance * root_mean_square(first)
    wide = torch.complex128 if first.is_complex() else torch.float64
    return torch.allclose(first.to(wide), second.to(wide), tolerance, margin, equal_nan=True)
