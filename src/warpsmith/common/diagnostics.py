"""What is wrong with a solution, said at the line of its own file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

BUDGET = 1000
"""The most characters that `render` gives unless told otherwise."""

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Diagnostic:
    """One fault. `line` counts from 1, and `text` is that line."""

    line: int | None
    message: str
    hint: str | None = None
    text: str | None = None
    file: str | None = None
    """The C++ file that the line is in. None means the solution's Python file."""

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.file else f"line {self.line}"

    def __str__(self) -> str:
        rows = [f"{self.place}: {self.message}" if self.line else self.message]
        if self.text:
            rows.append(f"    {self.text}")
        if self.hint:
            rows.append(f"  hint: {self.hint}")
        return printable("\n".join(rows))


class CompileError(RuntimeError):
    """The solution is at fault: it does not parse or build. `log` is the compilers' output."""

    def __init__(self, diagnostics: Sequence[Diagnostic], log: str = "") -> None:
        super().__init__(tuple(diagnostics), log)  # These arguments let it cross a process pool.
        self.diagnostics = tuple(diagnostics)
        self.log = log

    def __str__(self) -> str:
        return render(self.diagnostics)


class ToolchainError(OSError):
    """The machine is at fault: a tool is missing or broken, or the cache can't be written."""


def printable(text: str) -> str:
    """Spells out control characters, so that a solution's text can't drive a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def first_few(names: Sequence[object], most: int) -> str:
    """Such as `a, b and 3 more`."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


def render(diagnostics: Sequence[Diagnostic], budget: int = BUDGET) -> str:
    """As many whole diagnostics as fit in `budget` characters, and a count of the rest."""
    for count in range(min(len(diagnostics), 20), 0, -1):
        rows = [str(diagnostic) for diagnostic in diagnostics[:count]]
        if count < len(diagnostics):
            rows.append(f"and {len(diagnostics) - count} more")
        text = "\n".join(rows)
        if len(text) <= budget or count == 1:
            return shorten(text, budget)
    return ""
