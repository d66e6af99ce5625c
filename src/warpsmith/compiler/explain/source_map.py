"""Finds the line of the Python file on which a line of C++ was written.

It goes by text, not by tracing values, so it holds however the string was put together.
"""

import ast
import dataclasses
import difflib
import re
from collections.abc import Iterable
from functools import cached_property

from warpsmith.common.diagnostics import CompileError, Diagnostic, shorten
from warpsmith.common.source import Source
from warpsmith.compiler.explain.hints import Finding, explain
from warpsmith.compiler.parse.extension import ARGUMENT, Extension
from warpsmith.compiler.toolchain.log_parser import Fault

_MOST_SHOWN = 5


class SourceMap:
    """Places findings about the `load_inline` call that starts on `call_line`."""

    def __init__(self, source: Source, extension: Extension, call_line: int | None) -> None:
        self.source, self.extension, self.call_line = source, extension, call_line

    def error(self, faults: Iterable[Fault], log: str) -> CompileError:
        """The first errors: one for each line, and for each message."""
        shown: list[Diagnostic] = []
        for fault in faults:
            new = self.place(explain(fault, self.extension))
            follows = fault.file and not new.hint and any(new.line == old.line for old in shown)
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
        rows = self.extension.units[finding.file].text.rstrip().split("\n")
        index = min(finding.line, len(rows)) - 1  # An unclosed brace shows past the end.
        if line := self._line_of([_squeeze(row) for row in rows], index):
            return self.source.at(line, message, hint)
        argument = ARGUMENT[finding.file]
        placed = self.source.at(self._argument_line(argument), f"in {argument}: {message}", hint)
        return dataclasses.replace(placed, text=shorten(rows[index].strip(), 120))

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

    def _line_of(self, rows: list[str], index: int) -> int | None:
        target, written = rows[index], self._written
        candidates = [line for line, row in written.items() if _likeness(target, row)]
        if not any(written[line] == target for line in candidates):  # It may have been formatted.
            near = difflib.get_close_matches(target[:300], set(written.values()), n=5, cutoff=0.6)
            candidates += [line for line, row in written.items() if row in near]

        def score(line: int) -> float:
            """Twin lines are told apart by how far their neighbours match too."""
            total = 3 * _likeness(target, written[line])
            for step in (-1, 1):
                misses, distance = 0, step
                while (
                    misses < 3 and 0 <= index + distance < len(rows) and line + distance in written
                ):
                    like = _likeness(rows[index + distance], written[line + distance])
                    total, misses, distance = total + like, misses + (not like), distance + step
            return total

        return max(sorted(candidates)[:500], key=score, default=None)

    def _argument_line(self, argument: str | None, item: str | None = None) -> int | None:
        for call in ast.walk(self._tree):
            if isinstance(call, ast.Call) and call.lineno == self.call_line:
                for keyword in call.keywords:
                    if argument and keyword.arg == argument:
                        items = (n for n in ast.walk(keyword.value) if isinstance(n, ast.Constant))
                        return next((n.lineno for n in items if n.value == item), keyword.lineno)
        return self.call_line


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
