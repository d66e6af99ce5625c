"""linear_token_log_probs: the product in chunks of the vocabulary, each reduced and dropped.

The backward pass makes each chunk's logits again. A chunk owns its rows of the weight's gradient,
so only that of the hidden states is added up over chunks.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from warpsmith.ops.core.checks import accumulator
from warpsmith.ops.core.registration import Pass, gradients_like, register
from warpsmith.ops.core.routes import has_kernels
from warpsmith.ops.token_log_probs import definition
from warpsmith.ops.token_log_probs.definition import Options
from warpsmith.ops.token_log_probs.passes import STATISTICS, allocate_results
from warpsmith.ops.token_log_probs.slices import merge, reduce_slice, slice_gradient
from warpsmith.runtime.plan import ceil_div, round_up

# Of a chunk's logits. Plain PyTorch makes several temporaries as large, so a CPU gets less.
CHUNK_BYTES = {"cuda": 256 << 20, "cpu": 8 << 20}
CHUNK_ALIGNMENT = 256  # Classes. It suits cuBLAS's tiles, and keeps rows on 16-byte boundaries.


def _chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options
) -> Iterator[tuple[slice, Tensor, Options]]:
    """About equally large: their classes, their logits, and the options for those."""
    room = CHUNK_BYTES.get(hidden.device.type, CHUNK_BYTES["cuda"])
    count = max(ceil_div(len(hidden) * len(weight) * hidden.itemsize, room), 1)
    size = round_up(ceil_div(len(weight), count), CHUNK_ALIGNMENT)
    # An odd vocabulary would leave the whole last chunk unaligned, so its remainder goes alone.
    aligned = len(weight) // 8 * 8 if len(weight) > CHUNK_ALIGNMENT else len(weight)
    starts = sorted({*range(0, aligned, size), aligned, len(weight)})
    for classes in map(slice, starts, starts[1:]):
        own_bias = None if bias is None else bias[classes]
        own_options = options._replace(vocab_start=classes.start)
        yield classes, linear(hidden, weight[classes], own_bias), own_options


def _forward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    options = Options(*rest)
    with torch.autocast(hidden.device.type, enabled=False):
        chunks = _chunks(hidden, weight, bias, options)
        slices = [reduce_slice(logits, labels, own) for _, logits, own in chunks]
    return tuple(merge(torch.stack(slices), labels, options)[0])


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    grads, kept, (hidden, weight, bias, labels) = arguments[:3], arguments[3:6], arguments[6:10]
    options, needs = Options(*arguments[10:-1]), arguments[-1]
    d_hidden, d_weight, d_bias = gradients_like((hidden, weight, bias), needs)
    total = torch.zeros_like(d_hidden, dtype=accumulator(hidden.dtype))
    with torch.autocast(hidden.device.type, enabled=False):
        for classes, logits, own in _chunks(hidden, weight, bias, options):
            d_logits = slice_gradient(grads, kept, logits, labels, own)
            if needs[0]:
                _add_product(total, d_logits, weight[classes])
            if needs[1]:
                torch.mm(d_logits.T, hidden, out=d_weight[classes])
            if needs[2]:
                torch.sum(d_logits, 0, out=d_bias[classes])
            del logits, d_logits  # Before the next chunk's are made.
    return d_hidden.copy_(total), d_weight, d_bias


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if has_kernels(left) and left.is_cuda and left.dtype != total.dtype:
        total += torch.mm(left, right, out_dtype=total.dtype)  # addmm can't, in torch 2.9.
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))


def whole(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, *options: Any
) -> Sequence[Tensor]:
    """The same with all logits at once, for the derivatives that the passes don't give."""
    return definition.token_log_probs(linear(hidden, weight, bias), labels, Options(*options))[:3]


in_chunks = register(
    "linear_token_log_probs",
    inputs="Tensor hidden, Tensor weight, Tensor? bias",
    constants="Tensor labels",
    options="int ignore_index, float? softcap, float temperature",
    **STATISTICS,
    forward=Pass(_forward, allocate_results),
    backward=Pass(_backward, lambda *arguments: gradients_like(arguments[6:9], arguments[-1])),
    definition=lambda *arguments: whole(*arguments[3:]),
    composite=True,
)
