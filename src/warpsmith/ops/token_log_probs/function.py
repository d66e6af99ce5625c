"""The public token_log_probs, cross_entropy and linear_token_log_probs."""

import torch
from torch import Tensor

from warpsmith.ops.core.checks import accumulator, check_device, check_tensors
from warpsmith.ops.core.modes import autocast_dtype
from warpsmith.ops.core.routes import can_read_values, has_kernels, takes_operators
from warpsmith.ops.token_log_probs import annealed, checks, definition, linear, passes
from warpsmith.ops.token_log_probs.definition import TokenLogProbs as TokenLogProbs


def token_log_probs(
    logits: Tensor,
    labels: Tensor,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> TokenLogProbs:
    """Each token's log-probability, entropy and logsumexp, in one pass over `logits` (..., V).

    They are those of `z = softcap * tanh(logits / softcap) / temperature`, with no tanh unless
    there is a cap. All three have the shape of `labels` (...), are float32 for 16-bit logits, and
    carry gradients. A token whose label is `ignore_index` gives three zeros.

    >>> token_log_probs(torch.tensor([20.0, 17.0]).bfloat16(), torch.tensor(0)).log_prob
    tensor(-0.0486)
    """
    check_tensors(logits=logits, labels=labels)
    options = checks.token_options(temperature, softcap, ignore_index)
    checks.check_logits("logits", logits)
    labels = checks.checked_labels("labels", labels, "logits", logits)
    checks.check_range("labels", labels, logits.shape[-1], ignore_index)
    if not has_kernels(logits):
        return TokenLogProbs(*definition.token_log_probs(logits, labels, options)[:3])
    if annealed.varies(options.temperature):
        return _writable(*annealed.token_log_probs(logits, labels, *options[:3])[:3])
    return _writable(*passes.token_log_probs(logits, labels, *options[:4])[:3])


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy(input.float(), ...)` with no copy of `input`, whose classes lie along
    dimension 1.

    Each token that counts adds `z_loss * logsumexp**2` to its loss. With `softcap`, the logits are
    `softcap * tanh(input / softcap)`.

    >>> cross_entropy(torch.zeros(3, 10), torch.tensor([1, -100, 7]))
    tensor(2.3026)
    """
    check_tensors(input=input, target=target)
    options = checks.loss_options(ignore_index, reduction, label_smoothing, z_loss, softcap)
    logits = _classes_last(input)
    checks.check_logits("input", logits)
    if weight is not None:
        check_tensors(weight=weight)
        checks.check_class_weights(weight, logits)
        weight = weight.to(accumulator(logits.dtype))

    checks.check_target_shape(input, target)
    if target.is_floating_point():
        check_device("target", target, "input", input)
        loss = definition.soft_cross_entropy(logits, _classes_last(target), weight, options)
        return loss if reduction == "none" else loss.sum() if reduction == "sum" else loss.mean()

    labels = checks.checked_labels("target", target, "input", logits)
    if not (kernels := has_kernels(logits)):
        usual = definition.torch_cross_entropy(input, labels, weight, options, reduction)
        if usual is not None:
            return usual
    checks.check_range("target", labels, logits.shape[-1], ignore_index)
    if kernels:
        loss, count, *_ = passes.cross_entropy(logits, labels, weight, *options[:2], *options[4:])
    else:
        loss, count = definition.cross_entropy(logits, labels, weight, options)
    if reduction != "mean":
        return loss.sum() if reduction == "sum" else loss
    if not kernels or torch.compiler.is_compiling():
        mean: Tensor = loss.sum() / count.sum()
    else:
        mean = passes.mean_loss(loss.flatten(), count.flatten())[0]
    return mean


def linear_token_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> TokenLogProbs:
    """`token_log_probs(F.linear(hidden, weight, bias), labels)`, with the logits never all stored.

    `hidden` is (..., H) and `weight` (V, H). The backward pass computes the product again.

    >>> linear_token_log_probs(torch.ones(2, 3), torch.ones(10, 3), torch.tensor([4, 5])).entropy
    tensor([2.3026, 2.3026])
    """
    check_tensors(hidden=hidden, weight=weight, labels=labels)
    if bias is not None:
        check_tensors(bias=bias)
        bias = _autocast(bias)
    options = checks.token_options(temperature, softcap, ignore_index)
    hidden, weight = _autocast(hidden), _autocast(weight)
    checks.check_layer(hidden, weight, bias)
    labels = checks.checked_labels("labels", labels, "hidden", hidden)
    checks.check_range("labels", labels, weight.shape[0], ignore_index)
    if can_read_values(hidden) and not has_kernels(hidden) and _is_one_chunk(labels, weight):
        return TokenLogProbs(*linear.whole(hidden, weight, bias, labels, *options[:3]))
    rows = hidden.reshape(labels.numel(), hidden.shape[-1])
    in_chunks = annealed.in_chunks if annealed.varies(options.temperature) else linear.in_chunks
    route = in_chunks if takes_operators(weight) else linear.whole
    results = route(rows, weight, bias, labels.reshape(-1), *options[:3])
    return _writable(*[result.view(labels.shape) for result in results[:3]])


def _writable(log_prob: Tensor, entropy: Tensor, logsumexp: Tensor) -> TokenLogProbs:
    """The backward pass reads the entropy, so `entropy *= mask` must get a copy."""
    return TokenLogProbs(log_prob, entropy.clone() if entropy.requires_grad else entropy, logsumexp)


def _is_one_chunk(labels: Tensor, weight: Tensor) -> bool:
    return labels.numel() * len(weight) * weight.itemsize <= linear.CHUNK_BYTES["cpu"]


def _classes_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1) if tensor.ndim > 2 else tensor


def _autocast(tensor: Tensor) -> Tensor:
    """As `F.linear` casts its arguments."""
    return tensor.to(dtype) if (dtype := autocast_dtype(tensor)) else tensor
