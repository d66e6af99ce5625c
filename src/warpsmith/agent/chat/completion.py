"""A model's reply, whichever API brought it."""

import json
import re
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

UNREADABLE = "unreadable_call"
"""The finish reason where the server gave an error because the model's call was malformed."""

_THOUGHT = re.compile(r"\s*(?:<think>)?(.*?)</think>|\s*<think>(.*)", re.DOTALL)


@dataclass(frozen=True)
class ToolCall:
    """As the model wrote it."""

    id: str
    name: str
    arguments: str

    @classmethod
    def read(cls, call_id: object, function: Json) -> "ToolCall":
        given = function.get("arguments")
        arguments = json.dumps(given) if isinstance(given, dict | list) else text_of(given)
        return cls(text_of(call_id), text_of(function.get("name")), arguments)


@dataclass(frozen=True, kw_only=True)
class Completion:
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    finish_reason: str
    """In the words of chat completions."""
    tokens_in: int = 0
    tokens_out: int = 0
    message: Json | None = None
    """From chat completions: the assistant's message, whole."""
    items: list[Json] | None = None
    """From the Responses API: the output items, whole."""


def split_reasoning(content: str, reasoning: str) -> tuple[str, str]:
    """A server with no parser for the model leaves its reasoning in the content."""
    if not reasoning and (thought := _THOUGHT.match(content)):
        reasoning, content = thought[1] or thought[2] or "", content[thought.end() :]
    return content.strip("\n"), reasoning.strip()


def count_tokens(usage: Json | None, name_in: str, name_out: str) -> tuple[int, int]:
    """Gemini and xAI count a model's thinking in the total alone."""
    tokens_in, tokens_out, total = (
        max(0, int((usage or {}).get(name) or 0)) for name in (name_in, name_out, "total_tokens")
    )
    return tokens_in, max(tokens_out, total - tokens_in if tokens_in else 0)


def text_of(value: object) -> str:
    """Content may come in parts, and JSON may hold half of a surrogate pair."""
    if isinstance(value, list):
        return "".join(map(text_of, value))
    if isinstance(value, dict):
        return text_of(value.get("text") or value.get("refusal"))
    return "" if value is None else str(value).encode(errors="replace").decode()
