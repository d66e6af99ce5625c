"""Compiles one kernel to machine code. It needs no GPU and no CUDA toolkit."""

import contextlib
import ctypes
import functools
import os
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from warpsmith.runtime.cache import cached
from warpsmith.runtime.plan import KernelInstance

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
    key = repr((kernel.name, _with_headers(kernel.source), options, _version()))
    symbol, _, cubin = cached(key, lambda: _compile(kernel, options)).partition(b"\0")
    return Binary(symbol, cubin)


def _with_headers(source: Path) -> list[str]:
    """The text of `source` and of all that it includes."""
    paths, texts = [source], []
    for path in paths:
        texts.append(path.read_text(encoding="utf-8"))
        for name in _INCLUDE.findall(texts[-1]):
            if (header := Path(os.path.normpath(path.parent / name))) not in paths:
                paths.append(header)
    return texts


@functools.cache
def _version() -> list[int]:
    with contextlib.suppress(RuntimeError):
        return _checked(nvrtc.nvrtcVersion())
    # The bindings look in site-packages alone, and miss a wheel that is on the path some other way.
    for folder in sys.path:
        for library in Path(folder).glob("nvidia/*/lib/libnvrtc.so.*"):
            with contextlib.suppress(OSError, RuntimeError):
                ctypes.CDLL(str(library))
                return _checked(nvrtc.nvrtcVersion())
    raise KernelBuildError(
        "NVRTC, which compiles the kernels, did not load: pip install nvidia-cuda-nvrtc"
    )


def _compile(kernel: KernelInstance, options: tuple[str, ...]) -> bytes:
    name, path = kernel.name.encode(), os.fsencode(kernel.source)
    (program,) = _checked(nvrtc.nvrtcCreateProgram(kernel.source.read_bytes(), path, 0, [], []))
    try:
        _checked(nvrtc.nvrtcAddNameExpression(program, name))
        flags = [os.fsencode(flag) for flag in (*options, f"-I{kernel.source.parent}")]
        if nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]:
            log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            reason = log.rstrip(b"\0").decode(errors="replace")
            raise KernelBuildError(f"{kernel.name} did not compile:\n{reason}")
        (symbol,) = _checked(nvrtc.nvrtcGetLoweredName(program, name))
        cubin = _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return b"\0".join((symbol, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: Any, get_size: Any, get_content: Any) -> bytes:
    content = bytes(*_checked(get_size(program)))
    _checked(get_content(program, content))  # The bindings fill it in place.
    return content


def _checked(result: tuple[Any, ...]) -> list[Any]:
    status, *values = result
    if status:
        raise KernelBuildError(f"NVRTC failed with {status.name}")
    return values
