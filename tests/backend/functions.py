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


def smoothed_loss(logits, labels):
    return F.cross_entropy(wide(logits), labels, label_smoothing=0.1)


def group_norm(x, weight, bias):
    return F.group_norm(x, 2, weight, bias)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def batch_norm(x, weight, bias):
    mean, variance = bias.detach().clone(), weight.detach().abs()
    return F.batch_norm(x, mean, variance, weight, bias, training=True), mean, variance


def convolve_and_norm(x):
    return F.group_norm(F.conv2d(x, x.new_ones(x.shape[1], x.shape[1], 1, 1)), 32)


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))
