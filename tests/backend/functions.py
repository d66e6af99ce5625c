"""Plain PyTorch, as people write it."""

import torch
import torch.nn.functional as F


def log_prob_and_entropy(logits, target):
    log_probs = wide(logits).log_softmax(-1)
    chosen = log_probs.gather(-1, target[:, None]).squeeze(-1)
    return chosen, -(log_probs.exp() * log_probs).sum(-1)


def causal_loss(logits, labels):
    shifted = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(wide(logits).view(-1, logits.shape[-1]), shifted.view(-1))


def add_and_norm(x, residual, weight):
    total = x + residual
    return total, F.rms_norm(total, weight.shape, weight, 1e-6)


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))
