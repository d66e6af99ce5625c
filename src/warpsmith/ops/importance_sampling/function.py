"""The public importance_sampling, and its two halves."""

from collections.abc import Callable
from typing import TypeVar, cast

from torch import Tensor

from warpsmith.ops.core.checks import check_tensors
from warpsmith.ops.core.modes import autocast_dtype
from warpsmith.ops.core.routes import has_kernels, is_plain, records_gradient
from warpsmith.ops.importance_sampling import definition, passes
from warpsmith.ops.importance_sampling.checks import (
    check_importance,
    check_log_weights,
    check_mixture,
    check_weighted,
)
from warpsmith.ops.importance_sampling.definition import Estimate as Estimate
from warpsmith.ops.importance_sampling.definition import Weighed
from warpsmith.runtime.fast_path import FastPaths

T = TypeVar("T", bound=tuple[Tensor, ...])

_importance, _mixture, _given = FastPaths(), FastPaths(), FastPaths()


def importance_sampling(
    samples: Tensor,
    mix_weights: Tensor,
    mix_mus: Tensor,
    mix_stds: Tensor,
    q_mu: Tensor,
    q_std: Tensor,
) -> Estimate:
    """Self-normalised importance sampling of a Gaussian mixture p.

    `samples` (..., N, D) were drawn from the diagonal Gaussian q (`q_mu`, `q_std`: (D,)). p has K
    diagonal components (`mix_weights`: (K,), used as given; `mix_mus`, `mix_stds`: (K, D)). This is
    `self_normalize(samples, log p(samples) - log q(samples))`. The parameters may have leading
    dimensions too, which broadcast against those of the samples.

    >>> import torch
    >>> mu, std = torch.zeros(2), torch.ones(2)
    >>> importance_sampling(torch.randn(100, 2), torch.ones(1), mu[None], std[None], mu, std).ess
    tensor(100.)
    """
    tensors = (samples, mix_weights, mix_mus, mix_stds, q_mu, q_std)
    if outputs := _importance.replay(tensors):
        return Estimate(*outputs[:3])
    if wide := undo_autocast(tensors):
        return importance_sampling(*wide)
    if not is_plain(*tensors):
        return Estimate(*weigh_samples(*tensors)[:3])
    if records_gradient(*tensors) or not _planning_checks(*tensors):
        return Estimate(*_importance.record(tensors, None, lambda: weigh_samples(*tensors))[:3])
    return Estimate(*_importance.record(tensors, None, lambda: passes.estimate((*tensors, None))))


def mixture_log_prob(
    samples: Tensor, mix_weights: Tensor, mix_mus: Tensor, mix_stds: Tensor
) -> Tensor:
    """The log-density (..., N) of `samples` (..., N, D) under a mixture of diagonal Gaussians.

    >>> import torch
    >>> mixture_log_prob(torch.zeros(1, 1), torch.ones(1), torch.zeros(1, 1), torch.ones(1, 1))
    tensor([-0.9189])
    """
    tensors = (samples, mix_weights, mix_mus, mix_stds)
    if outputs := _mixture.replay(tensors):
        return outputs[0]
    if wide := undo_autocast(tensors):
        return mixture_log_prob(*wide)
    if not is_plain(*tensors):
        return _checked_log_prob(*tensors)
    unchecked = not records_gradient(*tensors) and _planning_checks(*tensors)
    run = passes.log_prob if unchecked else _checked_log_prob
    return _mixture.record(tensors, None, lambda: run(*tensors))


def _checked_log_prob(*tensors: Tensor) -> Tensor:
    samples, mix_weights, mix_mus, mix_stds = tensors
    check_tensors(samples=samples, mix_weights=mix_weights, mix_mus=mix_mus, mix_stds=mix_stds)
    check_mixture(*tensors)
    route = passes if has_kernels(samples) and _have_elements(*tensors) else definition
    log_prob: Tensor = route.mixture_log_prob(*tensors)
    return log_prob


def self_normalize(values: Tensor | None, log_weights: Tensor) -> Estimate:
    """The estimate from `values` (..., N, D) under the weights `softmax(log_weights)` (..., N).

    A value whose log weight is `-inf` adds nothing, even if it is NaN, but counts in N. With
    no values, as for an importance-weighted bound, `mean` is None.

    >>> import torch
    >>> self_normalize(torch.eye(2), torch.tensor([-1000.0, -1001.0])).mean
    tensor([0.7311, 0.2689])
    """
    if values is None:
        return without_mean(self_normalize, log_weights)
    tensors = (values, log_weights)
    if outputs := _given.replay(tensors):
        return Estimate(*outputs[:3])
    if wide := undo_autocast(tensors):
        return self_normalize(*wide)
    if not is_plain(*tensors):
        return Estimate(*weigh_values(*tensors)[:3])
    if records_gradient(*tensors) or not values.numel() or values.ndim > 3:
        return Estimate(*_given.record(tensors, None, lambda: weigh_values(*tensors))[:3])
    return Estimate(*_given.record(tensors, None, lambda: passes.estimate(passes.given(*tensors))))


def weigh_samples(
    samples: Tensor,
    mix_weights: Tensor,
    mix_mus: Tensor,
    mix_stds: Tensor,
    q_mu: Tensor,
    q_std: Tensor,
) -> Weighed:
    """`importance_sampling`, with what it takes to merge the estimate with others."""
    check_tensors(samples=samples, mix_weights=mix_weights, mix_mus=mix_mus, mix_stds=mix_stds)
    check_tensors(q_mu=q_mu, q_std=q_std)
    tensors = (samples, mix_weights, mix_mus, mix_stds, q_mu, q_std)
    check_importance(*tensors)
    route = passes if has_kernels(samples) and _have_elements(*tensors) else definition
    return Weighed(*route.importance_sampling(*tensors))


def weigh_values(values: Tensor, log_weights: Tensor) -> Weighed:
    """`self_normalize`, with what it takes to merge the estimate with others."""
    check_tensors(values=values, log_weights=log_weights)
    check_weighted(values, log_weights)
    route = passes if has_kernels(values) and values.numel() else definition
    return Weighed(*route.self_normalize(values, log_weights))


def without_mean(
    estimate: Callable[[Tensor, Tensor], Estimate], log_weights: Tensor, allow_empty: bool = False
) -> Estimate:
    check_tensors(log_weights=log_weights)
    check_log_weights(log_weights, allow_empty)
    zeros = log_weights.new_zeros(()).expand(*log_weights.shape, 1)
    return Estimate(cast(Tensor, None), *estimate(zeros, log_weights)[1:])


def undo_autocast(tensors: T) -> T | None:
    """With float32 for what autocast has made narrower than the samples. None if there is none."""
    lead = tensors[0]
    narrow = autocast_dtype(lead) if isinstance(lead, Tensor) else None
    if narrow is None or narrow is lead.dtype:
        return None
    made = [isinstance(tensor, Tensor) and tensor.dtype is narrow for tensor in tensors]
    wide = [t.float() if is_made else t for t, is_made in zip(tensors, made, strict=True)]
    return cast(T, tuple(wide)) if any(made) else None


def _have_elements(*tensors: Tensor) -> bool:
    return all(tensor.numel() > 0 for tensor in tensors)


def _planning_checks(*tensors: Tensor) -> bool:
    """Whether the tensors reach the planner as they are, which then checks them once."""
    return passes.is_flat(tensors) and _have_elements(*tensors)
