"""The losses in plain PyTorch, with the classes along the last dimension."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.ops.core.checks import accumulator
from warpsmith.ops.core.registration import register_result

_VANISHES = -1e4  # Stands for any lower log-probability, since 0 · -inf is NaN.


class TokenLogProbs(NamedTuple):
    """Of the distribution `softmax(z)` that the logits give each token."""

    log_prob: Tensor
    """At the token's label."""
    entropy: Tensor
    logsumexp: Tensor
    """Of z."""


register_result(TokenLogProbs)


class Statistics(NamedTuple):
    """`TokenLogProbs`, and what it takes to compute each probability again."""

    log_prob: Tensor
    entropy: Tensor
    logsumexp: Tensor
    top: Tensor
    """The largest logit after the cap, or the lowest finite number."""
    log_sum: Tensor
    """logsumexp, less top / temperature."""


class Options(NamedTuple):
    ignore_index: int
    softcap: float | None
    temperature: float = 1.0
    vocab_start: int | None = None
    """The first class, if the logits are a slice of the vocabulary. It need not hold a label."""
    label_smoothing: float = 0.0
    z_loss: float = 0.0


def token_log_probs(logits: Tensor, labels: Tensor, options: Options) -> Statistics:
    ignored = labels == options.ignore_index
    u = _capped(logits.masked_fill(ignored.unsqueeze(-1), 0), options.softcap)
    shifted, top, log_sum = _shifted(u, options.temperature)
    index, outside = _locate(labels, logits, options)
    if options.vocab_start is None:
        log_sum = log_sum + torch.where(outside & ~ignored, math.nan, 0)
    norm = log_sum.masked_fill(log_sum == math.inf, math.nan)  # As PyTorch's inf - inf is.
    log_p = shifted - norm.unsqueeze(-1)
    # A DTensor can't reshape what it has gathered from its shards before it has used it.
    picked = log_p.gather(-1, index.unsqueeze(-1)).masked_fill(ignored.unsqueeze(-1), 0)
    results = (
        picked.squeeze(-1),
        -(log_p.exp() * log_p.clamp_min(_VANISHES)).sum(-1),
        torch.where(log_sum.isinf(), 0, top / options.temperature) + log_sum,
        top,
        norm,
    )
    return Statistics(*(result.masked_fill(ignored, 0) for result in results))


def logits_gradient(
    grads: Sequence[Tensor | None],
    kept: Sequence[Tensor],
    logits: Tensor,
    labels: Tensor,
    options: Options,
) -> Tensor:
    """For a slice of the vocabulary, given what was kept of all of it: see kernels.cu."""
    entropy, top, log_sum = kept
    d_label, d_entropy, d_logsumexp = (
        torch.zeros_like(top) if grad is None else grad / options.temperature for grad in grads
    )
    u = _capped(logits, options.softcap)
    log_p = (u - top.unsqueeze(-1)) / options.temperature - log_sum.unsqueeze(-1)
    on_p = d_logsumexp - d_label - d_entropy * entropy
    dz = log_p.exp() * (on_p.unsqueeze(-1) - d_entropy.unsqueeze(-1) * log_p.clamp_min(_VANISHES))
    index, outside = _locate(labels, logits, options)
    dz.scatter_add_(-1, index.unsqueeze(-1), d_label.masked_fill(outside, 0).unsqueeze(-1))
    if options.softcap is not None:
        dz *= 1 - (u / options.softcap).square()
    return dz.masked_fill_((labels == options.ignore_index).unsqueeze(-1), 0).to(logits.dtype)


def cross_entropy(
    logits: Tensor, labels: Tensor, weight: Tensor | None, options: Options
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its weight in their mean."""
    ignored = labels == options.ignore_index
    u = _capped(logits.masked_fill(ignored.unsqueeze(-1), 0), options.softcap)
    index, outside = _locate(labels, logits, options)
    loss = _losses(u, index.reshape(-1), weight, options)
    loss = loss * torch.where(outside & ~ignored, math.nan, 1)
    count = torch.ones_like(loss) if weight is None else weight.take(index)
    return loss.masked_fill(ignored, 0), count.masked_fill(ignored, 0)


def soft_cross_entropy(
    logits: Tensor, probabilities: Tensor, weight: Tensor | None, options: Options
) -> Tensor:
    u = _capped(logits, options.softcap)
    return _losses(u, probabilities.reshape(-1, u.shape[-1]).to(u.dtype), weight, options)


def _losses(u: Tensor, targets: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    rows, smoothing = u.reshape(-1, u.shape[-1]), options.label_smoothing
    loss = functional.cross_entropy(
        rows, targets, weight, reduction="none", label_smoothing=smoothing
    ).view(u.shape[:-1])
    if not options.z_loss:
        return loss
    _, top, log_sum = _shifted(u, 1.0)
    return loss + options.z_loss * (top + log_sum).square()


def _capped(logits: Tensor, softcap: float | None) -> Tensor:
    wide = logits.to(accumulator(logits.dtype))
    return wide if softcap is None else softcap * (wide / softcap).tanh()


def _shifted(u: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """z less its maximum, which is taken before the temperature rounds it; top; and log_sum."""
    top = u.detach().amax(-1).nan_to_num()
    shifted = u - top.unsqueeze(-1)
    shifted = shifted if temperature == 1 else shifted / temperature
    return shifted, top, shifted.exp().sum(-1).log()


def _locate(labels: Tensor, logits: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """An index that is safe to use, and where it is not the label's."""
    index = labels.long() - (options.vocab_start or 0)
    safe = index.clamp(0, logits.shape[-1] - 1)
    return safe, ~safe.eq(index)  # A DTensor has no != in torch 2.11.
