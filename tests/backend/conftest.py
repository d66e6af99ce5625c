import pytest
import torch
from torch._guards import detect_fake_mode
from torch._inductor.compile_fx import compile_fx
from torch._subclasses import FakeTensorMode

from warpsmith.backend import explanation, fusion
from warpsmith.runtime import gpu

from ..kernels.conftest import emulated, has_kernels  # noqa: F401


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """One on which the kernels run: the CPU's are emulated."""
    if request.param == "cpu":
        request.getfixturevalue("emulated")
    return request.param


def compile_fakes(graph, inputs, **options):
    """torch 2.9 takes only the fake tensors of Dynamo's own mode."""
    own = [detect_fake_mode().from_tensor(tensor, static_shapes=True) for tensor in inputs]
    return compile_fx(graph, own, **options)


@pytest.fixture
def on_an_h100(monkeypatch):
    """Makes fake tensors of any size, which are planned for as if they lay on one."""
    facts = gpu.Gpu(arch=90, sms=132, shared_bytes=227 * 1024, hopper=True)
    monkeypatch.setattr(fusion, "has_kernels", has_kernels)
    monkeypatch.setattr(gpu, "describe_gpu", lambda _: facts)
    monkeypatch.setattr(explanation, "compile_fx", compile_fakes)
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fake(shape, dtype=torch.float32, trains=False):
        with mode:
            return torch.empty(shape, dtype=dtype, requires_grad=trains)

    return fake
