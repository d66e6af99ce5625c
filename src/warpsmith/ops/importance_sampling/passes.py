"""The kernels' forward and backward passes, and their registration with PyTorch."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from warpsmith.ops.core.registration import Pass, gradients_like, register
from warpsmith.ops.core.routes import records_gradient
from warpsmith.ops.importance_sampling import definition
from warpsmith.ops.importance_sampling.checks import broadcast
from warpsmith.ops.importance_sampling.plan import keeps_densities, plan_backward, plan_forward
from warpsmith.ops.importance_sampling.problem import RANKS
from warpsmith.runtime.loaded_plan import planned
from warpsmith.runtime.plan import VECTOR_BYTES, round_up

Maybe = Tensor | None
Inputs = tuple[Any, ...]
"""The samples, the mixture's three tensors, q's two, and the log weights; None if absent."""

_PARAMETERS = range(1, 6)

_prepare_forward = planned(plan_forward)
_prepare_backward = planned(plan_backward)


def estimate(inputs: Inputs, normalizer: Maybe = None) -> tuple[Tensor, Tensor, Tensor]:
    flat = _flattened(inputs)
    launch = _prepare_forward(flat, normalizer is not None)
    outputs = _allocate_estimate(inputs)
    launch(*flat, *outputs, normalizer)
    return outputs


def log_prob(*inputs: Tensor, densities: Maybe = None) -> Tensor:
    """Of the samples and the mixture's three tensors."""
    flat = _flattened((*inputs, None, None, None))
    launch = _prepare_forward(flat, densities is not None)
    out = _allocate_log_prob(*inputs)
    launch(*flat, None, None, None, None, out, densities)
    return out


def given(values: Tensor, log_weights: Tensor) -> Inputs:
    return (values, None, None, None, None, None, log_weights)


def is_flat(inputs: Inputs) -> bool:
    """Whether no input has more than one leading dimension."""
    return all(t is None or t.ndim <= rank + 1 for t, rank in zip(inputs, RANKS, strict=False))


def _batch(inputs: Inputs) -> tuple[int, ...]:
    """The leading dimensions, broadcast."""
    ranked = zip(inputs, RANKS, strict=False)
    return reduce(broadcast, [t.shape[:-rank] for t, rank in ranked if t is not None], ())


def _flattened(inputs: Inputs) -> Inputs:
    if is_flat(inputs):
        return inputs
    batch = _batch(inputs)

    def flatten(tensor: Tensor, rank: int) -> Tensor:
        own = tensor.shape[-rank:]
        if math.prod(tensor.shape[:-rank]) != 1:
            return tensor.expand(*batch, *own).reshape(math.prod(batch), *own)
        return tensor if tensor.ndim == rank else tensor.view(own)

    return tuple(t if t is None else flatten(t, r) for t, r in zip(inputs, RANKS, strict=True))


def _allocate_estimate(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    samples = inputs[0]
    ess = samples.new_empty(_batch(inputs), dtype=torch.float32)
    return ess.new_empty((*ess.shape, samples.shape[-1])), ess, torch.empty_like(ess)


def _allocate_normalizer(inputs: Inputs) -> Tensor:
    samples: Tensor = inputs[0]
    return samples.new_empty((*_batch(inputs), 2 + samples.shape[-1]), dtype=torch.float32)


def _allocate_weighed(*inputs: Tensor) -> tuple[Tensor, ...]:
    return (*_allocate_estimate(inputs), _allocate_normalizer(inputs))


def _allocate_log_prob(*inputs: Tensor) -> Tensor:
    return inputs[0].new_empty((*_batch(inputs), inputs[0].shape[-2]), dtype=torch.float32)


def _allocate_densities(*inputs: Tensor) -> Tensor:
    shape = (*_batch(inputs), inputs[0].shape[-2], round_up(inputs[1].shape[-1], 4))
    return inputs[0].new_empty(shape, dtype=torch.float32)


def _log_prob_with_densities(*inputs: Tensor) -> tuple[Tensor, Tensor]:
    densities = _allocate_densities(*inputs)
    return log_prob(*inputs, densities=densities), densities


def _weigh(inputs: Inputs) -> tuple[Tensor, ...]:
    normalizer = _allocate_normalizer(inputs)
    return (*estimate(inputs, normalizer), normalizer)


def _backward(
    inputs: Inputs, kept: Sequence[Maybe], grads: Sequence[Maybe], needs: Sequence[bool]
) -> tuple[Tensor, ...]:
    """`kept` and `grads` are as in arguments.cuh. `needs` has an entry for each input present."""
    present = {i: tensor for i, tensor in enumerate(inputs) if tensor is not None}
    gradients = gradients_like(list(present.values()), needs)
    wanted = {i: g for i, g, needed in zip(present, gradients, needs, strict=True) if needed}

    # Unless all batches share all parameters, the kernels write every gradient for each batch.
    batch = _batch(inputs)
    sizes = {i: math.prod(tensor.shape[: -RANKS[i]]) for i, tensor in present.items()}
    shared = all(sizes.get(i, 1) == 1 for i in _PARAMETERS)
    spread = {
        i: gradient.new_empty((*batch, *gradient.shape[-RANKS[i] :]))
        for i, gradient in wanted.items()
        if not shared and sizes[i] != math.prod(batch)
    }

    flat = _flattened(inputs)
    of_parameters = any(i in wanted for i in _PARAMETERS)
    launch = _prepare_backward(flat, 0 in wanted, of_parameters, kept[2] is not None)
    dense = [None if tensor is None else tensor.contiguous() for tensor in (*kept, *grads)]
    launch(*flat, *dense, *map((wanted | spread).get, range(len(inputs))))
    for i, of_batches in spread.items():
        wanted[i].copy_(of_batches.sum_to_size(wanted[i].shape))
    return gradients


def _importance_backward(*arguments: Any) -> tuple[Tensor, ...]:
    grads, kept, inputs, needs = arguments[:3], arguments[3:5], arguments[5:-1], arguments[-1]
    return _backward((*inputs, None), (*kept, None), (*grads, None), needs)


def _given_backward(*arguments: Any) -> tuple[Tensor, ...]:
    *grads, ess, normalizer, values, log_weights, needs = arguments
    return _backward(given(values, log_weights), (ess, normalizer, None), (*grads, None), needs)


def _log_prob_backward(grad: Tensor, densities: Maybe, *arguments: Any) -> tuple[Tensor, ...]:
    *inputs, needs = arguments
    if densities is not None and densities.data_ptr() % VECTOR_BYTES:  # A hook has moved them.
        densities = densities.clone()
    kept, grads = (None, None, densities), (None, None, None, grad)
    return _backward((*inputs, None, None, None), kept, grads, needs)


def _allocate_mixture_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    return gradients_like(arguments[-5:-1], arguments[-1])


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
    Pass(lambda *inputs: _weigh((*inputs, None)), _allocate_weighed, ranks=RANKS[:6]),
    _importance_backward,
)
self_normalize = _register_estimate(
    "self_normalize",
    "Tensor values, Tensor log_weights",
    Pass(lambda *inputs: _weigh(given(*inputs)), _allocate_weighed, batched=2),
    _given_backward,
)
_recomputing = register(
    "mixture_log_prob",
    inputs=_MIXTURE,
    outputs=["log_prob"],
    forward=Pass(log_prob, _allocate_log_prob, ranks=RANKS[:4]),
    backward=Pass(
        lambda grad, *rest: _log_prob_backward(grad, None, *rest), _allocate_mixture_gradients
    ),
    definition=definition.mixture_log_prob,
)
_keeping = register(
    "mixture_log_prob_with_densities",
    inputs=_MIXTURE,
    outputs=["log_prob"],
    side_outputs=["densities"],
    kept=["densities"],
    forward=Pass(
        _log_prob_with_densities,
        lambda *inputs: (_allocate_log_prob(*inputs), _allocate_densities(*inputs)),
        ranks=RANKS[:4],
    ),
    backward=Pass(_log_prob_backward, _allocate_mixture_gradients),
    definition=lambda _densities, *inputs: definition.mixture_log_prob(*inputs),
)


def mixture_log_prob(*inputs: Tensor) -> Tensor:
    """Inputs that want a gradient must have been checked."""
    keeps = records_gradient(*inputs) and keeps_densities(
        math.prod(_batch(inputs)), inputs[0].shape[-2], *inputs[2].shape[-2:]
    )
    log_prob: Tensor = _keeping(*inputs)[0] if keeps else _recomputing(*inputs)
    return log_prob
