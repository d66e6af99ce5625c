"""The statuses and the JSON object that every workbench command shares."""

import dataclasses
import json
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from warpsmith.common.diagnostics import BUDGET, Diagnostic, printable, render

FORMAT = 1


class UsageError(ValueError):
    """The request makes no sense, so there is no verdict to give."""


class Status(StrEnum):
    PASS = "pass"
    FRAGILE = "fragile"
    WRONG = "wrong"
    REJECTED = "rejected"
    COMPILE_ERROR = "compile_error"
    RUNTIME_ERROR = "runtime_error"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    BAD_PROBLEM = "bad_problem"
    UNAVAILABLE = "unavailable"
    MISSING = "missing"  # Only in a batch: a problem has no solution.

    @property
    def exit_code(self) -> int:
        """0 for a pass, 1 where the solution is at fault, and 2 where something else is."""
        if self is Status.PASS:
            return 0
        return 2 if self in (Status.BAD_PROBLEM, Status.UNAVAILABLE) else 1


@dataclass(frozen=True, kw_only=True)
class Report:
    """The fields of every verdict. A command's own result adds to them in a subclass."""

    status: Status
    message: str
    protocol: str = "strict"
    diagnostics: tuple[Diagnostic, ...] = ()
    warnings: tuple[Diagnostic, ...] = ()

    @property
    def passed(self) -> bool:
        return self.status is Status.PASS

    def summary(self) -> str:
        """The message, the errors, and the warnings if there is room, as short plain text."""
        budget = max(BUDGET - len(self.message) - 50, 300)  # Some is left for a caller's heading.
        details = render(self.diagnostics, budget)
        if self.warnings and (room := budget - len(details)) >= 300:
            details = f"{details}\nWarnings:\n{render(self.warnings, room - 11)}".lstrip()
        return printable(f"{self.message}\n{details}".strip())

    def to_json(self) -> dict[str, Any]:
        """Every field, a subclass's too, as plain data."""
        return {"format": FORMAT, **json.loads(json.dumps(dataclasses.asdict(self), default=str))}
