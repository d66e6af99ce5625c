"""Self-normalised importance sampling of a Gaussian mixture, from one wide Gaussian."""

import math

import torch
from torch import Tensor, nn

num_samples = 4096
dim = 16
num_components = 3
proposal_std = 3.0


def gaussian_log_prob(x: Tensor, mu: Tensor, std: Tensor) -> Tensor:
    return (-0.5 * ((x - mu) / std) ** 2 - std.log() - 0.5 * math.log(2 * math.pi)).sum(dim=-1)


class Model(nn.Module):
    def __init__(self, dim: int, num_components: int) -> None:
        super().__init__()
        self.mix_weights = nn.Buffer(torch.ones(num_components) / num_components)
        self.mix_mus = nn.Buffer(2 * torch.randn(num_components, dim))
        self.mix_stds = nn.Buffer(torch.ones(num_components, dim))
        self.q_mu = nn.Buffer(torch.zeros(dim))
        self.q_std = nn.Buffer(proposal_std * torch.ones(dim))

    def forward(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """The target's mean, and the effective sample size."""
        components = gaussian_log_prob(samples[:, None], self.mix_mus, self.mix_stds)
        log_p = torch.logsumexp(components + self.mix_weights.log(), dim=1)
        log_q = gaussian_log_prob(samples, self.q_mu, self.q_std)
        weights = torch.softmax(log_p - log_q, dim=0)
        return (weights[:, None] * samples).sum(dim=0), 1 / weights.square().sum()


def get_inputs() -> list[Tensor]:
    return [proposal_std * torch.randn(num_samples, dim)]


def get_init_inputs() -> list[int]:
    return [dim, num_components]
