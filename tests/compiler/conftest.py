import textwrap

import pytest

from warpsmith.common.source import Source
from warpsmith.compiler import ToolchainError
from warpsmith.compiler.toolchain import discovery


def need(find):
    try:
        find()
    except ToolchainError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def cxx():
    need(discovery.find_cxx)
    if not (discovery.find_torch().include_folders[-1] / "Python.h").exists():
        pytest.skip("needs Python's headers (python3-dev)")


@pytest.fixture(scope="session")
def nvcc(cxx):
    need(discovery.find_cuda)


@pytest.fixture(scope="session")
def disassembler(nvcc):
    need(lambda: [discovery.find_tool(name) for name in ("cuobjdump", "nvdisasm")])


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPSMITH_CACHE_DIR", str(tmp_path / "the cache é"))


@pytest.fixture
def solution():
    """Makes a solution that builds, but for what the arguments change. Its kernel is on line 7."""

    def make(
        kernel="y[i] = x[i];",
        host="",
        top="",
        cpp="torch::Tensor run(torch::Tensor x);",
        call='functions=["run"]',
        forward="return extension.run(x)",
    ):
        return Source(
            textwrap.dedent(f'''\
            import torch
            from torch.utils.cpp_extension import load_inline
            CUDA = r"""
            {top}
            __global__ void kernel(const float* x, float* y, int n) {{
              int i = blockIdx.x * blockDim.x + threadIdx.x;
              {kernel}
            }}
            torch::Tensor run(torch::Tensor x) {{
              auto y = torch::empty_like(x);
              {host}
              kernel<<<1, x.numel()>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
              return y;
            }}
            """
            extension = load_inline(
                "example", cpp_sources={cpp!r}, cuda_sources=CUDA,
                {call},
            )
            class ModelNew(torch.nn.Module):
                def forward(self, x):
                    {forward}
            ''')
        )

    return make
