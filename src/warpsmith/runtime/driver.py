"""Loads a plan's kernels into a card's primary context, and launches them."""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from cuda.bindings import driver

from warpsmith.runtime.card import Card
from warpsmith.runtime.nvrtc import compile_kernel
from warpsmith.runtime.plan import Fields, Kernel, Launch

_MOST_POINTERS = 32


class Launcher:
    """Launches in sequence, with all but the pointers and the stream prepared once."""

    def __init__(self, launches: Sequence[Launch], card: Card, index: int) -> None:
        self._index = index
        self._context = int(_primary_context(index))
        self._pointers = (ctypes.c_uint64 * _MOST_POINTERS)()
        # The driver copies the pointers during the call, with the interpreter lock released.
        self._pointers_in_use = threading.Lock()
        self._buffers: list[object] = []
        self._calls = [self._prepare(launch, card) for launch in launches]

    def __call__(self, pointers: list[int]) -> None:
        if int(driver.cuCtxGetCurrent()[1]) == self._context:
            self._launch(pointers)
        else:  # The tensors are on another card, or this thread has not used CUDA yet.
            with _entered(self._index):
                self._launch(pointers)

    def _launch(self, pointers: list[int]) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        with self._pointers_in_use:
            self._pointers[: len(pointers)] = pointers
            for call in self._calls:
                if (result := call(stream))[0]:
                    _checked(result)

    def _prepare(self, launch: Launch, card: Card) -> Callable[[int], Any]:
        function = _load(launch.kernel, card.arch, self._index)
        shape = ctypes.create_string_buffer(pack(launch.shape))
        table = (ctypes.c_void_p * 2)(ctypes.addressof(self._pointers), ctypes.addressof(shape))
        self._buffers += shape, table
        parameters = ctypes.addressof(table)
        if launch.cluster == 1:
            fixed = (function, launch.blocks, 1, 1, *launch.threads, 1, launch.shared_bytes)
            return lambda stream: driver.cuLaunchKernel(*fixed, stream, parameters, 0)

        config = _cluster_config(launch)

        def call(stream: int) -> Any:
            config.hStream = stream
            return driver.cuLaunchKernelEx(config, function, parameters, 0)

        return call


def pack(fields: Fields) -> bytes:
    """The bytes of the C++ struct that `fields` stands for."""

    def leaves(fields: Fields) -> Iterator[int | float]:
        for field in fields:
            yield from leaves(field) if isinstance(field, tuple) else (field,)

    values = list(leaves(fields))
    codes = "".join("f" if isinstance(value, float) else "q" for value in values)
    return struct.pack(f"@{codes}0q", *values)


def _cluster_config(launch: Launch) -> Any:
    cluster = driver.CUlaunchAttribute()
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size = cluster.value.clusterDim
    size.x, size.y, size.z = launch.cluster, 1, 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = *launch.threads, 1
    config.sharedMemBytes = launch.shared_bytes
    config.attrs, config.numAttrs = [cluster], 1
    return config


@functools.cache
def _load(kernel: Kernel, arch: int, index: int) -> Any:
    binary = compile_kernel(kernel, arch)
    attributes = driver.CUfunction_attribute
    with _entered(index):
        module = _checked(driver.cuModuleLoadData(binary.cubin))
        function = _checked(driver.cuModuleGetFunction(module, binary.symbol))
        static = attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        dynamic = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        most = torch.cuda.get_device_properties(index).shared_memory_per_block_optin
        taken = _checked(driver.cuFuncGetAttribute(static, function))
        _checked(driver.cuFuncSetAttribute(function, dynamic, most - taken))
    return function


@functools.cache
def _primary_context(index: int) -> Any:
    _checked(driver.cuInit(0))
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))


@contextlib.contextmanager
def _entered(index: int) -> Iterator[None]:
    _checked(driver.cuCtxPushCurrent(_primary_context(index)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _checked(result: tuple[Any, ...]) -> Any:
    if status := result[0]:
        reason = driver.cuGetErrorString(status)[1].decode()
        raise RuntimeError(f"CUDA error: {reason} ({status.name})")
    return result[-1]
