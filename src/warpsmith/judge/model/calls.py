"""One call of a model, and all that it leaves behind: outputs, changed tensors and gradients."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import keystr, tree_flatten, tree_leaves_with_path

from warpsmith.judge.model import graphs, weights
from warpsmith.judge.model.outputs import Leaf, flatten, tensors


@dataclass(frozen=True)
class Watch:
    """What is compared beside the outputs. Inputs go by their place among the leaves."""

    written: tuple[int, ...] = ()
    state: tuple[str, ...] = ()
    input_gradients: tuple[int, ...] = ()
    weight_gradients: tuple[str, ...] = ()
    strided_cotangents: bool = False
    keeps_state: bool = False
    """Whether the model carries tensors over to its next call, whose gradients must stop there."""

    @property
    def has_gradients(self) -> bool:
        return bool(self.input_gradients or self.weight_gradients)


@dataclass(frozen=True)
class Holder:
    """Where a model keeps one of the reference's weights."""

    name: str | None
    """None if its namesake holds something else, such as the weight with a norm folded in."""
    part: Callable[[torch.Tensor], torch.Tensor] = lambda whole: whole
    """Takes it out of a tensor that stacks several, or turns it round."""


class Call:
    """Making it prepares all that can be, so that a timer around `run` sees only the model."""

    def __init__(
        self,
        model: Any,
        inputs: list[Any],
        watch: Watch,
        seed: int,
        holders: Mapping[str, Holder] = {},
        outputs_like: Mapping[str, torch.Tensor] = {},
    ) -> None:
        self._model, self._inputs, self._watch, self._seed = model, inputs, watch, seed
        self._holders = holders
        self._sources: dict[str, torch.Tensor] = {}
        self._gradients: dict[str, torch.Tensor | None] = {}
        self.cotangents = {path: self._cotangent(path, like) for path, like in outputs_like.items()}
        if watch.has_gradients:
            self._require_gradients()

    def run(self) -> Any:
        if not self._watch.has_gradients:
            return self._model(*self._inputs)
        with torch.enable_grad():
            output = self._model(*self._inputs)
            ends = {path: t for path, t in tensors(flatten(output)).items() if t.requires_grad}
            for path, end in ends.items():
                if path not in self.cotangents or self.cotangents[path].shape != end.shape:
                    self.cotangents[path] = self._cotangent(path, end)
            if ends and self._sources:
                starts, given = list(self._sources.values()), [self.cotangents[p] for p in ends]
                found = torch.autograd.grad(list(ends.values()), starts, given, allow_unused=True)
                self._gradients = dict(zip(self._sources, found, strict=True))
        return output

    def detach_state(self) -> None:
        """As a training loop does, since a graph can't be gone through twice."""
        if self._watch.keeps_state and self._watch.has_gradients:
            graphs.detach_in(self._model)

    def leaves(self, output: Any) -> dict[str, Leaf]:
        """By path: `output[0]`, `inputs[1]`, `self.norm.running_mean` or `inputs[0].grad`."""
        self.detach_state()
        leaves = flatten(output)
        others: dict[str, torch.Tensor | None] = dict(self._gradients)
        if self._watch.written:
            inputs = inputs_by_path(self._inputs)
            others |= (inputs[i] for i in self._watch.written)
        others |= self._state(self._watch.state)
        for path, tensor in others.items():
            if tensor is not None:
                if holder := self._holders.get(path.removeprefix("self.").removesuffix(".grad")):
                    tensor = holder.part(tensor)
                # A solution may hold a weight with other axes of size 1.
                leaves |= flatten(tensor.squeeze() if path.startswith("self.") else tensor, path)
        return leaves

    def overwrote_a_cotangent(self) -> bool:
        """By their values, since a kernel's write leaves a tensor's version as it was."""
        return any(
            not torch.equal(given, self._cotangent(path, given))
            for path, given in self.cotangents.items()
        )

    def _require_gradients(self) -> None:
        paths = [path for path, _ in inputs_by_path(self._inputs)]
        leaves, structure = tree_flatten(self._inputs)
        for i in self._watch.input_gradients:
            leaves[i] = self._sources[f"{paths[i]}.grad"] = leaves[i].detach().requires_grad_()
            if i in self._watch.written:  # Autograd allows no write to a leaf.
                with torch.enable_grad():
                    leaves[i] = leaves[i].clone()
        self._inputs = structure.unflatten(leaves)
        found = self._state(self._watch.weight_gradients).items()
        self._sources |= {f"{path}.grad": tensor for path, tensor in found if tensor.requires_grad}

    def _state(self, names: tuple[str, ...]) -> dict[str, torch.Tensor]:
        held = weights.state(self._model) if names else {}
        own = {f"self.{name}": self._holders.get(name, Holder(name)) for name in names}
        return {path: held[holder.name] for path, holder in own.items() if holder.name in held}

    def _cotangent(self, path: str, like: torch.Tensor) -> torch.Tensor:
        """Random values that every float dtype holds exactly."""
        generator = torch.Generator(like.device).manual_seed(self._seed + zlib.crc32(path.encode()))
        draws = torch.randint(
            -128, 129, like.shape, generator=generator, device=like.device, dtype=torch.int16
        )
        if self._watch.strided_cotangents:
            pairs = torch.zeros(*like.shape[::-1], 2, dtype=like.dtype, device=like.device)
            return pairs[..., 0].permute([*reversed(range(like.dim()))]).copy_(draws).div_(64)
        return draws.to(like.dtype).div_(64)


class Observer(TorchDispatchMode):
    """A dispatch mode that does not load Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def inputs_by_path(inputs: list[Any]) -> list[tuple[str, Any]]:
    return [(f"inputs{keystr(path)}", leaf) for path, leaf in tree_leaves_with_path(inputs)]
