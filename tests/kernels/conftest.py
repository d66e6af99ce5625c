"""Runs the CUDA kernels on the CPU, so that a machine with no GPU tests their logic too.

The emulator says nothing about speed or about races between blocks.
"""

import atexit
import ctypes
import functools
import gc
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar
from unittest.mock import patch

import pytest
import torch

from warpsmith.ops.core import registration, routes
from warpsmith.ops.core.routes import has_kernels as on_a_gpu
from warpsmith.ops.edges import problem
from warpsmith.runtime import driver, fast_path, gpu, loaded_plan, nvrtc
from warpsmith.runtime.cache import cached

REPLAY, RECORD = fast_path.FastPaths.replay, fast_path.FastPaths.record
HEADER = Path(__file__).with_name("emulator.h")
ENTRY = """
{source}
extern "C" void run(const int* sizes, const void* tensors, const void* shape) {{
  emulator::launch({name}, sizes, tensors, shape);
}}
"""
FLAGS = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique"]
FLAGS += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]


@functools.cache
def precompiled_header():
    """Parsing it would be half of each kernel's build."""
    folder = tempfile.mkdtemp(prefix="warpsmith-emulator-")
    atexit.register(shutil.rmtree, folder)
    header = shutil.copy(HEADER, folder)
    flags = [flag for flag in FLAGS if flag != "-shared"]
    subprocess.run(["g++", *flags, "-xc++-header", header, "-o", f"{header}.gch"], check=True)
    return header


@functools.cache
def build(kernel):
    """Through the kernels' disk cache, which parallel and later runs of the tests share."""
    command = ["g++", *FLAGS, *(f"-D{name}" for name in kernel.defines)]
    command.append(f"-I{kernel.source.parent}")
    entry = ENTRY.format(source=kernel.read(), name=kernel.name).encode()
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "kernel.so"

        def compile_():
            files = ["-include", precompiled_header(), "-xc++", "-", "-o", library]
            subprocess.run([*command, *files], input=entry, check=True)
            return library.read_bytes()

        texts = [ENTRY, HEADER.read_text(), *nvrtc._with_headers(kernel)]
        library.write_bytes(cached(repr((kernel.name, kernel.defines, FLAGS, texts)), compile_))
        return ctypes.CDLL(str(library)).run


class EmulatedLauncher:
    launched: ClassVar[set[str]] = set()

    def __init__(self, launches, _gpu, _index):
        self.launches = launches

    def __call__(self, layout, pointers, _stream):
        tensors = layout.pack(*pointers)
        for launch in self.launches:
            self.launched.add(launch.kernel.name.partition("<")[0])
            shape = driver.pack(launch.shape)
            at_once = launch.blocks if launch.cooperative else launch.cluster
            sizes = (launch.blocks, *launch.threads, launch.shared_bytes, at_once)
            sizes = (ctypes.c_int * 6)(*sizes, len(shape))
            build(launch.kernel)(sizes, tensors, shape)


def small_gpu(_index):
    """Few SMs, so that small inputs already fill it."""
    hopper = not gpu.portable_forced
    return gpu.Gpu(arch=90, sms=2, shared_bytes=(227 if hopper else 99) * 1024, hopper=hopper)


def has_kernels(lead):
    return lead.dtype.itemsize <= 4 and torch.autograd.forward_ad._current_level < 0


@pytest.fixture
def emulated(monkeypatch, fresh_plans):
    """CPU tensors take the kernels, through the registered operators. Gives the kernels' names."""
    if not shutil.which("g++") or platform.system() != "Linux":
        pytest.skip("the emulator needs g++ on Linux")
    monkeypatch.setattr(driver, "Launcher", EmulatedLauncher)
    monkeypatch.setattr(loaded_plan, "_stream", lambda _device: 0)
    monkeypatch.setattr(gpu, "describe_gpu", small_gpu)
    monkeypatch.setattr(problem, "plans_for", functools.cache(problem.plans_for.__wrapped__))
    cuda = torch.DispatchKeySet(torch.DispatchKey.CUDA)
    with torch.library._scoped_library("warpsmith", "IMPL") as library:
        for name, module in list(sys.modules.items()):
            if name.startswith("warpsmith.") and vars(module).get("has_kernels") is on_a_gpu:
                monkeypatch.setattr(module, "has_kernels", has_kernels)
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            namespace, _, name = name.partition("::")
            if namespace == "warpsmith":
                operator = getattr(torch.ops.warpsmith, name).default
                library.impl(name, poisoning(functools.partial(operator.redispatch, cuda)), "CPU")
        EmulatedLauncher.launched.clear()
        yield EmulatedLauncher.launched


@pytest.fixture
def direct(emulated, monkeypatch):
    """CPU tensors also skip the dispatcher and get fast paths, as plain CUDA tensors do."""
    on_cuda, libc = routes.is_plain, ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_size_t, [ctypes.c_size_t]

    def is_plain(*tensors):
        with patch.object(torch.Tensor, "is_cuda", True):
            return on_cuda(*tensors)

    native = SimpleNamespace(
        _cuda_getDevice=lambda: None,
        _cuda_getCurrentRawStream=lambda _: 0,
        _cuda_cudaCachingAllocator_raw_alloc=lambda size, _: libc.malloc(size),
        _cuda_cudaCachingAllocator_raw_delete=libc.free,
    )
    monkeypatch.setattr(fast_path, "_native", native)
    monkeypatch.setattr(fast_path, "_empty_strided", torch._C._dynamo.guards._empty_strided_cpu)
    monkeypatch.setattr(fast_path.FastPaths, "replay", REPLAY)
    monkeypatch.setattr(fast_path.FastPaths, "record", RECORD)
    monkeypatch.setattr(routes, "runs_kernels", lambda _: True)
    for module in (routes, registration):
        monkeypatch.setattr(module, "is_plain", is_plain)
    yield
    for paths in gc.get_objects():
        if type(paths) is fast_path.FastPaths:
            paths._known.clear()


def poisoning(run):
    """Outputs and workspaces start as NaN."""

    def poisoned(*arguments):
        with Poison():
            return run(*arguments)

    return poisoned


class Poison(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, _types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if function in (
            torch.empty,
            torch.empty_like,
            torch.empty_permuted,
            torch.Tensor.new_empty,
        ):
            result.untyped_storage().fill_(0xFF)
        return result
