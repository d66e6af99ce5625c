"""Large mixtures, and a mixture for each batch, forward and backward against float64."""

import math
from dataclasses import replace

import pytest
import torch

import warpsmith as ws
from warpsmith.ops.importance_sampling import passes, plan
from warpsmith.ops.importance_sampling.tiled import plan as tiled
from warpsmith.runtime import gpu
from warpsmith.runtime.loaded_plan import calls_seen

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("emulated")]

TILED = {"tabulate_planes", "densities", "mix", "share", "slopes", "moments", "add_moments"}
FUSED = {"forward", "backward", "add_warp_sums"}
FEW = {"forward_few", "backward_few"}


def inputs_for(shape, components, leading=((),) * 3, dtype=torch.float32):
    """`leading` has the leading dimensions of each parameter: three of them, or five with q."""
    dim = shape[-1]
    owns = [(components,), (components, dim), (components, dim), (dim,), (dim,)]
    noise = [torch.randn(*batch, *own) for batch, own in zip(leading, owns, strict=False)]
    # The Gaussians overlap, however wide they are.
    near = [n * dim**-0.5 if i % 2 else (0.2 * n * dim**-0.5).exp() for i, n in enumerate(noise)]
    return [torch.randn(shape).to(dtype), noise[0].exp(), *near[1:]]


def function_of(inputs):
    return ws.mixture_log_prob if len(inputs) == 4 else ws.importance_sampling


def check(inputs, function=None):
    """Within the mixtures' error bound of the PyTorch path in float64."""

    def results(inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        outputs = (function or function_of(inputs))(*leaves)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randn(out.shape, generator=generator).to(out.dtype) for out in outputs]
        return [*outputs, *torch.autograd.grad(outputs, leaves, seeds)]

    bound = 1e-5 * max(1, 0.14 * inputs[0].shape[-1])  # |log p| is about 1.4 D.
    exact = results([x.double() for x in inputs])
    for index, (got, expected) in enumerate(zip(results(inputs), exact, strict=True)):
        assert got.shape == expected.shape
        error = (got.double() - expected).norm() / expected.norm()
        assert error <= max(bound, torch.finfo(got.dtype).eps), index


@pytest.fixture
def all_tiled(monkeypatch):
    """Small mixtures take the tiled kernels, in several chunks."""
    monkeypatch.setattr(plan, "MOST_WARP_SUMS", 0)
    monkeypatch.setattr(plan, "FEW_GAUSSIANS", 0)
    monkeypatch.setattr(tiled, "CHUNK_BYTES", 2**14)


@pytest.mark.parametrize(
    ("shape", "components", "parameters", "others"),
    [
        ((190, 124), 61, 3, set()),
        ((60, 636), 7, 3, set()),
        ((60, 636), 7, 5, {"tabulate", "forward", "merge_estimates"}),
        ((5, 12), 2100, 3, {"add_slopes"}),
    ],
)
def test_large_mixtures(shape, components, parameters, others, emulated):
    check(inputs_for(shape, components, [()] * parameters))
    assert emulated == TILED | others


def test_the_shares_add_up_to_one_however_large_log_p_is():
    """The samples' gradient is a small difference between the mixture's slope and q's."""
    samples, *parameters = inputs_for((60, 636), 7, [()] * 5)

    def gradient(x, *parameters):
        evidence = ws.importance_sampling(x.requires_grad_(), *parameters).log_evidence
        return torch.autograd.grad(evidence, x)[0]

    exact = gradient(samples.double(), *(p.double() for p in parameters))
    assert (gradient(samples, *parameters) - exact).norm() < 2e-4 * exact.norm()


def test_a_small_mixture_stays_with_the_fused_kernels(emulated):
    check(inputs_for((100, 12), 5))
    assert emulated == FUSED


def test_many_samples_keep_the_fused_kernel_going_forward(emulated):
    check(inputs_for((1030, 28), 253))
    assert emulated == TILED - {"mix"} | {"forward"}


@pytest.mark.parametrize("leading", [(), (2,)])
def test_many_dimensions_keep_their_densities(all_tiled, leading, emulated):
    inputs = inputs_for((*leading, 150, 68), 30, [leading] * 3)
    check(inputs)
    out = ws.mixture_log_prob(*(tensor.requires_grad_() for tensor in inputs))
    emulated.clear()
    out.sum().backward()
    assert emulated == TILED - {"densities", "mix"}


def test_kept_densities_that_a_hook_has_moved():
    def misaligned(tensor):
        return torch.cat((tensor.new_zeros(1), tensor.flatten()))[1:].view_as(tensor)

    def function(*inputs):
        def pack(tensor):
            return misaligned(tensor) if tensor.shape == (20, 32) else tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            return ws.mixture_log_prob(*inputs)

    check(inputs_for((20, 68), 30), function)


@pytest.fixture
def many_sms(emulated, monkeypatch):
    facts = replace(gpu.describe_gpu(0), sms=16)
    monkeypatch.setattr(gpu, "describe_gpu", lambda _: facts)


def check_small(inputs, emulated):
    """Of the seven `Inputs`. The registered operators would prepare for a backward pass."""
    function = ws.importance_sampling if inputs[-1] is None else ws.self_normalize
    got, exact = passes.estimate(inputs), function(*(x.double() for x in inputs if x is not None))
    assert emulated == {"estimate_small"}
    for ours, expected in zip(got, exact, strict=True):
        torch.testing.assert_close(ours, expected.float(), rtol=1e-4, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "components", "leading", "offset"),
    [
        ((1, 12), 1, (), 0),
        ((4200, 12), 3, (), 0),
        ((2, 150, 37), 21, (2,), 1e3),
        ((2, 300, 3), 4, (), 0),
    ],
)
def test_a_small_estimate_takes_one_cluster(many_sms, shape, components, leading, offset, emulated):
    inputs = inputs_for(shape, components, [leading] * 5)
    for position in inputs[::2]:
        position += offset
    inputs[1][..., 1:2] = 0
    inputs[2] = inputs[2].mT.contiguous().mT
    check_small((*inputs, None), emulated)


def test_a_subnormal_weight_decides_a_small_estimate(many_sms, emulated):
    samples, weights, mus, *others = inputs_for((9, 12), 2, [()] * 5)
    weights[0], mus[1] = 1e-40, 30
    check_small((samples, weights, mus, *others, None), emulated)


def test_a_small_estimate_from_weights_that_are_not_finite(many_sms, emulated):
    values, log_weights = torch.randn(2, 700, 8).bfloat16(), torch.randn(700, 2).T + 1e4
    values[0, ::3], log_weights[0, ::3], log_weights[1] = math.nan, -math.inf, -math.inf
    check_small(passes.given(values, log_weights), emulated)


def test_an_estimate_keeps_its_weights_where_one_sample_has_them_all(all_tiled):
    samples, *parameters = inputs_for((300, 12), 30, [()] * 5)
    samples[7] = 8  # Far in the tail of q.
    parameters[2] *= 3
    estimate = ws.importance_sampling(samples.requires_grad_(), *parameters)
    assert estimate.ess == 1
    assert torch.autograd.grad(estimate.ess, samples)[0].abs().max() < 1e-20


@pytest.mark.parametrize("parameters", [3, 5])
def test_tiles_far_from_the_origin(all_tiled, parameters):
    inputs = inputs_for((300, 12), 30, [()] * parameters)
    for position in inputs[::2]:
        position += 1e4
    check(inputs)


def test_tiles_with_one_component_far_out(all_tiled):
    """Its tile of Gaussians takes the exact form, and the other one does not."""
    samples, weights, mus, stds = inputs_for((100, 12), 125)
    samples[::3] += 1e4
    mus[-1] += 1e4
    check([samples, weights, mus, stds])


def test_tiles_of_tight_components_far_apart(all_tiled):
    noise, weights, mus, stds = inputs_for((300, 12), 30)
    mus, stds = 1e3 * mus, 1e-2 * stds
    check([mus.repeat(10, 1) + 1e-2 * noise, weights, mus, stds])


@pytest.mark.parametrize("count", [1, 40])
def test_weights_that_are_tiny_or_zero(all_tiled, count):
    inputs = inputs_for((3, count, 12), 30, [(3,)] * 3)
    inputs[1][:, ::3], inputs[1][:, 1::3] = 0, 1e-37
    check(inputs)


def test_tiles_keep_non_finite_samples_to_themselves(all_tiled):
    samples, *mixture = inputs_for((40, 12), 30)
    samples[3, 0], samples[4, -1] = math.nan, math.inf
    expected = ws.mixture_log_prob(samples.double(), *(p.double() for p in mixture))
    got = ws.mixture_log_prob(samples, *mixture)
    torch.testing.assert_close(got, expected.float(), equal_nan=True)


def test_tiles_of_16_bit_batches_that_lie_apart(all_tiled, emulated):
    samples, *mixture = inputs_for((5, 60, 11), 30, dtype=torch.bfloat16)
    check([samples[:, 3:], *(parameter.bfloat16() for parameter in mixture)])
    assert emulated >= TILED


@pytest.mark.parametrize("wanted", [0, 2])
def test_tiles_skip_the_gradients_that_nobody_wants(all_tiled, wanted, emulated):
    inputs = inputs_for((40, 12), 30)
    inputs[wanted].requires_grad_()
    ws.mixture_log_prob(*inputs).sum().backward()
    assert emulated == TILED - ({"slopes"} if wanted else {"moments", "add_moments"})


LEADING = [  # Of the samples, and of each parameter.
    ((5,), [(5,)] * 3),
    ((), [(5,), (), (1,)]),
    ((2, 1), [(3,), (2, 3), (1, 1)]),
    ((5,), [(5,)] * 5),
    ((2, 1), [(), (), (), (3,), ()]),
]


@pytest.mark.parametrize(("batch", "leading"), LEADING)
def test_leading_dimensions(batch, leading, emulated):
    check(inputs_for((*batch, 300, 12), 5, leading))
    assert emulated == FUSED


@pytest.mark.parametrize(("batch", "leading"), LEADING)
def test_leading_dimensions_in_tiles(all_tiled, batch, leading, emulated):
    check(inputs_for((*batch, 40, 12), 14, leading))
    assert emulated >= TILED


@pytest.mark.parametrize(("count", "components", "dim"), [(1, 10, 2), (7, 41, 37)])
@pytest.mark.parametrize(("batch", "leading"), LEADING[:3])
def test_few_samples_for_each_mixture(batch, leading, count, components, dim, emulated):
    check(inputs_for((*batch, count, dim), components, leading))
    assert emulated == FEW


def test_a_table_and_a_centre_for_each_wide_mixture(emulated):
    inputs = inputs_for((2, 21, 636), 2, [(2,)] * 5)
    for position in inputs[::2]:
        position[1] += 1e3
    check(inputs)
    assert emulated == FUSED | {"tabulate", "merge_estimates"}


def test_more_mixtures_than_the_scratch_holds(monkeypatch):
    monkeypatch.setattr(plan, "SCRATCH_BYTES", 2**13)
    check(inputs_for((7, 20, 12), 5, [(7,)] * 3))


@pytest.mark.parametrize(
    ("shape", "leading", "dims"),
    [
        ((5, 1, 2), [(5,)] * 3, (0, 0, 0, 0)),
        ((5, 3, 2), [(), (4,), ()], (0, None, None, None)),
        ((4, 20, 12), [(4, 5), (), (), (5,), ()], (None, 1, None, None, 0, None)),
    ],
)
def test_vmap_takes_one_launch(shape, leading, dims):
    inputs = inputs_for(shape, 3, leading)
    mapped = torch.vmap(function_of(inputs), dims)
    token = calls_seen.set(calls := [])
    mapped(*inputs)
    calls_seen.reset(token)
    assert [len(loaded.plan.launches) for loaded, _ in calls] == [1]
    check(inputs, mapped)


def test_leading_dimensions_of_any_size_compile_once(emulated):
    torch.compiler.reset()
    compiled = torch.compile(ws.mixture_log_prob, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, stance in ((4, "default"), (6, "fail_on_recompile")):

        def function(*inputs, stance=stance):
            with torch.compiler.set_stance(stance if inputs[0].itemsize == 4 else "force_eager"):
                return compiled(*inputs)

        check(inputs_for((batch, 1, 1, 2), 10, [(3,), (batch, 3), ()]), function)
    assert emulated == FEW
