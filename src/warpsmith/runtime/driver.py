"""Loads a plan's kernels into a GPU's primary context, and launches them."""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from cuda.bindings import driver

from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.nvrtc import compile_kernel
from warpsmith.runtime.plan import MOST_POINTERS, Fields, KernelInstance, Launch

_REFUSALS = (
    driver.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,
    driver.CUresult.CUDA_ERROR_NOT_SUPPORTED,
)


class LaunchRefusedError(RuntimeError):
    """The context can't run all blocks at once, as under MPS or in a green context."""


_ATTRIBUTE = struct.Struct("q3I52x")
"""`CUlaunchAttribute`: its kind, and a cluster's size or a flag."""


class _Config(ctypes.Structure):
    """`CUlaunchConfig`."""

    _fields_ = (
        *[(f"{of}_{axis}", ctypes.c_uint32) for of in ("grid", "block") for axis in "xyz"],
        ("shared_bytes", ctypes.c_uint32),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_char_p),
        ("attribute_count", ctypes.c_uint32),
    )


_Pointers = ctypes.c_uint64 * MOST_POINTERS
_Parameters: Any = ctypes.c_char_p * 2  # An address, and bytes that it keeps alive.


class Launcher:
    """Launches in sequence, with all but the pointers and the stream prepared once.

    The launch itself goes through ctypes: the bindings would convert every argument on every call,
    which takes about as long as the driver does.
    """

    def __init__(self, launches: Sequence[Launch], gpu: Gpu, index: int) -> None:
        self._index = index
        self._context = _primary_context(index)
        self._launch_kernel = _entry_point("cuLaunchKernelEx")
        self._pointers = _Pointers()
        # The driver copies the pointers during the call, with the interpreter lock released.
        self._pointers_in_use = threading.Lock()
        self._calls = [self._prepare(launch, gpu) for launch in launches]

    def __call__(self, layout: struct.Struct, pointers: Sequence[int], stream: int) -> None:
        """`layout` packs the pointers into the kernels' `Tensors`."""
        if int(driver.cuCtxGetCurrent()[1]) != self._context:
            # The tensors are on another GPU, or this thread has not used CUDA yet.
            with _entered(self._index):
                return self(layout, pointers, stream)
        with self._pointers_in_use:
            layout.pack_into(self._pointers, 0, *pointers)
            for config, reference, function, parameters in self._calls:
                config.stream = stream
                if status := self._launch_kernel(reference, function, parameters, None):
                    _checked((driver.CUresult(status),))
        return None

    def _prepare(self, launch: Launch, gpu: Gpu) -> tuple[_Config, Any, Any, Any]:
        config = _Config(launch.blocks, 1, 1, *launch.threads, 1, launch.shared_bytes)
        if attribute := _attribute(launch, gpu):
            config.attributes, config.attribute_count = attribute, 1
        parameters = _Parameters(ctypes.addressof(self._pointers), pack(launch.shape))
        return config, ctypes.byref(config), _load(launch.kernel, gpu.arch, self._index), parameters


def _attribute(launch: Launch, gpu: Gpu) -> bytes | None:
    kinds = driver.CUlaunchAttributeID
    if launch.cluster > 1:
        return _ATTRIBUTE.pack(kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, launch.cluster, 1, 1)
    if launch.cooperative:
        return _ATTRIBUTE.pack(kinds.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1, 0, 0)
    if launch.dependent and gpu.hopper:
        return _ATTRIBUTE.pack(kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0)
    return None


def pack(fields: Fields) -> bytes:
    """The bytes of the C++ struct that `fields` stands for."""
    values = _leaves(fields, [])
    return _layout(*map(type, values)).pack(*values)


def _leaves(fields: Fields, found: list[int | float]) -> list[int | float]:
    for field in fields:
        if type(field) is int or not isinstance(field, tuple):
            found.append(field)
        else:
            _leaves(field, found)
    return found


@functools.cache
def _layout(*types: type) -> struct.Struct:
    codes = "".join(["f" if issubclass(kind, float) else "q" for kind in types])
    return struct.Struct(f"@{codes}0q")


@functools.cache
def _entry_point(name: str) -> Any:
    return getattr(ctypes.CDLL("libcuda.so.1"), name)


@functools.cache
def _load(kernel: KernelInstance, arch: int, index: int) -> ctypes.c_void_p:
    binary = compile_kernel(kernel, arch)
    attributes = driver.CUfunction_attribute
    with _entered(index):
        module = _checked(driver.cuModuleLoadData(binary.cubin))
        function = _checked(driver.cuModuleGetFunction(module, binary.symbol))
        static = attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        dynamic = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        optin = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        most = _checked(driver.cuDeviceGetAttribute(optin, _checked(driver.cuDeviceGet(index))))
        taken = _checked(driver.cuFuncGetAttribute(static, function))
        _checked(driver.cuFuncSetAttribute(function, dynamic, most - taken))
    return ctypes.c_void_p(int(function))


@functools.cache
def _primary_context(index: int) -> int:
    _checked(driver.cuInit(0))
    return int(_checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index)))))


@contextlib.contextmanager
def _entered(index: int) -> Iterator[None]:
    _checked(driver.cuCtxPushCurrent(driver.CUcontext(_primary_context(index))))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _checked(result: tuple[Any, ...]) -> Any:
    if status := result[0]:
        reason = driver.cuGetErrorString(status)[1].decode()
        kind = LaunchRefusedError if status in _REFUSALS else RuntimeError
        raise kind(f"CUDA error: {reason} ({status.name})")
    return result[-1]
