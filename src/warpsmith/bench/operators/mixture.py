"""What the entries of the two mixture operators share: their sizes, density and error bound."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from warpsmith.bench.workload import Case, Tensors
from warpsmith.measure.error import BASE_BOUND


@dataclass(frozen=True)
class Mixture(Case):
    """The inputs start with the samples, and the mixture's weights, means and deviations."""

    n: int
    d: int
    k: int
    dtype: torch.dtype = torch.float32

    @property
    def label(self) -> str:
        return f"N={self.n} D={self.d} K={self.k}"

    @property
    def input_bytes(self) -> int:
        return self.n * self.d * self.dtype.itemsize

    def base_bound(self, inputs: Tensors) -> float:
        samples, *mixture = inputs[:4]
        typical_log_p = float(log_mixture(samples[:256], *mixture).abs().mean())
        return BASE_BOUND * max(1, typical_log_p / 10)


def log_normal(x: Tensor, mu: Tensor, std: Tensor) -> Tensor:
    return (-0.5 * ((x - mu) / std) ** 2 - std.log() - 0.5 * math.log(2 * math.pi)).sum(-1)


def log_mixture(samples: Tensor, weights: Tensor, mus: Tensor, stds: Tensor) -> Tensor:
    return torch.logsumexp(log_normal(samples.unsqueeze(1), mus, stds) + weights.log(), dim=1)


def log_mixture_by_products(samples: Tensor, weights: Tensor, mus: Tensor, stds: Tensor) -> Tensor:
    """With the square expanded, as scikit-learn has it. It cancels far from the origin."""
    x, precisions = samples.to(mus.dtype), stds**-2
    at_origin = log_normal(mus.new_zeros(()), mus, stds) + weights.log()
    return torch.logsumexp(at_origin + x @ (mus * precisions).T - x**2 @ (precisions / 2).T, dim=1)
