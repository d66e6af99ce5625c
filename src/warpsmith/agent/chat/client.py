"""Sends a model its requests, and retries those that the server fails."""

import dataclasses
import json
import random
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any, Protocol
from urllib.parse import parse_qsl

import httpx2
import openai

from warpsmith.agent.chat import chat_api, responses_api, workarounds
from warpsmith.agent.chat.completion import UNREADABLE, Completion, Json
from warpsmith.agent.chat.conversation import Conversation
from warpsmith.agent.chat.endpoint import RETRIES, RETRIES_IF_NEVER_REACHED, Api, Endpoint
from warpsmith.agent.chat.errors import ErrorReply, ServerError, TransientError
from warpsmith.agent.settings import Settings

_LONGEST_PAUSE = 60.0
_CHARACTERS_PER_TOKEN = 4
_MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class _Format(Protocol):
    """An API's module. `join` and `read` raise `ErrorReply` and `TransientError`."""

    PATH: str

    def request(self, history: Conversation, settings: Settings, limit: int | None) -> Json: ...

    def join(self, events: Sequence[Json], /) -> Json: ...

    def read(self, reply: Json) -> Completion: ...


class Chat:
    """One model on one server. Threads may share it."""

    def __init__(self, endpoint: Endpoint, settings: Settings, stop: threading.Event) -> None:
        self._endpoint = endpoint
        self._settings = settings
        self._stop = stop
        self._format: _Format = responses_api if endpoint.api == Api.RESPONSES else chat_api
        self._workarounds: list[workarounds.Workaround] = []
        self._reached = False
        self._client = openai.OpenAI(
            base_url=endpoint.url._replace(query="", fragment="").geturl(),
            default_query=dict(parse_qsl(endpoint.url.query, keep_blank_values=True)),
            api_key=endpoint.key or "none",
            timeout=endpoint.timeout,
            max_retries=0,  # Its retries are silent, and miss errors that come with status 200.
        )

    def close(self) -> None:
        self._client.close()

    def complete(
        self,
        history: Conversation,
        max_tokens: int | None,
        on_retry: Callable[[str], None],
        on_chunk: Callable[[int], None],
    ) -> Completion:
        """`on_chunk` gets the number of chunks of the reply so far.

        Raises `ServerError` once the retries are spent, and `CancelledError` if stopped.
        """
        failures = 0
        while True:
            self._raise_if_stopped()
            try:
                return self._ask(history, max_tokens, on_chunk)
            except TransientError as error:
                if failures >= self._retries():
                    raise ServerError(str(error)) from None
                backoff = random.uniform(0.4, 0.6) * 2 ** min(failures, 10)
                pause = min(backoff if error.pause is None else error.pause, _LONGEST_PAUSE)
                failures += 1
                on_retry(f"{error}; trying again in {pause:.1f} s")
                self._stop.wait(pause)

    def _retries(self) -> int:
        if self._endpoint.retries is not None:
            return self._endpoint.retries
        return RETRIES if self._reached else RETRIES_IF_NEVER_REACHED

    def _ask(
        self, history: Conversation, limit: int | None, on_chunk: Callable[[int], None]
    ) -> Completion:
        applied = list(self._workarounds)
        body = self._body(history, limit)
        for change in applied:
            change(body)
        try:
            completion = self._send(body, on_chunk)
        except ErrorReply as reply:
            reply.body = self._endpoint.redact(reply.body)
            if reply.blames_the_call:  # At temperature 0, a retry would fail in the same way.
                return _with_token_counts(Completion(finish_reason=UNREADABLE), body)
            asked = [c for c in workarounds.asked_for(reply.body) if c not in applied]
            if not asked:
                raise reply.interpret() from None
            self._workarounds += asked
            return self._ask(history, limit, on_chunk)
        return _with_token_counts(completion, body)

    def _body(self, history: Conversation, limit: int | None) -> Json:
        settings = self._settings
        sampling = {"temperature": settings.temperature, "top_p": settings.top_p}
        body = {"model": settings.model, "stream": True, **sampling}
        fields: Json = body | self._format.request(history, settings, limit)
        for name, value in settings.extra_body.items():
            both_objects = isinstance(value, dict) and isinstance(fields.get(name), dict)
            fields[name] = fields[name] | value if both_objects else value
        if not fields["stream"]:
            fields["stream_options"] = None
        return {name: value for name, value in fields.items() if value is not None}

    def _send(self, body: Json, on_chunk: Callable[[int], None]) -> Completion:
        """Replies are read as plain JSON, since few servers keep to the SDK's types."""
        try:
            with self._client.post(
                self._format.PATH,
                # Escaped, since UTF-8 lacks the half of a surrogate pair that a model may write.
                content=json.dumps(body).encode(),
                cast_to=object,
                stream=True,
                stream_cls=openai.Stream[object],
            ) as stream:
                self._reached = True
                return self._receive(stream, on_chunk)
        except openai.APIStatusError as error:
            self._reached = True
            retry_after = error.response.headers.get("retry-after")
            raise ErrorReply(error.status_code, error.response.text, retry_after) from None
        except (openai.APITimeoutError, httpx2.TimeoutException):
            raise TransientError(
                f"the server was silent for {self._endpoint.timeout:g} s"
            ) from None
        except (openai.APIConnectionError, httpx2.RequestError) as error:
            host, cause = self._client.base_url.host, error.__cause__ or error
            message = f"lost the connection to {host}: {cause}"
            if not self._reached:
                message = f"can't reach the server at {host}: {cause}. Check --base-url"
            raise TransientError(self._endpoint.redact(message)) from None
        except openai.APIError as error:
            raise ErrorReply.inside_success(error.body) from None

    def _receive(self, stream: openai.Stream[Any], on_chunk: Callable[[int], None]) -> Completion:
        text = "its stream can't be read"
        try:
            if "event-stream" in stream.response.headers.get("content-type", ""):
                events = []
                for event in stream:
                    self._raise_if_stopped()
                    events.append(event or {})
                    on_chunk(len(events))
                text = json.dumps(self._format.join(events))
            else:
                text = stream.response.read().decode(errors="replace")
            reply = json.loads(self._endpoint.redact(text))
            if reply.get("error"):
                raise ErrorReply.inside_success(reply["error"])
            return self._format.read(reply)
        except _MISSHAPEN:
            raise ErrorReply(200, text) from None

    def _raise_if_stopped(self) -> None:
        if self._stop.is_set():
            raise CancelledError("the run was stopped")


def _with_token_counts(completion: Completion, body: Json) -> Completion:
    """A budget of tokens must also hold where the server does not count them."""

    def estimate(sent: object) -> int:
        return len(json.dumps(sent)) // _CHARACTERS_PER_TOKEN

    return dataclasses.replace(
        completion,
        tokens_in=completion.tokens_in or estimate(body.get("messages") or body.get("input")),
        tokens_out=completion.tokens_out or estimate(completion.message or completion.items),
    )
