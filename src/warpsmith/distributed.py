"""The reductions over data that is sharded across the ranks of `torch.distributed`.

Each function runs the local kernel and then gathers the ranks' small partial results, once. Every
rank gets the same result, and should compute the same loss from it. The backward pass then needs no
collective, and gives each rank the gradient of its own shard. A tensor that all ranks share, such
as a mixture's parameters, gets the shard's part of its gradient: sum those over the ranks.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from warpsmith.ops.core.checks import accumulator, check_tensors
from warpsmith.ops.core.routes import can_read_values
from warpsmith.ops.importance_sampling.checks import check_importance, check_weighted
from warpsmith.ops.importance_sampling.definition import Estimate, Weighed
from warpsmith.ops.importance_sampling.function import (
    undo_autocast,
    weigh_samples,
    weigh_values,
    without_mean,
)
from warpsmith.ops.importance_sampling.problem import RANKS
from warpsmith.ops.logsumexp.function import (
    dims_from_end,
    logsumexp_with_residual,
    result_dtype,
    unrounded_logsumexp,
)
from warpsmith.ops.token_log_probs import checks as token_checks
from warpsmith.ops.token_log_probs import slices
from warpsmith.ops.token_log_probs.definition import Options, TokenLogProbs

__all__ = ["importance_sampling", "logsumexp", "self_normalize", "token_log_probs"]


def logsumexp(
    x: Tensor,
    dim: int | Sequence[int],
    group: "dist.ProcessGroup | None" = None,
    *,
    keepdim: bool = False,
) -> Tensor:
    """`warpsmith.logsumexp` of all ranks' `x` joined along `dim`. A shard may be empty."""
    check_tensors(x=x)
    local = logsumexp_with_residual(x, dims_from_end(dim, x.ndim), keepdim)
    rounded, residuals = _gather(torch.stack(local), group).unbind(1)
    # Far from zero the ranks' shares lie in the residuals, which only a small number can take in.
    shift = rounded.detach().logsumexp(0).nan_to_num(0, 0, 0)
    rest = unrounded_logsumexp(rounded - shift + residuals, (-rounded.ndim,), False)
    return (shift + rest).to(result_dtype(x))


def importance_sampling(
    samples: Tensor,
    mix_weights: Tensor,
    mix_mus: Tensor,
    mix_stds: Tensor,
    q_mu: Tensor,
    q_std: Tensor,
    group: "dist.ProcessGroup | None" = None,
) -> Estimate:
    """`warpsmith.importance_sampling` over all ranks' samples. A rank may have none."""
    check_tensors(samples=samples, mix_weights=mix_weights, mix_mus=mix_mus, mix_stds=mix_stds)
    check_tensors(q_mu=q_mu, q_std=q_std)
    tensors = (samples, mix_weights, mix_mus, mix_stds, q_mu, q_std)
    tensors = undo_autocast(tensors) or tensors
    check_importance(*tensors, allow_empty=True)
    return _estimate(weigh_samples, tensors, group)


def self_normalize(
    values: Tensor | None, log_weights: Tensor, group: "dist.ProcessGroup | None" = None
) -> Estimate:
    """`warpsmith.self_normalize` over all ranks' values. A rank may have none."""
    if values is None:
        return without_mean(
            functools.partial(self_normalize, group=group), log_weights, allow_empty=True
        )
    check_tensors(values=values, log_weights=log_weights)
    values, log_weights = undo_autocast((values, log_weights)) or (values, log_weights)
    check_weighted(values, log_weights, allow_empty=True)
    return _estimate(weigh_values, (values, log_weights), group)


def token_log_probs(
    logits: Tensor,
    labels: Tensor,
    vocab_start: int,
    group: "dist.ProcessGroup | None" = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> TokenLogProbs:
    """`warpsmith.token_log_probs` where each rank has a slice of the vocabulary, perhaps empty.

    Ours starts at the class `vocab_start`. All ranks pass the same `labels`.
    """
    check_tensors(logits=logits, labels=labels)
    options = token_checks.token_options(temperature, softcap, ignore_index)
    options = options._replace(vocab_start=token_checks.checked_start(vocab_start))
    token_checks.check_logits("logits", logits, allow_empty=True)
    labels = token_checks.checked_labels("labels", labels, "logits", logits)
    own = slices.reduce_slice(logits.detach(), labels, options)
    whole, outside = slices.merge(_gather(own, group), labels, options)
    if can_read_values(labels):
        token_checks.refuse_labels(
            "labels", labels, outside, "lie in exactly one rank's slice", ignore_index
        )
    return TokenLogProbs(*_FromSlice.apply(logits, labels, options, *whole))


class _FromSlice(torch.autograd.Function):
    """Ties the whole vocabulary's statistics to this rank's logits."""

    @staticmethod
    def forward(_logits: Tensor, _labels: Tensor, _options: Options, *whole: Tensor) -> Any:
        return tuple(result.clone() for result in whole[:3])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        logits, labels, ctx.options, _, entropy, _, top, log_sum = inputs
        ctx.save_for_backward(entropy, top, log_sum, logits, labels)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        *kept, logits, labels = ctx.saved_tensors
        return slices.slice_gradient(grads, kept, logits, labels, ctx.options), *[None] * 7


def _estimate(
    weigh: Callable[..., Weighed], tensors: Sequence[Tensor], group: "dist.ProcessGroup | None"
) -> Estimate:
    samples = tensors[0]
    count = samples.shape[-2]
    mean, ess, log_evidence, normalizer = weigh(*tensors) if count else _weightless(tensors)
    top, total = normalizer[..., :2].double().unbind(-1)
    void = total == 0
    # The sum keeps its exact value, and takes its gradient from log_evidence = top + log(sum / N).
    log_evidence = log_evidence.masked_fill(log_evidence.isinf(), 0)
    total = total * (log_evidence - log_evidence.detach()).double().exp()
    squares = total.square() / ess.masked_fill(void, 1)
    moments = total.unsqueeze(-1) * mean.masked_fill(void.unsqueeze(-1), 0)
    scalars = torch.stack((top, torch.full_like(top, count), total, squares), -1)

    states = _gather(torch.cat((scalars, moments), -1), group)
    tops, counts = states[..., 0].detach(), states[..., 1].detach().sum(0)
    # Only a rank with no samples waits for the others' counts.
    if count == 0 and not counts.all():
        raise ValueError("an estimate needs at least one sample, and no rank has any")
    top = tops.amax(0)
    shrink = (tops - top).exp()
    total = (states[..., 2] * shrink).sum(0)
    void = total == 0
    safe_total = total.masked_fill(void, 1)
    mean = (states[..., 4:] * shrink.unsqueeze(-1)).sum(0) / safe_total.unsqueeze(-1)
    results = (
        mean.masked_fill(void.unsqueeze(-1), math.nan),
        total.square() / (states[..., 3] * shrink.square()).sum(0).masked_fill(void, 1),
        (top + (safe_total / counts).log()).masked_fill(void, -math.inf),
    )
    return Estimate(*(result.to(accumulator(samples.dtype)) for result in results))


def _weightless(tensors: Sequence[Tensor]) -> Weighed:
    """The estimate from no samples, tied to the inputs so that their gradients are zeros."""
    samples = tensors[0]
    # Each of the others adds zeros with its leading dimensions.
    ranked = zip(tensors[1:], RANKS[1:], strict=False)
    zeros = (t.flatten(-rank)[..., :0].sum(-1, keepdim=True) for t, rank in ranked)
    mean = samples.sum(-2) + sum(zeros)
    zero = mean.sum(-1)
    normalizer = samples.new_zeros((*zero.shape, 2), dtype=torch.float64)
    normalizer[..., 0] = torch.finfo(torch.float64).min
    return Weighed(mean, zero, zero, normalizer)


def _gather(local: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    """All ranks' tensors, stacked in the order of the ranks. Gradient flows to ours alone."""
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError(
            "warpsmith.distributed needs a process group: "
            "call torch.distributed.init_process_group first"
        )
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError("group must be one that this process belongs to")
    sent = local.detach().reshape(-1).contiguous()
    received = [torch.empty_like(sent) for _ in range(dist.get_world_size(group))]
    dist.all_gather(received, sent, group=group)
    parts = [part.view(local.shape) for part in received]
    parts[rank] = local
    return torch.stack(parts)
