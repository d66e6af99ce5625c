"""Fast builds of C++ and CUDA extensions, their diagnostics, lint and disassembly."""

from warpsmith.common.diagnostics import CompileError, Diagnostic, ToolchainError
from warpsmith.compiler.inline import load, load_inline

__all__ = ["CompileError", "Diagnostic", "ToolchainError", "load", "load_inline"]
