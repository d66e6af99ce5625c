"""Compiles one kernel to machine code. It needs no GPU and no CUDA toolkit.

It takes the NVRTC of PyTorch's CUDA, since a CUDA 12 driver can't load what NVRTC 13 builds.
NVIDIA's bindings can't be told which one to take, so the few calls go through ctypes.
"""

import contextlib
import ctypes
import functools
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from warpsmith.runtime.cache import cached
from warpsmith.runtime.plan import KernelInstance

_MAJOR_WITHOUT_CUDA = "13"
_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
_OPTIONS = ("--std=c++20", "--device-as-default-execution-space", "--generate-line-info")


class KernelBuildError(RuntimeError):
    """NVRTC is missing, or refused a kernel."""


class Binary(NamedTuple):
    symbol: bytes
    cubin: bytes


def compile_kernel(kernel: KernelInstance, arch: int) -> Binary:
    """The kernel's machine code for `sm_{arch}`, from the disk cache if it is there."""
    target = f"sm_{arch}a" if kernel.specific else f"sm_{arch}"
    options = (*_OPTIONS, f"-arch={target}", *(f"-D{name}" for name in kernel.defines))
    key = repr((kernel.name, _with_headers(kernel), options, _version()))
    symbol, _, cubin = cached(key, lambda: _compile(kernel, options)).partition(b"\0")
    return Binary(symbol, cubin)


def _with_headers(kernel: KernelInstance) -> list[str]:
    """The text of the kernel's source and of all that it includes."""
    paths = [kernel.source]
    texts: list[str] = []
    for path in paths:
        texts.append(path.read_text(encoding="utf-8") if texts else kernel.read())
        for name in _INCLUDE.findall(texts[-1]):
            if (header := Path(os.path.normpath(path.parent / name))) not in paths:
                paths.append(header)
    return texts


def find_library() -> ctypes.CDLL:
    return _load((torch.version.cuda or _MAJOR_WITHOUT_CUDA).partition(".")[0])


@functools.cache
def _load(major: str) -> ctypes.CDLL:
    """From NVIDIA's wheel, or else from where the system keeps it."""
    name = f"libnvrtc.so.{major}"
    wheels = [file for folder in sys.path for file in Path(folder).glob(f"nvidia/*/lib/{name}")]
    for path in (*wheels, Path(name)):
        with contextlib.suppress(OSError):
            # NVRTC opens these by name, and does not look beside itself.
            for builtins in path.parent.glob("libnvrtc-builtins.so.*") if path in wheels else ():
                ctypes.CDLL(str(builtins))
            library = ctypes.CDLL(str(path))
            library.nvrtcGetErrorString.restype = ctypes.c_char_p
            return library
    wheel = "nvidia-cuda-nvrtc-cu12" if major == "12" else f"'nvidia-cuda-nvrtc=={major}.*'"
    raise KernelBuildError(f"NVRTC, which compiles the kernels, did not load: pip install {wheel}")


def _version() -> list[int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    return [major.value, minor.value]


def _compile(kernel: KernelInstance, options: tuple[str, ...]) -> bytes:
    name, path = kernel.name.encode(), os.fsencode(kernel.source)
    program, symbol = ctypes.c_void_p(), ctypes.c_char_p()
    _call("nvrtcCreateProgram", ctypes.byref(program), kernel.read().encode(), path, 0, None, None)
    try:
        _call("nvrtcAddNameExpression", program, name)
        flags = [os.fsencode(flag) for flag in (*options, f"-I{kernel.source.parent}")]
        array = (ctypes.c_char_p * len(flags))(*flags)
        if find_library().nvrtcCompileProgram(program, len(flags), array):
            reason = _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise KernelBuildError(f"{kernel.name} did not compile:\n{reason}")
        _call("nvrtcGetLoweredName", program, name, ctypes.byref(symbol))
        return b"\0".join((symbol.value or b"", _read(program, "CUBIN")))
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))


def _read(program: ctypes.c_void_p, part: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{part}Size", program, ctypes.byref(size))
    content = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{part}", program, content)
    return content.raw


def _call(function: str, *arguments: object) -> None:
    library = find_library()
    if status := library[function](*arguments):
        raise KernelBuildError(f"NVRTC failed with {library.nvrtcGetErrorString(status).decode()}")
