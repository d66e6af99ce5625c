"""The operators for a temperature that changes between the calls of a compiled function.

torch.compile makes a float argument of an operator a constant, and compiles again for each value.
These take it as a tensor on the CPU instead, which they can read with no wait for the GPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warpsmith.ops.core.registration import Function, Pass, gradients_like, register
from warpsmith.ops.token_log_probs import definition, linear
from warpsmith.ops.token_log_probs.definition import Options
from warpsmith.ops.token_log_probs.passes import STATISTICS, allocate_results


def varies(temperature: float) -> bool:
    """Whether torch.compile is tracing it as a symbol, as it does from the second value on."""
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # It takes long to import.

    return not has_static_value(temperature) and temperature != 1


def _register(
    name: str, inputs: str, later: tuple[None, ...], allocate: Function, plain: Function
) -> Callable[..., Any]:
    """`later` has the options that the operator `name` takes after the temperature."""

    def fixed(*arguments: Any) -> tuple[Any, ...]:
        *tensors, temperature, ignore_index, softcap = arguments
        return (*tensors, ignore_index, softcap, temperature.item(), *later)

    forward = getattr(torch.ops.warpsmith, name).default
    backward = getattr(torch.ops.warpsmith, f"{name}_backward").default
    operator = register(
        f"{name}_annealed",
        inputs=inputs,
        constants="Tensor labels, Tensor temperature",
        options="int ignore_index, float? softcap",
        **STATISTICS,
        forward=Pass(lambda *a: forward(*fixed(*a)), allocate_results),
        backward=Pass(lambda *a: backward(*fixed(*a[:-1]), a[-1]), allocate),
        definition=lambda *a: plain(*fixed(*a[3:])),
        composite=True,
    )

    def call(*arguments: Any) -> Any:
        *tensors, ignore_index, softcap, temperature = arguments
        # torch.compile keeps a symbol that multiplies a tensor, but not one that fills it.
        as_tensor: Tensor = torch.ones((), dtype=torch.float64, device="cpu") * temperature
        return operator(*tensors, as_tensor, ignore_index, softcap)

    return call


token_log_probs = _register(
    "token_log_probs",
    "Tensor logits",
    (None,),
    lambda *a: torch.empty_like(a[6]),
    lambda logits, labels, *rest: definition.token_log_probs(logits, labels, Options(*rest))[:3],
)
in_chunks = _register(
    "linear_token_log_probs",
    "Tensor hidden, Tensor weight, Tensor? bias",
    (),
    lambda *a: gradients_like(a[6:9], a[-1]),
    linear.whole,
)
