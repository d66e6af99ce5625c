import pytest
import torch
from kernels.conftest import emulated, has_kernels  # noqa: F401

from warpsmith.backend import fusion
from warpsmith.runtime import gpu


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


@pytest.fixture
def h100(monkeypatch):
    """Meta tensors of any size are planned for as if they lay on one."""
    facts = gpu.Gpu(arch=90, sms=132, shared_bytes=227 * 1024, hopper=True)
    monkeypatch.setattr(fusion, "has_kernels", has_kernels)
    monkeypatch.setattr(gpu, "describe_gpu", lambda _: facts)
    return facts
