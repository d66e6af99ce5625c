import copy
import io
import pickle

import pytest
import torch
from torch import nn

import warpsmith as ws

from .. import cases, references
from ..cases import OPERATORS, each, on, randn
from ..checks import as_tuple, assert_accurate, assert_alike, same_bits

pytestmark = on("cpu", "cuda")

# A constructor, and the operator whose first inputs the module takes.
MODULES = {
    "L1Norm": (lambda: ws.nn.L1Norm(reduction="sum", eps=0.1), "l1_normalize", 1),
    "LogSumExp": (lambda: ws.nn.LogSumExp(dim=(0, 1)), "logsumexp", 1),
    "ImportanceSampling": (lambda: ws.nn.ImportanceSampling(16), "importance_sampling", 1),
    "PairwiseReadout": (lambda: ws.nn.PairwiseReadout(24, 5, 40), "pairwise_readout", 3),
}
BUFFERS = ["mix_weights", "mix_mus", "mix_stds", "q_mu", "q_std"]


def build(name, device, dtype=torch.float32):
    make, operator, count = MODULES[name]
    return make().to(device, dtype), list(OPERATORS[operator].inputs(device, dtype).values())[
        :count
    ]


class PlainReadout(nn.Module):
    def __init__(self, dim, pair_dim, hidden):
        super().__init__()
        self.fuse = nn.Sequential(
            nn.Linear(2 * dim + pair_dim, hidden), nn.SiLU(), nn.Linear(hidden, dim)
        )
        self.out_norm = nn.LayerNorm(dim)

    def forward(self, nodes, pair_feats, edge_mask):
        ends = torch.broadcast_tensors(nodes[:, :, None], nodes[:, None])
        messages = self.fuse(torch.cat([*ends, pair_feats], -1))
        pooled = messages.masked_fill(edge_mask[..., None] < 0.5, -torch.inf).amax(2)
        return nodes + self.out_norm(pooled)


@each("keywords", [{}, {"dim": -1}, {"dim": 0, "reduction": "sum", "eps": 3.0}])
def test_l1_norm(device, keywords):
    x = randn((4, 10, 32), torch.float32, device)
    assert_accurate(ws.nn.L1Norm(**keywords)(x), references.l1_normalize(x.double(), **keywords))


@each("keywords", [{}, {"dim": -1}, {"dim": (0, 1)}])
def test_logsumexp(device, keywords):
    x = randn((4, 10, 32), torch.float32, device)
    expected = torch.logsumexp(x.double(), keywords.get("dim", 0))
    assert_accurate(ws.nn.LogSumExp(**keywords)(x), expected)


def test_importance_sampling_defaults(device):
    with torch.device(device):
        torch.manual_seed(1)
        module = ws.nn.ImportanceSampling(16)
        torch.manual_seed(1)
        mixture = [torch.full((3,), 1 / 3), 2 * torch.randn(3, 16), torch.ones(3, 16)]
        expected = [*mixture, torch.zeros(16), torch.full((16,), 3.0)]
    assert list(module.state_dict()) == BUFFERS
    assert not list(module.parameters())
    torch.testing.assert_close(list(module.buffers()), expected)
    assert ws.nn.ImportanceSampling(4, num_components=7).mix_mus.shape == (7, 4)


def test_importance_sampling_with_given_buffers(device):
    inputs = OPERATORS["importance_sampling"].inputs(device)
    module = ws.nn.ImportanceSampling(16, **{name: inputs[name] for name in BUFFERS})
    expected = ws.importance_sampling(**inputs)
    estimate = module.estimate(inputs["samples"])
    assert estimate._fields == expected._fields
    assert_alike(estimate, expected)
    assert_alike(module(inputs["samples"]), expected[:2])


@each("name", BUFFERS)
def test_importance_sampling_with_one_given_buffer(device, name):
    inputs = OPERATORS["importance_sampling"].inputs("cpu")
    module = ws.nn.ImportanceSampling(16, **{name: inputs[name]}).to(device)
    assert torch.equal(getattr(module, name).cpu(), inputs[name])
    assert module(inputs["samples"].to(device))[0].isfinite().all()


def test_readout_starts_as_the_plain_module_does(device):
    states = []
    for make in (ws.nn.PairwiseReadout, PlainReadout):
        torch.manual_seed(1)
        with torch.device(device):
            states.append(make(dim=24, pair_dim=5, hidden=40).state_dict())
    assert list(states[0]) == list(states[1])
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_readout_loads_a_plain_checkpoint(device):
    module, inputs = build("PairwiseReadout", device)
    plain = PlainReadout(24, 5, 40).to(device)
    nn.init.normal_(plain.out_norm.weight)
    nn.init.normal_(plain.out_norm.bias)
    plain.out_norm.eps = module.out_norm.eps = 0.01
    module.load_state_dict(plain.state_dict())
    out, expected = module(*inputs), plain.double()(*(t.double() for t in inputs))
    assert_accurate(out, expected)
    out.square().sum().backward()
    expected.square().sum().backward()
    for ours, theirs in zip(module.parameters(), plain.parameters(), strict=True):
        assert_accurate(ours.grad, theirs.grad)


def test_readout_mask_is_optional(device):
    module, (nodes, pair_feats, mask) = build("PairwiseReadout", device)
    assert_alike(module(nodes, pair_feats), module(nodes, pair_feats, torch.ones_like(mask)))


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def pickled(module):
    return pickle.loads(pickle.dumps(module))


@each("duplicate", [copy.deepcopy, pickled, saved_and_loaded])
@each("name", list(MODULES))
def test_copy_of_a_used_module_stands_alone(device, name, duplicate):
    module, inputs = build(name, device)
    expected = as_tuple(module(*inputs))
    twin = duplicate(module)
    for tensor in module.state_dict().values():
        tensor.fill_(torch.nan)
    assert all(map(same_bits, as_tuple(twin(*inputs)), expected))


def load_state(module, state):
    module.load_state_dict(state)


def assign_state(module, state):
    module.load_state_dict(state, assign=True)


def write_through_data(module, state):
    """This moves no version counter, so no cache of derived weights can notice it."""
    for name, tensor in module.state_dict(keep_vars=True).items():
        tensor.data.copy_(state[name])


@each("change", [load_state, assign_state, write_through_data])
@each("name", ["ImportanceSampling", "PairwiseReadout"])
@each("dtype", [torch.float32, torch.bfloat16])
def test_changed_weights_take_effect(device, dtype, name, change):
    (module, inputs), (other, _) = build(name, device, dtype), build(name, device, dtype)
    with torch.no_grad():
        expected, before = as_tuple(other(*inputs)), as_tuple(module(*inputs))
        change(module, other.state_dict())
        after = as_tuple(module(*inputs))
    assert not same_bits(before[0], expected[0])
    assert all(map(same_bits, after, expected))


@pytest.mark.parametrize("autocast", [False, True])
def test_optimiser_step_takes_effect(device, autocast):
    module, inputs = build("PairwiseReadout", device)
    forward = torch.autocast(device, torch.bfloat16, enabled=autocast)(lambda m: m(*inputs))
    before = forward(module)
    before.square().sum().backward()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter -= 1e-3 * parameter.grad
    after = forward(module)
    assert after.square().sum() < before.square().sum()
    assert same_bits(after, forward(copy.deepcopy(module)))


@cases.each_dtype
@each("name", list(MODULES))
def test_module_follows_its_dtype(device, name, dtype):
    module, inputs = build(name, device, dtype)
    for output in as_tuple(module(*inputs)):
        assert output.dtype == (torch.float32 if name == "ImportanceSampling" else dtype)
        assert output.isfinite().all()


def test_loading_a_checkpoint_leaves_a_given_tensor_alone(device):
    q_mu = torch.ones(1, device=device).expand(4)
    module = ws.nn.ImportanceSampling(4, q_mu=q_mu)
    module.load_state_dict(ws.nn.ImportanceSampling(4).state_dict())
    assert (q_mu.tolist(), module.q_mu.tolist()) == ([1] * 4, [0] * 4)


def test_a_readout_of_no_features(device):
    shapes = [(2, 3, 0), (2, 3, 3, 2), (8, 2), (8,), (0, 8), (0,), (0,), (0,)]
    nodes, pairs, *weights = (torch.randn(shape, device=device) for shape in shapes)
    assert ws.pairwise_readout(nodes, pairs, None, *weights).shape == (2, 3, 0)
