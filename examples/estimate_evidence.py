"""Estimates two known evidences by importance sampling, and prints them beside the exact values.

The first target is a Gaussian mixture, whose evidence is the sum of its weights. The second is a
target of your own, prior × likelihood, for which `ws.self_normalize` takes the log weights.
"""

import argparse
import math

import torch
from torch.distributions import Normal

import warpsmith as ws

DIM = 4


def mixture(count: int) -> tuple[torch.Tensor, torch.Tensor, float]:
    weights = torch.tensor([1.0, 2.5, 4.0])
    mus, stds = torch.randn(3, DIM), torch.full((3, DIM), 0.8)
    q_mu, q_std = torch.zeros(DIM), torch.full((DIM,), 2.0)
    samples = q_mu + q_std * torch.randn(count, DIM)
    estimate = ws.importance_sampling(samples, weights, mus, stds, q_mu, q_std)
    return estimate.log_evidence, estimate.ess, weights.sum().log().item()


def posterior(count: int) -> tuple[torch.Tensor, torch.Tensor, float]:
    """θ ~ N(0, 1) and y ~ N(θ, noise²), so y ~ N(0, 1 + noise²). The proposal is the prior."""
    observed, noise = torch.tensor([0.9, -0.4, 1.3, 0.2]), 0.7
    thetas = torch.randn(count, DIM)
    log_likelihoods = Normal(thetas, noise).log_prob(observed).sum(dim=1)
    estimate = ws.self_normalize(thetas, log_likelihoods)
    exact = Normal(0.0, math.hypot(1, noise)).log_prob(observed).sum()
    return estimate.log_evidence, estimate.ess, exact.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--samples", type=int, default=1_000_000)
    args = parser.parse_args()

    torch.manual_seed(0)
    print("target     log evidence     exact  standard error  effective samples")
    for target in (mixture, posterior):
        with torch.device(args.device):
            log_evidence, ess, exact = target(args.samples)
        error = (1 / ess - 1 / args.samples).clamp_min(0).sqrt()
        print(
            f"{target.__name__:9}  {log_evidence:12.4f}  {exact:8.4f}  {error:14.4f}  {ess:17.0f}"
        )


if __name__ == "__main__":
    main()
