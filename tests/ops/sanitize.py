"""Runs every operator, forward and backward, on small odd shapes and on both kernel paths.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \\
        --report-api-errors no python tests/ops/sanitize.py [OPERATOR]...

The same goes for `--tool racecheck`. Without PyTorch's cache each tensor is an allocation of its
own, so that memcheck sees where it ends. Run the script once unchecked to fill the kernel cache.
The API errors that the flag hides come from cuda-bindings, which asks the driver for functions
of later versions; the runtime checks its own calls. Data is made on the CPU.
"""

import contextlib
import math
import sys
import time
from functools import partial
from unittest.mock import patch

import torch

import warpsmith as ws
from warpsmith.ops.reduction import heuristics
from warpsmith.ops.reduction.cooperative import plan as cooperative
from warpsmith.ops.reduction.per_thread import plan as per_thread
from warpsmith.runtime.loaded_plan import load_plan

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16

# Shape, dimension, dtype, storage offset.
REDUCTIONS = [
    ((5, 1), 1, F32, 0),
    ((37, 7), 1, BF16, 1),
    ((9, 257), 1, F32, 3),
    ((3, 4099), 1, F16, 1),
    ((2, 30522), 1, BF16, 0),
    ((2, 65535), 1, F32, 1),
    ((1, 300007), 1, F32, 0),
    ((3, 1001), 0, F32, 1),
    ((70, 264), 0, BF16, 0),
    ((5003, 3), 0, F16, 0),
    ((3, 129, 5), 1, F32, 0),
    ((10001, 9, 5), 1, F32, 0),
]
# These get the plans of large inputs: through shared memory, and in a cooperative launch.
STAGED_REDUCTIONS = [
    ((333, 9), 1, BF16, 1),
    ((333, 19), 1, F16, 1),
    ((35, 257), 1, F16, 0),
    ((45, 1001), 0, BF16, 1),
    ((1031, 301), 0, F32, 0),
    ((7, 16, 8), 1, F16, 0),
    ((2, 30011, 3), 1, F32, 3),
    ((3, 2003, 131), 1, BF16, 1),
    ((9, 501, 17), 1, F16, 0),
    ((1031, 4111), 0, F16, 0),
    ((1103, 397, 5), 1, BF16, 0),
    ((2801, 769), 1, F16, 0),
]
SHORT_REDUCTIONS = [((999, 3), 1, F32, 1), ((301, 8), 1, BF16, 0), ((3, 7, 101), 1, F16, 1)]
# Shape, dtype, storage offset.
LOGITS = [((2, 70001), BF16, 0), ((3, 4099), F16, 1), ((60001, 3), F32, 0), ((70001, 21), BF16, 1)]
# The samples' shape, the mixture's (..., K), dtype, storage offset.
SAMPLES = [
    ((1, 1), (1,), F32, 0),
    ((5003, 16), (3,), F32, 0),
    ((2, 37, 3), (7,), F16, 1),
    ((131, 64), (32,), F32, 0),
    ((19, 257), (21,), BF16, 1),
    ((3, 37, 16), (3, 5), F32, 0),
    ((5, 3, 3), (5, 7), F16, 1),  # A block for each mixture.
    # Tiled: square tiles and narrow ones, split along each of N, K and D.
    ((190, 124), (61,), F32, 0),
    ((2, 19, 601), (2, 7), BF16, 1),
    ((5, 12), (2101,), F32, 0),
]
# B, N, D, P, H, dtype, storage offset.
GRAPHS = [
    (2, 1, 7, 1, 3, F32, 0),
    (2, 9, 33, 0, 65, BF16, 1),
    (1, 21, 24, 5, 40, F16, 1),
    (1, 7, 130, 70, 97, F32, 1),
    (1, 19, 96, 16, 192, F32, 0),
    (1, 67, 96, 16, 192, BF16, 0),
    (11, 37, 40, 4, 33, BF16, 0),  # Enough nodes for a warp each.
    (45, 9, 35, 3, 17, F32, 1),
    (81, 5, 35, 19, 17, F16, 1),
    (2, 5, 140, 7, 33, BF16, 1),  # The backward pass goes by edges.
]
# N, E, D, P, H, D_out, dtype, storage offset.
EDGE_LISTS = [
    (1, 1, 3, 0, 1, 1, F32, 0),
    (37, 701, 5, 3, 40, 20, F32, 1),
    (33, 45, 40, 20, 64, 128, BF16, 0),
    (9, 131, 36, 35, 33, 130, F16, 1),
    (5, 10001, 3, 0, 1, 1, F32, 0),
]


def upload(values, dtype, offset=0):
    """The values, at the very end of an allocation."""
    padded = torch.cat([values.new_zeros(offset), values.flatten()]).to(dtype)
    return padded.to(DEVICE)[offset:].view(values.shape)


def randn(*shape, dtype, offset=0):
    return upload(torch.randn(shape), dtype, offset)


def reductions(function):
    for shape, dim, dtype, offset in REDUCTIONS:
        yield partial(function, dim=dim), [randn(*shape, dtype=dtype, offset=offset)]
    yield partial(function, dim=1), [randn(33, 65, dtype=F32).T]
    yield partial(function, dim=1), [randn(9, 515, dtype=BF16)[:, ::2]]
    if function is ws.logsumexp:
        yield partial(function, dim=(0, 2)), [randn(7, 9, 33, dtype=F32)]
        yield partial(function, dim=(0, 2)), [randn(3, 99, 5, dtype=BF16)]
        yield partial(function, dim=(0, 2)), [randn(9, 99, 16, dtype=F16)]
    with patch.object(per_thread, "LEAST_BYTES_PER_SM", 0):
        load_plan.cache_clear()
        for shape, dim, dtype, offset in SHORT_REDUCTIONS:
            yield partial(function, dim=dim), [randn(*shape, dtype=dtype, offset=offset)]
    with (
        patch.object(heuristics, "SMALL_BYTES_PER_SM", 0),
        patch.object(cooperative, "SECOND_READ_LOSS", math.inf),
    ):
        load_plan.cache_clear()
        for shape, dim, dtype, offset in STAGED_REDUCTIONS:
            yield partial(function, dim=dim), [randn(*shape, dtype=dtype, offset=offset)]
        yield partial(function, dim=1), [randn(99, 32, dtype=BF16)[:, 1:]]
        yield partial(function, dim=1), [randn(3, 140002, dtype=BF16)[:, 1:]]
        yield partial(function, dim=1), [randn(2, 300002, dtype=F32)[:, 1:]]
        yield partial(function, dim=0), [randn(1, 1001, dtype=F32).expand(2003, 1001)]


def losses():
    for shape, dtype, offset in LOGITS:
        logits = randn(*shape, dtype=dtype, offset=offset)
        labels = torch.randint(shape[-1], shape[:-1])
        labels.view(-1)[:2] = torch.tensor([shape[-1], -(2**40)] if DEVICE == "cuda" else [0, -100])
        inputs = [logits, upload(labels, torch.int64)]
        yield ws.token_log_probs, inputs
        weight = upload(torch.rand(shape[-1]), F32)
        yield partial(ws.cross_entropy, weight=weight, label_smoothing=0.1), inputs
    yield ws.token_log_probs, [randn(3, 4, 4099, dtype=BF16)[:, 1:], inputs[1][:9].view(3, 3) * 0]


def softmaxes():
    for shape, dtype, offset in LOGITS:
        yield ws.softmax, [randn(*shape, dtype=dtype, offset=offset)]
    yield partial(ws.log_softmax, dtype=F32), [randn(9, 4099, dtype=BF16)]


def sampling():
    for shape, mixture, dtype, offset in SAMPLES:
        samples, dim = randn(*shape, dtype=dtype, offset=offset), shape[-1]
        positive = [torch.rand(size) + 0.5 for size in (mixture, (*mixture, dim), dim)]
        weights, stds, q_std = (upload(values, F32) for values in positive)
        target = [weights, randn(*mixture, dim, dtype=F32), stds]
        yield ws.importance_sampling, [samples, *target, randn(dim, dtype=F32), q_std]
        yield ws.mixture_log_prob, [samples, *target]
        yield ws.self_normalize, [samples, randn(*shape[:-1], dtype=dtype, offset=offset)]


def readouts():
    for batch, nodes, dim, pair_dim, hidden, dtype, offset in GRAPHS:
        new = partial(randn, dtype=dtype, offset=offset)
        live = torch.rand(batch, nodes, nodes) < 0.7
        live[0, 0] = False
        graph = [new(batch, nodes, dim), new(*live.shape, pair_dim), upload(live, torch.bool)]
        layers = [new(hidden, 2 * dim + pair_dim), new(hidden), new(dim, hidden), new(dim)]
        yield ws.pairwise_readout, [*graph, *layers, new(dim), new(dim)]


def edge_lists():
    for nodes, edges, dim, pair_dim, hidden, out_dim, dtype, offset in EDGE_LISTS:
        new = partial(randn, dtype=dtype, offset=offset)
        layers = [new(hidden, 2 * dim + pair_dim), new(hidden), new(out_dim, hidden), new(out_dim)]
        index = torch.randint(nodes, (2, edges))
        index[0, 99:] = index[1, ::2] = nodes - 1
        if DEVICE == "cuda" and edges > 100:
            index[:, :3] = torch.tensor([[nodes, 0, -(2**40)], [0, -1, 2**32]])
        for aggr in ("max", "mean"):
            yield (
                lambda x, feats, *rest, aggr=aggr: ws.edge_mlp(
                    x, *rest, edge_feats=feats, aggr=aggr
                ),
                [new(nodes, dim), new(edges, pair_dim), upload(index, torch.int64), *layers],
            )


CALLS = {
    "l1_normalize": partial(reductions, ws.l1_normalize),
    "logsumexp": partial(reductions, ws.logsumexp),
    "softmax": softmaxes,
    "token_log_probs": losses,
    "importance_sampling": sampling,
    "pairwise_readout": readouts,
    "edge_mlp": edge_lists,
}


def run(function, inputs):
    function(*inputs)
    leaves = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    torch.autograd.grad(outputs, leaves, [randn(*o.shape, dtype=o.dtype) for o in outputs])
    for leaf in leaves:
        leaf.requires_grad_(False)


def main(names):
    torch.manual_seed(0)
    for name in names or CALLS:
        for path, context in (
            ("default", contextlib.nullcontext),
            ("portable", ws.runtime.portable),
        ):
            start = time.perf_counter()
            with context():
                for function, inputs in CALLS[name]():
                    run(function, inputs)
            torch.get_device_module(DEVICE).synchronize()
            print(
                f"{name}, {path} path on {DEVICE}: {time.perf_counter() - start:.1f} s", flush=True
            )


if __name__ == "__main__":
    main(sys.argv[1:])
