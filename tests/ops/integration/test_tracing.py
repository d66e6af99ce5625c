"""torch.compile, torch.export, fake tensors and the registered operators."""

import io
from functools import partial

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import warpsmith as ws

from .. import cases
from ..cases import OPERATORS, each, each_operator, on
from ..checks import as_tuple, assert_alike, forward_backward, is_differentiable

pytestmark = pytest.mark.slow

# A process's first trace costs seconds of imports, so few workers share these tests.
DYNAMO, INDUCTOR, GRAPHS, EXPORT, OPCHECK = (
    pytest.mark.xdist_group(name) for name in ("dynamo", "inductor", "graphs", "export", "opcheck")
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    import torch._functorch.config
    import torch._inductor.config

    torch.compiler.reset()
    # A cached graph would hide a change to an operator's fake or its gradient formula.
    with (
        torch._inductor.config.patch(compile_threads=1, fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
    torch.compiler.reset()


def all_inputs(device, size=9, layout=cases.contiguous):
    return {
        name if name == "edge_mask" else f"{operator}.{name}": layout(tensor)
        for operator in OPERATORS
        for name, tensor in OPERATORS[operator].inputs(device, size=size).items()
    }


COUNTS = [len(operator.inputs("cpu")) for operator in OPERATORS.values()]


def all_operators(*tensors):
    """Every operator in one graph, since each compilation is slow."""
    results = []
    for operator, count in zip(OPERATORS.values(), COUNTS, strict=True):
        results += as_tuple(operator.function(*tensors[:count]))
        tensors = tensors[count:]
    return tuple(results)


def assert_trains_alike(traced, function, inputs):
    __tracebackhide__ = True
    assert_alike(forward_backward(traced, inputs), forward_backward(function, inputs))


@DYNAMO
@on("cpu", "cuda")
@each_operator
def test_one_dynamic_graph_serves_every_size(device, operator):
    def function(*tensors):
        return operator.function(*tensors)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_trains_alike(compiled, function, operator.inputs(device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in (13, 70):
            assert_trains_alike(compiled, function, operator.inputs(device, size=size))


@DYNAMO
@on("cpu", "cuda")
def test_compiled_readout_under_autocast_with_no_mask(device):
    module = ws.nn.PairwiseReadout(24, 5, 40).to(device)
    nodes, pair_feats, *_ = OPERATORS["pairwise_readout"].inputs(device).values()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    with torch.autocast(device, torch.bfloat16):
        assert_alike(compiled(nodes, pair_feats), module(nodes, pair_feats))


@INDUCTOR
@on("cuda")
def test_inductor_on_transposed_inputs(device):
    """Inductor asserts that each real output has the strides of its fake."""
    compiled = torch.compile(all_operators, fullgraph=True)
    assert_trains_alike(compiled, all_operators, all_inputs(device, layout=cases.transposed))


@INDUCTOR
@on("cuda")
def test_inductor_with_dynamic_shapes(device):
    compiled = torch.compile(all_operators, fullgraph=True, dynamic=True)
    for size in (9, 13):
        inputs = all_inputs(device, size).values()
        assert_alike(compiled(*inputs), all_operators(*inputs))


@INDUCTOR
@on("cpu", "cuda")
def test_an_annealed_temperature_compiles_twice(device):
    def step(logits, hidden, weight, temperature):
        return (
            *ws.token_log_probs(logits, labels, temperature=temperature),
            *ws.linear_token_log_probs(hidden, weight, labels, temperature=temperature),
        )

    labels = torch.arange(9, device=device)
    shapes = {"logits": (9, 64), "hidden": (9, 8), "weight": (64, 8)}
    inputs = {name: torch.randn(shape, device=device) for name, shape in shapes.items()}
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(step, fullgraph=True, backend=backend)
    for count, temperature in enumerate((0.9, 0.8, 0.7, 2.5)):
        with torch.compiler.set_stance("fail_on_recompile" if count > 1 else "default"):
            steps = (partial(f, temperature=temperature) for f in (compiled, step))
            assert_trains_alike(*steps, inputs)


@DYNAMO
@on("cuda")
def test_a_compiled_mixture_that_keeps_its_densities(device):
    compiled = torch.compile(ws.mixture_log_prob, fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = cases.target_only(cases.sampling_inputs((190, 124), 61, torch.float32, device))
    assert_trains_alike(compiled, ws.mixture_log_prob, inputs)


@GRAPHS
@on("cuda")
def test_reduce_overhead(device):
    from torch._dynamo.utils import counters

    skips = counters["inductor"]["cudagraph_skips"]
    compiled = torch.compile(all_operators, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # A warm-up, the recording, and replays.
        torch.compiler.cudagraph_mark_step_begin()
        assert_trains_alike(compiled, all_operators, all_inputs(device))
    assert counters["inductor"]["cudagraph_skips"] == skips


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.readout = ws.nn.PairwiseReadout(24, 5, 40)
        self.norm = ws.nn.L1Norm(dim=-1)
        self.pool = ws.nn.LogSumExp(dim=1)
        self.sampler = ws.nn.ImportanceSampling(
            16, mix_mus=torch.randn(3, 16) / 4, q_std=torch.ones(16)
        )

    def forward(self, nodes, pair_feats, edge_mask, samples):
        sampler = self.sampler
        log_p = ws.mixture_log_prob(samples, sampler.mix_weights, sampler.mix_mus, sampler.mix_stds)
        pooled = self.pool(self.norm(self.readout(nodes, pair_feats, edge_mask)))
        return pooled, *sampler(samples), *ws.self_normalize(samples, log_p / 4)

    @staticmethod
    def inputs(device, size):
        graph = list(OPERATORS["pairwise_readout"].inputs(device, size=size).items())[:3]
        return dict(graph) | {"samples": torch.randn(50 * size, 16, device=device)}


@EXPORT
@on("cpu", "cuda")
@each("strict", [False, True])
def test_export_with_dynamic_shapes_survives_saving(device, strict):
    model = Model().to(device)
    nodes, count = torch.export.Dim("nodes", max=4096), torch.export.Dim("count", min=2)
    shapes = ({1: nodes}, {1: nodes, 2: nodes}, {1: nodes, 2: nodes}, {0: count})
    example = tuple(Model.inputs(device, 9).values())
    program = torch.export.export(model, example, dynamic_shapes=shapes, strict=strict)
    assert device == "cpu" or "torch.ops.warpsmith" in str(program.graph_module.code)
    file = io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_trains_alike(loaded, model, Model.inputs(device, 13))


@EXPORT
@on("cpu", "cuda")
@each("dtype", [torch.float32, torch.bfloat16])
@each_operator
def test_fake_and_meta_results_look_like_real_ones(device, operator, dtype):
    inputs = [cases.transposed(t) for t in operator.inputs(device, dtype).values()]
    real = as_tuple(operator.function(*inputs))
    with FakeTensorMode() as mode:
        fake = as_tuple(operator.function(*map(mode.from_tensor, inputs)))
    meta = as_tuple(operator.function(*(t.to("meta") for t in inputs)))
    for results in (fake, meta):
        assert [(t.shape, t.dtype) for t in results] == [(t.shape, t.dtype) for t in real]
    assert device == "cpu" or [t.stride() for t in fake] == [t.stride() for t in real]


class OurCalls(TorchDispatchMode):
    """Records each call of a registered operator."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "warpsmith":
            self.calls.append((function, args, kwargs or {}))
        return function(*args, **kwargs or {})


@OPCHECK
@on("cuda")
@each_operator
def test_opcheck_of_forward_and_backward(device, operator):
    inputs = {
        name: cases.transposed(tensor).requires_grad_(is_differentiable(name, tensor))
        for name, tensor in operator.inputs(device).items()
    }
    with OurCalls() as forward:
        outputs = as_tuple(operator.function(*inputs.values()))
    with OurCalls() as backward:
        sum(output.square().sum() for output in outputs).backward()
    assert forward.calls
    assert backward.calls

    def leaf(tensor):
        return tensor.detach().requires_grad_(tensor.requires_grad)

    for calls, prepare in ((forward.calls, leaf), (backward.calls, torch.Tensor.detach)):
        for function, *arguments in calls:
            torch.library.opcheck(function, *tree_map_only(torch.Tensor, prepare, arguments))
