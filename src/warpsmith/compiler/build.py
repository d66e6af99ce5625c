"""Builds one extension: by the fast route if that serves, else by the stock one."""

import contextlib
import dataclasses
import inspect
import json
import os
import time
from dataclasses import dataclass
from functools import cache as memoize
from pathlib import Path
from typing import Any, Literal

from warpsmith.common.diagnostics import shorten
from warpsmith.compiler.explain import hints
from warpsmith.compiler.parse.extension import Extension, is_cuda
from warpsmith.compiler.shim import aten_codegen, fallback, headers, support
from warpsmith.compiler.shim.torch_symbols import declared_symbols
from warpsmith.compiler.toolchain import cache, log_parser
from warpsmith.compiler.toolchain.commands import BESIDE, HEADERS, LIBRARY, Commands, entry_point
from warpsmith.compiler.toolchain.log_parser import Fault, KernelResources
from warpsmith.compiler.toolchain.options import BuildOptions
from warpsmith.compiler.toolchain.process import run_all

_RESULT = "result.json"


@dataclass(frozen=True)
class Build:
    name: str
    route: Literal["fast", "stock"]
    reason: str | None
    """Why the route is the stock one."""
    cached: bool
    seconds: float
    kernels: tuple[KernelResources, ...]
    key: str
    """Its entry in the cache."""

    @property
    def library(self) -> Path:
        return cache.root() / self.key / LIBRARY

    @property
    def log(self) -> str:
        """The compilers' output, for as long as the cache holds it."""
        entry = cache.find(self.key)
        return str(json.loads((entry / _RESULT).read_text())["log"]) if entry else ""


class BuildFailure(Exception):
    """The compilers' errors, not yet placed in the solution's file."""

    def __init__(self, faults: list[Fault], log: str) -> None:
        super().__init__(faults, log)
        self.faults, self.log = faults, log


def build(extension: Extension, options: BuildOptions, to_load: bool = False) -> Build:
    """Raises `BuildFailure`, `ToolchainError` or `TimeoutError`.

    With `to_load`, a fast build also makes sure of the support library.
    """
    start = time.perf_counter()
    commands = Commands.find(extension, options.arch)
    result = _build(extension, commands, options, "it was asked for" if options.stock else None)
    if to_load and result.route == "fast" and not support.library(options):
        reason = "the support library does not build with this PyTorch"
        result = _build(extension, commands, options, reason)
    return dataclasses.replace(result, seconds=time.perf_counter() - start)


def _build(
    extension: Extension, commands: Commands, options: BuildOptions, reason: str | None
) -> Build:
    def fill(entry: Path) -> None:
        result = _choose_route(extension, commands, entry, reason, options.deadline)
        errors = [Fault(**fault) for fault in result["faults"]]
        if any("No such file" in fault.message for fault in errors):  # It may be there next time.
            raise BuildFailure(errors, result["log"])
        (entry / _RESULT).write_text(json.dumps(result))

    key = cache.key_of("module", _own_version(), commands.identity, extension.content(), reason)
    result, cached = None, True
    while result is None:
        if not (entry := cache.find(key)):
            with options.while_building():
                entry, cached = cache.make(key, fill, options.deadline), False
        with contextlib.suppress(FileNotFoundError):  # Another process may have just evicted it.
            result = json.loads((entry / _RESULT).read_text())
    if result["faults"]:
        raise BuildFailure([Fault(**fault) for fault in result["faults"]], result["log"])
    kernels = tuple(KernelResources(**kernel) for kernel in result["kernels"])
    reason = result["reason"]
    return Build(extension.name, "stock" if reason else "fast", reason, cached, 0.0, kernels, key)


def _choose_route(
    extension: Extension,
    commands: Commands,
    entry: Path,
    reason: str | None,
    deadline: float | None,
) -> dict[str, Any]:
    reason = reason or "; ".join(headers.obstacles(extension, commands.torch)) or None
    if reason is None:
        errors, log = _compile(extension, commands, entry, True, deadline)
        own = fallback.own_faults(
            errors, extension, lambda file: declared_symbols(extension, file, commands, deadline)
        )
        if errors and not own:
            reason = shorten(f"the shim headers do not cover it ({_causes(errors)})", 300)
        errors = own
    if reason is not None:
        errors, log = _compile(extension, commands, entry, False, deadline)
    return {
        "reason": reason,
        "faults": [dataclasses.asdict(fault) for fault in errors],
        "kernels": [dataclasses.asdict(kernel) for kernel in log_parser.kernels(log)],
        "log": log,
    }


def _causes(errors: list[Fault]) -> str:
    """The first error of each line, since the rest mostly follow from it."""
    firsts = {(fault.file, fault.line): fault.message for fault in reversed(errors)}
    return "; ".join(dict.fromkeys(firsts[fault.file, fault.line] for fault in errors))


def _compile(
    extension: Extension, commands: Commands, entry: Path, fast: bool, deadline: float | None
) -> tuple[list[Fault], str]:
    """Leaves the library in `entry` if there are no errors."""
    with cache.scratch() as folder:
        if fast:
            headers.write_headers(extension, commands.torch, folder / HEADERS)
            exports = f'{{ global: "{entry_point(extension, fast)}"; local: *; }};'
            (folder / "exports.map").write_text(exports)
        files = sorted(extension.units, key=is_cuda, reverse=True)  # Kernels' errors come first.
        for file, path in extension.paths.items():
            (folder / f"{file}{BESIDE}").symlink_to(path.parent)
        for file in files:
            (folder / file).write_text(extension.text(file) + "\n", "utf-8", errors="replace")
        steps = [[*commands.compiler(extension, f, fast), "-c", f, "-o", f"{f}.o"] for f in files]
        results = run_all(steps, folder, deadline)
        log = "".join(output for _, output in results)
        if not any(status for status, _ in results):
            [(status, output)] = results = run_all(
                [commands.linker(extension, fast)], folder, deadline
            )
            if status:
                log += output
            elif errors := log_parser.unresolved(output, extension, fast):
                return errors, log + "".join(f"{fault.message}\n" for fault in errors)
            else:
                (folder / LIBRARY).rename(entry / LIBRARY)
        own_headers = {path: key for key, path in extension.header_paths.items()}

        def own_file(name: str) -> str | None:
            return name if name in files else own_headers.get(Path(os.path.realpath(folder / name)))

        return [
            dataclasses.replace(fault, unit=unit)
            for unit, (status, output) in zip(files, results, strict=False)
            if status
            for fault in log_parser.errors(output, own_file)
        ], log


@memoize
def _own_version() -> str:
    """Changes with any code that decides what an entry holds."""
    parts = (aten_codegen, build, Commands, fallback, headers, hints, log_parser)
    files = [Path(inspect.getfile(part)) for part in parts]
    return cache.digest(*headers.INCLUDE.glob("*.h"), *files)
