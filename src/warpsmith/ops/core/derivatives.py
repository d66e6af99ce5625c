"""The derivatives that no kernel gives, taken from an operator's plain PyTorch definition."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Tensors = dict[int, Tensor]
"""Some of a call's tensors, by their position among its arguments or results."""


@dataclass(frozen=True)
class BackwardCall:
    """A call of a backward pass, whose `arguments` are (*grads, *kept, *inputs, *options)."""

    definition: Callable[..., Any]
    arguments: Sequence[Any]
    needs: Sequence[bool]
    grad_count: int
    kept_count: int

    def gradients(self, replaced: Tensors | None = None) -> Tensors:
        """What the pass returns, by position among the inputs."""
        arguments = _replace(self.arguments, replaced or {})

        def outputs(inputs: Tensors) -> Tensors:
            results = self.definition(*_replace(arguments, inputs)[self.grad_count :])
            return dict(enumerate(as_tuple(results)))

        inputs = {i: arguments[i] for i in self._wanted}
        found = _pull_back(outputs, inputs, {i: arguments[i] for i in self._given})
        return {i - self.grad_count - self.kept_count: gradient for i, gradient in found.items()}

    def second_derivatives(self, cotangents: Sequence[Tensor | None]) -> Tensors:
        """The gradients of the pass's own arguments."""
        moving = {i: self.arguments[i] for i in (*self._given, *self._wanted)}
        seeds = {i: c for i, c in enumerate(cotangents) if c is not None and self.needs[i]}
        return _pull_back(self.gradients, moving, seeds) if seeds else {}

    @property
    def _given(self) -> list[int]:
        return [i for i in range(self.grad_count) if self.arguments[i] is not None]

    @property
    def _wanted(self) -> list[int]:
        first = self.grad_count + self.kept_count
        return [first + i for i, needed in enumerate(self.needs) if needed]


class FormulaCall(BackwardCall):
    """The same where `definition` is the backward pass itself, of an operator with one input.
    Its `arguments` are (*grads, *kept, *options), and `kept` takes gradients."""

    def gradients(self, replaced: Tensors | None = None) -> Tensors:
        return {0: self.definition(*_replace(self.arguments, replaced or {}))}

    @property
    def _wanted(self) -> list[int]:
        return list(range(self.grad_count, self.grad_count + self.kept_count))


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


def _replace(arguments: Sequence[Any], replaced: Tensors) -> list[Any]:
    return [replaced.get(i, value) for i, value in enumerate(arguments)]


def _pull_back(function: Callable[[Tensors], Tensors], inputs: Tensors, seeds: Tensors) -> Tensors:
    """The gradients of `inputs`, given those of the results that `seeds` names."""

    def seeded(inputs: Tensors) -> Tensors:
        results = function(inputs)
        return {i: results[i] for i in seeds}

    if torch._C._are_functorch_transforms_active():
        found: Tensors = torch.func.vjp(seeded, inputs)[1](seeds)[0]
        return found
    # Plain autograd where it can be, since torch.func refuses to run under checkpointing's hooks.
    # Fresh views keep it from following one input into another.
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        roots = {
            i: tensor.view_as(tensor) if tensor.requires_grad else tensor.clone().requires_grad_()
            for i, tensor in inputs.items()
        }
        results = {i: result for i, result in seeded(roots).items() if result.requires_grad}
    gradients = torch.autograd.grad(
        list(results.values()),
        list(roots.values()),
        [seeds[i] for i in results],
        create_graph=differentiable,
        materialize_grads=True,
    )
    return dict(zip(roots, gradients, strict=True))
