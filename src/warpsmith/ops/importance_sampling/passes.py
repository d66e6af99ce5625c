"""The kernels' forward and backward passes, and their registration with PyTorch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from warpsmith.ops.core.registration import Pass, gradients_like, register
from warpsmith.ops.importance_sampling import definition
from warpsmith.ops.importance_sampling.plan import plan_backward, plan_forward
from warpsmith.runtime.program import planned

Maybe = Tensor | None
Inputs = tuple[Tensor, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe]
"""The samples, the mixture's three tensors, q's two, and the log weights."""

_prepare_forward = planned(plan_forward)
_prepare_backward = planned(plan_backward)


def estimate(inputs: Inputs, normalizer: Maybe = None) -> tuple[Tensor, Tensor, Tensor]:
    flat = _flattened(inputs)
    program = _prepare_forward(flat)
    outputs = _allocate_estimate(inputs[0])
    program(*flat, *outputs, normalizer, None)
    return outputs


def log_prob(samples: Tensor, mix_weights: Tensor, mix_mus: Tensor, mix_stds: Tensor) -> Tensor:
    flat = _flattened((samples, mix_weights, mix_mus, mix_stds, None, None, None))
    program = _prepare_forward(flat)
    out = _allocate_log_prob(samples)
    program(*flat, None, None, None, None, out)
    return out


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
    return samples.new_empty((*samples.shape[:-2], 2), dtype=torch.float32)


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
    program = _prepare_backward(flat, any(1 <= i <= 5 for i in wanted))
    dense = [None if tensor is None else tensor.contiguous() for tensor in (*kept, *grads)]
    program(*flat, *dense, *(wanted.get(i) for i in range(len(inputs))))
    return gradients


_MIXTURE = "Tensor samples, Tensor mix_weights, Tensor mix_mus, Tensor mix_stds"
_ESTIMATE = ["mean", "ess", "log_evidence"]
_KEPT = ["mean", "ess", "normalizer"]

importance_sampling = register(
    "importance_sampling",
    inputs=f"{_MIXTURE}, Tensor q_mu, Tensor q_std",
    outputs=_ESTIMATE,
    side_outputs=["normalizer"],
    kept=_KEPT,
    forward=Pass(lambda *inputs: _weigh((*inputs, None)), _allocate_weighed, batched=1),
    backward=Pass(
        lambda *a: _backward((*a[6:12], None), a[3:6], (*a[:3], None), a[12]),
        lambda *a: gradients_like(a[6:12], a[12]),
    ),
    definition=lambda *a: definition.importance_sampling(*a[3:]),
)

mixture_log_prob = register(
    "mixture_log_prob",
    inputs=_MIXTURE,
    outputs=["log_prob"],
    forward=Pass(log_prob, _allocate_log_prob, batched=1),
    backward=Pass(
        lambda *a: _backward((*a[1:5], None, None, None), [None] * 3, [None] * 3 + [a[0]], a[5]),
        lambda *a: gradients_like(a[1:5], a[5]),
    ),
    definition=definition.mixture_log_prob,
)

self_normalize = register(
    "self_normalize",
    inputs="Tensor values, Tensor log_weights",
    outputs=_ESTIMATE,
    side_outputs=["normalizer"],
    kept=_KEPT,
    forward=Pass(lambda v, w: _weigh((v, *[None] * 5, w)), _allocate_weighed, batched=2),
    backward=Pass(
        lambda *a: _backward((a[6], *[None] * 5, a[7]), a[3:6], (*a[:3], None), a[8]),
        lambda *a: gradients_like(a[6:8], a[8]),
    ),
    definition=lambda *a: definition.self_normalize(*a[3:]),
)
