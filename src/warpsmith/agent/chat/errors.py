"""What a server's error means. Servers agree on neither its form nor its words."""

import json
import re
from dataclasses import dataclass
from typing import Self

from warpsmith.common.diagnostics import shorten

_UNREADABLE_CALL = re.compile(
    r"tool_use_failed|(failed to parse|error parsing) (tool call|input)|malformed_function_call",
    re.IGNORECASE,
)
_CONTEXT_FULL = re.compile(
    "|".join(
        [
            r"context[ _-](length|size|window|limit)|exceed_context",  # OpenAI, llama.cpp
            r"maximum (model length|context)|max_model_len",  # vLLM
            r"(prompt|input)[\w ]* too long|too many (input )?tokens",  # Anthropic, Bedrock
            r"input token count",  # Gemini
            r"tokens` \+ `max_new_tokens",  # TGI
            r"input length.{0,40} exceeds the maximum allowed",  # SGLang
            r"maximum prompt length",  # xAI
            r"exceeded model token limit",  # Kimi
            r"range of input length",  # DashScope
            r"reduce the length of the messages",  # Groq
        ]
    ),
    re.IGNORECASE,
)
_RATE_LIMIT = re.compile(r"rate_?limit|too_many_requests|throttl", re.IGNORECASE)
_HINTS = {
    401: "Check the API key",
    404: "Check --model and --api, and that --base-url ends in /v1",
}


class ServerError(RuntimeError):
    """The server gives no answer, and asking again now would not help."""


class ContextFullError(ServerError):
    """The request is too long for the model."""


class TransientError(Exception):
    def __init__(self, message: str, pause: float | None = None) -> None:
        super().__init__(message)
        self.pause = pause


@dataclass
class ErrorReply(Exception):
    """What the server sent in place of a completion."""

    status: int
    body: str
    retry_after: str | None = None

    @classmethod
    def inside_success(cls, error: object) -> Self:
        """Once a reply has begun with status 200, the true status can only come in its body."""
        code = str(error.get("code")) if isinstance(error, dict) else ""
        status = int(code) if re.fullmatch(r"[45][0-9][0-9]", code) else 200
        if _RATE_LIMIT.search(code):  # Its words, such as "too many tokens", can be a context's.
            status = 429
        return cls(status, json.dumps({"error": error}))

    @property
    def blames_the_call(self) -> bool:
        """Whether the model wrote a tool call that the server could not parse."""
        return bool(_UNREADABLE_CALL.search(self.body))

    def interpret(self) -> ServerError | TransientError:
        status, body = self.status, self.body
        said = shorten(" ".join(_complaint(body).split()), 400).rstrip(".")
        message = f"the server answered {'no completion' if status == 200 else status}: {said}"
        message = message.removesuffix(": ")
        if status == 413 or (status != 429 and _CONTEXT_FULL.search(body)):
            return ContextFullError(message)
        if (status in (200, 408, 409, 429) or status >= 500) and "insufficient_quota" not in body:
            is_seconds = re.fullmatch(r"[0-9]+(\.[0-9]+)?", self.retry_after or "")
            return TransientError(message, float(is_seconds[0]) if is_seconds else None)
        hint = "Use --api responses" if "v1/responses" in said and status == 400 else None
        return ServerError(". ".join(filter(None, [message, hint or _HINTS.get(status)])))


def _complaint(body: str) -> str:
    try:
        error = json.loads(body)
        error = error[0] if isinstance(error, list) else error  # Gemini
        error = error.get("error") or error
        if isinstance(error, str):
            return error
        # OpenRouter says only "Provider returned error", and quotes the provider here.
        if raw := (error.get("metadata") or {}).get("raw"):
            quoted = _complaint(raw if isinstance(raw, str) else json.dumps(raw))
            return f"{error['message']}: {quoted}"
        return str(error["message"])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return body
