"""Packs the episodes' turns for the page, which unpacks one when its row is opened."""

import base64
import gzip
import json
from collections.abc import Callable, Sequence
from typing import Any

_MOST_BYTES = 15_000_000
_LONGEST_TEXTS = (None, 16_000, 6_000, 2_000, 500)
_NOT_SHOWN = ("message", "items")  # A turn has the reply both whole and in parts.


def pack(episodes: Sequence[list[dict[str, Any]]], visible: Callable[[Any], Any]) -> list[Any]:
    """Each as it is in a small run, and else as gzipped JSON in base64, with long texts cut short
    as far as need be."""
    shown = [visible(list(map(_shown, events))) for events in episodes]
    if len(json.dumps(shown)) <= _MOST_BYTES // 10:
        return shown
    for longest in _LONGEST_TEXTS:
        texts = (json.dumps(_cut(events, longest), ensure_ascii=False) for events in shown)
        packed = [base64.b64encode(gzip.compress(t.encode(), 4, mtime=0)).decode() for t in texts]
        if sum(map(len, packed)) <= _MOST_BYTES:
            break
    return packed


def _shown(event: dict[str, Any]) -> dict[str, Any]:
    if event["type"] != "turn":
        return event | {"code": None}
    calls = [
        call | {"data": _notes(call.get("data"))} | ({"arguments": ""} if call.get("code") else {})
        for call in event["calls"]
    ]
    return {name: event[name] for name in event if name not in _NOT_SHOWN} | {"calls": calls}


def _notes(data: object) -> dict[str, object]:
    return {key: data.get(key) for key in ("diagnostics", "warnings") if isinstance(data, dict)}


def _cut(value: Any, longest: int | None) -> Any:
    if longest and isinstance(value, str) and len(value) > longest:
        return (
            f"{value[:longest]}\n… {len(value) - longest:,} more characters are in the transcript."
        )
    if isinstance(value, dict):
        return {key: _cut(item, longest) for key, item in value.items()}
    return [_cut(item, longest) for item in value] if isinstance(value, list) else value
