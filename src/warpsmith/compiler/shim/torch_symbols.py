"""The names that PyTorch's real headers declare.

A name that the shim headers lack may be one of these, or a typing error. Preprocessing the real
headers tells which in a few seconds, once, where compiling them would take a minute each time.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from warpsmith.compiler.parse.extension import CPP, CUDA, Extension, is_cuda
from warpsmith.compiler.shim.headers import SHIMMED
from warpsmith.compiler.toolchain import cache
from warpsmith.compiler.toolchain.commands import Commands
from warpsmith.compiler.toolchain.process import run_all

# PyTorch's CUDA headers include these, and a toolkit may lack them.
_OPTIONAL = ("cublas_v2.h", "cublasLt.h", "cusolverDn.h", "cusolver_common.h", "cusparse.h")
_TOKEN = re.compile(
    r"""^\#(?:define\ (?P<macro>\w+))?.* | extern\s*"C\+*"\s*\{ | template\s*<[^<>]*>
    | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])' | \(\s*\*\s*(?P<pointer>\w+)\s*\)
    | (?P<enum>\benum\b[\w\s:]*\{) | (?P<mark>[{}()]) | ::\s*(?P<member>\w+)
    | \b(?P<word>[A-Za-z_]\w*)""",
    re.MULTILINE | re.VERBOSE,
)


@dataclass(frozen=True)
class Symbols:
    anywhere: frozenset[str]
    unqualified: frozenset[str]
    """Macros, and names at global scope. It errs towards too many."""


def declared_symbols(
    extension: Extension, file: str, commands: Commands, deadline: float | None
) -> Symbols | None:
    """The names that a unit's includes of PyTorch would bring, or None if we can't tell."""
    codes = [extension.units[file], *extension.headers.values()]
    includes = {name for code in codes for name in code.includes if name in SHIMMED}
    text = "".join(f"#include <{name}>\n" for name in sorted(includes))
    plain, file = Extension("names", ""), CUDA if is_cuda(file) else CPP
    host_flags = ["-dD", "-P", "-idirafter", "."]
    flags = [f"-Xcompiler={','.join(host_flags)}"] if file == CUDA else host_flags

    def fill(entry: Path) -> None:
        with cache.scratch() as folder:
            for name in _OPTIONAL:
                (folder / name).touch()
            (folder / file).write_text(text)
            command = [*commands.compiler(plain, file, fast=False), *flags, "-E", file, "-o", "out"]
            [(status, _)] = run_all([command], folder, deadline)
            if status:
                raise LookupError
            names = _scan((folder / "out").read_text(errors="replace"))
        (entry / "names.json").write_text(json.dumps(names))

    key = cache.key_of("names", commands.identity, file, text, cache.digest(Path(__file__)))
    try:
        entry = cache.make(key, fill, deadline)
    except LookupError:
        return None
    return Symbols(*map(frozenset, json.loads((entry / "names.json").read_text())))


def _scan(text: str) -> tuple[list[str], list[str]]:
    anywhere, unqualified = set(), set()
    hides: list[bool] = []  # For each open bracket, whether it hides the names within.
    depth = 0
    for token in _TOKEN.finditer(text):
        kind = token.lastgroup
        if kind in ("word", "member", "pointer", "macro"):
            anywhere.add(token[kind])
            if kind == "macro" or (depth == 0 and kind != "member"):
                unqualified.add(token[kind])
        elif kind == "mark" and token[0] in "})":
            depth -= hides.pop() if hides else 0
        elif token[0].endswith(("{", "(")) and token[0][0] != "#":
            hides.append(kind == "mark")
            depth += hides[-1]
            if kind == "enum":
                (anywhere if depth else unqualified).update(re.findall(r"\w+", token[0]))
    return sorted(anywhere | unqualified), sorted(unqualified)
