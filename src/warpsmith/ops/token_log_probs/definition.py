"""The losses in plain PyTorch, with the classes along the last dimension."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.ops.core.checks import widened
from warpsmith.ops.core.registration import register_result
from warpsmith.ops.core.routes import are_finite, are_within, can_read_values, is_differentiated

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
    if can_read_values(logits) and (usual := _of_finite_rows(logits, labels, options)):
        return usual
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


def _of_finite_rows(logits: Tensor, labels: Tensor, options: Options) -> Statistics | None:
    """In fewer passes. None unless every row has a finite maximum, and every label a class."""
    u = _capped(logits, options.softcap)
    top = u.detach().amax(-1)
    if not are_finite(top):
        return None
    index, ignored = labels.long(), None
    if options.vocab_start is not None or not _are_all_classes(labels, u.shape[-1], options):
        ignored = labels == options.ignore_index
        index, outside = _locate(labels, logits, options)
        if options.vocab_start is None and (outside & ~ignored).any():
            return None
    shifted = u - top.unsqueeze(-1)
    if options.temperature != 1:
        shifted = shifted.div_(options.temperature)
    weights = shifted.exp()
    total = weights.sum(-1)
    # A mask of the lowest float leaves the moment finite, but can make its gradient overflow.
    if is_differentiated(shifted) or not are_finite(moment := (weights * shifted).sum(-1)):
        moment = (weights * shifted.clamp_min(_VANISHES)).sum(-1)
    log_sum, picked = total.log(), shifted.gather(-1, index.unsqueeze(-1)).squeeze(-1)
    logsumexp = log_sum.add(top, alpha=1 / options.temperature)
    results = Statistics(picked - log_sum, log_sum - moment / total, logsumexp, top, log_sum)
    return results if ignored is None else Statistics(*(r.masked_fill(ignored, 0) for r in results))


def _are_all_classes(labels: Tensor, classes: int, options: Options) -> bool:
    """Whether it is plain to see that no label is ignored or out of range."""
    return not 0 <= options.ignore_index < classes and are_within(labels, -1, classes)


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
    if not _ignored_are_harmless(logits, labels, options):
        logits = logits.masked_fill(ignored.unsqueeze(-1), 0)
    u = _capped(logits, options.softcap)
    index, outside = _locate(labels, logits, options)
    loss = _losses(u, index.reshape(-1), weight, options)
    loss = loss * torch.where(outside & ~ignored, math.nan, 1)
    count = torch.ones_like(loss) if weight is None else weight.take(index)
    return loss.masked_fill(ignored, 0), count.masked_fill(ignored, 0)


def torch_cross_entropy(
    input: Tensor, labels: Tensor, weight: Tensor | None, options: Options, reduction: str
) -> Tensor | None:
    """PyTorch's own, with the classes along dimension 1, or None where it would differ."""
    if options.z_loss or not can_read_values(input):
        return None
    logits = input.movedim(1, -1) if input.ndim > 2 else input
    if is_differentiated(input) and not _ignored_are_harmless(logits, labels, options):
        return None
    try:
        return functional.cross_entropy(
            _capped(input, options.softcap),
            labels.long(),
            weight,
            ignore_index=options.ignore_index,
            reduction=reduction,
            label_smoothing=options.label_smoothing,
        )
    except IndexError:
        return None


def _ignored_are_harmless(logits: Tensor, labels: Tensor, options: Options) -> bool:
    """Whether it is plain to see that no ignored token would get a gradient of NaN."""
    if _are_all_classes(labels, logits.shape[-1], options):
        return True
    return can_read_values(logits) and are_finite(logits.detach().amax(-1))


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
    wide = widened(logits)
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
