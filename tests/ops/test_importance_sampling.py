"""`importance_sampling` and its two halves, `mixture_log_prob` and `self_normalize`."""

import math

import pytest
import torch
from torch import distributions

import warpsmith as ws
from warpsmith.ops.importance_sampling.tiled import plan as tiled
from warpsmith.runtime.loaded_plan import LoadedPlan

from . import cases, references
from .cases import (
    each,
    each_dtype,
    each_with_a_dtype,
    on,
    sampling_inputs,
    target_only,
    weighted_inputs,
)
from .checks import TOLERANCE, assert_accurate, cast, check

INF, NAN = math.inf, math.nan
ESTIMATE = {"counts": [1], "logarithms": [2]}
LOG_PROB = {"logarithms": [0]}
# The samples' shape, and K.
SHAPES = [
    ((4096, 16), 3),
    ((1000, 1), 1),
    ((777, 2), 300),
    ((5003, 3), 7),
    ((2051, 64), 32),
    ((300, 33), 5),
    ((513, 100), 2),
    ((257, 411), 5),
    ((130, 257), 33),
    ((67, 600), 3),
    ((40, 600), 129),
    ((100003, 16), 3),
    ((2, 3, 37, 16), 3),
    ((5, 20011, 3), 7),
    ((66001, 2, 3), 7),
]
# A block's work, the whole GPU's, and wide rows.
CORNER_SHAPES = [((100, 16), 3), ((50021, 16), 3), ((130, 257), 33)]
each_corner_shape = each("shape, components", CORNER_SHAPES)
each_corner_values = each("shape", [shape for shape, _ in CORNER_SHAPES])


def check_in_float32(function, reference, inputs, kinds, **options):
    """Results are float32 from every dtype, so float32's bound holds for them all."""
    __tracebackhide__ = True
    wide = {"dtype": torch.float32, "eager_dtype": torch.float32}
    check(function, reference, inputs, **kinds, **wide, **options)


def tolerance_for(inputs):
    log_p = references.mixture_log_prob(*cast(target_only(inputs), torch.float64).values())
    return TOLERANCE * max(1, log_p[log_p.isfinite()].abs().mean().item() / 10)


def check_estimate(inputs, **options):
    __tracebackhide__ = True
    functions = ws.importance_sampling, references.importance_sampling
    check_in_float32(*functions, inputs, ESTIMATE, tolerance=tolerance_for(inputs), **options)


def check_log_prob(inputs, **options):
    __tracebackhide__ = True
    functions = ws.mixture_log_prob, references.mixture_log_prob
    check_in_float32(
        *functions, target_only(inputs), LOG_PROB, tolerance=tolerance_for(inputs), **options
    )


def check_weighted(inputs, **options):
    __tracebackhide__ = True
    check_in_float32(ws.self_normalize, references.self_normalize, inputs, ESTIMATE, **options)


both = each("check_one", [check_estimate, check_log_prob])


@both
@each_with_a_dtype("shape, components", SHAPES)
def test_shapes(device, check_one, shape, components, dtype):
    check_one(sampling_inputs(shape, components, dtype, device))


@each_with_a_dtype("shape", [shape for shape, _ in SHAPES])
def test_self_normalize_shapes(device, shape, dtype):
    check_weighted(weighted_inputs(shape, dtype, device))


@both
@each_dtype
def test_parameters_in_the_dtype_of_the_samples(device, check_one, dtype):
    check_one(sampling_inputs((1001, 16), 3, dtype, device, parameter_dtype=dtype))


@each_dtype
def test_float32_log_weights(device, dtype):
    check_weighted(weighted_inputs((1001, 16), dtype, device, weight_dtype=torch.float32))


@each("count", [1, 2, 31, 33, 257])
def test_few_samples(device, count):
    # With one sample, the weight is 1 whatever the log weight: that gradient is all cancellation.
    inputs = sampling_inputs((count, 16), 3, torch.float32, device)
    check_estimate(inputs, gradient_floor=1)
    check_log_prob(inputs)
    check_weighted(weighted_inputs((count, 16), torch.float32, device), gradient_floor=1)


@both
@each_corner_shape
def test_target_far_from_the_proposal(device, check_one, shape, components):
    inputs = sampling_inputs(shape, components, torch.float32, device)
    inputs["mix_mus"] = 2 * torch.randn_like(inputs["mix_mus"])
    check_one(inputs, backward=check_one is check_log_prob)  # One sample takes all the weight.


@both
@each_with_a_dtype("layout", cases.VIEWS)
def test_layouts(device, check_one, layout, dtype):
    inputs = sampling_inputs((3, 301, 16), 3, dtype, device)
    check_one({name: layout(tensor) for name, tensor in inputs.items()}, cotangent_layout=layout)


@each_with_a_dtype("layout", cases.VIEWS)
def test_self_normalize_layouts(device, layout, dtype):
    inputs = weighted_inputs((2, 3, 301, 16), dtype, device)
    check_weighted({k: layout(v) for k, v in inputs.items()}, cotangent_layout=layout)


@both
def test_expanded(device, check_one):
    inputs = sampling_inputs((3, 301, 16), 3, torch.float32, device)
    for name in ("samples", "mix_weights", "mix_stds"):
        inputs[name] = cases.expanded(inputs[name])
    check_one(inputs, cotangent_layout=cases.constant)


@each("name", ["values", "log_weights"])
def test_self_normalize_expanded(device, name):
    inputs = weighted_inputs((3, 301, 16), torch.float32, device)
    check_weighted(inputs | {name: cases.expanded(inputs[name])}, cotangent_layout=cases.constant)


@both
@each_corner_shape
def test_mixture_weight_of_zero(device, check_one, shape, components):
    inputs = sampling_inputs(shape, components, torch.float32, device)
    inputs["mix_weights"][::2] = 0
    check_one(inputs)


@both
def test_nearest_component_has_no_weight(device, check_one):
    inputs = sampling_inputs((100, 16), 3, torch.float32, device)
    inputs["mix_weights"][0] = 0
    inputs["mix_mus"][1:] += 6
    check_one(inputs, backward=False)


@both
def test_all_mixture_weights_zero(device, check_one):
    inputs = sampling_inputs((100, 16), 3, torch.float32, device)
    inputs["mix_weights"].zero_()
    check_one(inputs, backward=False)


@both
@each("shape, components", [*CORNER_SHAPES, ((2051, 64), 32)])
def test_narrow_components_far_from_the_origin(device, check_one, shape, components):
    inputs = sampling_inputs(shape, components, torch.float32, device)
    for name in ("samples", "mix_mus", "q_mu"):
        inputs[name] = 0.3 * inputs[name] + 1e4
    for name in ("mix_stds", "q_std"):
        inputs[name] *= 0.3
    check_one(inputs)


@both
@each("shape, components", [((100, 16), 3), ((2051, 64), 32)])
def test_components_far_from_each_other(device, check_one, shape, components):
    """No single centre is near them all."""
    inputs = sampling_inputs(shape, components, torch.float32, device)
    inputs["mix_mus"][0] -= 1e4
    inputs["mix_mus"][1] += 1e4
    if check_one is check_log_prob:
        inputs["samples"][::3] -= 1e4
        inputs["samples"][1::3] += 1e4
    check_one(inputs)


@both
@on("cpu")
@each("distance", [900, 1e6])
def test_many_components_on_either_side_of_what_products_can_serve(device, check_one, distance):
    inputs = sampling_inputs((2, 301, 16), 9, torch.float32, device)
    for name in ("samples", "mix_mus", "q_mu"):
        inputs[name] += distance * inputs["mix_stds"].min()
    check_one(with_leading(inputs, (2,)) | {k: inputs[k] for k in ("mix_mus", "q_mu")})


@both
@each("scale", [1e-4, 1e4])
def test_product_of_the_stds_leaves_float32(device, check_one, scale):
    inputs = sampling_inputs((100, 16), 3, torch.float32, device)
    check_one({k: v if k == "mix_weights" else v * scale for k, v in inputs.items()})


@both
@each_corner_shape
def test_non_finite_samples_spoil_their_own_result_alone(device, check_one, shape, components):
    inputs = sampling_inputs((3, *shape), components, torch.float32, device)
    inputs["samples"][0, -1, -1] = NAN
    inputs["samples"][2, 5, 0] = INF
    check_one(inputs, backward=False)


@pytest.fixture
def launched(monkeypatch, fresh_plans):
    """The names of the kernels that have run, in order."""
    names, call = [], LoadedPlan.__call__

    def noting(loaded, *tensors):
        names.extend(launch.kernel.name.partition("<")[0] for launch in loaded.plan.launches)
        call(loaded, *tensors)

    monkeypatch.setattr(LoadedPlan, "__call__", noting)
    return names


LARGE = (1900, 124), 61


@on("cuda")
@both
@each("shape, components", [LARGE, ((2, 301, 764), 125), ((120, 12), 2100)])
def test_large_mixtures(device, check_one, shape, components, launched, monkeypatch):
    monkeypatch.setattr(tiled, "CHUNK_BYTES", 2**18)
    inputs = sampling_inputs(shape, components, torch.float32, device)
    inputs["mix_weights"][::7] = 0
    check_one(inputs)
    assert launched.count("moments") > launched.count("add_moments") == 1
    assert "backward" not in launched


@on("cuda")
def test_few_wide_gaussians_take_no_tiles_without_a_gradient(device, launched):
    inputs = sampling_inputs((257, 411), 5, torch.float32, device)
    ws.importance_sampling(*inputs.values())
    assert "forward" in launched
    assert "densities" not in launched


@on("cuda")
def test_many_dimensions_keep_their_densities(device, launched):
    inputs = target_only(sampling_inputs(*LARGE, torch.float32, device))
    ws.mixture_log_prob(*(t.requires_grad_() for t in inputs.values())).sum().backward()
    assert launched.count("densities") == launched.count("moments") == 1


@on("cuda")
def test_a_large_mixture_of_tight_components_far_apart(device, launched):
    """Expanding the square would leave no digit."""
    inputs = sampling_inputs(*LARGE, torch.float32, device)
    mus = inputs["mix_mus"] = 1e3 * torch.randn_like(inputs["mix_mus"])
    inputs["samples"] += mus[torch.randint(len(mus), inputs["samples"].shape[:1])]
    check_log_prob(inputs)
    assert "densities" in launched


def with_leading(inputs, batch):
    """Each batch gets parameters of its own."""
    return {
        name: t if name == "samples" else t * (1 + 0.05 * torch.rand(*batch, *t.shape).to(t))
        for name, t in inputs.items()
    }


@on("cuda")
@each(
    "check_one, shape, components, batch, kernel",
    [
        (check_log_prob, (512, 1, 2), 10, (512,), "backward_few"),
        (check_log_prob, (3, 7, 37), 41, (2, 1), "backward_few"),
        (check_log_prob, (1001, 16), 3, (5,), "backward"),
        (check_estimate, (5, 1001, 16), 3, (5,), "backward"),
        (check_estimate, (3, 190, 124), 61, (3,), "moments"),
    ],
)
def test_leading_dimensions(device, check_one, shape, components, batch, kernel, launched):
    check_one(with_leading(sampling_inputs(shape, components, torch.float32, device), batch))
    assert kernel in launched


@on("cuda")
def test_vmap_over_mixtures_takes_one_launch_each_way(device, launched):
    inputs = with_leading(sampling_inputs((512, 1, 2), 10, torch.float32, device), (512,))
    mapped = torch.vmap(ws.mixture_log_prob)
    check_in_float32(mapped, references.mixture_log_prob, target_only(inputs), LOG_PROB)
    assert launched == ["forward_few", "forward_few", "backward_few"]


def test_log_prob_is_that_of_torch_distributions(device):
    samples, weights, mus, stds = target_only(
        sampling_inputs((100, 16), 3, torch.float32, device)
    ).values()
    weights /= weights.sum()
    mixture = distributions.MixtureSameFamily(
        distributions.Categorical(weights.double()),
        distributions.Independent(distributions.Normal(mus.double(), stds.double()), 1),
    )
    expected = mixture.log_prob(samples.double())
    assert_accurate(ws.mixture_log_prob(samples, weights, mus, stds), expected)


def test_result_is_a_named_tuple(device):
    for estimate in (
        ws.importance_sampling(**sampling_inputs((100, 16), 3, torch.float32, device)),
        ws.self_normalize(**weighted_inputs((100, 16), torch.float32, device)),
    ):
        assert estimate._fields == ("mean", "ess", "log_evidence")
        assert [field.shape for field in estimate] == [(16,), (), ()]


def test_very_negative_log_weights(device):
    log_weights = torch.tensor([-1000.0, -1001.0], device=device)
    mean, ess, log_evidence = ws.self_normalize(torch.eye(2, device=device), log_weights)
    assert mean.tolist() == pytest.approx([0.731, 0.269], abs=5e-4)
    assert ess.item() == pytest.approx(1.648, abs=5e-4)
    assert_accurate(log_evidence, -1000 + math.log((1 + 1 / math.e) / 2))


@each("offset", [-1000, 1e5])
@each_corner_values
def test_log_weights_far_from_zero(device, shape, offset):
    inputs = weighted_inputs(shape, torch.float32, device)
    inputs["log_weights"] += offset
    check_weighted(inputs)


@each_corner_values
def test_log_weights_that_keep_rising(device, shape):
    inputs = weighted_inputs(shape, torch.float32, device)
    inputs["log_weights"] = torch.linspace(-200, 0, shape[0], device=device)
    check_weighted(inputs)


@each_with_a_dtype("count, log_weight", [(1000, 0.0), (1000, -1e30), (70001, 7.0)])
def test_equal_log_weights(device, count, log_weight, dtype):
    values = cases.randn((count, 16), dtype, device)
    estimate = ws.self_normalize(values, torch.full((count,), log_weight, device=device))
    assert_accurate(estimate.ess, count)
    assert_accurate(estimate.mean, values.double().mean(0))
    assert_accurate(estimate.log_evidence, log_weight, floor=1)


@each_with_a_dtype("shape", [shape for shape, _ in CORNER_SHAPES])
def test_samples_of_no_weight_add_nothing_but_count(device, shape, dtype):
    inputs = weighted_inputs((3, *shape), dtype, device)
    dead = torch.zeros_like(inputs["log_weights"], dtype=torch.bool)
    dead[0, ::3] = dead[1, :-5] = dead[2, 5:] = True
    inputs["log_weights"][dead] = -INF
    inputs["values"][dead] = NAN
    inputs["values"][0, 0] = INF
    check_weighted(inputs)


@each_corner_values
def test_no_sample_has_weight(device, shape):
    values, log_weights = weighted_inputs(shape, torch.float32, device).values()
    log_weights.fill_(-INF).requires_grad_()
    mean, ess, log_evidence = ws.self_normalize(values, log_weights)
    assert mean.isnan().all()
    assert (ess.item(), log_evidence.item()) == (0, -INF)
    log_evidence.backward()
    assert (log_weights.grad == 0).all()  # As for logsumexp.


@each_corner_values
def test_non_finite_inputs_spoil_their_own_estimate_alone(device, shape):
    inputs = weighted_inputs((6, *shape), torch.float32, device)
    values, log_weights = inputs.values()
    log_weights[0] = -INF
    log_weights[1, -1] = NAN
    log_weights[2, :-1], log_weights[2, -1] = -INF, NAN
    log_weights[3, 7] = INF
    values[4, 7, 3] = NAN
    check_weighted(inputs, backward=False)


@on("cpu", "cuda")
@each("field", ["mean", "ess", "log_evidence"])
@each("name", ["importance_sampling", "self_normalize"])
def test_gradient_of_one_field(device, name, field):
    operator = cases.OPERATORS[name]
    index = ("mean", "ess", "log_evidence").index(field)

    def reference(*tensors):  # The zero keeps `values` in the graph of `ess`.
        return operator.reference(*tensors)[index] + 0 * tensors[0].sum()

    def ours(*tensors):
        return getattr(operator.function(*tensors), field) + 0 * tensors[0].sum()

    logarithms = [0] if field == "log_evidence" else []
    check(ours, reference, operator.inputs(device), tolerance=2 * TOLERANCE, logarithms=logarithms)


@on("cpu", "cuda")
@each("batch", [(), (3,)])
def test_no_samples(device, batch):
    inputs = sampling_inputs((*batch, 0, 16), 3, torch.float32, device)
    with pytest.raises(ValueError, match="sample"):
        ws.importance_sampling(**inputs)
    with pytest.raises(ValueError, match=r"sample|values"):
        ws.self_normalize(**weighted_inputs((*batch, 0, 16), torch.float32, device))
    check_log_prob(inputs)


@on("cpu", "cuda")
def test_empty_batch(device):
    check_estimate(sampling_inputs((0, 5, 16), 3, torch.float32, device))
    check_log_prob(sampling_inputs((0, 5, 16), 3, torch.float32, device))
    check_weighted(weighted_inputs((0, 5, 16), torch.float32, device))


@on("cpu", "cuda")
def test_values_with_no_columns_still_give_ess_and_evidence(device):
    check_weighted(weighted_inputs((100, 0), torch.float32, device))


@on("cpu", "cuda")
@each("name", ["importance_sampling", "mixture_log_prob", "self_normalize"])
def test_float64(device, name):
    operator = cases.OPERATORS[name]
    inputs = cast(operator.inputs(device), torch.float64)
    check(operator.function, operator.reference, inputs, tolerance=1e-11)


@on("cpu", "cuda")
@each(
    "name, shape",
    [
        ("samples", (16,)),
        ("mix_weights", (3, 1)),
        ("mix_mus", (3, 15)),
        ("mix_mus", (16,)),
        ("mix_stds", (3, 1)),
        ("mix_stds", (4, 16)),
        ("q_mu", (15,)),
        ("q_std", (1,)),
        ("q_std", ()),
    ],
)
def test_wrong_shape_is_named(device, name, shape):
    inputs = sampling_inputs((9, 16), 3, torch.float32, device) | {
        name: torch.ones(shape, device=device)
    }
    with pytest.raises(ValueError, match=name):
        ws.importance_sampling(**inputs)
    if name in target_only(inputs):
        with pytest.raises(ValueError, match=name):
            ws.mixture_log_prob(**target_only(inputs))


@on("cpu", "cuda")
@each("shape", [(8,), (9, 1), (2, 9), ()])
def test_wrong_shape_of_log_weights_is_named(device, shape):
    with pytest.raises(ValueError, match="log_weights"):
        ws.self_normalize(torch.ones(9, 16, device=device), torch.ones(shape, device=device))


def test_a_tiny_weight_can_still_decide(device):
    inputs = ([[30.0]], [1.0, 1e-37], [[0.0], [30.0]], [[1.0], [1.0]])
    log_p = ws.mixture_log_prob(*(torch.tensor(values, device=device) for values in inputs))
    assert log_p.item() == pytest.approx(math.log(1e-37) - math.log(2 * math.pi) / 2, rel=1e-5)


@on("cpu", "cuda")
@each("function", [ws.importance_sampling, ws.mixture_log_prob, ws.self_normalize])
def test_float32_samples_take_parameters_from_autocast_layers(device, function):
    inputs = sampling_inputs((50, 4), 3, torch.float32, device)
    if function is ws.mixture_log_prob:
        inputs = target_only(inputs)
    elif function is ws.self_normalize:
        inputs = weighted_inputs((50, 4), torch.float32, device)
    samples, *others = inputs.values()
    narrow = [tensor.bfloat16().requires_grad_() for tensor in others]
    expected = function(samples, *(tensor.float() for tensor in narrow))
    for _ in range(2):  # The second call takes a fast path.
        with torch.autocast(device, torch.bfloat16):
            got = function(samples, *narrow)
        torch.testing.assert_close(got, expected)
        gradients = (torch.autograd.grad(r[-1], narrow, retain_graph=True) for r in (got, expected))
        torch.testing.assert_close(*gradients)
