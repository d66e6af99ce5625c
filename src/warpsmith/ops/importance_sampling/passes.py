"""The kernels' forward and backward passes, and their registration with PyTorch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpsmith.ops.core.registration import Pass, gradients_like, register
from warpsmith.ops.importance_sampling import definition
from warpsmith.ops.importance_sampling.plan import plan_backward, plan_forward
from warpsmith.runtime.loaded_plan import planned

Maybe = Tensor | None
Inputs = tuple[Any, ...]
"""The samples, the mixture's three tensors, q's two, and the log weights; None if absent."""

_prepare_forward = planned(plan_forward)
_prepare_backward = planned(plan_backward)


def estimate(inputs: Inputs, normalizer: Maybe = None) -> tuple[Tensor, Tensor, Tensor]:
    flat = _flattened(inputs)
    launch = _prepare_forward(flat)
    outputs = _allocate_estimate(inputs[0])
    launch(*flat, *outputs, normalizer)
    return outputs


def log_prob(samples: Tensor, mix_weights: Tensor, mix_mus: Tensor, mix_stds: Tensor) -> Tensor:
    flat = _flattened((samples, mix_weights, mix_mus, mix_stds, None, None, None))
    launch = _prepare_forward(flat)
    out = _allocate_log_prob(samples)
    launch(*flat, None, None, None, None, out)
    return out


def given(values: Tensor, log_weights: Tensor) -> Inputs:
    return (values, None, None, None, None, None, log_weights)


def _flattened(inputs: Inputs) -> Inputs:
    """With at most one batch dimension."""
    samples, log_weights = inputs[0], inputs[6]
    if samples.ndim <= 3:
        return inputs
    batches = math.prod(samples.shape[:-2])
    if log_weights is not None:
        log_weights = log_weights.reshape(batches, samples.shape[-2])
    return (samples.reshape(batches, *samples.shape[-2:]), *inputs[1:6], log_weights)


def _allocate_estimate(samples: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    *batch, _, dim = samples.shape
    ess = samples.new_empty(batch, dtype=torch.float32)
    return ess.new_empty((*batch, dim)), ess, torch.empty_like(ess)


def _allocate_normalizer(samples: Tensor) -> Tensor:
    return samples.new_empty((*samples.shape[:-2], 2 + samples.shape[-1]), dtype=torch.float32)


def _allocate_weighed(samples: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
    return (*_allocate_estimate(samples), _allocate_normalizer(samples))


def _allocate_log_prob(samples: Tensor, *_: Tensor) -> Tensor:
    return samples.new_empty(samples.shape[:-1], dtype=torch.float32)


def _weigh(inputs: Inputs) -> tuple[Tensor, ...]:
    normalizer = _allocate_normalizer(inputs[0])
    return (*estimate(inputs, normalizer), normalizer)


def _backward(
    inputs: Inputs, kept: Sequence[Maybe], grads: Sequence[Maybe], needs: Sequence[bool]
) -> tuple[Tensor, ...]:
    """`kept` and `grads` are as in backward.cu. `needs` has an entry for each input present."""
    present = [i for i, tensor in enumerate(inputs) if tensor is not None]
    gradients = gradients_like([inputs[i] for i in present], needs)
    wanted = {i: g for i, g, needed in zip(present, gradients, needs, strict=True) if needed}
    flat = _flattened(inputs)
    launch = _prepare_backward(flat, any(1 <= i <= 5 for i in wanted))
    dense = [None if tensor is None else tensor.contiguous() for tensor in (*kept, *grads)]
    launch(*flat, *dense, *(wanted.get(i) for i in range(len(inputs))))
    return gradients


def _importance_backward(*arguments: Any) -> tuple[Tensor, ...]:
    grads, kept, inputs, needs = arguments[:3], arguments[3:5], arguments[5:-1], arguments[-1]
    return _backward((*inputs, None), kept, (*grads, None), needs)


def _given_backward(*arguments: Any) -> tuple[Tensor, ...]:
    *grads, ess, normalizer, values, log_weights, needs = arguments
    return _backward(given(values, log_weights), (ess, normalizer), (*grads, None), needs)


def _log_prob_backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *inputs, needs = arguments
    return _backward((*inputs, None, None, None), (None, None), (None, None, None, grad), needs)


def _register_estimate(
    name: str, inputs: str, forward: Pass, backward: Callable[..., Any]
) -> Callable[..., Any]:
    return register(
        name,
        inputs=inputs,
        outputs=["mean", "ess", "log_evidence"],
        side_outputs=["normalizer"],
        kept=["ess", "normalizer"],
        forward=forward,
        backward=Pass(backward, lambda *arguments: gradients_like(arguments[5:-1], arguments[-1])),
        definition=lambda _ess, _normalizer, *inputs: getattr(definition, name)(*inputs),
    )


_MIXTURE = "Tensor samples, Tensor mix_weights, Tensor mix_mus, Tensor mix_stds"

importance_sampling = _register_estimate(
    "importance_sampling",
    f"{_MIXTURE}, Tensor q_mu, Tensor q_std",
    Pass(lambda *inputs: _weigh((*inputs, None)), _allocate_weighed, batched=1),
    _importance_backward,
)
self_normalize = _register_estimate(
    "self_normalize",
    "Tensor values, Tensor log_weights",
    Pass(lambda *inputs: _weigh(given(*inputs)), _allocate_weighed, batched=2),
    _given_backward,
)
mixture_log_prob = register(
    "mixture_log_prob",
    inputs=_MIXTURE,
    outputs=["log_prob"],
    forward=Pass(log_prob, _allocate_log_prob, batched=1),
    backward=Pass(_log_prob_backward, lambda _, *rest: gradients_like(rest[:-1], rest[-1])),
    definition=definition.mixture_log_prob,
)
