"""The operators as their documentation defines them, sharing no code with the package.

In float64 these are the truth. In a narrower dtype they are the eager PyTorch of the error bound.
"""

import math

import torch
import torch.nn.functional as F


def l1_normalize(x, dim=1, *, reduction="mean", eps=0.0):
    reduce = torch.mean if reduction == "mean" else torch.sum
    return x / reduce(x.abs(), dim, keepdim=True).clamp_min(eps)


def logsumexp(x, dim, keepdim=False):
    """`torch.logsumexp`, with a zero gradient where all are -inf."""
    return torch.logsumexp(x.masked_fill(x == -math.inf, -math.inf), dim, keepdim)


def gaussian_log_prob(samples, mu, std):
    return (-0.5 * ((samples - mu) / std) ** 2 - std.log() - 0.5 * math.log(2 * math.pi)).sum(-1)


def mixture_log_prob(samples, mix_weights, mix_mus, mix_stds):
    mix_weights, mix_mus, mix_stds = (
        mix_weights.unsqueeze(-2),
        mix_mus.unsqueeze(-3),
        mix_stds.unsqueeze(-3),
    )
    components = gaussian_log_prob(samples[..., None, :], mix_mus, mix_stds)
    peak = (components + mix_weights.log()).detach().amax(-1, keepdim=True).nan_to_num(neginf=0)
    # The weights stay out of the logarithm, so that a weight of 0 has its true, finite gradient.
    # Only such a component can rise far above the peak, and the clamp spares it 0·inf.
    densities = (components - peak).clamp_max(80).exp()
    return (mix_weights * densities).sum(-1).log() + peak.squeeze(-1)


def self_normalize(values, log_weights):
    dead = log_weights == -math.inf
    weights = log_weights.softmax(-1)
    mean = (weights[..., None] * values.masked_fill(dead[..., None], 0)).sum(-2)
    ess = (1 / weights.square().sum(-1)).masked_fill(dead.all(-1), 0)
    return mean, ess, logsumexp(log_weights, -1) - math.log(log_weights.shape[-1])


def importance_sampling(samples, mix_weights, mix_mus, mix_stds, q_mu, q_std):
    log_p = mixture_log_prob(samples, mix_weights, mix_mus, mix_stds)
    log_q = gaussian_log_prob(samples, q_mu.unsqueeze(-2), q_std.unsqueeze(-2))
    return self_normalize(samples, log_p - log_q)


def live_edges(pair_feats, edge_mask):
    if edge_mask is None:
        return pair_feats.new_ones(pair_feats.shape[:-1], dtype=torch.bool)
    return edge_mask if edge_mask.dtype == torch.bool else edge_mask >= 0.5


def messages(nodes, pair_feats, edge_mask, w1, b1, w2, b2):
    """Every message, (B, N, N, D), and -inf on the masked edges."""
    masked = ~live_edges(pair_feats, edge_mask)[..., None]
    ends = torch.broadcast_tensors(nodes[:, :, None], nodes[:, None])
    features = torch.cat([*ends, pair_feats], -1).masked_fill(masked, 0)
    return F.linear(F.silu(F.linear(features, w1, b1)), w2, b2).masked_fill(masked, -math.inf)


def pool(messages, live, winners=None):
    """The maximum over j, or else the message of each given winner. No edge gives zeros."""
    if winners is None:
        pooled = messages.amax(2)
    else:
        pooled = messages.gather(2, winners.long().clamp_min(0)[:, :, None]).squeeze(2)
    return pooled.masked_fill(~live.any(2, keepdim=True), 0)


def pairwise_readout(
    nodes, pair_feats, edge_mask, w1, b1, w2, b2, norm_weight, norm_bias, eps=1e-5, winners=None
):
    every_message = messages(nodes, pair_feats, edge_mask, w1, b1, w2, b2)
    pooled = pool(every_message, live_edges(pair_feats, edge_mask), winners)
    return nodes + F.layer_norm(pooled, pooled.shape[-1:], norm_weight, norm_bias, eps)


ACTIVATIONS = {
    "silu": F.silu,
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "tanh": torch.tanh,
}


def edge_mlp(
    nodes, edges, w1, b1, w2, b2, *, edge_feats=None, activation="silu", aggr="max", winners=None
):
    sources, targets = edges.long()
    parts = [nodes[targets], nodes[sources], *([] if edge_feats is None else [edge_feats])]
    messages = F.linear(ACTIVATIONS[activation](F.linear(torch.cat(parts, 1), w1, b1)), w2, b2)
    if winners is not None:
        return messages.gather(0, winners.clamp_min(0)).masked_fill(winners < 0, 0)
    zeros = messages.new_zeros(nodes.shape[0], w2.shape[0])
    if aggr == "max":
        index = targets[:, None].expand_as(messages)
        return zeros.scatter_reduce(0, index, messages, "amax", include_self=False)
    degrees = targets.new_zeros(nodes.shape[0]).index_add(0, targets, torch.ones_like(targets))
    sums = zeros.index_add(0, targets, messages)
    return sums / degrees.clamp_min(1)[:, None] if aggr == "mean" else sums


def capped(logits, softcap):
    wide = logits if logits.dtype is torch.float64 else logits.float()
    return wide if softcap is None else softcap * torch.tanh(wide / softcap)


def token_log_probs(logits, labels, *, temperature=1.0, softcap=None, ignore_index=-100):
    counts = labels != ignore_index
    z = capped(logits.where(counts[..., None], 0), softcap) / temperature
    log_p = z.log_softmax(-1)
    log_prob = log_p.gather(-1, labels.where(counts, 0).long()[..., None]).squeeze(-1)
    entropy = -(log_p.exp() * log_p.masked_fill(log_p == -math.inf, 0)).sum(-1)
    return tuple(result.where(counts, 0) for result in (log_prob, entropy, z.logsumexp(-1)))


def linear_token_log_probs(hidden, weight, labels, bias=None, **options):
    return token_log_probs(F.linear(hidden, weight, bias), labels, **options)


def cross_entropy(input, target, weight=None, *, z_loss=0.0, softcap=None, **options):
    z = capped(input, softcap)
    weight = None if weight is None else weight.to(z.dtype)
    target = target.to(z.dtype if target.is_floating_point() else torch.int64)
    loss = F.cross_entropy(z, target, weight, **options)
    if not z_loss:
        return loss
    extra = z_loss * z.logsumexp(min(1, z.ndim - 1)).square()
    count = extra.numel()
    if not target.is_floating_point():
        counts = target != options.get("ignore_index", -100)
        extra = extra.where(counts, 0)
        count = counts.sum() if weight is None else weight[target[counts]].sum()
    reduced = {"none": extra, "sum": extra.sum(), "mean": extra.sum() / count}
    return loss + reduced[options.get("reduction", "mean")]
