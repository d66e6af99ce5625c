"""The compilers' command lines. They are PyTorch's; the fast route only adds its headers."""

import os
from dataclasses import dataclass
from pathlib import Path

from warpsmith.compiler.parse.extension import Extension, is_cuda
from warpsmith.compiler.toolchain import discovery
from warpsmith.compiler.toolchain.discovery import Cuda, Torch

LIBRARY = "module.so"
HEADERS = "headers"
BESIDE = ".folder"

NVCC_FLAGS = [
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
    "--expt-relaxed-constexpr",
]


@dataclass(frozen=True)
class Commands:
    torch: Torch
    cxx: list[str]
    cuda: Cuda | None
    arch_flags: list[str]
    identity: object
    """All about the toolchain that decides what is built, as JSON."""

    @classmethod
    def find(cls, extension: Extension, arch: str | None) -> "Commands":
        torch, (cxx, cxx_version) = discovery.find_torch(), discovery.find_cxx()
        cuda = discovery.find_cuda() if extension.needs_cuda else None
        # PyTorch takes any flag with "arch" in it for a choice, even the host's -march=native.
        by_accident = not arch and any("arch" in flag for flag in extension.cuda_cflags)
        chooses_arch = extension.arch_flag or by_accident
        flags = discovery.arch_flags(arch) if extension.has_cuda_unit and not chooses_arch else []
        settings = ("CC", "CPATH", "CPLUS_INCLUDE_PATH", "NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS")
        identity = [torch.identity, discovery.PYTHON_ABI, cxx_version, cuda and cuda.identity]
        return cls(
            torch, cxx, cuda, flags, [identity, flags, [os.environ.get(s) for s in settings]]
        )

    def compiler(self, extension: Extension, file: str, fast: bool) -> list[str]:
        """The compiler for a unit with its flags, less the input and the output."""
        flags = [f"-DTORCH_EXTENSION_NAME={extension.name}", "-DTORCH_API_INCLUDE_EXTENSION_H"]
        flags += [f"-I{folder}" for folder in extension.include_folders]
        folders = [Path(HEADERS)] if fast else []
        folders += self.torch.include_folders + (self.cuda.folders("include") if self.cuda else [])
        flags += [word for folder in folders for word in ("-isystem", str(folder))]
        if not self.torch.has_cuda:  # A CPU build lacks this one generated header.
            flags.append("-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE")
        if file in extension.paths:  # It is compiled as a copy, but includes what lay beside it.
            flags.append(f"{'-Xcompiler=' * is_cuda(file)}-iquote{file}{BESIDE}")
        if not is_cuda(file):
            # An error within a macro is then given at the solution's line, not the macro's.
            is_gcc = "Free Software Foundation" in discovery.find_cxx()[1]
            flags += ["-ftrack-macro-expansion=0"] if is_gcc else []
            return [*self.cxx, *flags, "-fPIC", self.torch.standard, *extension.cflags]
        assert self.cuda
        if host := os.environ.get("CC"):
            flags += ["-ccbin", host]
        if not any(flag.lstrip("-").startswith("std") for flag in extension.cuda_cflags):
            flags.append(self.torch.standard)
        if not {"-G", "--device-debug"} & set(extension.cuda_cflags):
            flags.append("-lineinfo")  # For compute-sanitizer. The machine code is the same.
        flags += [*NVCC_FLAGS, *self.arch_flags, "-Xcompiler=-fPIC", "-Xptxas=-v"]
        return [self.cuda.nvcc, *flags, *extension.cuda_cflags]

    def linker(self, extension: Extension, fast: bool) -> list[str]:
        flags = [*extension.ldflags, f"-L{self.torch.root / 'lib'}"]
        if not fast:
            flags += ["-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python"]
            flags += ["-lc10_cuda", "-ltorch_cuda"] if self.cuda and self.torch.has_cuda else []
        if self.cuda:
            folders = self.cuda.folders("lib64", "lib")
            flags = [_versioned(flag, folders) for flag in [*flags, "-lcudart"]]
            flags += [flag for f in folders for flag in (f"-L{f}", "-Xlinker", f"-rpath={f}")]
        if fast:  # The loader must not confuse the shim's at::Tensor with PyTorch's.
            flags.append("-Wl,--version-script=exports.map")
        if extension.is_python_module:
            flags.append(f"-Wl,--require-defined={entry_point(extension, fast)}")
        # A missing symbol would otherwise come to light only on loading, which may need a GPU.
        flags += ["-Wl,-z,defs", "-Wl,--warn-unresolved-symbols"]
        objects = [f"{file}.o" for file in extension.units]
        return [*self.cxx, *objects, "-shared", *flags, "-o", LIBRARY]


def entry_point(extension: Extension, fast: bool) -> str:
    return f"warpsmith_init_{extension.name}" if fast else f"PyInit_{extension.name}"


def _versioned(flag: str, folders: list[Path]) -> str:
    """NVIDIA's wheels have libcudart.so.13, and no libcudart.so for `-lcudart` to find."""
    if flag.startswith("-l") and flag[2:].isidentifier():
        for folder in folders:
            if files := sorted(folder.glob(f"lib{flag[2:]}.so*")):
                return f"-l:{files[0].name}"
    return flag
