"""Ways of calling the operators that a PyTorch user takes for granted."""

import copy
import functools
import os
import subprocess
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch
from torch import distributions, nn

import warpsmith as ws
from warpsmith.ops.pairwise_readout.function import winning_edges
from warpsmith.runtime import gpu
from warpsmith.testing import assert_matches

from .. import references
from ..cases import OPERATORS, each, on, randn
from ..checks import assert_accurate, assert_alike
from .test_modules import PlainReadout

pytestmark = on("cpu", "cuda")


@each("dtype", [torch.float16, torch.bfloat16])
def test_logsumexp_gives_float32_from_sixteen_bits(device, dtype):
    x = randn((7, 300), dtype, device)
    for _ in range(2):  # The second call of each kind takes a fast path.
        assert ws.logsumexp(x, 1).dtype is dtype
        out = ws.logsumexp(x, 1, dtype=torch.float32)
        torch.testing.assert_close(out, x.double().logsumexp(1).float())


def test_logsumexp_takes_pytorchs_names(device):
    x = randn((7, 30), torch.float32, device)
    assert_alike(ws.logsumexp(input=x, axis=1, keepdims=True), ws.logsumexp(x, 1, True))
    for keywords, words in [
        ({"dim": 0, "axis": 1}, "not both"),
        ({}, "dim"),
        ({"dims": 0}, "dims"),
    ]:
        with pytest.raises(TypeError, match=words):
            ws.logsumexp(x, **keywords)
    with pytest.raises(TypeError, match="floating dtype"):
        ws.logsumexp(x, 0, dtype=torch.int32)


@each("value", [3e8, -1e9])
@each(
    "shape, dims", [((4,), (0,)), ((3, 70001), (1,)), ((40, 3, 33), (0, 2)), ((3, 99, 5), (0, 2))]
)
def test_logsumexps_gradient_adds_up_to_one_far_from_zero(device, value, shape, dims):
    x = torch.full(shape, value, device=device, requires_grad=True)
    out = ws.logsumexp(x, dims)
    out.sum().backward()
    torch.testing.assert_close(
        x.grad, torch.full_like(x, out.numel() / x.numel()), rtol=1e-5, atol=0
    )


@each("odd", [torch.nan, torch.inf])
def test_logsumexps_gradient_has_nan_where_pytorchs_does(device, odd):
    x = torch.tensor([odd, 1, 2, 100], device=device, requires_grad=True)
    ours, theirs = (torch.autograd.grad(f(x, 0), x) for f in (ws.logsumexp, torch.logsumexp))
    torch.testing.assert_close(ours, theirs, equal_nan=True)


def mixtures(device, batch, components=3, dim=2):
    weights = randn((*batch, components), torch.float32, device).softmax(-1)
    mus = randn((*batch, components, dim), torch.float32, device)
    return weights, mus, randn(mus.shape, torch.float32, device).abs() + 0.5


@each(("batch", "samples"), [((5,), (5, 7, 2)), ((4, 1), (5, 7, 2)), ((5,), (7, 2))])
def test_a_mixture_for_each_leading_index(device, batch, samples):
    x, (weights, mus, stds) = randn(samples, torch.float32, device), mixtures(device, batch)
    normals = distributions.Normal(mus.double().unsqueeze(-3), stds.double().unsqueeze(-3))
    choice = distributions.Categorical(weights.double().unsqueeze(-2))
    plain = distributions.MixtureSameFamily(choice, distributions.Independent(normals, 1))
    assert_accurate(ws.mixture_log_prob(x, weights, mus, stds), plain.log_prob(x.double()))


def test_an_estimate_for_each_leading_index(device):
    x, (weights, mus, stds) = randn((5, 50, 2), torch.float32, device), mixtures(device, (5,))
    inputs = (x, weights, mus, stds, mus[:, 0], 2 * stds[:, 0])
    singles = [ws.importance_sampling(*each) for each in zip(*inputs, strict=True)]
    expected = [torch.stack(parts) for parts in zip(*singles, strict=True)]
    torch.testing.assert_close(
        list(ws.importance_sampling(*inputs)), expected, rtol=1e-4, atol=1e-4
    )
    with pytest.raises(ValueError, match=r"mix_mus .* broadcast"):
        ws.mixture_log_prob(x, weights, mus[:4], stds)
    with pytest.raises(ValueError, match=r"q_std .* broadcast"):
        ws.importance_sampling(x[0], weights[0], mus, stds[0], mus[0, 0], stds[:4, 0])


def test_weights_with_no_values(device):
    log_weights = randn((3, 40), torch.float32, device).requires_grad_()
    mean, ess, log_evidence = ws.self_normalize(None, log_weights)
    weights = log_weights.double().softmax(-1)
    assert mean is None
    assert_accurate(ess, 1 / weights.square().sum(-1))
    assert_accurate(torch.autograd.grad(log_evidence.sum(), log_weights)[0], weights)


def test_no_weights_and_no_values(device):
    with pytest.raises(ValueError, match=r"^log_weights .* at least one sample.*\(3, 0\)"):
        ws.self_normalize(None, torch.empty(3, 0, device=device))


class LastAxisGroupNorm(nn.GroupNorm):
    def forward(self, x):
        return super().forward(x.mT).mT


CHANGES = {
    "out_norm, which is a": lambda m: setattr(m, "out_norm", LastAxisGroupNorm(4, 24)),
    "fuse, which is no Sequential": lambda m: m.fuse.append(nn.Tanh()),
    r"fuse\[1\], which is a GELU": lambda m: m.fuse.__setitem__(1, nn.GELU()),
    r"fuse\[0\], which has a hook": lambda m: nn.utils.spectral_norm(m.fuse[0]),
    r"fuse\[1\], which has a hook": lambda m: setattr(m.fuse[1], "forward", torch.relu),
    "no bias": lambda m: setattr(m.fuse[2], "bias", None),
}


@each("words", list(CHANGES))
def test_a_changed_readout_does_what_the_plain_module_does(device, words):
    inputs = list(OPERATORS["pairwise_readout"].inputs(device).values())[:3]
    inputs[2] = inputs[2].index_fill(2, torch.tensor([0], device=device), 1)
    module, plain = ws.nn.PairwiseReadout(24, 5, 40), PlainReadout(24, 5, 40)
    plain.fuse = copy.deepcopy(module.fuse)
    for each_module in (module, plain):
        torch.manual_seed(0)
        CHANGES[words](each_module)
        each_module.to(device)
    with pytest.warns(UserWarning, match=words):
        out = module(*inputs)
    torch.testing.assert_close(out, expected := plain(*inputs))
    (out.square().sum() + expected.square().sum()).backward()
    for ours, theirs in zip(module.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.filterwarnings("ignore:PairwiseReadout runs as plain")
def test_a_changed_readout_ignores_nan_on_a_masked_edge(device):
    module = ws.nn.PairwiseReadout(6, 2, 8, device=device)
    module.fuse[1] = nn.GELU()
    nodes, pairs = (randn(shape, torch.float32, device) for shape in ((2, 4, 6), (2, 4, 4, 2)))
    mask = torch.arange(4, device=device) < 3
    clean, padded = (
        torch.autograd.grad(module(nodes, feats, mask).square().sum(), list(module.parameters()))
        for feats in (pairs, pairs.masked_fill(~mask[:, None], torch.nan))
    )
    torch.testing.assert_close(padded, clean)


@pytest.mark.filterwarnings("ignore:PairwiseReadout runs as plain")
def test_a_changed_readout_takes_the_graphs_that_the_fused_one_does(device):
    module = ws.nn.PairwiseReadout(6, 0, 8, device=device)
    module.fuse[1] = nn.GELU()
    nodes = randn((2, 4, 6), torch.float32, device)
    with pytest.raises(ValueError, match=r"edge_mask .*\(B, N, N\)"):
        module(nodes, None, nodes.new_ones(2, 4, 3))
    with pytest.raises(TypeError, match="edge_mask"):
        module(nodes, None, [[True]])
    with pytest.raises(ValueError, match="pair_feats"):
        module(nodes, nodes.new_ones(2, 3, 4, 0))
    for mask in (None, nodes.new_ones(2, 0, 0)):
        assert module(nodes[:, :0], None, mask).shape == (2, 0, 6)


def test_winning_edges_takes_the_readouts_arguments(device):
    layers = list(ws.nn.PairwiseReadout(24, 0, 40, device=device).fuse.parameters())
    nodes, mask = randn((2, 9, 24), torch.float32, device), torch.arange(9, device=device) == 4
    assert winning_edges(nodes, None, mask, *layers).unique().tolist() == [4]


def test_a_readout_with_no_pair_features_and_a_padding_mask(device):
    module = ws.nn.PairwiseReadout(24, 0, 40, device=device, dtype=torch.float32)
    nodes = randn((2, 9, 24), torch.float32, device)
    mask = (torch.arange(9, device=device) < torch.tensor([[9], [5]], device=device))[:, None]
    plain = PlainReadout(24, 0, 40).to(device, torch.float64)
    plain.load_state_dict(module.state_dict())
    expected = plain(nodes.double(), nodes.new_empty(2, 9, 9, 0), mask.expand(2, 9, 9))
    assert_accurate(module(nodes, None, mask), expected)
    assert ws.nn.PairwiseReadout(4, 0, 4, dtype=torch.float16).out_norm.bias.dtype is torch.float16


@pytest.fixture
def old_gpu(monkeypatch):
    facts = types.SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: facts)
    monkeypatch.setattr(gpu, "_warned", [])
    gpu._obstacle.cache_clear()
    yield
    gpu._obstacle.cache_clear()


def test_an_old_gpu_gets_plain_pytorch_and_one_warning(device, old_gpu):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert [gpu.runs_kernels(0), gpu.runs_kernels(0)] == [False, False]
        x = torch.zeros(3, 1, device=device)
        assert ws.logsumexp(x, 1).tolist() == [0, 0, 0]
    assert ["Tesla T4 is sm_75" in str(warning.message) for warning in seen] == [True]


def test_torch_compile_asks_about_the_gpu_with_no_graph_break(device):
    def scale(x):
        return x * (2 if not hasattr(type(x), "device_mesh") and gpu.runs_kernels(0) else 3)

    assert torch.compile(scale, backend="eager", fullgraph=True)(torch.ones((), device=device)) == 2


SHARDED = """
import sys, torch, torch.distributed as dist, warpsmith as ws
from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor
store, device, rank, size = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
dist.init_process_group(init_method=store, rank=rank, world_size=size)
x = torch.randn(5, 7, generator=torch.Generator().manual_seed(0)).to(device)
for dim in (0, 1):
    shards = distribute_tensor(x, DeviceMesh(device, range(size)), [Shard(dim)]).requires_grad_()
    out = ws.logsumexp(shards, 1).full_tensor()
    out.sum().backward()
    torch.testing.assert_close(out, x.logsumexp(1))
    torch.testing.assert_close(shards.grad.full_tensor(), x.softmax(1))
    labels = torch.arange(5, device=device)
    shared = distribute_tensor(labels, shards.device_mesh, [Replicate()])
    for given in (shared, labels):
        for got, expected in zip(ws.token_log_probs(shards, given), ws.token_log_probs(x, labels)):
            torch.testing.assert_close(got.full_tensor(), expected)
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_dtensor_may_be_sharded_along_any_dimension(device, tmp_path):
    size = 2 if device == "cpu" else 1
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment = os.environ | loopback | {"PYTHONPATH": str(Path(ws.__file__).parents[1])}
    command = [sys.executable, "-c", SHARDED, (tmp_path / "store").as_uri(), device]
    ranks = [subprocess.Popen([*command, str(r), str(size)], env=environment) for r in range(size)]
    assert [rank.wait() for rank in ranks] == [0] * size


@each(
    ("ours", "plain"), [(ws.logsumexp, torch.logsumexp), (ws.l1_normalize, references.l1_normalize)]
)
def test_a_reduction_passes_the_judges_checks(device, ours, plain):
    pair = (functools.partial(function, dim=1) for function in (ours, plain))
    x = randn((12, 300), torch.float32, device)
    assert_matches(*pair, x, also="shapes,layouts,gradients", seed=0)
