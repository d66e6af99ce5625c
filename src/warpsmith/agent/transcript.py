"""An episode's records, one JSON object a line. They are all of its state, so it can resume."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeVar

from warpsmith.common.decoding import decode
from warpsmith.common.storage import Log
from warpsmith.judge import Verdict

FORMAT = 2
"""Format 1, which is still read, has no `message` or `items` in a turn."""


class Ending(StrEnum):
    SUBMITTED = "submitted"
    OUT_OF_TURNS = "out_of_turns"
    OUT_OF_CALLS = "out_of_calls"
    OUT_OF_TOKENS = "out_of_tokens"
    CONTEXT_FULL = "context_full"


@dataclass(frozen=True, kw_only=True)
class Start:
    format: int = FORMAT
    problem: str
    level: int | None
    problem_id: int | None
    sample: int
    model: str
    problem_source: str
    helpers_digest: str | None = None


@dataclass(frozen=True, kw_only=True)
class Round:
    round: int
    system: str
    prompt: str


@dataclass(frozen=True, kw_only=True)
class Call:
    id: str
    name: str
    arguments: str
    """As the model sent them, so perhaps not JSON."""
    code: str | None
    from_fence: bool
    reply: str
    status: str | None
    counted: bool
    seconds: float
    data: dict[str, Any]

    @property
    def passed(self) -> bool:
        return self.status == "pass"


@dataclass(frozen=True, kw_only=True)
class Turn:
    round: int
    turn: int
    reasoning: str
    reasoning_field: str | None = None
    """Format 1 alone: the field of the message that held the reasoning."""
    content: str
    finish_reason: str
    calls: list[Call] = field(default_factory=list)
    notice: str
    """What the loop told the model after the calls."""
    forgotten: int = 0
    """How many of the round's first turns the request left out, to fit the context."""
    model_seconds: float
    tool_seconds: float
    tokens_in: int
    tokens_out: int
    message: dict[str, Any] | None = None
    items: list[dict[str, Any]] | None = None
    """The reply as chat completions or the Responses API gave it. Later requests need parts."""

    @property
    def tokens(self) -> int:
        return self.tokens_in + self.tokens_out


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """A round's result."""

    round: int
    ending: str
    fallback: bool = False
    """Whether the best checked solution stands in for a submission that passed."""
    code: str | None = None
    verdict: dict[str, Any] | None = None

    @property
    def status(self) -> str | None:
        return self.verdict["status"] if self.verdict else None

    @property
    def speedup(self) -> float | None:
        """None unless it passed."""
        return self.verdict.get("speedup") if self.verdict and self.status == "pass" else None


@dataclass(frozen=True, kw_only=True)
class End(Outcome):
    """The best round's result, with the episode's totals."""

    message: str
    solution: str | None
    turns: int
    tool_calls: int
    tokens_in: int
    tokens_out: int
    model_seconds: float
    tool_seconds: float


Record = Start | Round | Turn | Outcome | End
R = TypeVar("R", bound=Record)

_TYPES: dict[str, Any] = {k.__name__.lower(): k for k in (Start, Round, Turn, Outcome, End)}


class Transcript:
    """Reads what the file holds, and adds to it. Raises `FolderError` if it is not a transcript."""

    def __init__(self, path: Path, redact: Callable[[str], str] = str) -> None:
        self.path = path
        self._log = Log(path, _parse, FORMAT)
        self._redact = redact
        self.records = self._log.read()

    def append(self, record: R) -> R:
        """Returns the record as it was stored: with no key in it."""
        fields = {"type": type(record).__name__.lower(), **dataclasses.asdict(record)}
        line = self._redact(json.dumps(fields))
        self._log.append(line)
        self.records.append(_parse(json.loads(line)))
        return self.all(type(record))[-1]

    def all(self, kind: type[R], round_: int | None = None) -> list[R]:
        """The records of one kind, from one round or from all."""
        found: list[Any] = [record for record in self.records if type(record) is kind]
        return [record for record in found if round_ is None or record.round == round_]


def _parse(fields: Any) -> Record:
    kind = _TYPES.get(fields["type"])
    if kind is None:
        raise ValueError(f"no record has the type {fields['type']!r}")
    record: Record = decode(kind, fields)
    if isinstance(record, Outcome) and record.verdict:
        Verdict.from_json(record.verdict)  # It is used much later, when its line is not known.
    return record
