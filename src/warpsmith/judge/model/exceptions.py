"""Turns an exception from a problem or a solution into a status, at a line of its file."""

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
# By the module that a solution imports, the package that provides it.
_KERNEL_LANGUAGES = {
    **{name: name for name in ("triton", "tilelang", "helion", "cupy", "pycuda", "taichi")},
    **dict.fromkeys(("cutlass", "cutlass.cute"), "nvidia-cutlass-dsl"),
    **dict.fromkeys(("numba", "numba.cuda"), "numba-cuda"),
    "cuda": "cuda-python",
    "cuda.core": "cuda-core",
    "cuda.tile": "cuda-tile",
    "thunderkittens": "ThunderKittens",
    "warp": "warp-lang",
}
_MACHINE_FAULTS = {
    r"Ninja is required|No such file or directory: 'ninja'": "ninja is not installed",
    r"CUDA_HOME environment variable is not set": "The CUDA toolkit is not installed",
    r"Failed to find C compiler": "No C compiler is installed",
    r"busy or unavailable|ERROR_DEVICE_UNAVAILABLE|cudaErrorDevicesUnavailable": (
        "The GPU is busy, or in an exclusive compute mode, and a job needs two processes on it"
    ),
    r"driver on your system is too old|driver version is insufficient|cudaErrorInsufficientDriver"
    r"|compiled with an unsupported toolchain|UNSUPPORTED_PTX_VERSION|UnsupportedPtxVersion"
    r"|unsupported display driver|SYSTEM_DRIVER_MISMATCH|forward compatibility was attempted"
    r"|API call is not supported in the installed CUDA driver": (
        "The NVIDIA driver is too old for this CUDA: update it"
    ),
}
_BUILD_ERRORS = ("CompilationError", "CompileTimeAssertionFailure", "OutOfResources", "NVRTCError")
_ADVICE = re.compile(r"\n(Search for `cuda|CUDA kernel errors might|Exception raised from).*", re.S)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(
        isinstance(error, RuntimeError | OSError) and _OUT_OF_MEMORY.search(_text(error))
    )


def was_short_of_memory(device: torch.device) -> bool:
    """Whether an allocation of this process has failed, even if no exception came of it.

    With no room for a workspace, cuDNN takes an algorithm of another speed and error, and keeps it.
    """
    return device.type == "cuda" and torch.cuda.memory_stats_as_nested_dict(device)["num_ooms"] > 0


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
    if cause := machine_fault(error):
        status, lead = Status.UNAVAILABLE, cause
    elif not on_gpu and _NO_GPU.search(_text(error)):
        status, lead = Status.UNAVAILABLE, "The solution needs a GPU, and this job has none"
        if "0 active drivers" in _text(error):
            lead += " (TRITON_INTERPRET=1 runs Triton's kernels on a CPU)"
    elif is_out_of_memory(error):
        status, lead = Status.OUT_OF_MEMORY, "The solution ran out of memory"
    elif any(kind.__name__ in _BUILD_ERRORS for kind in type(error).__mro__):
        status, lead = Status.COMPILE_ERROR, "A kernel does not compile"
    elif otherwise is Status.COMPILE_ERROR:
        status, lead = otherwise, "The solution does not import"
    else:
        status, lead = otherwise, "The solution failed"
    return Failure(status, f"{lead}: {headline(diagnostic)}", [diagnostic])


def machine_fault(error: BaseException) -> str | None:
    """What this machine lacks, if that caused the error or the one that it was raised from."""
    text = _text(error)
    for link in (error, error.__cause__, error.__context__):
        if not (isinstance(link, ModuleNotFoundError) and link.name in _KERNEL_LANGUAGES):
            continue
        # A fault in the code that stands in for the package is the solution's own.
        if link is error.__cause__ or isinstance(error, ImportError) or link.name in text.lower():
            return f"The package {_KERNEL_LANGUAGES[link.name]} is not installed"
    return next((cause for sign, cause in _MACHINE_FAULTS.items() if re.search(sign, text)), None)


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""
