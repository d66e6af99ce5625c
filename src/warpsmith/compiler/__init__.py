"""Fast `load_inline` builds, their diagnostics, lint and disassembly."""

from warpsmith.common.diagnostics import CompileError, Diagnostic, ToolchainError
from warpsmith.compiler.inline import load_inline

__all__ = ["CompileError", "Diagnostic", "ToolchainError", "load_inline"]
