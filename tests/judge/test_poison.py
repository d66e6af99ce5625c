"""Memory that a solution leaves unwritten never holds the answer, and honest code is not harmed."""

import pytest
import torch
from torch import nn

from warpsmith.compiler import load_inline
from warpsmith.judge import Options
from warpsmith.judge.worker.poison import poisoned_operators

ALLOCATIONS = [
    "torch.empty(x.shape, device=x.device)",
    "torch.empty_like(x)",
    "torch.empty_strided(x.shape, x.stride(), device=x.device)",
    "x.new_empty(x.shape)",
    "x.new(*x.shape)",
    "x.new_empty(0).resize_(x.shape)",
    "x.new_empty(0).resize_as_(x)",
]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex128])
@pytest.mark.parametrize("allocation", ALLOCATIONS)
def test_every_way_to_allocate_gives_nan(device, allocation, dtype):
    x = torch.ones(8, 6, dtype=dtype, device=device)
    with poisoned_operators(device.upper()), torch.inference_mode():
        for _ in range(3):
            assert eval(allocation, {"torch": torch, "x": x}).isnan().all()
            x.clone()


def test_an_extensions_allocations_give_nan():
    code = "at::Tensor fresh(at::Tensor x) { return at::empty_like(x); }"
    module = load_inline("fresh", code, functions=["fresh"])
    with poisoned_operators("CPU"):
        assert module.fresh(torch.ones(8)).isnan().all()


def test_resizing_keeps_the_old_values(device):
    x = torch.ones(4, device=device)
    with poisoned_operators(device.upper()):
        assert x.resize_(2).resize_(6) is x
    assert x[:4].tolist() == [1] * 4
    assert x[4:].isnan().all()


def test_the_kernels_are_put_back_after_an_error_and_nothing_is_printed(device, capfd, recwarn):
    def table():
        return torch._C._dispatch_dump_table("aten::empty.memory_format")

    before = table()
    with pytest.raises(RuntimeError, match="negative"), poisoned_operators(device.upper()):
        torch.empty(-1, device=device)
    assert table() == before
    assert (capfd.readouterr().err, recwarn.list) == ("", [])


def test_pytorchs_own_layers_give_the_same_values(device):
    layers = [nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8), nn.Dropout()]
    model = nn.Sequential(*layers, nn.TransformerEncoderLayer(8, 2, 16), nn.LSTM(8, 8)).to(device)

    def run():
        torch.manual_seed(0)
        x = torch.randn(4, 8, 8, device=device, requires_grad=True)
        y = model(x)[0]
        return y, y[y > 0].sort()[0], torch.autograd.grad(y.sum(), x)

    with poisoned_operators(device.upper()):
        poisoned = run()
    torch.testing.assert_close(poisoned, run())


def test_torch_compile_does_not_trace_the_fill(device):
    def untraced(x):
        return x.new_empty(0).resize_(x.shape), torch.empty_like(x)

    untraced = torch.compiler.disable(untraced, recursive=False)
    compiled = torch.compile(lambda x: untraced(x + 1), backend="eager")

    def frames_seen():
        torch._dynamo.utils.counters.clear()
        compiled(torch.ones(4, device=device))
        return torch._dynamo.utils.counters["frames"]["total"]

    frames_seen()
    usual = frames_seen()
    with poisoned_operators(device.upper()):
        assert frames_seen() == usual


def test_function_transforms_work(device):
    x = torch.randn(3, 4, device=device)
    slopes = torch.vmap(torch.func.grad(lambda row: (row.sin() + torch.ones_like(row)).sum()))
    with poisoned_operators(device.upper()):
        torch.testing.assert_close(slopes(x), x.cos())


def test_running_out_of_memory_keeps_its_exception(device):
    kind = torch.OutOfMemoryError if device == "cuda" else RuntimeError
    with pytest.raises(kind, match="memory"), poisoned_operators(device.upper()):
        torch.empty(1 << 50, device=device)


@pytest.mark.parametrize(
    ("reference", "solution"),
    [
        ("x * 2", "(x * 2).sum()\nreturn torch.empty_like(x)"),
        ("x * 2", "(x * 2).sum()\nreturn torch.empty_like(x).clone()"),
        ("x * 2", "(x * 2).sum()\nreturn x.new_empty(0).resize_(x.shape)"),
        ("x + 0", "return x + x.new_empty(1 << 22)[-1]"),
        ("x.long() * 0", "(x.long() * 0).sum()\nreturn torch.empty_like(x, dtype=torch.long)"),
    ],
)
def test_what_a_temporary_or_a_fresh_page_holds_is_no_answer(check, device, reference, solution):
    assert check(reference, solution, device=device).status == "wrong"


@pytest.mark.gpu
def test_the_fill_does_not_race_with_another_stream(judge, files):
    forward = """
        torch.cuda._sleep(20_000_000)
        out = torch.empty_like(x)
        with torch.cuda.stream(self.stream):
            torch.mul(x, 2, out=out)
        torch.cuda.current_stream().wait_stream(self.stream)
        return out
    """
    solution = files.solution(forward, init="self.stream = torch.cuda.Stream()")
    verdict = judge.check(files.problem("x * 2"), solution, Options(device="cuda"))
    assert verdict.passed, verdict.message


@pytest.mark.gpu
def test_a_graph_that_is_captured_in_a_checked_call_has_no_fill(judge, files):
    forward = """
        if self.graph is None:
            self.x, self.graph = x * 2, torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.out = torch.mul(self.x, 2, out=torch.empty_like(x))
        self.x.copy_(x)
        self.graph.replay()
        return self.out
    """
    solution = files.solution(forward, init="self.graph = None")
    verdict = judge.evaluate(files.problem("x * 2"), solution, Options(device="cuda"))
    assert verdict.passed, verdict.message
    assert not [kernel for kernel in verdict.kernels if "FillFunctor<unsigned char>" in kernel.name]
