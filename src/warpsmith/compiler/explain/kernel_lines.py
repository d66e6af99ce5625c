"""From the place that NVIDIA's tools give for an instruction to a line that the user wrote."""

import re
from pathlib import Path

from warpsmith.common.diagnostics import Diagnostic
from warpsmith.common.source import Source
from warpsmith.compiler.explain.source_map import SourceMap
from warpsmith.compiler.parse.load_inline_calls import find_calls


def locate_kernel_line(solution: Source, kernel: str, file: str, line: int) -> Diagnostic | None:
    """Where the kernel is written in Python or in an extension's source. It has no message."""
    name = Path(file).name
    if name == Path(solution.filename).name and not solution.is_cpp:
        return solution.at(line, "")
    for call in find_calls(solution):
        unit = call.extension.units.get(name) if call.extension else None
        if call.extension and unit and base_name(kernel) in unit.text:
            return SourceMap(solution, call.extension, call.line).locate(name, line)
    return None


def base_name(signature: str) -> str:
    """The function's name without its namespace, which is part of the mangled name too."""
    head = re.split(r"[<(]", re.sub(r"\(anonymous namespace\)|<unnamed>", "", signature))[0]
    return "".join(re.findall(r"\w+", head)[-1:])
