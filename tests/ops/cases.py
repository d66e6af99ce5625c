"""Devices, dtypes, layouts and random inputs that the operators' tests share."""

import math
import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch

import warpsmith as ws

from . import references

PATHS = {
    "cpu": pytest.param("cpu"),
    "cuda": pytest.param("cuda", marks=pytest.mark.gpu),
    "portable": pytest.param("portable", marks=pytest.mark.gpu),
}
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def on(*paths):
    """Narrows the `device` fixture to some of PATHS."""
    return pytest.mark.parametrize("device", [PATHS[path] for path in paths], indirect=True)


def label(value):
    if isinstance(value, tuple):
        return "x".join(map(str, value)) or "scalar"
    value = getattr(value, "func", value)  # A partial's text has an address in it.
    return getattr(value, "__name__", str(value).removeprefix("torch."))


def each(names, cases):
    return pytest.mark.parametrize(names, cases, ids=label)


def each_with_a_dtype(names, cases):
    """Deals the dtypes out over the cases in turn, since every kernel variant costs a build.

    WARPSMITH_TEST_EXHAUSTIVE=1 runs each case in all three.
    """
    cases = [case if "," in names else (case,) for case in cases]
    if os.environ.get("WARPSMITH_TEST_EXHAUSTIVE"):
        dealt = [(*case, dtype) for case in cases for dtype in DTYPES]
    else:
        dealt = [(*case, DTYPES[index % len(DTYPES)]) for index, case in enumerate(cases)]
    return each(f"{names}, dtype", dealt)


each_dtype = each("dtype", DTYPES)


# Layouts. A view lies amid NaN, which spoils the result of a kernel that reads beside it.


def _amid_nan(tensor, shape, view):
    filler = math.nan if tensor.is_floating_point() else 1
    return view(tensor.new_full(shape, filler)).copy_(tensor)


def contiguous(t):
    return t.contiguous()


def transposed(t):
    backwards = tuple(reversed(range(t.ndim)))
    return t.permute(backwards).contiguous().permute(backwards)


def sliced(t):
    return _amid_nan(t, (*t.shape[:-1], t.shape[-1] + 1), lambda room: room[..., 1:])


def cropped(t):
    """No two dimensions merge, and an aligned row stays aligned."""
    corner = tuple(slice(size) for size in t.shape)
    room = (*(size + 1 for size in t.shape[:-1]), t.shape[-1] + 8)
    return _amid_nan(t, room, lambda room: room[corner])


def stepped(t):
    return _amid_nan(t, (*t.shape[:-1], 2 * t.shape[-1]), lambda room: room[..., ::2])


def misaligned(t):
    return _amid_nan(t, (t.numel() + 2,), lambda room: room[1:-1].view(t.shape))


def expanded(t):
    return t[:1].expand(t.shape)


def expanded_inside(t):
    return t[..., :1].expand(t.shape)


def constant(t):
    """What `sum().backward()` sends."""
    return t.flatten()[0].expand(t.shape)


VIEWS = [transposed, sliced, cropped, stepped, misaligned]
# An input's layout and its incoming gradient's.
LAYOUT_PAIRS = [
    (transposed, contiguous),
    (sliced, misaligned),
    (cropped, stepped),
    (stepped, cropped),
    (misaligned, contiguous),
    (expanded, sliced),
    (expanded_inside, contiguous),
    (contiguous, transposed),
    (contiguous, expanded),
    (contiguous, constant),
]


# Shapes for the two reductions, each with the dimension to reduce.

ROWS = [
    *[(301, length) for length in (1, 2, 3, 7, 31, 32, 33, 100)],
    *[(67, length) for length in (255, 256, 257, 1000, 1024, 2049, 4096, 4099)],
    *[(5, length) for length in (8191, 8192, 16384, 16411, 30522, 32768, 50257, 65535, 65536)],
    *[(3, length) for length in (131073, 300007, 2**20 + 1)],
    *[(1, length) for length in (5, 1000, 50257, 2**20 + 1)],
    (300001, 3),
    (40003, 17),
    (9001, 61),
    (70001, 8),  # More rows than a grid has in y.
    (150, 8200),  # More long rows than the GPU has multiprocessors.
]
COLUMNS = [
    ((1, 77), 0),
    ((2, 4096), 0),
    ((4, 10, 32), 0),
    ((3, 100003), 0),
    ((17, 1001), 0),
    ((300, 264), 0),
    ((1031, 1024), 0),
    ((4099, 33), 0),
    ((100003, 2), 0),
    ((70001, 3), 0),
    ((20011, 64), 0),
    ((37, 7, 5), 1),
    ((3, 5000, 5), 1),
    ((2, 64, 9, 11), 1),
    ((5, 129, 520), -2),
    ((70001, 3, 2), 1),
    ((20003, 9, 5), 1),
    ((3, 7, 1001), 1),
    ((2, 1, 3, 50, 1, 4), 3),
    ((6, 300, 1), 1),
]
SEVERAL_DIMS = [
    ((7, 9, 33), (1, 2)),
    ((7, 9, 33), (0, 1)),
    ((7, 9, 33), (0, 2)),
    ((7, 9, 33), (0, 1, 2)),
    ((40, 3, 1000), (-1, 0)),
    ((5, 6, 7, 8), (1, 3)),
    ((5, 6, 7, 8), (0, 2)),
    ((2, 3, 2, 3, 2, 3, 2, 3), (0, 2, 4, 6)),
]
VIEWED = [((37, 256), 1), ((3, 30522), 1), ((6, 130, 40), 1)]
# The count and length of the lines to reduce, and the dimension along which they lie: one for
# each way in which a kernel may share a line out, from a thread to the whole GPU.
LINES = [
    (9, 7, 1),
    (9, 256, 1),
    (9, 4099, 1),
    (9, 65535, 1),
    (9, 300007, 1),
    (320, 4, 0),
    (264, 300, 0),
    (9, 20011, 0),
]


def along(lines, dim):
    """A contiguous matrix in which the given lines lie along `dim`."""
    return lines.movedim(1, dim).contiguous()


def with_outliers(lines, outlier):
    """Puts one outlier into each line, where a kernel is likeliest to drop or repeat an element."""
    count, length = lines.shape
    places = [0, -1, 1, -2, 3, -4, 7, -8, length // 2, *torch.randint(length, (count,)).tolist()]
    lines[range(count), [place % length for place in places[:count]]] = outlier
    return lines


# Inputs, as dictionaries in the order of the arguments.


def randn(shape, dtype, device, scale=1.0):
    return (scale * torch.randn(shape, device=device)).to(dtype)


def sampling_inputs(shape, components, dtype, device, parameter_dtype=torch.float32):
    """The target is near the proposal at every D, so that many samples carry weight."""
    dim = shape[-1]
    nearby = partial(randn, (components, dim), torch.float32, device, 1 / math.sqrt(dim + 1))
    q_mu = torch.randn(dim, device=device)
    q_std = 0.5 + torch.rand(dim, device=device)
    parameters = {
        "mix_weights": 0.1 + torch.rand(components, device=device),  # Used as given.
        "mix_mus": q_mu + q_std * nearby(),
        "mix_stds": q_std * (0.4 * nearby() - 0.2 / dim).exp(),
        "q_mu": q_mu,
        "q_std": q_std,
    }
    samples = (q_mu + q_std * torch.randn(shape, device=device)).to(dtype)
    return {"samples": samples} | {k: v.to(parameter_dtype) for k, v in parameters.items()}


def target_only(inputs):
    return {name: tensor for name, tensor in inputs.items() if not name.startswith("q_")}


def weighted_inputs(shape, dtype, device, weight_dtype=None):
    return {
        "values": randn(shape, dtype, device),
        "log_weights": randn(shape[:-1], weight_dtype or dtype, device, 2),
    }


def readout_inputs(sizes, dtype, device, density=0.7):
    batch, nodes, dim, pair_dim, hidden = sizes
    new = partial(randn, dtype=dtype, device=device)
    fan_in = 2 * dim + pair_dim
    return {
        "nodes": new((batch, nodes, dim)),
        "pair_feats": new((batch, nodes, nodes, pair_dim)),
        "edge_mask": (torch.rand(batch, nodes, nodes, device=device) < density).to(dtype),
        "w1": new((hidden, fan_in), scale=fan_in**-0.5),
        "b1": new((hidden,), scale=0.5),
        "w2": new((dim, hidden), scale=hidden**-0.5),
        "b2": new((dim,), scale=0.5),
        "norm_weight": new((dim,)),
        "norm_bias": new((dim,)),
    }


def edge_mlp_inputs(sizes, dtype, device):
    nodes, edges, dim, pair_dim, hidden, out_dim = sizes
    new = partial(randn, dtype=dtype, device=device)
    fan_in = 2 * dim + pair_dim
    return {
        "nodes": new((nodes, dim)),
        "edge_feats": new((edges, pair_dim)),
        "w1": new((hidden, fan_in), scale=max(fan_in, 1) ** -0.5),
        "b1": new((hidden,), scale=0.5),
        "w2": new((out_dim, hidden), scale=max(hidden, 1) ** -0.5),
        "b2": new((out_dim,), scale=0.5),
    }


class Operator(NamedTuple):
    """A public function of tensors alone, for the tests that treat all operators alike."""

    function: Callable
    reference: Callable
    make: Callable

    def inputs(self, device, dtype=torch.float32, size=9):
        """The work grows with `size`, which changes no feature dimension."""
        return self.make(size, dtype, device)


def labelled(function, **options):
    """With labels that depend on the shape alone, the first of them ignored."""

    def call(first, *layer):
        tokens, classes = first.shape[0], layer[0].shape[0] if layer else first.shape[1]
        labels = torch.arange(tokens, device=first.device) * 37 % classes
        return function(first, *layer[:1], labels, *layer[1:], ignore_index=0, **options)

    return call


def loss_operator(name, make, **options):
    return Operator(*(labelled(getattr(of, name), **options) for of in (ws, references)), make)


def graph_operator(aggr):
    """On unsorted edges that depend on the shapes alone. The last node has none."""

    def connected(function):
        def call(nodes, edge_feats, *layers):
            count, steps = nodes.shape[0], torch.arange(edge_feats.shape[0], device=nodes.device)
            edges = torch.stack([steps * 7 % count, steps * steps % (count - 1)])
            return function(nodes, edges, *layers, edge_feats=edge_feats, aggr=aggr)

        return call

    def make(size, *where):
        return edge_mlp_inputs((size, 7 * size, 24, 5, 40, 20), *where)

    return Operator(connected(ws.edge_mlp), connected(references.edge_mlp), make)


def logits_inputs(size, dtype, device):
    return {"logits": randn((size, 256), dtype, device, 2)}


def layer_inputs(size, dtype, device):
    shapes = {"hidden": (size, 16), "weight": (300, 16), "bias": (300,)}
    return {name: randn(shape, dtype, device, 0.7) for name, shape in shapes.items()}


OPERATORS = {
    "softmax": Operator(lambda x: ws.softmax(x), lambda x: x.softmax(-1), logits_inputs),
    "token_log_probs": loss_operator("token_log_probs", logits_inputs, temperature=0.7),
    "cross_entropy": loss_operator("cross_entropy", logits_inputs, z_loss=0.1),
    "linear_token_log_probs": loss_operator("linear_token_log_probs", layer_inputs),
    "l1_normalize": Operator(
        lambda x: ws.l1_normalize(x),
        references.l1_normalize,
        lambda size, *where: {"x": randn((size, 256), *where)},
    ),
    "logsumexp": Operator(
        lambda x: ws.logsumexp(x, 0),
        lambda x: references.logsumexp(x, 0),
        lambda size, *where: {"x": randn((size, 10, 32), *where)},
    ),
    "importance_sampling": Operator(
        ws.importance_sampling,
        references.importance_sampling,
        lambda size, *where: sampling_inputs((size * 50, 16), 3, *where),
    ),
    "mixture_log_prob": Operator(
        ws.mixture_log_prob,
        references.mixture_log_prob,
        lambda size, *where: target_only(sampling_inputs((size * 50, 16), 3, *where)),
    ),
    "self_normalize": Operator(
        ws.self_normalize,
        references.self_normalize,
        lambda size, *where: weighted_inputs((size * 50, 16), *where),
    ),
    "pairwise_readout": Operator(
        ws.pairwise_readout,
        references.pairwise_readout,
        lambda size, *where: readout_inputs((2, size, 24, 5, 40), *where),
    ),
    "edge_mlp_max": graph_operator("max"),
    "edge_mlp_mean": graph_operator("mean"),
}
each_operator = pytest.mark.parametrize("operator", OPERATORS.values(), ids=list(OPERATORS))
