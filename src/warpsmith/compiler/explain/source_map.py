"""Finds where a line of C++ was written: in a file of its own, or in a Python string.

It goes by text, not by tracing values, so it holds however the string was put together.
"""

import ast
import contextlib
import dataclasses
import difflib
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from warpsmith.common.diagnostics import CompileError, Diagnostic, shorten
from warpsmith.common.source import CPP_SUFFIXES, Source, read_source
from warpsmith.compiler.explain.hints import Finding, explain
from warpsmith.compiler.parse.extension import Extension
from warpsmith.compiler.toolchain.log_parser import Fault

_MOST_SHOWN = 5
_MOST_NEIGHBOURS = 200
_SUFFIXES = (*CPP_SUFFIXES, ".cuh", ".h", ".hpp", ".inl")


class SourceMap:
    """Places findings about the extension of the call that starts on `call_line`."""

    def __init__(self, source: Source, extension: Extension, call_line: int | None) -> None:
        self.source, self.extension, self.call_line = source, extension, call_line

    def error(self, faults: Iterable[Fault], log: str) -> CompileError:
        """The first errors: one for each line, and for each message."""
        shown: list[Diagnostic] = []
        for fault in faults:
            new = self.place(explain(fault, self.extension))
            follows = fault.file and not new.hint and any(new.place == old.place for old in shown)
            if not follows and all(new.message != old.message for old in shown):
                shown.append(new)
            if len(shown) == _MOST_SHOWN:
                break
        return CompileError(shown, log)

    def place(self, finding: Finding) -> Diagnostic:
        message = shorten(_tidy(finding.message), 300)
        hint = finding.hint and shorten(finding.hint, 500)
        if finding.file is None:
            return self.source.at(
                self._argument_line(finding.argument, finding.item), message, hint
            )
        if written := self.locate(finding.file, finding.line):
            return dataclasses.replace(written, message=message, hint=hint)
        if finding.file in self.extension.paths:  # In the bindings that we added.
            return self.source.at(self.call_line, message, hint)
        argument = self.extension.label(finding.file)
        placed = self.source.at(self._argument_line(argument), f"in {argument}: {message}", hint)
        text = self.extension.code(finding.file).line(finding.line).strip()
        return dataclasses.replace(placed, text=shorten(text, 120))

    def locate(self, file: str, line: int) -> Diagnostic | None:
        """The place and the text of a line of a unit or a header, with no message."""
        text = self.extension.code(file).text
        rows = text.rstrip().split("\n")
        index = max(min(line, len(rows)) - 1, 0)  # An unclosed brace shows past the end.
        if self.source.is_cpp and file in self.extension.units:
            return self._within(self.source, text, index)
        if path := self.extension.paths.get(file) or self.extension.header_paths.get(file):
            return self._within(Source(text, path), text, index)
        if whole := next(filter(None, (self._within(n, text, index) for n in self._read)), None):
            return whole
        rows = [_squeeze(row) for row in rows]
        # A file's text may have been formatted too, so the best match of all is taken.
        matches = [(*_best_line(rows, index, self._written), self.source)]
        for neighbour in self._read:
            written = dict(enumerate(map(_squeeze, neighbour.lines), 1))
            matches.append((*_best_line(rows, index, written), neighbour))
        _, best, source = max(matches, key=lambda match: match[0])
        return self._at(source, best) if best else None

    def _within(self, source: Source, text: str, index: int) -> Diagnostic | None:
        """The place of line `index` of `text`, if `text` holds the whole of `source` there."""
        start = text.find(source.text.rstrip())
        line = index + 1 - text.count("\n", 0, start)
        inside = start >= 0 and 0 < line <= source.text.rstrip().count("\n") + 1
        return self._at(source, line) if inside else None

    def _at(self, source: Source, line: int) -> Diagnostic:
        if source is self.source or source.path is None:
            return source.at(line, "")
        home = self.source.path.parent if self.source.path else Path.cwd()
        path = source.path.relative_to(home) if source.path.is_relative_to(home) else source.path
        return dataclasses.replace(source.at(line, ""), file=str(path))

    @cached_property
    def _read(self) -> list[Source]:
        """The C++ files that the solution may have read into its strings."""
        if not re.search(r"\b(open|read_text|read_bytes)\(", self.source.text):
            return []
        found = []
        for path in itertools.islice(self._neighbours(), _MOST_NEIGHBOURS):
            with contextlib.suppress(OSError, CompileError):
                found += [read_source(path, verbatim=True)] if path.is_file() else []
        named = [s for s in found if s.path and s.path.stem in self.source.text]
        return [source for source in named or found if source.text.strip()]

    def _neighbours(self) -> Iterator[Path]:
        """Those that a string names, and then those at most two folders below the solution's."""
        home = self.source.path.parent if self.source.path else Path.cwd()
        for name in re.findall(r"""["']([^"'\n\0]+)["']""", self.source.text):
            if name.endswith(_SUFFIXES):
                yield from (Path(os.path.normpath(home / n)) for n in (name, f"./{name}"))
        for pattern in ("*", "*/*", "*/*/*") if self.source.path else ():
            nearby = itertools.islice(home.glob(pattern), 25 * _MOST_NEIGHBOURS)
            yield from (path for path in nearby if path.suffix in _SUFFIXES)

    @cached_property
    def _tree(self) -> ast.AST:
        try:
            return self.source.parse()
        except CompileError:  # A notebook's cell, for one.
            return ast.Pass()

    @cached_property
    def _written(self) -> dict[int, str]:
        """The lines of the file that hold part of a string, without what stands before it."""
        rows: dict[int, str] = {}
        unused = {id(node.value) for node in ast.walk(self._tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(self._tree):
            textual = isinstance(node, ast.Constant) and isinstance(node.value, str)
            if (textual or isinstance(node, ast.JoinedStr)) and id(node) not in unused:
                assert isinstance(node, ast.expr)
                for line in range(node.lineno, (node.end_lineno or node.lineno) + 1):
                    rows[line] = _squeeze(self.source.lines[line - 1])
        return rows

    def _argument_line(self, argument: str | None, item: str | None = None) -> int | None:
        for call in ast.walk(self._tree):
            if isinstance(call, ast.Call) and call.lineno == self.call_line:
                for keyword in call.keywords:
                    if argument and keyword.arg == argument:
                        items = (n for n in ast.walk(keyword.value) if isinstance(n, ast.Constant))
                        return next((n.lineno for n in items if n.value == item), keyword.lineno)
        return self.call_line


def _best_line(rows: list[str], index: int, written: dict[int, str]) -> tuple[float, int]:
    """The score and the number of the written line that best matches a row, or zeros."""
    target = rows[index]
    candidates = [line for line, row in written.items() if _likeness(target, row)]
    if not any(written[line] == target for line in candidates):  # It may have been formatted.
        near = difflib.get_close_matches(target[:300], set(written.values()), n=5, cutoff=0.6)
        candidates += [line for line, row in written.items() if row in near]

    def score(line: int) -> float:
        """Twin lines are told apart by how far their neighbours match too."""
        total = 1 + 3 * _likeness(target, written[line])
        for step in (-1, 1):
            misses, distance = 0, step
            while misses < 3 and 0 <= index + distance < len(rows) and line + distance in written:
                like = _likeness(rows[index + distance], written[line + distance])
                total, misses, distance = total + like, misses + (not like), distance + step
        return total

    scored = ((score(line), line) for line in sorted(candidates)[:500])
    return max(scored, key=lambda pair: pair[0], default=(0, 0))


def _squeeze(row: str) -> str:
    """Drops what differs between a literal and its value: spaces, escapes, doubled braces."""
    return re.sub(r"([{}%])\1+", r"\1", re.sub(r"\\[nt]|[\s\\\"']", "", row))


def _likeness(value: str, written: str) -> float:
    if value == written:
        return 1.0
    # A literal may hold several lines on one, or join several into one with backslashes.
    joined = len(written) > 8 and value.startswith(written)
    return 0.8 if joined or (len(value) > 2 and value in written) else 0.0


def _tidy(message: str) -> str:
    message = re.sub(r"; did you mean .*| ?\(declared at line .*?\)| \{aka [^}]*\}", "", message)
    return re.sub(r"(?<![\w.])/(?:[^\s/:'\"]+/)+", "", message).strip()
