"""Tells a solution's own errors from the limits of the shim headers.

An error counts as the solution's only if the real headers would give it too. Where that is not
certain, the build falls back to the stock route, which costs a minute and is never wrong.
"""

import itertools
import re
from collections.abc import Callable
from functools import cache

from warpsmith.compiler.explain.hints import header_for, missing_name, module_lacks_header
from warpsmith.compiler.parse.cpp import Code
from warpsmith.compiler.parse.extension import CPP, Extension
from warpsmith.compiler.shim.headers import INCLUDE
from warpsmith.compiler.shim.torch_symbols import Symbols
from warpsmith.compiler.toolchain.discovery import find_torch
from warpsmith.compiler.toolchain.log_parser import CUDA_LIBRARIES, Fault

_NAMESPACES = r"(?:torch|at|c10|caffe2|py|pybind11|std|warpsmith)"
_FOREIGN_MACRO = re.compile(
    r"(?:TORCH|AT|C10|CAFFE2?|PYBIND11|CUDA_KERNEL)_\w+|Py[A-Z_]\w*|V?LOG|D?CHECK(?:_[A-Z]{2})?"
)
_SYNTAX = re.compile(
    r"expected (?:an? )?[\"'][;)(\]}>,]|unrecognized token|missing (?:closing|terminating)|stray "
    r"|unterminated|#(?:endif|else|if)\b|invalid preprocessing|unrecognized preprocessing"
)
_ANYWAY = re.compile(
    r"No such file|calling a __(?:host|device)__ function"
    r"|conversion function from \"(?:const )?at::Tensor\" to \"(?:const )?(?:float|double|int)\b"
    r"|redefinition of '[^']*warpsmith_(?:init|fill)_"
    r"|wrap_pybind_function\(<unresolved overloaded"
)
# For these, the shim has every overload that takes the usual arguments.
_WHOLE = r"(?:data_ptr|size|stride|numel|dim|options|is_cuda|scalar_type)\b"


def own_faults(
    faults: list[Fault], extension: Extension, names: Callable[[str], Symbols | None]
) -> list[Fault]:
    """The faults before the first that the shim may have caused: later ones may follow from it."""
    code = extension.everything
    known = code.macros | _shim_macros() | {"TORCH_EXTENSION_NAME"}
    if any(_FOREIGN_MACRO.fullmatch(word) for word in code.words.keys() - known):
        return []
    names = cache(names)
    return list(itertools.takewhile(lambda fault: _is_own(fault, extension, names), faults))


def _is_own(fault: Fault, extension: Extension, names: Callable[[str], Symbols | None]) -> bool:
    if fault.in_header:
        return False
    if fault.file is None:  # From a driver, ptxas or the linker.
        return not re.search(r"dtype_of<.*(c10::|const)|relocat|version script", fault.message)
    if _ANYWAY.search(fault.message) or module_lacks_header(extension, fault.file, fault.line):
        return True
    if re.search(r"DeprecatedTypeProperties.{1,3} to .{1,8}c10::ScalarType", fault.message):
        # Some versions of PyTorch dispatch on `x.type()`, and others refuse to.
        return "Deprecated" not in (find_torch().include / "ATen/Dispatch.h").read_text("utf-8")
    code, unit = extension.code(fault.file), fault.unit or fault.file
    opens_namespace = re.search(rf"\bnamespace\s+{_NAMESPACES}\b", extension.everything.bare)
    if missing := missing_name(fault.message):
        name, qualified = missing
        if header_for(name, extension, unit):
            return True
        if extension.export_at(fault.file, fault.line) == name and not opens_namespace:
            # The usual case, which should not wait for the symbols.
            defined = any(f.name == name for f in extension.everything.functions)
            if defined and name not in extension.units[CPP].words:
                return True
        includes = extension.everything.includes
        brings_libraries = any(include.startswith("ATen/cuda/") for include in includes)
        if brings_libraries and re.match(CUDA_LIBRARIES, name.lower()):
            return False
        if not (real := names(unit)):
            return False
        function = code.function_at(fault.line)
        on_host = not (function and function.on_device)
        # A call on the host may find its function in the namespace of an argument.
        by_argument = on_host and re.search(rf"\b{name}\s*\(", _statement(code, fault.line))
        wide = qualified or opens_namespace or by_argument
        return name not in (real.anywhere if wide else real.unqualified)
    if _SYNTAX.match(fault.message):
        return True
    said = re.sub(r"c10::(Half|BFloat16)\b", "", f"{fault.message} {fault.notes}")
    if re.search(rf"\b{_NAMESPACES}::|\bScalar|\bTensor|#error|static.assert|incomplete", said):
        return False
    if extension.export_at(fault.file, fault.line) or opens_namespace:
        return False
    foreign = rf"\b{_NAMESPACES}::(?!Tensor\b)|(?:\.|->)\s*(?!{_WHOLE})[a-z_]\w+\s*[(<]"
    return not re.search(foreign, _statement(code, fault.line))


def _statement(code: Code, line: int) -> str:
    """The line, widened to a semicolon on each side."""
    rows = code.bare.split("\n")
    before, after = "\n".join(rows[: line - 1]), "\n".join(rows[line:])
    here = "".join(rows[line - 1 : line])
    rest = "" if here.rstrip().endswith(";") else after.partition(";")[0]
    return "\n".join([before.rpartition(";")[2], here, rest])


@cache
def _shim_macros() -> frozenset[str]:
    ours = Code("\n".join(file.read_text() for file in INCLUDE.glob("*.h"))).macros
    return ours | {"C10_HOST_DEVICE", "C10_DEVICE", "C10_WARP_SIZE", "CUDA_KERNEL_ASSERT"}
