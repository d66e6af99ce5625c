"""Generates the shim's wrappers for the ATen operators that a solution names.

The signatures come from the installed PyTorch's headers, where each follows a comment with its
schema. The bodies call the dispatcher by name, so the support library need not know them.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from warpsmith.compiler.parse.cpp import Code, split

METHODS, OPERATORS = "warpsmith_methods.inc", "warpsmith_operators.inc"

# tensor.h has these already.
_HANDWRITTEN = {"item", "size", "stride", "contiguous", "data"}
_TYPE_WORDS = {
    *("const", "void", "bool", "int64_t", "double", "at", "c10", "std", "optional", "vector"),
    *("tuple", "Tensor", "TensorList", "ITensorListRef", "TensorOptions", "Scalar", "ScalarType"),
    *("Device", "Layout", "MemoryFormat", "ArrayRef", "IntArrayRef", "OptionalIntArrayRef"),
    "string_view",
}
_SPELLING = {"c10::string_view": "warpsmith::shim::Chars", "ITensorListRef": "TensorList"}
_DEFINITION = re.compile(
    r"^// (?P<schema>aten::.*)\ninline (?P<result>.*?) ?(?:Tensor::)?(?P<name>\w+)"
    r"\((?P<parameters>.*)\)(?: const)? \{$",
    re.MULTILINE,
)


def names_called(code: Code) -> tuple[set[str], set[str]]:
    """What the code may be calling as a method of a tensor, and as a free operator."""
    methods: set[str] = set()
    functions: set[str] = set()
    for member, name in re.findall(r"(?:(\.|->)\s*)?\b([a-z_]\w*)\s*\(", code.bare):
        (methods if member else functions).add(name)
    return methods - _HANDWRITTEN, functions


def write(include: Path, methods: Iterable[str], functions: Iterable[str]) -> dict[str, str]:
    """The text of the two files that tensor.h includes. Names of no operator are passed over."""
    declarations, definitions = [], []
    for name in sorted(methods):
        for declaration, match in _methods(include).get(name, []):
            if body := _body(match, is_method=True):
                declarations.append(f"{declaration};")
                head = f"{match['result']} Tensor::{name}({match['parameters']}) const"
                definitions.append(f"inline {head} {{ {body} }}")
    for name in sorted(functions):
        for match in _functions(include, name):
            if body := _body(match, is_method=False):
                head = f"{match['result']} {name}({match['parameters']})"
                definitions.append(f"inline {head} {{ {body} }}")
    texts = {METHODS: declarations, OPERATORS: ["namespace at {", *definitions, "}"]}
    spelling = re.compile("|".join(_SPELLING))
    return {
        file: spelling.sub(lambda word: _SPELLING[word[0]], "\n".join([*rows, ""]))
        for file, rows in texts.items()
    }


@cache
def _methods(include: Path) -> dict[str, list[tuple[str, re.Match[str]]]]:
    """Each overload's declaration, which has the defaults, and its definition."""
    text = (include / "ATen/core/TensorBody.h").read_text(encoding="utf-8")
    declared = {
        (name, tuple(part.partition("=")[0] for part in split(parameters))): declaration
        for declaration, name, parameters in re.findall(
            r"^  (\S.*? (\w+)\((.*)\) const);$", text, re.M
        )
    }
    found: dict[str, list[tuple[str, re.Match[str]]]] = {}
    for match in _DEFINITION.finditer(text):
        if declaration := declared.get((match["name"], tuple(split(match["parameters"])))):
            found.setdefault(match["name"], []).append((declaration, match))
    return found


def _functions(include: Path, name: str) -> Iterator[re.Match[str]]:
    header = include / "ATen/ops" / f"{re.sub(r'(_outf?|_)$', '', name)[:200]}.h"
    if header.exists():
        matches = _DEFINITION.finditer(header.read_text(encoding="utf-8"))
        yield from (match for match in matches if match["name"] == name)


def _body(match: re.Match[str], is_method: bool) -> str | None:
    """The call of the dispatcher, or None if the overload has a type that we lack."""
    result = match["result"]
    typed = [part.partition("=")[0].rsplit(" ", 1) for part in split(match["parameters"])]
    types = " ".join([result, *(type_ for type_, _ in typed)])
    if not set(re.findall(r"\w+", types)) <= _TYPE_WORDS or re.search(r"&[,>]|Layout$", result):
        return None
    schema = re.fullmatch(r"([\w:]+)\.?(\w*)\((.*)\) -> (?!\*).*", match["schema"])
    if not schema:
        return None
    given = {name: name for _, name in typed} | ({"self": "*this"} if is_method else {})
    if {"options", "memory_format"} <= given.keys():
        given["memory_format"] = "options.format_or_(memory_format)"
    arguments, written = [], []
    for argument in split(schema[3], "()[]"):
        if argument != "*":
            name = argument.partition("=")[0].split()[-1]
            if name not in given and "options" not in given:
                return None
            arguments.append(given.get(name, f"options.{name}_"))
            written += [arguments[-1]] if "!" in argument else []
    call = ", ".join([f'"{schema[1]}"', f'"{schema[2]}"', *arguments])
    if not result.endswith("&"):
        return f"using Result = {result}; WARPSMITH_CALL(Result, {call});"
    if len(written) != 1:
        return None
    return f"[&] {{ WARPSMITH_CALL(void, {call}); }}(); return const_cast<Tensor&>({written[0]});"
