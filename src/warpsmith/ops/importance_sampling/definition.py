"""Importance sampling in plain PyTorch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith.ops.core.checks import widened
from warpsmith.ops.core.registration import register_result
from warpsmith.ops.core.routes import are_finite, are_within, can_read_values

_FAR = 16  # Standard deviations.
_CANCELS = 1e3  # Standard deviations from the origin. The square loses 6 digits there.
_FEW = 8  # Samples, Gaussians or dimensions. With fewer, products gain nothing.
_FEW_TERMS = 2**16
_TINY_WEIGHT = 1e-17  # The share of a smaller one may vanish, and its gradient with that.
_LARGEST_LOG_RATIO = 80.0  # Only a component of weight 0 can outweigh the mixture by this much.


class Estimate(NamedTuple):
    """A self-normalised estimate, with weights `w = softmax(log_w)`."""

    mean: Tensor
    """`Σ w·x`, of shape (..., D)."""
    ess: Tensor
    """The effective sample size `1 / Σ w²`, of shape (...)."""
    log_evidence: Tensor
    """`logsumexp(log_w) − log N`, of shape (...)."""


register_result(Estimate)


class Weighed(NamedTuple):
    """An estimate, and what merging it with another or differentiating it needs."""

    mean: Tensor
    ess: Tensor
    log_evidence: Tensor
    normalizer: Tensor
    """Its last dimension starts with `top` and `Σ exp(log_w − top)`. It carries no gradient."""


def gaussian_log_prob(x: Tensor, mu: Tensor, std: Tensor) -> Tensor:
    x, mu, std = widened(x), widened(mu), widened(std)
    log_scale = -0.5 * math.log(2 * math.pi) * std.shape[-1] - std.log().sum(-1)
    return log_scale.sub(((x - mu) / std).square().sum(-1), alpha=0.5)


def _densities(samples: Tensor, mus: Tensor, stds: Tensor) -> Tensor:
    """Of each sample under each Gaussian, (..., N, K). A CPU expands the square into two matrix
    products where float64 has the digits to spare for what that cancels."""
    if (
        can_read_values(samples)
        and samples.dtype is not torch.float64
        and min(*mus.shape[-2:], samples.shape[-2]) >= _FEW
        and samples.numel() * mus.shape[-2] >= _FEW_TERMS
        and are_within(mus.detach() / stds.detach(), -_CANCELS, _CANCELS)
    ):
        x, mu, std = samples.double(), mus.double(), stds.double()
        curvatures, at_origin = std**-2, gaussian_log_prob(mu.new_zeros(()), mu, std)
        expanded = x @ (mu * curvatures).mT - x.square() @ (curvatures / 2).mT
        densities = expanded.add_(at_origin.unsqueeze(-2)).float()
        if are_finite(densities):
            return densities
    return gaussian_log_prob(samples.unsqueeze(-2), mus.unsqueeze(-3), stds.unsqueeze(-3))


def mixture_log_prob(
    samples: Tensor, mix_weights: Tensor, mix_mus: Tensor, mix_stds: Tensor
) -> Tensor:
    densities = _densities(samples, mix_mus, mix_stds)
    weights = widened(mix_weights).unsqueeze(-2)
    terms = densities + weights.log()
    if are_within(weights, _TINY_WEIGHT, math.inf):
        top = terms.detach().amax(-1, keepdim=True)
        if are_finite(top):
            return (terms - top).exp_().sum(-1).log() + top.squeeze(-1)
    top = _finite_top(terms)
    # A weight of 0 stays outside the logarithm, so that it has a gradient too.
    absent = weights == 0
    ratios = densities + weights.masked_fill(absent, 1).log() - top
    total = (weights.where(absent, 1) * ratios.clamp_max(_LARGEST_LOG_RATIO).exp()).sum(-1)
    return top.squeeze(-1) + _log(total)


def importance_sampling(
    samples: Tensor,
    mix_weights: Tensor,
    mix_mus: Tensor,
    mix_stds: Tensor,
    q_mu: Tensor,
    q_std: Tensor,
) -> Weighed:
    samples = widened(samples)  # Once, so that its gradient rounds once.
    log_p = mixture_log_prob(samples, mix_weights, mix_mus, mix_stds)
    q_mu, q_std = q_mu.unsqueeze(-2), q_std.unsqueeze(-2)
    log_weights = log_p - gaussian_log_prob(samples, q_mu, q_std)
    if can_read_values(q_mu) and are_within(q_mu.detach() / q_std.detach(), -_FAR, _FAR):
        return self_normalize(samples, log_weights)
    # Far from the origin, the gradient of the mean would cancel down to its rounding error.
    centre = q_mu.detach().where(q_mu.abs() > _FAR * q_std, 0)
    weighed = self_normalize(samples - centre, log_weights)
    return weighed._replace(mean=weighed.mean + centre.squeeze(-2))


def self_normalize(values: Tensor, log_weights: Tensor) -> Weighed:
    values, log_weights = widened(values), widened(log_weights)
    top = _finite_top(log_weights)
    weights = (log_weights - top).exp()
    total, top = weights.sum(-1), top.squeeze(-1)
    normalizer = torch.stack((top, total.detach()), -1)
    if can_read_values(values):
        mean = (weights.unsqueeze(-1) * values).sum(-2) / total.unsqueeze(-1)
        if are_finite(mean):
            ess = total / weights.square().sum(-1) * total
            return Weighed(mean, ess, top + (total / values.shape[-2]).log(), normalizer)
    # With no weight at all, the quotients go by way of 1, so that the gradients are 0 and not NaN.
    void = total == 0
    values = values.masked_fill((log_weights == -math.inf).unsqueeze(-1), 0)
    mean = (weights.unsqueeze(-1) * values).sum(-2) / total.masked_fill(void, 1).unsqueeze(-1)
    return Weighed(
        mean=mean.masked_fill(void.unsqueeze(-1), math.nan),
        ess=total / weights.square().sum(-1).masked_fill(void, 1) * total,
        log_evidence=top + _log(total / values.shape[-2]),
        normalizer=normalizer,
    )


def _finite_top(logs: Tensor) -> Tensor:
    largest = torch.finfo(logs.dtype).max
    return logs.detach().amax(-1, keepdim=True).clamp(-largest, largest)


def _log(x: Tensor) -> Tensor:
    """The logarithm, with a gradient of 0 at 0."""
    return x.masked_fill(x == 0, 1).log().masked_fill(x == 0, -math.inf)
