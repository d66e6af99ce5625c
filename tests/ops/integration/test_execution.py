"""How the operators run: streams, threads, graphs, memory and repeatability."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

import warpsmith as ws

from .. import cases, references
from ..cases import OPERATORS, Operator, each, each_operator, on, randn
from ..checks import (
    MIB,
    as_tuple,
    assert_alike,
    cotangents_for,
    forward_backward,
    poison_free_memory,
    same_bits,
)


def reduction(name, shape, dim):
    return Operator(
        lambda x: getattr(ws, name)(x, dim),
        lambda x: getattr(references, name)(x, dim),
        lambda _, *where: {"x": randn(shape, *where)},
    )


def resized(name, factor):
    operator = OPERATORS[name]
    return operator._replace(make=lambda size, *where: operator.make(size * factor, *where))


# Beside the small cases, those where blocks must work together through scratch memory.
WORKLOADS = OPERATORS | {
    "l1_normalize_cluster": reduction("l1_normalize", (9, 65535), 1),
    "l1_normalize_long_row": reduction("l1_normalize", (1, 2**20 + 1), 1),
    "l1_normalize_long_columns": reduction("l1_normalize", (20011, 9), 0),
    "logsumexp_long_row": reduction("logsumexp", (1, 2**20 + 1), 1),
    "logsumexp_long_columns": reduction("logsumexp", (20011, 9), 0),
    "importance_sampling_many": resized("importance_sampling", 100),
    "mixture_log_prob_many": resized("mixture_log_prob", 100),
    "self_normalize_many": resized("self_normalize", 100),
    "pairwise_readout_many": resized("pairwise_readout", 9),
}
each_workload = pytest.mark.parametrize("operator", WORKLOADS.values(), ids=list(WORKLOADS))


@contextlib.contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def snapshot(tensors):
    return [tensor.detach().clone() for tensor in tensors]


@each_workload
def test_same_bits_every_time(device, operator):
    inputs = operator.inputs(device).values()
    first = snapshot(as_tuple(operator.function(*inputs)))
    for _ in range(3):
        poison_free_memory(device)
        assert all(map(same_bits, as_tuple(operator.function(*snapshot(inputs))), first))


@on("cpu", "cuda")
@each_workload
def test_deterministic_gradients_on_request(device, operator):
    inputs = operator.inputs(device)
    usual = forward_backward(operator.function, inputs)
    with deterministic_algorithms():
        first, *others = (forward_backward(operator.function, inputs) for _ in range(4))
    assert_alike(first, usual)
    assert all(all(map(same_bits, other, first)) for other in others)


@on("cpu", "cuda")
@each_workload
def test_inputs_and_earlier_results_stay_unchanged(device, operator):
    inputs = operator.inputs(device)
    outputs = as_tuple(operator.function(*inputs.values()))
    cotangents = cotangents_for(outputs)
    watched = [*inputs.values(), *outputs, *cotangents]
    before = snapshot(watched)
    forward_backward(operator.function, inputs, cotangents)
    operator.function(*operator.inputs(device).values())
    assert all(map(same_bits, watched, before))


@on("cpu", "cuda")
@each_operator
def test_one_shape_in_changing_layouts(device, operator):
    """A plan kept for one layout or alignment must not serve another."""
    inputs = operator.inputs(device)
    expected = forward_backward(operator.function, inputs)
    for layout in (cases.misaligned, cases.transposed, cases.contiguous):
        views = {name: layout(tensor) for name, tensor in inputs.items()}
        assert_alike(forward_backward(operator.function, views), expected)


@on("cpu", "cuda")
@each_operator
def test_lazily_negated_input(device, operator):
    """`z.conj().imag` is such a view: its memory holds the opposite of its values."""
    first, *rest = operator.inputs(device).values()
    negated = torch.complex(first, -first).conj().imag
    assert negated.is_neg()
    assert_alike(operator.function(negated, *rest), operator.function(first, *rest))


@on("cpu", "cuda")
@each_workload
def test_threads(device, operator):
    draws = [operator.inputs(device) for _ in range(4)]
    expected = [snapshot(as_tuple(operator.function(*draw.values()))) for draw in draws]
    start = Barrier(len(draws), timeout=60)
    # Two threads share the default stream, on which they begin with no CUDA context.
    streams = [None, None, *(torch.cuda.Stream() if device == "cuda" else None for _ in range(2))]

    def work(draw, stream):
        start.wait()
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            repeats = 20 if device == "cuda" else 2
            return [as_tuple(operator.function(*draw.values())) for _ in range(repeats)]

    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    with ThreadPoolExecutor(len(draws)) as pool:
        results = list(pool.map(work, draws, streams))
    synchronize()
    for repeats, outputs in zip(results, expected, strict=True):
        for column, output in zip(zip(*repeats, strict=True), outputs, strict=True):
            assert same_bits(torch.stack(column), torch.stack([output] * len(column)))


@on("cuda")
@each_workload
def test_work_is_queued_on_the_current_stream(device, operator):
    inputs = operator.inputs(device)
    cotangents = cotangents_for(operator.function(*inputs.values()))
    expected = forward_backward(operator.function, inputs, cotangents)
    late = {name: torch.full_like(tensor, torch.nan) for name, tensor in inputs.items()}
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        forward_backward(operator.function, inputs, cotangents)  # A first allocation would wait.
        torch.cuda._sleep(20_000_000)  # About 10 ms: a kernel on another stream would read NaN.
        for name, tensor in inputs.items():
            late[name].copy_(tensor)
        results = forward_backward(operator.function, late, cotangents)
    torch.cuda.synchronize()
    assert_alike(results, expected)


@on("cuda", "portable")
@each_workload
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_never_waits_for_the_gpu(device, operator):
    inputs = operator.inputs(device, size=11)
    cotangents = cotangents_for(operator.reference(*inputs.values()))
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = forward_backward(operator.function, inputs, cotangents)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results)


@on("cuda", "portable")
@each_workload
def test_graph_captured_on_another_stream_replays_on_new_data(device, operator):
    static = operator.inputs(device)
    cotangents = cotangents_for(operator.function(*static.values()))

    def step(inputs):
        inference = as_tuple(operator.function(*inputs.values()))
        return *inference, *forward_backward(operator.function, inputs, cotangents)

    warm_up, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(warm_up):
        step(static)
    with torch.cuda.graph(graph):
        results = step(static)
    for _ in range(2):
        fresh = operator.inputs(device)
        for name, tensor in fresh.items():
            static[name].copy_(tensor)
        expected = step(fresh)
        graph.replay()
        assert_alike(results, expected)


@on("cuda")
@each("name", ["logsumexp_long_row", "importance_sampling_many"])
def test_graphs_from_one_stream_replay_side_by_side(device, name):
    """Scratch memory that belongs to the capturing stream would be shared by them all."""
    function = WORKLOADS[name].function
    draws = [WORKLOADS[name].inputs(device).values() for _ in range(3)]
    expected = [function(*draw) for draw in draws]
    graphs, results = [torch.cuda.CUDAGraph() for _ in draws], []
    for graph, draw in zip(graphs, draws, strict=True):
        with torch.cuda.graph(graph):
            results.append(function(*draw))
    gate = torch.cuda.current_stream()
    torch.cuda._sleep(5_000_000)
    for graph in reversed(graphs):
        stream = torch.cuda.Stream()
        stream.wait_stream(gate)
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    for result, outputs in zip(results, expected, strict=True):
        assert_alike(result, outputs)


@on("cuda")
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_operator
def test_runs_on_the_device_of_its_inputs(device, operator):
    inputs = operator.inputs("cuda:0")
    results = forward_backward(operator.function, {k: v.to("cuda:1") for k, v in inputs.items()})
    assert {result.device.index for result in results} == {1}
    assert torch.cuda.current_device() == 0
    assert_alike([r.to("cuda:0") for r in results], forward_backward(operator.function, inputs))


@on("cpu", "cuda")
@each_operator
def test_wrong_device_or_dtype_is_named(device, operator):
    inputs = operator.inputs(device)
    first, *others = inputs
    for name in others:
        elsewhere = inputs[name].to("cpu" if device == "cuda" else "meta")
        with pytest.raises(ValueError, match=name):
            operator.function(*(inputs | {name: elsewhere}).values())
    for name in [first, *others] if others else []:
        with pytest.raises(TypeError, match=name):
            operator.function(*(inputs | {name: inputs[name].to(torch.complex64)}).values())


def kernels_of(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    names = [e.name for e in profile.events() if e.device_type == torch.profiler.DeviceType.CUDA]
    return [name for name in names if not name.startswith(("Memset", "Memcpy"))]


def is_ours(kernel):
    return not re.search(r"at::|at_cuda|cub::|cutlass|cublas|xmma|nvjet|gemm|gemv", kernel)


@pytest.mark.xdist_group("profiler")
@on("cuda", "portable")
@each("name", [name for name in OPERATORS if not name.startswith(("cross_", "linear", "edge_"))])
def test_small_call_launches_our_kernels_alone(device, name):
    operator, labels = OPERATORS[name], torch.arange(9, device=device)
    if name == "token_log_probs":  # Making the labels would launch kernels too.
        operator = operator._replace(function=lambda logits: ws.token_log_probs(logits, labels))
    inputs = operator.inputs(device)
    cotangents = cotangents_for(operator.function(*inputs.values()))
    forward = kernels_of(lambda: operator.function(*inputs.values()))
    assert 1 <= len(forward) <= (2 if name == "pairwise_readout" else 1), forward
    assert all(map(is_ours, forward)), forward
    training = kernels_of(lambda: forward_backward(operator.function, inputs, cotangents))
    assert sum(map(is_ours, training)) > len(forward), training


def extra_memory(call):
    """The peak, in bytes, beyond what was there before and what the call returns."""
    call()  # A library's workspace is made once.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    returned = sum(tensor.nbytes for tensor in as_tuple(call()))
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - returned


@on("cuda")
@each("layout", [cases.contiguous, cases.transposed, cases.sliced])
@each("dim", [0, 1])
@each("name", ["l1_normalize", "logsumexp"])
def test_reductions_copy_nothing(device, name, dim, layout):
    function = reduction(name, None, dim).function
    x = layout(randn((4096, 4096), torch.float32, device))
    assert extra_memory(lambda: function(x)) < x.nbytes / 8
    cotangents = [torch.randn_like(function(x))]
    assert extra_memory(lambda: forward_backward(function, {"x": x}, cotangents)) < x.nbytes / 8


@on("cuda")
def test_the_linear_head_holds_two_chunks_at_most(device):
    hidden, weight = (randn((rows, 64), torch.bfloat16, device) for rows in (4096, 151936))
    inputs = {"hidden": hidden, "weight": weight, "labels": torch.arange(4096, device=device)}
    assert extra_memory(lambda: forward_backward(ws.linear_token_log_probs, inputs)) < 530 * MIB


@on("cuda")
def test_the_losses_copy_no_logits(device):
    logits = randn((4, 257, 50257), torch.bfloat16, device)[:, :-1]
    inputs = {"logits": logits, "labels": torch.randint(50257, (4, 257), device=device)[:, 1:]}
    for loss in (ws.token_log_probs, lambda x, y: ws.cross_entropy(x.transpose(1, 2), y)):
        assert extra_memory(lambda f=loss: forward_backward(f, inputs)) < MIB


@on("cuda")
@each("name", ["importance_sampling", "mixture_log_prob", "self_normalize"])
def test_sampling_stores_nothing_of_size_n(device, name):
    operator, size = OPERATORS[name], 80_000
    inputs = operator.inputs(device, torch.bfloat16, size)
    assert extra_memory(lambda: operator.function(*inputs.values())) < 50 * size


@on("cuda", "portable")
@each("dtype", [torch.float32, torch.bfloat16])
def test_readout_stores_no_messages(device, dtype):
    inputs = cases.readout_inputs((2, 256, 96, 16, 192), dtype, device)
    cotangents = [torch.randn_like(inputs["nodes"])]
    assert extra_memory(lambda: ws.pairwise_readout(**inputs)) < 4 * MIB
    ours, eager = (
        extra_memory(lambda f=f: forward_backward(f, inputs, cotangents))
        for f in (ws.pairwise_readout, references.pairwise_readout)
    )
    assert ours < eager / 10
