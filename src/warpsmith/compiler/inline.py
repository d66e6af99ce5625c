"""`load_inline` and `load`, as PyTorch has them, on top of our builds."""

import contextlib
import ctypes
import importlib.util
import inspect
import linecache
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from warpsmith.common.diagnostics import ToolchainError
from warpsmith.common.source import Source
from warpsmith.compiler.build import Build, BuildFailure, build
from warpsmith.compiler.explain.source_map import SourceMap
from warpsmith.compiler.parse import files
from warpsmith.compiler.parse.extension import Extension, Sources
from warpsmith.compiler.shim import support
from warpsmith.compiler.toolchain.commands import entry_point
from warpsmith.compiler.toolchain.discovery import demangle
from warpsmith.compiler.toolchain.log_parser import Fault
from warpsmith.compiler.toolchain.options import BuildOptions


@dataclass
class _Interception:
    source: Source
    options: BuildOptions
    originals: dict[str, Callable[..., Any]]
    builds: list[Build] = field(default_factory=list)


_interception: _Interception | None = None


def intercept(
    source: Source,
    stock: bool = False,
    arch: str | None = None,
    while_building: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> list[Build]:
    """Routes PyTorch's `load_inline` and `load` through ours, for the rest of this process.

    Errors are placed in `source`. The list that is returned grows by a `Build` for each call.
    """
    from torch.utils import cpp_extension

    global _interception
    options = BuildOptions(stock, arch, while_building=while_building)
    originals = {name: _original(name) for name in ("load_inline", "load")}
    _interception = _Interception(source, options, originals)
    cpp_extension.load_inline, cpp_extension.load = load_inline, load
    return _interception.builds


def load_inline(
    name: str, cpp_sources: Sources, *args: Any, stock_build: bool = False, **kwargs: Any
) -> Any:
    """Takes the arguments of `torch.utils.cpp_extension.load_inline`, and builds in seconds.

    The module's `__warpsmith_build__` says which route it took, and `stock_build` forces the stock
    one. A failed build raises `CompileError`, which like PyTorch's is a `RuntimeError`.
    """
    import torch

    extension = Extension(name, cpp_sources, *args, **kwargs)
    if extension.sycl_sources or extension.with_sycl or torch.version.hip:
        return _original("load_inline")(name, cpp_sources, *args, **kwargs)
    return _module(extension, stock_build, *_caller())


def load(*args: Any, stock_build: bool = False, **kwargs: Any) -> Any:
    """Takes the arguments of `torch.utils.cpp_extension.load`, and builds as `load_inline` does."""
    import torch

    source, line = _caller()
    extension = files.from_load(source.path, *args, **kwargs)
    if extension is None or torch.version.hip:
        return _original("load")(*args, **kwargs)
    return _module(extension, stock_build, source, line)


def load_solution(source: Source) -> tuple[Any, int | None]:
    """The module of a solution that is a C++ file, and the line of its `forward`."""
    extension, line = files.from_solution(source)
    return _module(extension, False, source, line), line


def _module(extension: Extension, stock: bool, source: Source, line: int | None) -> Any:
    options = _interception.options if _interception else BuildOptions()
    if stock:
        options = BuildOptions(True, options.arch, while_building=options.while_building)
    try:
        result, module = _build_and_load(extension, options)
    except BuildFailure as failure:
        raise SourceMap(source, extension, line).error(failure.faults, failure.log) from None
    if _interception:
        _interception.builds.append(result)
    elif extension.verbose:
        print(f"{result.name}: {result.route} build in {result.seconds:.2f} s", file=sys.stderr)
    return module


def _original(name: str) -> Callable[..., Any]:
    from torch.utils import cpp_extension

    return _interception.originals[name] if _interception else getattr(cpp_extension, name)


def _build_and_load(extension: Extension, options: BuildOptions) -> tuple[Build, ModuleType | str]:
    import torch

    # With no CUDA in PyTorch the module can't run, but its errors are still worth hearing first.
    runs = bool(torch.version.cuda) or not extension.has_cuda_unit
    while True:
        result = build(extension, options, to_load=runs)
        if not runs:
            raise ToolchainError(
                "The solution builds, but this PyTorch has no CUDA to run it with."
            )
        try:
            return result, _load(extension, result, options)
        except (ImportError, OSError) as error:
            if symbol := re.search(r"undefined symbol: (\w+)", f"{error} {error.__cause__}"):
                name = demangle([symbol[1]])[0]
                if name.startswith("warpsmith::"):
                    raise ToolchainError("This PyTorch has no CUDA streams to give.") from None
                raise BuildFailure(
                    [Fault(f"undefined reference to '{name}'")], str(error)
                ) from None
            if result.library.exists():  # Else another process has just evicted it.
                raise


def _load(extension: Extension, result: Build, options: BuildOptions) -> ModuleType | str:
    import torch

    path = str(result.library)
    if not extension.is_python_module:
        torch.ops.load_library(path)
        return path
    if result.route == "fast":
        bind = support.load(options).warpsmith_bind
        bind.restype = None
        module = ModuleType(extension.name)
        bind(ctypes.PyDLL(path)[entry_point(extension, fast=True)], ctypes.py_object(module))
        module.__file__ = path
    else:
        module = _import(extension.name, path)
    vars(module)["__warpsmith_build__"] = result
    return module


def _import(name: str, path: str) -> ModuleType:
    # pybind11 keeps modules by their full name, so the folder's key goes into that.
    spec = importlib.util.spec_from_file_location(f"_{Path(path).parent.name}.{name}", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.__name__ = name
    return module


def _caller() -> tuple[Source, int | None]:
    """The file that called us, and the line."""
    stack = traceback.walk_stack(inspect.currentframe())
    frames = [(f.f_code.co_filename, n) for f, n in stack if f.f_code.co_filename != __file__]
    if _interception:
        source = _interception.source
        return source, next((line for file, line in frames if file == source.filename), None)
    file, line = frames[0]
    path = Path(file).absolute() if Path(file).is_file() else None
    return Source("".join(linecache.getlines(file)), path), line
