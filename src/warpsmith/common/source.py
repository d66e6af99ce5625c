"""Source files as people and models save them, with their own line numbers kept."""

import ast
import codecs
import io
import re
import symtable
import tokenize
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from warpsmith.common.diagnostics import CompileError, Diagnostic, shorten

MAX_BYTES = 2_000_000
CPP_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx")

_FENCE = re.compile(r"(?P<indent>[ \t]*)(?P<mark>`{3,}|~{3,})[ \t]*(?P<language>[\w+#-]*)[^`]*")
_FENCE_AFTER_PROSE = re.compile(r"(?P<indent>)[^`]+(?P<mark>```)(?P<language>python3?|py)[ \t]*")
_PYTHON = ("", "python", "python3", "py")
_NOTEBOOK = re.compile(r'\s*\{\s*"(cells|metadata|nbformat\w*)"\s*:')
_MAGIC = re.compile(r"\s*(?:\w+\s*=\s*)?((?:%%?|!)\s?[A-Za-z{./][^\s(]*)")
_CODE = re.compile(r"^(class \w+.*:|def \w+\(|import \w|from [\w.]+ import )", re.MULTILINE)


@dataclass(frozen=True)
class Source:
    """Python code, or C++ if `path` has such a suffix.

    Line n of `text` is line n of the file; what is not code is left blank.
    """

    text: str
    path: Path | None = None

    @classmethod
    def from_text(cls, text: str, path: Path | None = None) -> "Source":
        """Takes a Python file's text, or a reply with the code in a Markdown fence."""
        _check_size(len(text.encode(errors="replace")))
        source = cls(_plain_lines(text), path)
        return source if source.is_cpp or _parse(source.text) else cls(_unfence(source.text), path)

    @property
    def is_cpp(self) -> bool:
        return self.path is not None and self.path.suffix in CPP_SUFFIXES

    @property
    def filename(self) -> str:
        """The name to give Python's `compile`, by which frames of this file are known."""
        return str(self.path or "<solution>")

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")  # Not splitlines: Python does not break at a form feed.

    def at(self, line: int | None, message: str, hint: str | None = None) -> Diagnostic:
        """A diagnostic that carries the text of its line."""
        if line is None or not 1 <= line <= len(self.lines):
            return Diagnostic(None, message, hint)
        text = shorten(self.lines[line - 1].strip(), 120) or None
        file = self.path.name if self.path and self.is_cpp else None
        return Diagnostic(line, message, hint, text, file)

    def parse(self) -> ast.Module:
        """A fresh syntax tree, empty for C++. Raises `CompileError` at a syntax error's line."""
        if _NOTEBOOK.match(self.text):
            hint = "Save its code as a .py file, as `jupyter nbconvert --to python` does."
            raise CompileError([Diagnostic(None, "This is a Jupyter notebook, not Python", hint)])
        first = self.text.count("\n", 0, len(self.text) - len(self.text.lstrip())) + 1
        if cell := self._magic_at(first):
            raise CompileError([cell])
        if self.is_cpp:
            return ast.Module([], [])
        try:
            with warnings.catch_warnings(action="ignore"):
                # Only the compiler refuses a stray `return` or a repeated parameter.
                compile(self.text, self.filename, "exec", dont_inherit=True)
                return ast.parse(self.text, self.filename)
        except SyntaxError as error:
            cut_off = "unterminated triple" in error.msg or "never closed" in error.msg
            hint = "Close it. If the file is a model's reply, it may have been cut off."
            fault = self.at(error.lineno, f"SyntaxError: {error.msg}", hint if cut_off else None)
            fault = self._magic_at(error.lineno or 1) or fault
        except (ValueError, RecursionError, MemoryError) as error:
            fault = Diagnostic(None, f"Python can't parse the file: {error}")
        raise CompileError([fault])

    def _magic_at(self, line: int) -> Diagnostic | None:
        if not (magic := _MAGIC.match("".join(self.lines[line - 1 : line]))):
            return None
        hint = "Take the line out. Keep only the code, and run shell commands beforehand."
        return self.at(line, f"{magic[1]} works only in a notebook's cell, under IPython", hint)


def read_source(path: str | Path, verbatim: bool = False) -> Source:
    """Raises `OSError` if the file can't be read, and `CompileError` if it is over 2 MB.

    If `verbatim`, no Python is looked for in the file, whatever its suffix.
    """
    path = Path(path).absolute()
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    _check_size(len(data))
    text = _decode(data)
    return Source(_plain_lines(text), path) if verbatim else Source.from_text(text, path)


def _plain_lines(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        hint = "Generate large tables in code, or load them from another file."
        raise CompileError([Diagnostic(None, "The source is over the limit of 2 MB.", hint)])


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As PowerShell's `>` writes.
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode(tokenize.detect_encoding(io.BytesIO(data).readline)[0])
    except (SyntaxError, UnicodeError, LookupError):
        return data.decode("cp1252", errors="replace")


def _parse(text: str) -> ast.Module | None:
    try:
        return Source(text).parse()
    except CompileError:
        return None


@dataclass(frozen=True)
class _Block:
    start: int
    lines: list[str]

    @property
    def text(self) -> str:
        return "\n".join(self.lines)

    @cached_property
    def _scope(self) -> symtable.SymbolTable:
        with warnings.catch_warnings(action="ignore"):
            return symtable.symtable(self.text if _parse(self.text) else "", "", "exec")

    @property
    def binds(self) -> set[str]:
        symbols = self._scope.get_symbols()
        return {s.get_name() for s in symbols if s.is_assigned() or s.is_imported()}

    @property
    def defines(self) -> set[str]:
        """Its functions and classes."""
        return self.binds & {child.get_name() for child in self._scope.get_children()}

    @property
    def needs(self) -> set[str]:
        """The global names that it uses without binding."""
        scopes = [self._scope]
        for scope in scopes:
            scopes += scope.get_children()
        symbols = (symbol for scope in scopes for symbol in scope.get_symbols())
        return {s.get_name() for s in symbols if s.is_global() and s.is_referenced()} - self.binds


def _blocks(lines: list[str]) -> Iterator[_Block]:
    """The fenced Python blocks. A fence that is never closed runs to the end."""
    rows = enumerate(lines)
    for index, line in rows:
        if fence := _FENCE.fullmatch(line) or _FENCE_AFTER_PROSE.fullmatch(line):
            body = []
            for _, row in rows:
                if row.strip().startswith(fence["mark"]) and not row.strip(" \t`~"):
                    break
                code, mark, rest = row.removeprefix(fence["indent"]).partition("```")
                # Models also close a fence at the end of the code's last line.
                if mark == fence["mark"] and not rest.strip() and "#" not in code:
                    body.append(code)
                    break
                body.append(code + mark + rest)
            if fence["language"].lower() in _PYTHON:
                yield _Block(index + 1, body)


def _unfence(text: str) -> str:
    """Keeps a reply's last model, and the other blocks whose names it needs."""
    lines = text.split("\n")
    blocks = list(_blocks(lines))
    for pattern in (r"^(class ModelNew\b|ModelNew\s*=)", r"^class Model\b"):
        if found := [b for b in blocks if re.search(pattern, b.text, re.MULTILINE)]:
            main = found[-1]
            break
    else:
        code = [block for block in blocks if _CODE.search(block.text)]
        # A broken Python file may have a fence in a docstring: its code then stands outside.
        if not code or len(_CODE.findall(text)) > sum(len(_CODE.findall(b.text)) for b in code):
            return text
        main = max(code, key=lambda block: len(block.text))

    kept, missing, place = [main], main.needs, blocks.index(main)
    earlier = blocks[:place]
    known = main.binds.union(*(block.binds for block in earlier))
    for block in blocks[place + 1 :]:  # A helper may follow, but so may an example of use.
        if (block.defines & missing) - known and not block.needs & main.defines:
            kept.append(block)
            missing, known = missing | block.needs, known | block.binds
    for block in reversed(earlier):
        if block.binds & missing:
            kept.append(block)
            missing = (missing - block.binds) | block.needs
    code_lines = [""] * len(lines)
    for block in kept:
        code_lines[block.start : block.start + len(block.lines)] = block.lines
    return "\n".join(code_lines)
