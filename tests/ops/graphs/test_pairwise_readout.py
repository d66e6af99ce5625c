import math
from functools import partial

import pytest
import torch

import warpsmith as ws
from warpsmith.ops.pairwise_readout.function import winning_edges

from .. import cases, references
from ..cases import each, each_dtype, each_with_a_dtype, on
from ..checks import MIB, assert_accurate, cast, check, forward_backward, poison_free_memory
from ..integration.test_execution import extra_memory

INF, NAN = math.inf, math.nan
# B, N, D, P, H.
SIZES = [
    (3, 1, 24, 5, 40),
    (5, 2, 24, 5, 40),
    (2, 300, 24, 5, 40),
    (3, 17, 7, 1, 3),
    (2, 33, 33, 0, 65),
    (2, 65, 64, 8, 128),
    (2, 31, 130, 70, 97),
    (1, 129, 128, 32, 256),
    (1, 20, 257, 17, 31),
    (1, 19, 520, 3, 520),
    (2, 9, 16, 64, 520),
    (300, 7, 24, 5, 40),
    (2, 40, 5, 2, 1),
    (9, 67, 200, 24, 300),
    (30, 19, 64, 0, 20),
    (41, 11, 250, 35, 260),
    (81, 5, 530, 51, 70),
    (3, 150, 100, 60, 64),
    (7, 70, 90, 7, 97),
    (4, 32, 96, 32, 192),
    (3, 9, 61, 70, 161),
]
SMALL = (2, 21, 24, 5, 40)
# One tile of edges and several, at odd widths and at those of a real model. Hundreds of nodes get a
# warp each, and fewer a block.
CORNERS = [
    (SMALL, torch.float32),
    ((1, 150, 24, 5, 40), torch.float16),
    ((1, 150, 96, 16, 192), torch.float32),
    ((1, 150, 96, 16, 192), torch.bfloat16),
    ((5, 101, 40, 5, 40), torch.float32),
    ((5, 101, 40, 5, 40), torch.bfloat16),
    ((2, 21, 136, 5, 40), torch.float32),  # Few edges, for so wide a layer.
    ((1, 21, 520, 5, 1030), torch.bfloat16),
]
each_corner = each("sizes, dtype", CORNERS)


def readout_inputs(sizes, dtype, device, density=0.7):
    batch, nodes, *widths = sizes
    if device == "cpu":  # Large graphs are there for the kernels' tiles, and slow here.
        nodes = min(nodes, 33)
    return cases.readout_inputs((batch, nodes, *widths), dtype, device, density)


def message_inputs(inputs):
    return [tensor for name, tensor in inputs.items() if not name.startswith("norm_")]


def checked_winners(inputs):
    """The operator's own winners, once they are known to be live edges at the true maximum."""
    __tracebackhide__ = True
    poison_free_memory(inputs["nodes"].device)
    winners = winning_edges(*message_inputs(inputs))
    live = references.live_edges(inputs["pair_feats"], inputs["edge_mask"])
    assert (winners.shape, winners.dtype) == (inputs["nodes"].shape, torch.int32)
    in_range = (winners >= 0) & (winners < live.shape[-1])
    valid = torch.where(live.any(2, keepdim=True), in_range, winners == -1)
    assert valid.all(), (
        f"winners {winners[~valid][:5].tolist()} at {(~valid).nonzero()[:5].tolist()}"
    )
    exact = references.messages(*message_inputs(cast(inputs, torch.float64)))
    eager = references.pool(references.messages(*message_inputs(inputs)), live)
    chosen = references.pool(exact, live, winners).to(eager.dtype)
    assert_accurate(chosen, references.pool(exact, live), eager)
    return winners


def check_readout(inputs, eps=1e-5, backward=True, **options):
    __tracebackhide__ = True
    reference = partial(references.pairwise_readout, eps=eps)
    if backward:  # Rounding can turn a near tie, so both sides follow the same winners.
        options["gradient_reference"] = partial(reference, winners=checked_winners(inputs))
    check(partial(ws.pairwise_readout, eps=eps), reference, inputs, backward=backward, **options)


@each_with_a_dtype("sizes", SIZES)
def test_shapes(device, sizes, dtype):
    check_readout(readout_inputs(sizes, dtype, device))


@on("cuda", "portable")
@each_dtype
@each("sizes", [(4, 24, 96, 16, 192), (2, 256, 96, 16, 192), (90, 7, 24, 5, 40)])
def test_training_and_inference_give_the_same_bits(device, sizes, dtype):
    inputs = readout_inputs(sizes, dtype, device)
    inferred = ws.pairwise_readout(**inputs)
    inputs["nodes"].requires_grad_()
    assert torch.equal(ws.pairwise_readout(**inputs), inferred)


@each_with_a_dtype("density", [0.05, 0.5, 1.0])
def test_many_small_graphs(device, density, dtype):
    inputs = readout_inputs((83, 7, 40, 5, 40), dtype, device, density)
    inputs["pair_feats"][inputs["edge_mask"] < 0.5] = NAN
    check_readout(inputs)


@each_dtype
@each("batch, nodes", [(4, 24), (2, 256)])
def test_scene_graph_widths(device, batch, nodes, dtype):
    check_readout(readout_inputs((batch, nodes, 96, 16, 192), dtype, device))


@on("cuda", "portable")
@each_dtype
@each("widths", [(33, 0, 65), (130, 70, 97), (257, 17, 31), (520, 3, 520)])
def test_many_nodes(device, widths, dtype):
    check_readout(readout_inputs((23, 19, *widths), dtype, device))


@on("cuda")
def test_wide_layers_store_no_messages(device):
    inputs = readout_inputs((128, 64, 512, 4, 512), torch.bfloat16, device)  # 512 MiB of them.
    assert extra_memory(lambda: ws.pairwise_readout(**inputs)) < 256 * MIB
    assert extra_memory(lambda: forward_backward(ws.pairwise_readout, inputs)) < 384 * MIB


@each("dim", [1, 2])
def test_one_or_two_features(device, dim):
    # The layer norm leaves so little of them that its gradient is all cancellation.
    check_readout(
        readout_inputs((2, 9, dim, 2, 3), torch.float32, device), eps=0.1, gradient_floor=1
    )


@on("cuda", "portable")
def test_more_graphs_than_a_grid_has_in_y(device):
    check_readout(readout_inputs((66000, 2, 7, 1, 3), torch.float32, device))


@each("density", [0.02, 0.2, 1.0])
@each_corner
def test_densities(device, sizes, dtype, density):
    check_readout(readout_inputs(sizes, dtype, device, density))


@each_corner
def test_no_mask_is_every_edge(device, sizes, dtype):
    check_readout(readout_inputs(sizes, dtype, device) | {"edge_mask": None})


@each("mask_dtype", [torch.bool, torch.float32, torch.float16, torch.float64])
@each("dtype", [torch.float32, torch.bfloat16])
def test_mask_dtypes(device, dtype, mask_dtype):
    inputs = readout_inputs(SMALL, dtype, device)
    check_readout(inputs | {"edge_mask": inputs["edge_mask"].to(mask_dtype)})


@each("dtype", [torch.float32, torch.bfloat16])
def test_an_edge_is_live_from_one_half(device, dtype):
    inputs = readout_inputs(SMALL, dtype, device)
    levels = torch.tensor([-1, 0, 0.4999, 0.5, 2, NAN, INF, -INF], device=device)
    check_readout(inputs | {"edge_mask": levels[torch.randint(8, inputs["edge_mask"].shape)]})


@each_corner
def test_nodes_with_one_edge_or_none(device, sizes, dtype):
    inputs = readout_inputs(sizes, dtype, device)
    mask = inputs["edge_mask"]
    mask[:, :4] = mask[:, -1] = 0
    mask[:, 1, 0] = mask[:, 2, -1] = 1
    check_readout(inputs)
    assert_accurate(
        ws.pairwise_readout(**inputs)[:, 0], inputs["nodes"][:, 0] + inputs["norm_bias"]
    )


@each_corner
def test_no_edge_at_all(device, sizes, dtype):
    check_readout(readout_inputs(sizes, dtype, device, density=0))


@each_corner
def test_masked_edges_may_hold_anything(device, sizes, dtype):
    inputs = readout_inputs(sizes, dtype, device)
    inputs["edge_mask"][:, 3] = 0
    masked = inputs["edge_mask"] == 0
    inputs["pair_feats"][masked] = NAN
    inputs["pair_feats"][:, ::2][masked[:, ::2]] = INF
    check_readout(inputs)


@each_corner
def test_padding_nodes_may_hold_nan(device, sizes, dtype):
    inputs = readout_inputs(sizes, dtype, device)
    for padding in (0, -1):
        inputs["nodes"][:, padding] = NAN
        inputs["edge_mask"][:, padding] = inputs["edge_mask"][:, :, padding] = 0
    check_readout(inputs)


@each_corner
def test_nan_on_a_live_edge_spoils_its_node_alone(device, sizes, dtype):
    inputs = readout_inputs(sizes, dtype, device)
    spoiled = {2: 0, 5: inputs["nodes"].shape[1] // 2, 11: -1}
    for i, j in spoiled.items():
        inputs["edge_mask"][0, i, j] = 1
        inputs["pair_feats"][0, i, j, -1] = NAN
    check_readout(inputs, backward=False)
    assert ws.pairwise_readout(**inputs)[0, list(spoiled)].isnan().all()


@each_corner
def test_nan_in_a_node_reaches_its_neighbours_alone(device, sizes, dtype):
    inputs = readout_inputs(sizes, dtype, device, density=0.3)
    inputs["nodes"][0, 4, 1] = NAN
    check_readout(inputs, backward=False)


@each_corner
def test_lower_of_two_tied_edges_wins(device, sizes, dtype):
    inputs = readout_inputs(sizes, dtype, device)
    half = inputs["nodes"].shape[1] // 2
    inputs["nodes"][:, half : 2 * half] = inputs["nodes"][:, :half]
    for name in ("pair_feats", "edge_mask"):
        inputs[name][:, :, half : 2 * half] = inputs[name][:, :, :half]
    winners = checked_winners(inputs)
    assert not ((winners >= half) & (winners < 2 * half)).any()
    check_readout(inputs)


@each_corner
def test_first_live_edge_wins_when_all_tie(device, sizes, dtype):
    inputs = readout_inputs(sizes, dtype, device, density=0.3)
    inputs["edge_mask"][:, :, -1] = 1
    inputs["w2"].zero_()
    first = inputs["edge_mask"].argmax(2, keepdim=True)
    assert (checked_winners(inputs) == first).all()
    check_readout(inputs)


@each_corner
def test_all_messages_negative(device, sizes, dtype):
    """A padded edge of zeros, or a maximum that starts from zero, would win."""
    inputs = readout_inputs(sizes, dtype, device)
    inputs["w2"] = -inputs["w2"].abs()
    inputs["b2"] -= 3
    check_readout(inputs)


@each("scale", [1e-2, 100])
@each_corner
def test_small_and_saturating_activations(device, sizes, dtype, scale):
    inputs = readout_inputs(sizes, dtype, device)
    for name in ("w1", "b1", "b2"):
        inputs[name] *= scale
    check_readout(inputs)


@each("scale", [1e-7, 1e7])
@each("dtype", [torch.float32, torch.bfloat16])
def test_activations_beyond_the_range_of_float16(device, dtype, scale):
    inputs = readout_inputs(SMALL, dtype, device)
    inputs["w1"] *= scale
    inputs["b1"] *= scale
    inputs["w2"] /= scale
    check_readout(inputs)


def test_layer_norm_far_from_zero(device):
    inputs = readout_inputs(SMALL, torch.float32, device)
    inputs["b2"] += 1000
    check_readout(inputs, backward=False)


def test_eps(device):
    check_readout(readout_inputs(SMALL, torch.float32, device), eps=0.5)


@each_with_a_dtype("layout", cases.VIEWS)
@each("sizes", [SMALL, (2, 21, 96, 16, 192)])
def test_layouts(device, sizes, layout, dtype):
    inputs = readout_inputs(sizes, dtype, device)
    check_readout({k: layout(v) for k, v in inputs.items()}, cotangent_layout=layout)


@each("name", ["nodes", "pair_feats", "edge_mask"])
def test_input_shared_by_the_batch(device, name):
    inputs = readout_inputs(SMALL, torch.float32, device)
    check_readout(inputs | {name: cases.expanded(inputs[name])}, cotangent_layout=cases.constant)


def test_padding_mask_expanded_over_the_nodes(device):
    inputs = readout_inputs(SMALL, torch.float32, device)
    mask = inputs["edge_mask"].bool()
    check_readout(inputs | {"edge_mask": mask[:, :1].expand_as(mask)})


@on("cpu", "cuda")
@each("batch, nodes", [(0, 5), (2, 0)])
def test_empty(device, batch, nodes):
    inputs = readout_inputs((batch, nodes, *SMALL[2:]), torch.float32, device)
    weights = [inputs[name].requires_grad_() for name in ("w1", "b1", "w2", "b2", "norm_weight")]
    out = ws.pairwise_readout(**inputs)
    assert out.shape == inputs["nodes"].shape
    poison_free_memory(device)
    for gradient in torch.autograd.grad(out.sum(), weights, materialize_grads=True):
        assert (gradient == 0).all()


@on("cpu", "cuda")
def test_float64(device):
    check_readout(readout_inputs(SMALL, torch.float64, device), tolerance=1e-11)


@on("cpu", "cuda")
@each(
    "name, shape",
    [
        ("nodes", (21, 24)),
        ("pair_feats", (2, 21, 20, 5)),
        ("pair_feats", (1, 21, 21, 5)),
        ("pair_feats", (2, 21, 21)),
        ("edge_mask", (2, 21, 20)),
        ("edge_mask", (2, 21, 21, 1)),
        ("w1", (40, 52)),
        ("b1", (1,)),
        ("w2", (40, 24)),
        ("b2", (40,)),
        ("norm_weight", (23,)),
        ("norm_bias", (1, 24)),
    ],
)
def test_wrong_shape_is_named(device, name, shape):
    inputs = readout_inputs(SMALL, torch.float32, device)
    with pytest.raises(ValueError, match=name):
        ws.pairwise_readout(**inputs | {name: torch.ones(shape, device=device)})


@on("cpu", "cuda")
@each("name", ["pair_feats", "w1", "b2"])
def test_mixed_dtypes_are_refused_outside_autocast(device, name):
    inputs = readout_inputs(SMALL, torch.float32, device)
    with pytest.raises(TypeError, match=name):
        ws.pairwise_readout(**inputs | {name: inputs[name].half()})
