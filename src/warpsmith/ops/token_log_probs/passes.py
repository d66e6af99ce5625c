"""The kernels' forward and backward passes, and their registration with PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warpsmith.ops.core.checks import accumulator
from warpsmith.ops.core.registration import Pass, register
from warpsmith.ops.token_log_probs import definition
from warpsmith.ops.token_log_probs.definition import Options
from warpsmith.ops.token_log_probs.plan import (
    plan_cross_entropy,
    plan_mean_loss,
    plan_token_log_probs,
)
from warpsmith.runtime.loaded_plan import planned

STATISTICS: dict[str, Any] = {
    "outputs": ["log_prob", "entropy", "logsumexp"],
    "side_outputs": ["top", "log_sum"],
    "kept": ["entropy", "top", "log_sum"],
}
"""For `register`: the results of an operator that gives `Statistics`."""


def allocate_results(rows: Tensor, *_: object) -> tuple[Tensor, ...]:
    """Each loss gives five numbers for each token."""
    dtype = accumulator(rows.dtype)
    return tuple([rows.new_empty(rows.shape[:-1], dtype=dtype) for _ in range(5)])


def _passes(
    planner: Callable[..., Any], received: int, constants: int, options: Callable[..., Options]
) -> dict[str, Any]:
    """The backward pass gets `received` tensors before the logits, and both get `constants`
    after them: the labels, and any weights of the classes."""
    prepare = planned(planner)

    def forward(logits: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        results = allocate_results(logits)
        tensors = (logits, *results, *rest[:constants])
        prepare(tensors, options(*rest[constants:]), False)(*tensors)
        return results

    def backward(*arguments: Any) -> Tensor:
        logits, *rest, _needs = arguments[received:]
        tensors = (logits, torch.empty_like(logits), *arguments[:received], *rest[:constants])
        prepare(tensors, options(*rest[constants:]), True)(*tensors)
        gradient: Tensor = tensors[1]
        return gradient

    return {
        "forward": Pass(forward, allocate_results, batched=2),
        "backward": Pass(backward, lambda *a: torch.empty_like(a[received]), batched=received + 2),
    }


def _loss_options(ignore_index: int, softcap: float | None, smoothing: float, z: float) -> Options:
    return Options(ignore_index, softcap, label_smoothing=smoothing, z_loss=z)


_prepare_mean = planned(plan_mean_loss)


def _allocate_mean(loss: Tensor, _count: Tensor) -> tuple[Tensor, Tensor]:
    return loss.new_empty(loss.shape[:-1]), loss.new_empty(loss.shape[:-1])


def _mean(loss: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    results = _allocate_mean(loss, count)
    _prepare_mean((loss, count, *results))(loss, count, *results)
    return results


def _mean_backward(grad: Tensor, total: Tensor, loss: Tensor, *_: object) -> Tensor:
    return (grad / total).unsqueeze(-1).expand_as(loss)


token_log_probs = register(
    "token_log_probs",
    inputs="Tensor logits",
    constants="Tensor labels",
    options="int ignore_index, float? softcap, float temperature, int? vocab_start",
    **STATISTICS,
    **_passes(plan_token_log_probs, 6, 1, Options),
    definition=lambda *a: definition.token_log_probs(a[3], a[4], Options(*a[5:]))[:3],
)
cross_entropy = register(
    "cross_entropy",
    inputs="Tensor logits",
    constants="Tensor labels, Tensor? weight",
    options="int ignore_index, float? softcap, float label_smoothing, float z_loss",
    outputs=["loss"],
    side_outputs=["count", "mass", "top", "log_sum"],
    kept=["count", "mass", "top", "log_sum"],
    **_passes(plan_cross_entropy, 5, 2, _loss_options),
    definition=lambda *a: definition.cross_entropy(a[4], a[5], a[6], _loss_options(*a[7:]))[0],
)
mean_loss = register(
    "mean_loss",
    inputs="Tensor loss",
    constants="Tensor count",
    outputs=["mean"],
    side_outputs=["total"],
    kept=["total"],
    forward=Pass(_mean, _allocate_mean, batched=2),
    backward=Pass(_mean_backward, _mean_backward, batched=4),
    definition=lambda total, loss, _count: loss.sum(-1) / total,
)
