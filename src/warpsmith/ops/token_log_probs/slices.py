"""Token statistics from slices of the vocabulary, be they chunks of a product or ranks' shards.

Each slice is reduced alone, and the results are merged. The gradient of a slice then needs only
its own logits and the merged statistics. Nothing here is recorded by autograd.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from warpsmith.ops.core.checks import accumulator
from warpsmith.ops.core.routes import has_kernels
from warpsmith.ops.token_log_probs import definition, passes
from warpsmith.ops.token_log_probs.definition import Options, Statistics


def reduce_slice(logits: Tensor, labels: Tensor, options: Options) -> Tensor:
    """What `merge` needs of the slice that starts at `options.vocab_start`, in one tensor."""
    dtype, index = accumulator(logits.dtype), labels.long() - (options.vocab_start or 0)
    holds_label = ((index >= 0) & (index < logits.shape[-1])).to(dtype)
    if logits.shape[-1] == 0:
        logits = logits.new_full((*labels.shape, 1), -math.inf)
        options = options._replace(softcap=None)
    if has_kernels(logits):
        own = Statistics(*passes.token_log_probs(logits, labels, *options[:4]))
    else:
        own = definition.token_log_probs(logits, labels, options)
    return torch.stack((*own, holds_label))


def merge(slices: Tensor, labels: Tensor, options: Options) -> tuple[Statistics, Tensor]:
    """From the stacked results of `reduce_slice`. Also marks labels in no slice or in several."""
    log_probs, entropies, logsumexps, tops, log_sums, holds_label = slices.unbind(1)
    ignored = labels == options.ignore_index
    outside = (holds_label.sum(0) != 1) & ~ignored
    top = tops.amax(0)
    levels = (tops - top) / options.temperature + log_sums
    log_sum = levels.logsumexp(0).masked_fill(outside, math.nan)
    log_shares = levels - log_sum
    # A slice with no probability has NaN for its own results.
    log_probs = log_probs.masked_fill(log_sums == -math.inf, 0) + log_shares
    entropies = (log_shares.exp() * (entropies - log_shares)).masked_fill(
        log_shares == -math.inf, 0
    )
    results = (
        log_probs.masked_fill(holds_label == 0, 0).sum(0).masked_fill(outside, math.nan),
        entropies.sum(0),
        logsumexps.logsumexp(0).masked_fill(outside, math.nan),
        top,
        log_sum,
    )
    return Statistics(*(result.masked_fill(ignored, 0) for result in results)), outside


def slice_gradient(
    grads: Sequence[Tensor | None],
    kept: Sequence[Tensor],
    logits: Tensor,
    labels: Tensor,
    options: Options,
) -> Tensor:
    """`grads` are those of the merged `TokenLogProbs`, and `kept` its entropy, top and log_sum."""
    if logits.shape[-1] == 0:
        return torch.empty_like(logits)
    if not has_kernels(logits):
        return definition.logits_gradient(grads, kept, logits, labels, options)
    backward = torch.ops.warpsmith.token_log_probs_backward.default
    gradient: Tensor = backward(*grads, *kept, logits, labels, *options[:4], [True])
    return gradient
