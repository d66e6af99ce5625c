"""An OpenAI-compatible server, with the quirks of the many that only nearly are."""

import json
import random
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import openai

from warpsmith.agent.settings import Settings
from warpsmith.common.diagnostics import shorten
from warpsmith.judge import UsageError

Message = dict[str, Any]

UNREADABLE = "unreadable_call"
"""The finish reason where the server gave an error because the model's call was malformed."""

_UNREADABLE = re.compile(r"tool_use_failed|(failed to parse|error parsing) (tool call|input)", re.I)
_CONTEXT_FULL = re.compile(
    r"context[ _-](length|size|window|limit)|exceed_context|maximum (model length|context)"
    r"|(prompt|input)[\w ]* too long|too many (input )?tokens|max_model_len"
    r"|input token count|tokens` \+ `max_new_tokens",
    re.IGNORECASE,
)
_THOUGHT = re.compile(r"\s*(?:<think>)?(.*?)</think>|\s*<think>(.*)", re.DOTALL)
_LONGEST_PAUSE = 60.0
_RETRIES_IF_NEVER_REACHED = 2


class ServerError(RuntimeError):
    """The server gives no answer, and asking again now would not help."""


class ContextFullError(ServerError):
    """The request is too long for the model."""


class _TransientError(Exception):
    def __init__(self, message: str, pause: float | None = None) -> None:
        super().__init__(message)
        self.pause = pause


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    base_url: str | None = None
    """OpenAI's own, if None."""
    key: str | None = field(default=None, repr=False)
    retries: int = 8
    timeout: float = 1200.0

    def __post_init__(self) -> None:
        if self.base_url is None:
            if not self.key:
                raise UsageError("set OPENAI_API_KEY, or name a server with --base-url")
        elif not _is_web_address(self.base_url):
            raise UsageError("--base-url must be like http://127.0.0.1:8000/v1")
        if self.key and not re.fullmatch(r"[!-~]+", self.key):
            raise UsageError("the API key has a space or a character that is not ASCII")

    def redact(self, text: str) -> str:
        """A placeholder such as `EMPTY` or `ollama` is no secret, and may well occur in code."""
        if not self.key or len(self.key) < 8 or (self.key.isalpha() and len(self.key) < 16):
            return text
        return text.replace(self.key, "[key]").replace(json.dumps(self.key)[1:-1], "[key]")


@dataclass(frozen=True)
class ToolCall:
    """A tool call, as the model wrote it."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, kw_only=True)
class Completion:
    content: str
    reasoning: str
    reasoning_field: str | None
    """Where the server put the reasoning. Some want it back there, and others refuse the field."""
    calls: tuple[ToolCall, ...]
    finish_reason: str
    tokens_in: int
    tokens_out: int


class Chat:
    """Threads may share one."""

    def __init__(self, endpoint: Endpoint, settings: Settings, stop: threading.Event) -> None:
        self._endpoint = endpoint
        self._settings = settings
        self._stop = stop
        self._limit_field = "max_tokens"
        self._reached = False
        self._client = openai.OpenAI(
            base_url=endpoint.base_url,
            api_key=endpoint.key or "none",
            timeout=endpoint.timeout,
            max_retries=0,  # Its retries are silent, and miss errors that come with status 200.
        )

    def close(self) -> None:
        self._client.close()

    def complete(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]],
        max_tokens: int | None,
        say: Callable[[str], None],
    ) -> Completion:
        """Raises `ServerError` once the retries are spent, and `CancelledError` if stopped."""
        failures = 0
        while not self._stop.is_set():
            try:
                return self._ask(messages, tools, max_tokens)
            except _TransientError as error:
                allowed = self._endpoint.retries
                if failures >= (
                    allowed if self._reached else min(allowed, _RETRIES_IF_NEVER_REACHED)
                ):
                    raise ServerError(str(error)) from None
                backoff = random.uniform(0.4, 0.6) * 2 ** min(failures, 10)
                pause = min(backoff if error.pause is None else error.pause, _LONGEST_PAUSE)
                failures += 1
                say(f"{error}; trying again in {pause:.1f} s")
                self._stop.wait(pause)
        raise CancelledError("the run was stopped")

    def _ask(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], limit: int | None
    ) -> Completion:
        settings, limit_field = self._settings, self._limit_field
        wanted = {
            "messages": messages,
            "tools": tools,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "reasoning_effort": settings.reasoning_effort,
            limit_field: limit,
        }
        given: dict[str, Any] = {name: value for name, value in wanted.items() if value is not None}
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=settings.model, extra_body=dict(settings.extra_body), **given
            )
        except openai.APIStatusError as error:
            self._reached = True
            text = error.response.text
            if limit_field == "max_tokens" and re.search(r"[Uu]se .?max_completion_tokens", text):
                self._limit_field = "max_completion_tokens"
                return self._ask(messages, tools, limit)
            if _UNREADABLE.search(text):  # At temperature 0, a retry would fail in the same way.
                return _read({"choices": [{"message": {}, "finish_reason": UNREADABLE}]}, messages)
            pause = _seconds(error.response.headers.get("retry-after"))
            raise self._failure(error.status_code, text, pause) from None
        except openai.APITimeoutError:
            message = f"the server gave no answer within {self._endpoint.timeout:g} s"
            raise _TransientError(message) from None
        except openai.APIConnectionError as error:
            host, cause = self._client.base_url.host, error.__cause__ or error
            message = f"can't reach the server at {host}: {cause}. Check --base-url"
            raise _TransientError(self._endpoint.redact(message)) from None
        self._reached = True
        try:
            return _read(json.loads(self._endpoint.redact(response.text)), messages)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise self._failure(200, response.text, None) from None

    def _failure(self, status: int, body: str, pause: float | None) -> Exception:
        said = shorten(" ".join(self._endpoint.redact(_complaint(body)).split()), 300).rstrip(".")
        code = "no completion" if status == 200 else status
        message = f"the server answered {code}: {said}".removesuffix(": ")
        if status == 413 or (status != 429 and _CONTEXT_FULL.search(body)):
            return ContextFullError(message)
        if (status in (200, 408, 409, 429) or status >= 500) and "insufficient_quota" not in body:
            return _TransientError(message, pause)
        hints = {401: "Check the API key", 404: "Check --model, and that --base-url ends in /v1"}
        return ServerError(f"{message}. {hints[status]}" if status in hints else message)


def _read(body: Mapping[str, Any], sent: Sequence[Message]) -> Completion:
    choice = body["choices"][0]
    message, usage = choice["message"], body.get("usage") or {}
    content = _text(message.get("content") or message.get("refusal"))
    where = next((name for name in ("reasoning_content", "reasoning") if message.get(name)), None)
    reasoning = _text(message.get(where))
    if not reasoning and (thought := _THOUGHT.match(content)):
        reasoning, content = thought[1] or thought[2] or "", content[thought.end() :]
    calls = tuple(
        ToolCall(
            _text(call.get("id")),
            _text((call.get("function") or {}).get("name")),
            _arguments((call.get("function") or {}).get("arguments")),
        )
        for call in message.get("tool_calls") or ()
    )
    return Completion(
        content=content.strip("\n"),
        reasoning=reasoning.strip(),
        reasoning_field=where,
        calls=calls,
        finish_reason=_text(choice.get("finish_reason")),
        # A cap on tokens must also hold where the server does not count them.
        tokens_in=max(0, int(usage.get("prompt_tokens") or len(json.dumps(sent)) // 4)),
        tokens_out=max(0, int(usage.get("completion_tokens") or len(json.dumps(message)) // 4)),
    )


def _text(value: object) -> str:
    """Content may come in parts, and JSON may hold half of a surrogate pair."""
    if isinstance(value, list):
        return "".join(
            _text(part.get("text") if isinstance(part, dict) else part) for part in value
        )
    return "" if value is None else str(value).encode(errors="replace").decode()


def _arguments(value: object) -> str:
    return json.dumps(value) if isinstance(value, dict | list) else _text(value)


def _complaint(body: str) -> str:
    try:
        error = json.loads(body)
        error = error.get("error") or error
        return str(error if isinstance(error, str) else error["message"])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return body


def _seconds(header: str | None) -> float | None:
    return float(header) if header and re.fullmatch(r"[0-9]+(\.[0-9]+)?", header) else None


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
