"""A model's weights by name, and other values for those that start as constants.

A norm's weight of ones, or a gate of zeros, lets a solution pass that never reads it. Such weights
are changed while a model is being made, so that a solution which folds or packs them once sees the
new values. Those depend on a weight's size and constant, and on how many like it came before.
"""

import contextlib
import functools
import math
import random
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules import module as hooks
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from warpsmith.judge.model.ipc import is_dense

Constant = tuple[int, float]
"""A weight's number of elements, and the value of each."""

_FILLS = (torch.Tensor.fill_, torch.Tensor.zero_, torch.nn.init.constant_)
_COMPUTES = (
    *(getattr(torch.Tensor, f"{name}_") for name in ("add", "sub", "mul", "div", "copy")),
    torch.Tensor.__itruediv__,
)
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__
_SOME = 1 / 8  # Far fewer values than this agree by chance.
_CAST = 2**-8  # How far rounding to bfloat16 can move a value.
_STATISTIC = re.compile("mean|var|running")
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


def weights(model: Any) -> dict[str, torch.Tensor]:
    """Parameters and then buffers, by name."""
    if not isinstance(model, torch.nn.Module):
        return {}
    parameters, buffers = model.named_parameters, model.named_buffers
    return {
        name: tensor
        for name, tensor in (*parameters(remove_duplicate=False), *buffers(remove_duplicate=False))
        if not is_lazy(tensor) and tensor.layout is torch.strided
    }


def attributes(model: Any) -> dict[str, Any]:
    """All that its modules hold beside their weights, submodules and hooks, by name."""
    modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in modules
        for name, value in vars(module).items()
        if name not in _OF_EVERY_MODULE
    }


def state(model: Any) -> dict[str, torch.Tensor]:
    """The weights, and the tensors that modules hold as plain attributes."""
    return weights(model) | {name: v for name, v in attributes(model).items() if is_dense(v)}


@dataclass(frozen=True)
class _Varied:
    tensor: torch.Tensor
    values: torch.Tensor
    trained: bool

    @property
    def lasts(self) -> bool:
        """Whether it still starts with the value that it was given. It may have been cast."""
        return math.isclose(first_in(self.tensor.detach()), first_in(self.values), rel_tol=_CAST)

    @property
    def share_kept(self) -> float:
        """How many of its values last. `__init__` may set a part, as in a forget gate's bias."""
        if self.tensor.numel() != self.values.numel():
            return 0.0
        return 1 - len(self.edits) / self.values.numel()

    @property
    def edits(self) -> torch.Tensor:
        """The values that have been set since."""
        given = self.values.flatten()
        now = self.tensor.detach().flatten().to(given)
        return now[~torch.isclose(now, given, _CAST, 0)]


class ConstantWeights(TorchFunctionMode):
    """Varies the trainable parameters and the running statistics that are made as constants."""

    def __init__(
        self,
        seed: int,
        only: Container[Constant] | None = None,
        *,
        any_order: bool = False,
        apart: int | None = None,
        copied: Container[Constant] | None = None,
    ) -> None:
        """With `any_order`, the values do not depend on the order in which the weights are made,
        but for the weight that `apart` others like it came before.

        A solution may use `copy_` to pack values that must stay, such as zeros for a bias that the
        reference lacks. So it gets as `copied` the constants that the reference sets in this way.
        """
        super().__init__()
        self._seed = seed
        self._only = only
        self._any_order, self._apart = any_order, apart
        self._may_copy = copied
        self.copied: set[Constant] = set()
        self.has_repeats = False
        """Whether two weights were alike, so that their values depend on their order."""
        self._empty: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._trained: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = (
            weakref.WeakKeyDictionary()
        )
        self._varied: defaultdict[Constant, list[_Varied]] = defaultdict(list)

    def vary_in(self, construct: Callable[[], Any]) -> Any:
        if self._only is not None and not self._only:
            return construct()
        with contextlib.ExitStack() as stack:
            stack.enter_context(hooks.register_module_parameter_registration_hook(self._register))
            stack.enter_context(hooks.register_module_buffer_registration_hook(self._register))
            with self:
                model = construct()
        return self.vary(model, scalars=False)  # By now a random scalar would pass for a constant.

    def vary(self, model: Any, *, scalars: bool = True) -> Any:
        """Those of a model that has been made."""
        for name, tensor in weights(model).items():
            if is_learned(name, tensor) and (scalars or can_tell(tensor)):
                self._watch(tensor)
        return model

    @property
    def touched(self) -> set[Constant]:
        """Those that were varied."""
        return set(self._varied)

    @property
    def constants(self) -> set[Constant]:
        """Those that were varied, and were not overwritten afterwards."""
        return {constant for constant, _ in self._lasting}

    def starts_in(self, model: Any) -> dict[str, float]:
        """For each varied weight's name, the constant that it had."""
        return {name: value for name, value, _ in self._named(model)}

    def patterns_in(self, model: Any) -> set[str]:
        """The varied weights in which `__init__` went on to set a part to another number."""
        return {name for name, value, each in self._named(model) if (each.edits != value).any()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _SET_DATA:
            func(*args)
            # A varied scalar looks like a new constant after `.half()` or `.to()`.
            if not any(v.tensor is args[0] and v.lasts for v in self._scalars()):
                self._register(None, "", args[0])
            return None
        result = func(*args, **(kwargs or {}))
        if func is torch.empty and is_dense(result):
            self._empty.add(result.untyped_storage())
        elif is_dense(result) and (func in _FILLS or func in _COMPUTES):
            storage = result.untyped_storage()
            self._empty.discard(storage)
            is_whole = result.nbytes == storage.nbytes()  # A padding row is not.
            if storage in self._trained and is_whole and (func in _FILLS or can_tell(result)):
                self._vary(result, by_copy=func is torch.Tensor.copy_)
        return result

    @functools.cached_property
    def _lasting(self) -> list[tuple[Constant, _Varied]]:
        """It reads every varied weight, and is first asked for once the model has been made."""
        return [
            (c, v) for c, varied in self._varied.items() for v in varied if v.share_kept >= _SOME
        ]

    def _named(self, model: Any) -> list[tuple[str, float, _Varied]]:
        found = {each.tensor.data_ptr(): (value, each) for (_, value), each in self._lasting}
        return [
            (n, *found[t.data_ptr()]) for n, t in weights(model).items() if t.data_ptr() in found
        ]

    def _scalars(self) -> Iterator[_Varied]:
        return (v for (size, _), varied in self._varied.items() if size == 1 for v in varied)

    def _register(self, module: object, name: str, tensor: torch.Tensor | None) -> None:
        if tensor is None or not is_learned(name, tensor):
            return
        storage = tensor.untyped_storage()
        if storage in self._empty:  # Its fresh pages may be zeros. Wait until it is filled.
            self._trained[storage] = tensor.requires_grad
        elif storage not in self._trained:
            self._watch(tensor)

    def _watch(self, tensor: torch.Tensor) -> None:
        self._trained[tensor.untyped_storage()] = tensor.requires_grad
        self._vary(tensor)

    def _vary(self, tensor: torch.Tensor, *, by_copy: bool = False) -> None:
        values = tensor.detach()
        if (value := constant_in(values)) is None:
            return
        constant, trained = (values.numel(), value), self._trained[values.untyped_storage()]
        if by_copy and self._may_copy is not None and constant not in self._may_copy:
            return
        if self._only is None or constant in self._only:
            if by_copy:
                self.copied.add(constant)
            others = self._varied[constant]
            before = sum(v.trained == trained and v.lasts for v in others)
            self.has_repeats |= before > 0
            number = int(before == self._apart) if self._any_order else before
            values.copy_(_uneven(values.shape, value, (self._seed, trained, number)))
            others.append(_Varied(tensor, values.to("cpu", torch.float32, copy=True), trained))


def constant_in(tensor: torch.Tensor) -> float | None:
    """The finite number that every element holds, if there is one."""
    value = first_in(tensor)
    ends_agree = math.isfinite(value) and _last_in(tensor) == value
    return value if ends_agree and bool((tensor == value).all()) else None


def _uneven(shape: torch.Size, value: float, key: object) -> torch.Tensor:
    """Of the constant's sign and no larger, unless that is small enough to hide a branch."""
    seed = random.Random(repr((key, shape.numel(), value))).getrandbits(62)
    draws = torch.rand(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    if value:
        return math.copysign(max(abs(value), 0.5), value) * (0.5 + draws / 2)
    fan_in = shape.numel() // next((size for size in shape if size > 1), 1)
    return torch.where(draws < 0.5, draws - 1, draws) / (2 * math.sqrt(fan_in))


def is_learned(name: str, tensor: torch.Tensor) -> bool:
    """Any other constant may be part of the model's definition, as a box filter is."""
    if is_lazy(tensor) or not is_dense(tensor) or tensor.is_meta or 0 in tensor.stride():
        return False
    learned = tensor.requires_grad or _STATISTIC.search(name.rpartition(".")[2])
    return bool(learned and tensor.is_floating_point() and tensor.numel())


def can_tell(tensor: torch.Tensor) -> bool:
    """Whether its values show if it is a constant. Any scalar but 0 and 1 may be a random one."""
    if not tensor.is_floating_point() or not tensor.numel():
        return False
    return tensor.numel() > 1 or first_in(tensor.detach()) in (0, 1)


def clones(tensors: dict[str, torch.Tensor]) -> list[str]:
    """The random weights that start as copies of earlier ones, as `nn.TransformerEncoder`'s do."""
    firsts: dict[object, torch.Tensor] = {}
    names = []
    for name, tensor in tensors.items():
        if tensor.requires_grad and tensor.is_floating_point() and tensor.numel() > 1:
            values = tensor.detach()
            ends = first_in(values), _last_in(values)
            first = firsts.setdefault((values.shape, ends), values)
            is_other = first.data_ptr() != values.data_ptr() and ends[0] != ends[1]
            if is_other and torch.equal(first, values):
                names.append(name)
    return names


def first_in(tensor: torch.Tensor) -> float:
    return float(tensor[(0,) * tensor.dim()])


def _last_in(tensor: torch.Tensor) -> float:
    return float(tensor[(-1,) * tensor.dim()])
