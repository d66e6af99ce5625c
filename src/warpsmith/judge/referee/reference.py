"""The problem's own model and inputs, in the referee's process."""

import contextlib
import copy
import dataclasses
import dis
import enum
import functools
import signal
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from warpsmith.common.diagnostics import shorten
from warpsmith.judge.job import FurtherCheck, Job
from warpsmith.judge.model import exceptions, loading
from warpsmith.judge.model.calls import Call, Watch
from warpsmith.judge.model.copies import copy_of
from warpsmith.judge.model.ipc import is_dense
from warpsmith.judge.model.outputs import Leaf, tensors
from warpsmith.judge.model.weights import Constant, ConstantWeights, weights
from warpsmith.judge.referee.float64 import WiderCasts, float64_by_default, widen, widen_weights
from warpsmith.judge.referee.inputs.nests import (
    Inputs,
    bytes_of,
    dense_leaves,
    form_of,
    whole_numbers,
)
from warpsmith.judge.referee.inputs.values import JITTER
from warpsmith.judge.verdict import Failure, Status
from warpsmith.measure.timing import synchronize

LARGE_BYTES = 1 << 28
SHAPE_SEED = 0
"""Its draw has the shapes that are timed. It is the same in every job, so that times compare."""

_SHARED_ELEMENTS = 1 << 16
_COPIED_BYTES = 1 << 30  # Beyond this, large parameters are taken to stay as they are.
_MANY_CALLS = " It keeps a state, which must last for the 200 or so calls of an evaluation."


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
    watch: Watch = field(default_factory=Watch)
    jitter: float = JITTER
    """The relative step that shows which of the outputs hang on rounding."""
    coarse: bool = False
    """Whether only a gross error counts."""


@dataclass
class Traits:
    """How the reference behaves. Inputs go by their place among the leaves."""

    draws_random: bool = False
    keeps_state: bool = False
    """Whether a call's result can depend on the calls before it."""
    updates: tuple[str, ...] = ()
    """The model's tensors that its first calls change."""
    writes: tuple[int, ...] = ()
    """The inputs that a call changes."""
    fixed: frozenset[int] = frozenset()
    """The inputs that are the same for every seed."""
    answer_can_change: bool = True
    """False if no seed, and no rescaling of floats, gives the timed calls a new answer."""
    ignores_seed: bool = False
    """Whether `get_inputs()` has a generator of its own, so that a draw can't be made again."""
    gives_nan: bool = False
    gives_floats: bool = False
    batched: tuple[str, ...] = ()
    """The outputs whose first axis is as long as an input's."""
    stand_ins: dict[int, torch.Tensor] = field(default_factory=dict)
    """The input tensors of `SHAPE_SEED`, on the meta device."""
    form: object = None
    input_bytes: int = 0
    output_bytes: int = 0
    weight_bytes: int = 0
    typical: dict[str, float] = field(default_factory=dict)
    """The scale of outputs with so few elements that one call can't show it."""


class Reference:
    """Any fault in the problem's code comes out as a `Failure`."""

    def __init__(self, job: Job, device: torch.device, seed: int) -> None:
        self._job = job
        self.device = device
        self._dtype = loading.forced_dtype(job.options)
        self.seed = seed
        self._draws_on_device = device.type == "cuda"
        self._before_call: Any = None
        self._draws: dict[int, Inputs] = {}
        self.model: Any = None
        self.traits = Traits()
        self.constants: set[Constant] = set()
        self.overwritten: set[Constant] = set()
        """Those that were varied too, but that `__init__` changed afterwards."""
        self.copied: set[Constant] = set()
        """Those that `__init__` sets by `copy_`."""
        self.varied_weights: dict[str, float] = {}
        """The constant that each had."""
        self.patterns: set[str] = set()
        """Those of them in which `__init__` went on to set a part to another number."""
        self.has_repeats = False
        self.has_inexact_default = False
        with self.problem_code("does not import"):
            self._problem, self.arguments = self._import_problem()

    def _import_problem(self) -> tuple[Any, list[Any]]:
        return loading.import_problem(self._job.problem, self.seed)

    def forgo_tf32(self) -> None:
        """Makes the expected values exact, where PyTorch by default lets cuDNN use TF32."""
        with self.problem_code("has unclear settings for TF32"):
            self.has_inexact_default = torch.backends.cudnn.allow_tf32
            torch.backends.cudnn.allow_tf32 = False

    def construct(
        self, only: Container[Constant] | None, any_order: bool = False, apart: int | None = None
    ) -> None:
        """The weights that start as constants get other values: all of them, or `only` these."""
        self.model = self._before_call = None
        with self.problem_code("fails in Model.__init__"):
            constants = ConstantWeights(self.seed, only, any_order=any_order, apart=apart)
            self.model = self._make(self.seed, constants)
            self.constants, self.copied = constants.constants, constants.copied
            self.overwritten = constants.touched - self.constants
            self.varied_weights = constants.starts_in(self.model)
            self.has_repeats = constants.has_repeats
            self.patterns = constants.patterns_in(self.model)

    def tables(self) -> list[str]:
        """The weights that are neither trained nor drawn, such as a causal mask."""
        seed = self.seed + 1
        with self.problem_code("fails in Model.__init__"):
            other = weights(self._make(seed, ConstantWeights(seed, self.constants)))
        return [
            name
            for name, tensor in weights(self.model).items()
            if not tensor.requires_grad and name in other and torch.equal(tensor, other[name])
        ]

    def numbers_in_code(self) -> list[int]:
        """The values of the module's whole numbers that its classes refer to."""
        classes = [each for each in vars(self._problem).values() if isinstance(each, type)]
        names = {
            step.argval
            for kind in classes
            for method in vars(kind).values()
            if getattr(method, "__globals__", None) is vars(self._problem)
            for step in dis.get_instructions(method)
            if step.opname == "LOAD_GLOBAL"
        }
        return whole_numbers([getattr(self._problem, name, None) for name in names])

    def place(self) -> None:
        with self.problem_code("can't be moved to the device"):
            loading.place(self.model, self.device, self._dtype)

    def draw(self, seed: int) -> Inputs:
        """Fresh tensors, which hold the same values for as long as the seed stays the same."""
        if not self.traits.ignores_seed:
            return self._draw_anywhere(seed)
        if seed not in self._draws:
            others = [old for old in self._draws if old != SHAPE_SEED]
            while others and len(others) * self.traits.input_bytes > LARGE_BYTES:
                del self._draws[others.pop(0)]
            self._draws[seed] = self._draw_anywhere(seed)
        return copy.deepcopy(self._draws[seed])

    def has_timed_form(self, inputs: Inputs) -> bool:
        return form_of(inputs) == self.traits.form

    def watch(self, trial: Trial) -> Watch:
        written = self.traits.writes if self._job.options.strict else ()
        keeps_state = self.traits.keeps_state or bool(self.traits.updates)
        return dataclasses.replace(trial.watch, written=written, keeps_state=keeps_state)

    def __call__(self, inputs: Inputs, trial: Trial) -> dict[str, Leaf]:
        """The one call that matches the solution's next."""
        self._before_call = self._apart_from(self.model)
        return self.call(self.model, inputs, trial.seed, self.watch(trial))

    def undo(self) -> None:
        """Forgets the last call, which the solution will not get."""
        self.model = self.model if self._before_call is None else self._before_call

    def again(self, inputs: Inputs, trial: Trial) -> dict[str, torch.Tensor]:
        """Repeats the last call, from the state that it started in, on other inputs."""
        model = self._apart_from(self._before_call)
        return tensors(self.call(model, inputs, trial.seed, self.watch(trial)))

    def again_by_default(self, inputs: Inputs, trial: Trial) -> dict[str, torch.Tensor]:
        torch.backends.cudnn.allow_tf32 = True
        try:
            return self.again(inputs, trial)
        finally:
            torch.backends.cudnn.allow_tf32 = False

    def again_in_float64(
        self,
        inputs: Inputs,
        trial: Trial,
        move: Callable[[Inputs], object] | None = None,
        *,
        widen_casts: bool,
    ) -> dict[str, torch.Tensor]:
        """`move` may change the widened inputs and weights in place."""
        with self.problem_code("fails"):
            model = copy_of(self._before_call)
            widen_weights(model)
            inputs[:] = tree_map_only(
                torch.Tensor, lambda t: widen(t).requires_grad_(t.requires_grad), inputs
            )
        if move:
            move([inputs, weights(model)])
        with float64_by_default(), WiderCasts() if widen_casts else contextlib.nullcontext():
            return tensors(self.call(model, inputs, trial.seed, self.watch(trial)))

    def call(
        self, model: Any, inputs: Inputs, seed: int, watch: Watch | None = None
    ) -> dict[str, Leaf]:
        shapes = shorten(", ".join(str(tuple(t.shape)) for t in dense_leaves(inputs).values()), 200)
        detail = f" Its inputs have shapes {shapes}." * bool(shapes)
        detail += _MANY_CALLS * self.traits.keeps_state
        with self.problem_code("fails in forward", detail):
            call = Call(model, inputs, watch or Watch(), seed)
            loading.seed_everything(seed)
            leaves = call.leaves(call.run())
            synchronize(self.device)
        return {path: leaf.detach() for path, leaf in leaves.items()}

    def twin(self, model: Any = None, *, whole: bool = False) -> Any:
        """A copy with a state of its own, if one can be made.

        It shares the large parameters that no call was seen to change, unless it is `whole` or
        has a state, which could change any of them in a later call.
        """
        whole = (whole or self.traits.keeps_state) and self.traits.weight_bytes <= _COPIED_BYTES
        model = self.model if model is None else model
        if isinstance(model, torch.nn.Module):
            shared = {
                id(p): p
                for name, p in model.named_parameters()
                if not (whole or name in self.traits.updates or torch.nn.parameter.is_lazy(p))
                and p.numel() > _SHARED_ELEMENTS
            }
            with contextlib.suppress(Exception):
                return copy_of(model, shared)
        return model

    @contextlib.contextmanager
    def problem_code(self, what: str, detail: str = "") -> Iterator[None]:
        self._set_alarm(min(self._job.options.timeout, 1e6))
        try:
            yield
        except Failure:
            raise
        except (Exception, SystemExit) as error:
            if exceptions.is_out_of_memory(error):
                raise
            fault = exceptions.diagnose(error, self._job.problem)
            if cause := exceptions.machine_fault(error):
                raise Failure(
                    Status.UNAVAILABLE, f"{cause}: {exceptions.headline(fault)}"
                ) from None
            where = f" (line {fault.line})" if fault.line else ""
            message = f"The problem {what}{where}: {exceptions.headline(fault)}"
            message = message.rstrip(".") + "." + detail if detail else message
            raise Failure(Status.BAD_PROBLEM, message) from None
        finally:
            self._set_alarm(0)

    def _make(self, seed: int, constants: ConstantWeights) -> Any:
        arguments = loading.cast(self.arguments, self._dtype, self.device)
        make = functools.partial(loading.construct, self._problem.Model, arguments, seed)
        return constants.vary_in(make)

    def _set_alarm(self, seconds: float) -> None:
        """Its default action ends this process, even inside a kernel that never returns."""
        signal.setitimer(signal.ITIMER_REAL, seconds)

    def _apart_from(self, model: Any) -> Any:
        """A twin, if a call changes anything that a later check looks at."""
        watched = self.traits.updates and self._job.options.asks_for(FurtherCheck.BUFFERS)
        return self.twin(model) if self.traits.keeps_state or watched else model

    def _draw_anywhere(self, seed: int) -> Inputs:
        """`get_inputs()`, made on the device unless it needs the CPU, as its own generator does."""
        with self.problem_code("fails in get_inputs"):
            if self._draws_on_device:
                try:
                    with self.device:
                        return self._draw(seed)
                except Exception as error:
                    if exceptions.is_out_of_memory(error):
                        raise
            inputs = self._draw(seed)
            self._draws_on_device = False
            return inputs

    def _draw(self, seed: int) -> Inputs:
        loading.seed_everything(seed)
        inputs = loading.as_arguments(self._problem.get_inputs(), "get_inputs")
        inputs = list(loading.cast(inputs, self._dtype, self.device))
        if bytes_of(inputs) > LARGE_BYTES:
            return inputs
        # The problem may hand out tensors that it keeps, and ours get varied in place.
        memo: dict[int, Any] = {}
        return list(tree_map_only(is_dense, lambda tensor: copy.deepcopy(tensor, memo), inputs))
