"""Common mistakes, and how to fix each. Build errors and lint both take their hints from here."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from warpsmith.compiler.parse.cpp import Code, Function, plain_type
from warpsmith.compiler.parse.extension import CPP, Extension, is_cuda
from warpsmith.compiler.toolchain.log_parser import Fault, symbol_name

_MISSING = [
    (False, re.compile(r'identifier "(\w+)" is undefined$')),
    (False, re.compile(r"'(\w+)' (?:was not declared|has not been declared|does not name a type)")),
    (False, re.compile(r"(?:use of undeclared identifier|unknown type name) '(\w+)'")),
    (True, re.compile(r'.*has no member (?:named )?["\'](\w+)["\']')),
    (True, re.compile(r"'(\w+)' (?:is not a member of|in namespace '.*' does not name)")),
]


@dataclass(frozen=True)
class Header:
    """The header that declares some names, and a pattern of the includes that may bring them."""

    names: str
    header: str
    brought_by: str
    in_cuda_by_torch: bool = False
    """Under nvcc, any of PyTorch's headers brings it."""


_BEYOND_BASICS = r"(?!torch/(extension|types|torch|all)\.h|ATen/ATen\.h)(ATen|c10|torch|THC)/"
_LIBRARIES = r"cub/|thrust/|cuda/|cut(e|lass)/|cublas|cudnn|cusparse|curand|mma\.h|cooperative_"
_STREAM = r"(ATen|c10|torch/csrc)/(cuda|cudnn|native)/|THC/"
HEADERS = [
    Header(
        r"CUDART_(INF|NAN|PI|MAX_NORMAL|MIN_DENORM|L2E|LN2|SQRT_TWO|SQRT_HALF)(_F)?",
        "math_constants.h",
        r"math_constants\.h|curand|cut(e|lass)/",
    ),
    Header(
        r"(FLT|DBL)_(MAX|MIN|EPSILON)",
        "cfloat",
        rf"cfloat|float\.h|{_LIBRARIES}|{_BEYOND_BASICS}",
        in_cuda_by_torch=True,
    ),
    Header(
        r"__half2?|half2?|__(float2half\w*|half2float|floats2half2_rn|half22float2)",
        "cuda_fp16.h",
        rf"cuda_(fp|bf)\d|{_LIBRARIES}|{_STREAM}",
        in_cuda_by_torch=True,
    ),
    Header(
        r"(__)?nv_bfloat162?|__(float2bfloat16\w*|bfloat162float)",
        "cuda_bf16.h",
        rf"cuda_(fp|bf)\d|{_LIBRARIES}|{_STREAM}",
        in_cuda_by_torch=True,
    ),
    Header("PYBIND11_MODULE", "torch/extension.h", r"torch/(?!(types|all)\.h)|pybind11/"),
    Header(r"get(Current|Default)CUDAStream", "c10/cuda/CUDAStream.h", _STREAM),
    Header(r"C10_CUDA_(CHECK|KERNEL_LAUNCH_CHECK)", "c10/cuda/CUDAException.h", _STREAM),
    Header(r"AT_CUDA_CHECK|getCurrentDeviceProperties", "ATen/cuda/CUDAContext.h", _STREAM),
    Header(
        r"(Optional)?CUDAGuard",
        "c10/cuda/CUDAGuard.h",
        rf"(?!ATen/cuda/CUDAContext\.h|c10/cuda/CUDA(Stream|Exception)\.h)({_STREAM})",
    ),
]

_HINTS = {
    r'from "(const )?at::Tensor" to ".*\*"': "Pass the tensor's pointer: x.data_ptr<float>().",
    r"DeprecatedTypeProperties.* to .*ScalarType": "Dispatch on x.scalar_type(), not x.type().",
    r"calling a __host__ function.*at::Tensor": "Pass pointers and sizes, and not the tensor.",
    r"calling a __host__ function": "Mark it __device__, or use CUDA's own maths function.",
    r"too much shared data": "Over 48 KB, use extern __shared__ and cudaFuncSetAttribute.",
    r"no (operator|suitable).*__(half|nv_bfloat16)": (
        "PyTorch turns off the operators and conversions of half types: "
        "use __half2float, __float2half and __hadd."
    ),
    r"Unsupported gpu architecture": "Take the -arch or -gencode flag out of extra_cuda_cflags.",
    r"requires \.target|not supported on \.target": "That instruction needs another --arch.",
    r"'(__global__|__device__|__shared__|threadIdx|blockIdx)'|before '<' token": (
        "This is plain C++: kernels and their launches belong in cuda_sources, or in a .cu file."
    ),
    r"unresolved overloaded function": "A name in functions must be one plain function.",
}


@dataclass(frozen=True)
class Finding:
    """A fault with its hint, at a line of a unit, else at an argument of the call."""

    message: str
    hint: str | None = None
    file: str | None = None
    line: int = 0
    argument: str | None = None
    item: str | None = None


def missing_name(message: str) -> tuple[str, bool] | None:
    """The name that a compiler could not find, and whether it was qualified."""
    for qualified, pattern in _MISSING:
        if match := pattern.match(message):
            return match[1], qualified
    return None


def header_for(name: str, extension: Extension, file: str) -> str | None:
    """The header that declares `name`, if nothing that the unit includes can have brought it."""
    codes = [extension.code(file), *extension.headers.values()]
    includes = [include for code in codes for include in code.includes]
    has_torch = any(re.match(r"(torch|ATen|c10)/", include) for include in includes)
    for entry in HEADERS:
        if re.fullmatch(entry.names, name):
            brought = any(re.match(entry.brought_by, include) for include in includes)
            brought |= entry.in_cuda_by_torch and is_cuda(file) and has_torch
            return None if brought else entry.header
    return None


def add_header(header: str, extension: Extension, file: str) -> str:
    return f"Add #include <{header}> to {extension.label(file)}."


def without_header(name: str, header: str, extension: Extension, file: str, line: int) -> Finding:
    hint = add_header(header, extension, file)
    return Finding(f"{name} is used without its header", hint, file, line)


def module_lacks_header(extension: Extension, file: str, line: int) -> bool:
    """Whether the line opens a PYBIND11_MODULE that no include defines, as in cuda_sources."""
    name = "PYBIND11_MODULE"
    opens = file in extension.units and name in extension.units[file].line(line)
    return opens and bool(header_for(name, extension, file))


def export_faults(extension: Extension) -> Iterator[Finding]:
    """What is wrong with the names in `functions`, as far as can be told without a compiler."""
    if not extension.exports or extension.headers or "##" in (cpp := extension.units[CPP]).bare:
        return
    for name in extension.exports:
        if not name.isidentifier():
            continue
        if name in cpp.words:
            yield from _mismatch(extension, name)
        elif _definitions(extension, name) or not re.search(r"\bnamespace\b", cpp.bare):
            yield undeclared(extension, name)


def undeclared(extension: Extension, name: str) -> Finding:
    found = _definitions(extension, name)
    if not found:
        hosts = [f.name for f in extension.everything.functions if f.body and not f.on_device]
        hint = f"The sources define: {', '.join(hosts[:6])}." if hosts else "Define it."
    elif found[0].on_device:
        hint = "Python can't call a kernel: list a host function that launches it."
    else:
        hint = f"Add to cpp_sources: {found[0].head};"
    message = f"'{name}' is listed in functions, but cpp_sources does not declare it"
    return Finding(message, hint, argument="functions", item=name)


def result_mismatches(extension: Extension) -> Iterator[Finding]:
    """Declarations that link and then misbehave, since a symbol does not hold its result type."""
    units = extension.units.items()
    for file, declared in ((f, d) for f, code in units if not is_cuda(f) for d in code.functions):
        found = _definitions(extension, declared.name)
        if not declared.body and len(found) == 1 and found[0].signature == declared.signature:
            results = {plain_type(declared.result), plain_type(found[0].result)}
            if len(results) == 2 and None not in results:
                message = f"'{declared.name}' is defined with another result type"
                yield Finding(message, f"Declare it as: {found[0].head};", file, declared.line)


def overridden_arch(extension: Extension, arch: str | None) -> Iterator[Finding]:
    if arch and (flag := extension.arch_flag):
        message = f"The solution's own flags choose the architecture, and override {arch}"
        yield Finding(message, f"Take out {flag}.", argument="extra_cuda_cflags", item=flag)


def module_faults(extension: Extension) -> Iterator[Finding]:
    """A module that is defined twice, or not at all."""
    if not extension.is_python_module:
        return
    names = ("TORCH_EXTENSION_NAME", extension.name)
    written = [
        (file, code.line_at(match.start()), match[1])
        for file, code in extension.units.items()
        for match in re.finditer(r"\bPYBIND11_MODULE\s*\(\s*(\w+)", code.bare)
    ]
    for file, line, name in written:
        if extension.functions is not None and name in names:
            message = "PYBIND11_MODULE is given beside functions, which defines the module too"
            yield Finding(message, "Remove this block, or the functions argument.", file, line)
        elif extension.functions is None and not any(name in names for *_, name in written):
            if name in extension.everything.macros:
                continue
            message = f"The module is named '{name}' here, and '{extension.name}' in the call"
            yield Finding(message, "Write PYBIND11_MODULE(TORCH_EXTENSION_NAME, m).", file, line)
    defines = re.search(r"PYBIND11_|PyInit_|PyMODINIT", extension.everything.bare)
    if extension.functions is None and not defines:
        hint = "Pass functions=[...], or write a PYBIND11_MODULE."
        yield Finding("Nothing is exported to Python", hint, argument="functions")


def explain(fault: Fault, extension: Extension) -> Finding:
    """A compiler's error in the solution's terms, with a hint if the mistake is a known one."""
    message = fault.message
    if re.search(
        r"(redefinition|multiple definition|required symbol).*(Init|init|fill|exec)_", message
    ):
        fallback = Finding("The Python module is not defined exactly once", argument="functions")
        return next(module_faults(extension), fallback)
    if symbol := re.match(r"undefined reference to '(.*)'", message):
        return _unlinked(symbol[1], extension)
    if fault.file and module_lacks_header(extension, fault.file, fault.line):
        fallback = without_header(
            "PYBIND11_MODULE", "torch/extension.h", extension, fault.file, fault.line
        )
        return next(module_faults(extension), fallback)
    export = extension.export_at(fault.file, fault.line)
    hint = next((h for p, h in _HINTS.items() if re.search(p, f"{message} {fault.notes}")), None)
    if (missing := missing_name(message)) and fault.file:
        if missing[0] == export:
            return undeclared(extension, missing[0])
        headers = (entry.header for entry in HEADERS if re.fullmatch(entry.names, missing[0]))
        if header := next(headers, None):
            hint = add_header(header, extension, fault.file)
    if types := re.search(r"(?:argument|operand) types are: .*", fault.notes):
        message += f"; {types[0]}"
    if export:
        return Finding(f"'{export}' can't be bound: {message}", hint, None, 0, "functions", export)
    if fault.file and (line := _lacks_semicolon(fault, extension.code(fault.file))):
        return Finding(message, "End this statement with a semicolon.", fault.file, line)
    if fault.file:
        return Finding(message, hint, fault.file, fault.line)
    return _unplaced(message, hint, extension)


def _lacks_semicolon(fault: Fault, code: Code) -> int | None:
    """nvcc notices a missing semicolon only on the next line of code."""
    before = "\n".join(code.bare.split("\n")[: fault.line - 1]).rstrip()
    last = before.rpartition("\n")[2].strip()
    unended = re.fullmatch(r"(?!#|(}\s*)?(if|else|for|while)\b).*[\w)\]]", last)
    return code.line_at(len(before)) if unended and fault.message == 'expected a ";"' else None


def _unplaced(message: str, hint: str | None, extension: Extension) -> Finding:
    """Puts an error that came with no line at the kernel or the flag that it names."""
    for file, code in extension.units.items():
        for function in code.functions:
            if function.body and f"{len(function.name)}{function.name}" in message:  # Mangled.
                plain = re.sub(r"\b_Z\w+", function.name, message)
                return Finding(plain, hint, file, function.line)
    for file, code in extension.units.items():
        if is_cuda(file) and (line := _in_assembly(message, code)):
            return Finding(message, hint, file, line)
    for argument in ("extra_cuda_cflags", "extra_cflags", "extra_ldflags"):
        for flag in getattr(extension, argument) or []:
            parts = re.findall(r"[\w-]{4,}", flag.replace("sm_", "compute_"))
            if any(part in message.replace("sm_", "compute_") for part in parts):
                return Finding(message, hint, argument=argument, item=flag)
    return Finding(message, hint)


def _in_assembly(message: str, code: Code) -> int | None:
    """The line of inline PTX that holds what ptxas quotes."""
    for statement in re.finditer(r"\b_*asm_*\b[^;]*", code.bare):
        for quoted in re.findall(r"'([\w.:]{2,})'", message):
            word = re.compile(rf"{re.escape(quoted)}\b")
            if found := word.search(code.text, *statement.span()):
                return code.line_at(found.start())
    return None


def _definitions(extension: Extension, name: str) -> list[Function]:
    units = reversed(extension.units.values())
    return [f for code in units for f in code.functions if f.name == name and f.body]


def _mismatch(extension: Extension, name: str) -> Iterator[Finding]:
    declared = [f for f in extension.units[CPP].functions if f.name == name]
    found = _definitions(extension, name)
    if len(declared) != 1 or declared[0].body or extension.ldflags:
        return
    mentions = extension.everything.words[name]
    if not found and mentions == 1 and "##" not in extension.everything.bare:
        yield _undefined(extension, declared[0])
    elif len(found) == 1 and "extern" not in found[0].head and "template" not in found[0].head:
        mine, theirs = declared[0].signature, found[0].signature
        differs = any(a and b and a != b for a, b in zip(mine, theirs, strict=False))
        in_other_unit = found[0] not in extension.units[CPP].functions
        hidden = in_other_unit and re.search(r"\bstatic\b", found[0].head)
        if differs or hidden or len(mine) != len(theirs):
            yield _undefined(extension, declared[0])


def _undefined(extension: Extension, declared: Function, file: str = CPP) -> Finding:
    name, found = declared.name, _definitions(extension, declared.name)
    if not found:
        message = f"'{name}' is declared but never defined"
        hint = "Define it in one of the files." if extension.paths else "Define it in cuda_sources."
    elif re.search(r"\b(static|inline|template|__device__)\b", found[0].head):
        message = f"'{name}' is defined, but can't be seen from {extension.label(file)}"
        hint = "Define it as a plain host function: not static, inline or a template."
    else:
        message = f"'{name}' is declared with another signature than its definition's"
        hint = f"Declare it as: {found[0].head};"
    return Finding(message, hint, file, declared.line)


def _unlinked(symbol: str, extension: Extension) -> Finding:
    if typed := re.search(r"::(?:dtype_of|\w*data_ptr|item)<([^,>]*)", symbol):
        dtypes = {"__half": "at::Half", "__nv_bfloat16": "at::BFloat16", "long long": "int64_t"}
        type_ = typed[1].strip()
        message = f"{type_} is not the C++ type of any dtype"
        hint = f"Write reinterpret_cast<{type_}*>(x.data_ptr<{dtypes.get(type_, 'float')}>())."
        for file, code in extension.units.items():
            if use := re.search(
                rf"(data_ptr|item)\s*<\s*_*{re.escape(type_.strip('_'))}", code.bare
            ):
                return Finding(message, hint, file, code.line_at(use.start()))
        return Finding(message, hint)
    for file, code in extension.units.items():
        for function in code.functions:
            if function.name == symbol_name(symbol) and not function.body:
                return _undefined(extension, function, file)
    return Finding(f"undefined reference to '{symbol}'", "Name its library in extra_ldflags.")
