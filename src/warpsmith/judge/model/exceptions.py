"""Turns an exception from a problem or a solution into a status, at a line of its file."""

import importlib.util
import re
import traceback

import torch

from warpsmith.common.diagnostics import CompileError, Diagnostic, ToolchainError, shorten
from warpsmith.common.source import Source
from warpsmith.judge.verdict import Failure, Status

_OUT_OF_MEMORY = re.compile(
    r"CUDA (error: )?out of memory|OUT_OF_MEMORY|cudaErrorMemoryAllocation|_ALLOC_FAILED"
    r"|NOT_INITIALIZED when calling .cublasCreate"
    r"|can't allocate memory|Cannot allocate memory|std::bad_alloc"
)
_NO_GPU = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs are available|0 active drivers"
    r"|Tried to instantiate dummy base class|torch\.cuda\.\w+ requires CUDA"
    r"|Cannot initialize CUDA|cannot be accessed from Triton"
)
_KERNEL_LANGUAGES = ("triton", "cuda", "cupy")
_BUILD_ERRORS = ("CompilationError", "CompileTimeAssertionFailure", "OutOfResources", "NVRTCError")
_ADVICE = re.compile(r"\n(Search for `cuda|CUDA kernel errors might|Exception raised from).*", re.S)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(
        isinstance(error, RuntimeError | OSError) and _OUT_OF_MEMORY.search(_text(error))
    )


def diagnose(error: BaseException, source: Source) -> Diagnostic:
    """The error, at the innermost line of `source` that led to it."""
    if isinstance(error, CompileError):
        return error.diagnostics[0]
    lines = [
        line
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename == source.filename
    ]
    if isinstance(error, SyntaxError) and error.filename == source.filename and error.lineno:
        lines.append(error.lineno)
    text = _ADVICE.sub("", _text(error)).strip()
    message = shorten(f"{type(error).__name__}: {text}".removesuffix(": "), 600)
    return source.at(lines[-1] if lines else None, message)


def headline(diagnostic: Diagnostic) -> str:
    return shorten(diagnostic.message.partition("\n")[0], 240)


def explain(error: BaseException, source: Source, otherwise: Status, on_gpu: bool) -> Failure:
    """The failure of a solution that raised `error`."""
    if isinstance(error, Failure):
        return error
    if isinstance(error, CompileError):
        message = f"The solution does not compile: {headline(error.diagnostics[0])}"
        return Failure(Status.COMPILE_ERROR, message, error.diagnostics)
    if isinstance(error, ToolchainError):
        return Failure(Status.UNAVAILABLE, _text(error))
    diagnostic = diagnose(error, source)
    if not on_gpu and _NO_GPU.search(_text(error)):
        status, lead = Status.UNAVAILABLE, "The solution needs a GPU, and this job has none"
    elif _lacks_kernel_language(error):
        status, lead = Status.UNAVAILABLE, "The solution needs a package that is not installed"
    elif is_out_of_memory(error):
        status, lead = Status.OUT_OF_MEMORY, "The solution ran out of memory"
    elif any(kind.__name__ in _BUILD_ERRORS for kind in type(error).__mro__):
        status, lead = Status.COMPILE_ERROR, "A kernel does not compile"
    elif otherwise is Status.COMPILE_ERROR:
        status, lead = otherwise, "The solution does not import"
    else:
        status, lead = otherwise, "The solution failed"
    return Failure(status, f"{lead}: {headline(diagnostic)}", [diagnostic])


def _lacks_kernel_language(error: BaseException) -> bool:
    name = error.name if isinstance(error, ModuleNotFoundError) else None
    return name in _KERNEL_LANGUAGES and importlib.util.find_spec(str(name)) is None


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""
