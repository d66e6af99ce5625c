"""Joins the pieces of a streamed message, and keeps the fields that it does not know.

The SDK's own accumulator needs an index on every tool call, which Gemini leaves out, and it
concatenates every string, such as the `format` that OpenRouter repeats in each piece.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from warpsmith.agent.chat.completion import Json

_STREAMED_TEXT = {
    *("content", "refusal", "arguments", "text", "summary"),
    *("reasoning", "reasoning_content", "reasoning_text", "thinking"),
}


def join(pieces: Iterable[Json]) -> Json:
    fields = defaultdict(list)
    for piece in pieces:
        for name, value in piece.items():
            fields[name].append(value)
    return {name: _join_field(name, values) for name, values in fields.items()}


def _join_field(name: str, values: list[Any]) -> Any:
    given = [value for value in values if value]
    if not given:
        return next((value for value in values if value is not None), None)
    if any(isinstance(value, list) for value in given):
        # Mistral's content is a list of parts while the model thinks, and then plain text.
        lists = (v if isinstance(v, list) else [{"type": "text", "text": v}] for v in given)
        entries = [entry for entries in lists for entry in entries]
        if not all(isinstance(entry, dict) for entry in entries):
            return entries
        return [join(group) for group in _group(entries)]
    if isinstance(given[0], dict):
        return join(given)
    return "".join(given) if name in _STREAMED_TEXT else given[0]


def _group(entries: list[Json]) -> list[list[Json]]:
    """The pieces of each tool call, or of each block of reasoning."""
    groups: list[list[Json]] = []
    latest: dict[int | None, list[Json]] = {}
    for entry in entries:
        index = entry.get("index")
        group = latest.get(index)
        if group is None or not _continues(group, entry):
            groups.append(group := [])
        group.append(entry)
        latest[index] = latest[None] = group
    return groups


def _continues(group: list[Json], entry: Json) -> bool:
    first = group[0]
    if "function" in entry or "function" in first:
        if not (entry.get("function") or {}).get("name"):
            return True
        # Some servers repeat the name in each piece, and some give every call the index 0.
        if entry.get("id") and first.get("id"):
            return bool(entry["id"] == first["id"])
        return entry.get("index") is not None
    is_text = not _STREAMED_TEXT.isdisjoint(entry) or "signature" in entry
    return is_text and entry.get("type") == first.get("type") and not group[-1].get("signature")
