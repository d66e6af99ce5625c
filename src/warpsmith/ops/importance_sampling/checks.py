"""What the arguments of the importance-sampling functions must be."""

from collections.abc import Sequence
from itertools import zip_longest

from warpsmith.ops.core.checks import (
    Described,
    accumulator,
    check_device,
    check_dtype,
    check_floating,
    check_rank,
    check_shape,
)


def check_mixture(
    samples: Described,
    mix_weights: Described,
    mix_mus: Described,
    mix_stds: Described,
    **proposal: Described,
) -> None:
    _check_samples("samples", samples)
    check_rank("mix_weights", mix_weights, max(len(mix_weights.shape), 1), "(..., K)")
    components = mix_weights.shape[-1]
    if components == 0:
        shape = tuple(mix_weights.shape)
        raise ValueError(f"mix_weights must have shape (..., K) with K at least 1, not {shape}")
    table = (components, samples.shape[-1])
    batch = tuple(samples.shape[:-2])
    for name, tensor, own, symbols in (
        ("mix_weights", mix_weights, table[:1], "(..., K)"),
        ("mix_mus", mix_mus, table, "(..., K of mix_weights, D)"),
        ("mix_stds", mix_stds, table, "(..., K of mix_weights, D)"),
        *[(name, tensor, table[1:], "(..., D)") for name, tensor in proposal.items()],
    ):
        leading = tuple(tensor.shape[: -len(own)])
        _check_beside("samples", samples, name, tensor, (*leading, *own), symbols)
        pairs = zip(leading[::-1], batch[::-1], strict=False)
        if any(m != n and 1 not in (m, n) for m, n in pairs):
            raise ValueError(
                f"{name} must have shape {symbols} with leading dimensions that broadcast against "
                f"those of the arguments before it, {batch}, not {tuple(tensor.shape)}"
            )
        batch = broadcast(batch, leading)


def broadcast(one: Sequence[int], other: Sequence[int]) -> tuple[int, ...]:
    """`torch.broadcast_shapes` of two that fit, which would take longer than a small kernel."""
    pairs = zip_longest(one[::-1], other[::-1], fillvalue=1)
    return tuple([n if m == 1 else m for m, n in pairs][::-1])


def check_importance(
    samples: Described,
    mix_weights: Described,
    mix_mus: Described,
    mix_stds: Described,
    q_mu: Described,
    q_std: Described,
    allow_empty: bool = False,
) -> None:
    check_mixture(samples, mix_weights, mix_mus, mix_stds, q_mu=q_mu, q_std=q_std)
    if not allow_empty:
        _check_some("samples", samples, -2)


def check_weighted(values: Described, log_weights: Described, allow_empty: bool = False) -> None:
    _check_samples("values", values)
    shape = tuple(values.shape[:-1])
    _check_beside("values", values, "log_weights", log_weights, shape, "(..., N)")
    if not allow_empty:
        _check_some("values", values, -2)


def check_log_weights(log_weights: Described, allow_empty: bool) -> None:
    check_floating("log_weights", log_weights)
    check_rank("log_weights", log_weights, max(len(log_weights.shape), 1), "(..., N)")
    if not allow_empty:
        _check_some("log_weights", log_weights, -1)


def _check_samples(name: str, samples: Described) -> None:
    check_floating(name, samples)
    check_rank(name, samples, max(len(samples.shape), 2), "(..., N, D)")


def _check_some(name: str, samples: Described, dim: int) -> None:
    if samples.shape[dim] == 0:
        raise ValueError(
            f"{name} must hold at least one sample for an estimate, "
            f"but has shape {tuple(samples.shape)}"
        )


def _check_beside(
    lead_name: str,
    lead: Described,
    name: str,
    tensor: Described,
    shape: tuple[int, ...],
    symbols: str,
) -> None:
    check_shape(name, tensor, shape, symbols)
    check_dtype(name, tensor, (lead.dtype, accumulator(lead.dtype)), f" to go with {lead_name}")
    check_device(name, tensor, lead_name, lead)
