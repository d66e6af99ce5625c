"""A policy-gradient step with an entropy bonus on a small transformer, in three ways.

The loss needs each sampled token's log-probability and the policy's entropy. Plain PyTorch keeps
several float32 copies of the logits for those. `ws.token_log_probs` keeps the logits alone, and
`ws.linear_token_log_probs` never holds them all.
"""

import argparse
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import warpsmith as ws

TEMPERATURE, ENTROPY_BONUS = 0.7, 0.01
Head = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, ...]]


class Policy(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """The hidden states, which the head turns into logits."""
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        return self.layers(self.embed(tokens), mask, is_causal=True)


def plain(hidden: Tensor, weight: Tensor, actions: Tensor) -> tuple[Tensor, ...]:
    log_p = (F.linear(hidden, weight).float() / TEMPERATURE).log_softmax(-1)
    return log_p.gather(-1, actions[..., None])[..., 0], -(log_p.exp() * log_p).sum(-1)


def fused(hidden: Tensor, weight: Tensor, actions: Tensor) -> tuple[Tensor, ...]:
    return ws.token_log_probs(F.linear(hidden, weight), actions, temperature=TEMPERATURE)


def chunked(hidden: Tensor, weight: Tensor, actions: Tensor) -> tuple[Tensor, ...]:
    return ws.linear_token_log_probs(hidden, weight, actions, temperature=TEMPERATURE)


def step(policy: Policy, head: Head, tokens: Tensor, advantages: Tensor) -> float:
    policy.zero_grad()
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
        log_prob, entropy, *_ = head(policy(tokens[:, :-1]), policy.head.weight, tokens[:, 1:])
    loss = -(advantages * log_prob + ENTROPY_BONUS * entropy).mean()
    loss.backward()
    return loss.item()  # This waits for the GPU.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(parser.parse_args().device)
    on_gpu = device.type == "cuda"
    sequences, length, vocabulary, width = (4, 512, 151936, 256) if on_gpu else (4, 32, 20000, 32)

    torch.manual_seed(0)
    policy = Policy(vocabulary, width).to(device)
    tokens = torch.randint(vocabulary, (sequences, length + 1), device=device)
    advantages = torch.randn(sequences, 1, device=device)

    print("head          loss  gradient error        ms  peak GPU MiB")
    gradients = []
    for head in (plain, fused, chunked):
        step(policy, head, tokens, advantages)  # The first call compiles the kernels.
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
        start = time.perf_counter()
        loss = step(policy, head, tokens, advantages)
        milliseconds = 1e3 * (time.perf_counter() - start)
        peak = torch.cuda.max_memory_allocated(device) / 2**20 if on_gpu else 0
        gradients.append(torch.cat([p.grad.flatten() for p in policy.parameters()]).cpu())
        error = (gradients[-1] - gradients[0]).norm() / gradients[0].norm()
        print(f"{head.__name__:8}{loss:10.5f}{error:16.1e}{milliseconds:10.1f}{peak:14.0f}")


if __name__ == "__main__":
    main()
