"""What one server needs, another refuses. So these changes are made once a server asks for them."""

import re
from collections.abc import Callable

from warpsmith.agent.chat.completion import Json

Workaround = Callable[[Json], None]
"""Changes the body of a request."""


def asked_for(error: str) -> list[Workaround]:
    return [change for words, change in _WORKAROUNDS.items() if re.search(words, error, re.I)]


def _rename_token_limit(body: Json) -> None:
    if "max_tokens" in body:
        body["max_completion_tokens"] = body.pop("max_tokens")


def _drop(*names: str) -> Workaround:
    def change(body: Json) -> None:
        for name in names:
            body.pop(name, None)

    return change


def _fill_in_reasoning(body: Json) -> None:
    """DeepSeek wants the field in every message of the assistant, though it had no thought."""
    for message in body.get("messages", ()):
        if message["role"] == "assistant" and not message.get("reasoning_content"):
            message["reasoning_content"] = " "


def _excuse_signatures(body: Json) -> None:
    """Google's placeholder for a call that it did not sign, such as one found in the text."""
    placeholder = {"google": {"thought_signature": "skip_thought_signature_validator"}}
    for message in body.get("messages", ()):
        for call in message.get("tool_calls", ())[:1]:
            call.setdefault("extra_content", placeholder)


_WORKAROUNDS: dict[str, Workaround] = {
    r"use .?max_completion_tokens": _rename_token_limit,
    r"stream_options": _drop("stream_options"),
    r"verified to stream|tools with stream|\bstream(ing)?.? is (not |un)supported": _drop(
        "stream", "stream_options"
    ),
    r"encrypted content is not supported": _drop("include"),
    r"missing .?reasoning_content|reasoning_content.{0,30}(passed|missing)": _fill_in_reasoning,
    r"missing a .?thought_signature": _excuse_signatures,
}
