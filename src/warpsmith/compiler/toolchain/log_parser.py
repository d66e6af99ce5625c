"""Reads the errors, and the kernels' resources, out of the compilers' output."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from warpsmith.common.diagnostics import ToolchainError
from warpsmith.compiler.parse.cpp import closing
from warpsmith.compiler.parse.extension import CPP, CUDA, Extension
from warpsmith.compiler.toolchain.discovery import demangle

# The libraries that a toolkit may lack, by the start of their files' names.
CUDA_LIBRARIES = r"cublas|cudnn|cufft|curand|cusolver|cusparse|nccl"

_ERROR = re.compile(
    r"(?P<file>\S[^:(]*)(?::(?P<gnu>\d+)(?::\d+)?|\((?P<edg>\d+)\)): "
    r"(?:fatal |catastrophic )?error(?: #[\w-]+)?: (?P<message>.*)"
)
_UNPLACED = re.compile(
    r"(?:nvcc|ptxas|nvlink)\b.*?\b(?:fatal|error) *: (?P<message>.*)"
    r"|(?:\S*(?:\+\+|cc1plus|gcc|clang)\S*|<command-line>): (?:fatal )?error: (?P<driver>.*)"
    r"|.*?(?P<linker>(?:multiple definition of|required symbol|cannot find) [^;]*)"
)
_CONTEXT = re.compile(r"([^\s:]+):(\d+)|at line (\d+) of (.+)$")
_MACHINE = re.compile(
    r"No space left|Disk quota|Killed signal|[Cc]annot allocate|out of memory|memory exhausted"
    r"|File size limit|unsupported GNU version|died due to signal|cannot execute|Cannot fork"
)
_KERNEL = re.compile(
    r"Compiling entry function '(\S+)' for '(\w+)'.*?"
    r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads.*?"
    r"Used (\d+) registers([^\n]*)",
    re.DOTALL,
)

OwnFile = Callable[[str], str | None]
"""From a path as a compiler prints it to the solution's unit or header, if it is one."""


@dataclass(frozen=True)
class Fault:
    """An error as a compiler gave it, at a line of a unit or of the solution's own header."""

    message: str
    file: str | None = None
    line: int = 0
    notes: str = ""
    in_header: bool = False
    """The error is in somebody else's header, and `line` is what led there."""
    unit: str = ""
    """What was being compiled."""


@dataclass(frozen=True)
class KernelResources:
    """What one kernel takes of the GPU. Shared memory counts only what is declared statically."""

    name: str
    symbol: str
    arch: str
    registers: int
    shared_bytes: int
    stack_bytes: int
    spill_store_bytes: int
    spill_load_bytes: int

    def __str__(self) -> str:
        spills = f"{self.spill_store_bytes} B spilled" if self.spill_store_bytes else "no spills"
        stack = f", {self.stack_bytes} B stack" if self.stack_bytes else ""
        usage = f"{self.registers} registers, {self.shared_bytes} B shared{stack}, {spills}"
        return f"{self.name} [{self.arch}]: {usage}"


def kernels(log: str) -> list[KernelResources]:
    found = _KERNEL.findall(log)
    result = []
    for name, row in zip(demangle([row[0] for row in found]), found, strict=True):
        symbol, arch, stack, stores, loads, registers, rest = row
        shared = re.search(r"(\d+) bytes smem", rest)
        counts = map(int, (registers, shared[1] if shared else 0, stack, stores, loads))
        result.append(KernelResources(_without_parameters(name), symbol, arch, *counts))
    return sorted(result, key=lambda kernel: (kernel.name, kernel.arch))


def errors(log: str, own_file: OwnFile = {CPP: CPP, CUDA: CUDA}.get) -> list[Fault]:
    """The errors of a command that failed. Raises `ToolchainError` if the machine is at fault."""
    rows = log.splitlines()
    faults = []
    for index, row in enumerate(rows):
        if row.startswith(" "):  # A quotation of the solution, or a note.
            continue
        _raise_if_machine_fault(row)
        if match := _ERROR.match(row):
            faults.append(_placed(match, rows[:index], rows[index + 1 :], own_file))
        elif match := _UNPLACED.match(row):
            message = match["message"] or match["driver"] or match["linker"]
            if not re.search(r"ld returned|assembly aborted", message):
                faults.append(Fault(message))
        if len(faults) == 50:
            break
    if not faults:
        last = "".join(rows[-1:]).strip()[-200:] or "it printed nothing"
        raise ToolchainError(f"The compiler failed without naming an error: {last}")
    return list(dict.fromkeys(faults))


def unresolved(log: str, extension: Extension, fast: bool) -> list[Fault]:
    """The symbols of a linked module that nothing will provide when it is loaded."""
    declared = {function.name for function in extension.everything.functions}
    faults = []
    for symbol in dict.fromkeys(re.findall(r"undefined reference to [`'](.*)'", log)):
        name = symbol_name(symbol)
        own = name in declared and ("(" in symbol or name in extension.exports)
        library = re.search(r"\b(warpsmith|at|c10|torch)::\S*$", symbol.partition("(")[0])
        if (own and not library) or re.search(r"::(dtype_of|\w*data_ptr|item)<", symbol):
            faults.append(Fault(f"undefined reference to '{symbol}'"))
        elif fast and library and library[1] != "warpsmith":  # Declared by hand, and not linked.
            faults.append(Fault(f"undefined reference to '{symbol}'", in_header=True))
    return faults


def symbol_name(symbol: str) -> str:
    """The bare name in a demangled symbol."""
    return "".join(re.findall(r"\w+", re.split(r"[(<\[]", symbol)[0])[-1:])


def _placed(match: re.Match[str], before: list[str], after: list[str], own_file: OwnFile) -> Fault:
    notes = []
    for row in after[:40]:
        if not (row.startswith(" ") or ": note" in row):
            break
        notes.append(row.strip())
    carets = [i for i, note in enumerate(notes) if re.fullmatch(r"[|\s]*[~^]+", note)]
    notes = [note for i, note in enumerate(notes) if i not in carets and i + 1 not in carets]
    if file := own_file(match["file"]):
        line = int(match["gnu"] or match["edg"])
        return Fault(match["message"], file, line, "\n".join(notes))
    # nvcc says after the error what led to it, and g++ before.
    for row in notes if match["edg"] else reversed(before[-200:]):
        if (place := _CONTEXT.search(row)) and (file := own_file(place[1] or place[4])):
            line = int(place[2] or place[3])
            return Fault(match["message"], file, line, "\n".join(notes), in_header=True)
    where = f"{match['file'].rpartition('/')[2]}:{match['gnu'] or match['edg']}"
    return Fault(f"{where}: {match['message']}", notes="\n".join(notes), in_header=True)


def _raise_if_machine_fault(row: str) -> None:
    quotes_solution = re.search(r"#error|#warning|static.assert", row)
    if "unsupported GNU version" in row:  # NVIDIA's own #error.
        quotes_solution = None
    if not quotes_solution and (trouble := _MACHINE.search(row)):
        raise ToolchainError(f"The compiler could not run: {row[trouble.start() :][:200]}")
    if "Python.h: No such file" in row:
        raise ToolchainError("Python's headers are missing. Install them (python3-dev).")
    pattern = rf"(?:error: |cannot find -l)(({CUDA_LIBRARIES})[\w.]*): No such file"
    if missing := re.search(pattern, row):
        wheel = f"nvidia-{missing[2]}" + ("-cu13" if missing[2] in ("cudnn", "nccl") else "")
        raise ToolchainError(f"This CUDA toolkit has no {missing[1]}: pip install {wheel}")


def _without_parameters(name: str) -> str:
    name = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    for opening in re.finditer(r"\(", name):
        if closing(name, opening.start()) == len(name) - 1:
            return name[: opening.start()]
    return name
