"""The Responses API, with no state on the server: each request carries the earlier items."""

from collections.abc import Iterator, Sequence

from warpsmith.agent.chat import conversation
from warpsmith.agent.chat.completion import (
    Completion,
    Json,
    ToolCall,
    count_tokens,
    split_reasoning,
    text_of,
)
from warpsmith.agent.chat.conversation import NO_ANSWER, Conversation
from warpsmith.agent.chat.errors import ErrorReply, TransientError
from warpsmith.agent.settings import Settings
from warpsmith.agent.tools import KNOWN_TOOLS
from warpsmith.agent.transcript import Turn

PATH = "/responses"

_LOWEST_LIMIT = 16  # OpenAI refuses a smaller max_output_tokens.
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def request(history: Conversation, settings: Settings, limit: int | None) -> Json:
    functions = (KNOWN_TOOLS[name].for_openai()["function"] for name in settings.tools)
    return {
        "input": [*history.opening, *(item for turn in history.turns for item in _replay(turn))],
        "tools": [{"type": "function", **function, "strict": False} for function in functions],
        "reasoning": {"effort": settings.reasoning_effort} if settings.reasoning_effort else None,
        "max_output_tokens": limit and max(limit, _LOWEST_LIMIT),
        "store": False,
        "include": ["reasoning.encrypted_content"],
    }


def join(events: Sequence[Json]) -> Json:
    """A stream as the reply that would have come whole."""
    items = []
    for event in events:
        kind = event.get("type")
        if kind == "error":
            raise ErrorReply.inside_success(event)
        if kind == "response.output_item.done":
            items.append(event["item"])
        elif kind in _LAST_EVENTS:
            # Some servers do not repeat the items at the end, and some give them only there.
            response: Json = event["response"]
            return response | {"output": max(items, response.get("output") or [], key=len)}
    raise TransientError("the server's reply broke off")


def read(reply: Json) -> Completion:
    if (status := reply.get("status")) in ("failed", "cancelled", "queued", "in_progress"):
        raise ErrorReply.inside_success(f"the response's status is {status}")
    items = reply["output"]
    thoughts = (
        text_of(part)
        for item in _of_type("reasoning", items)
        for part in item.get("content") or item.get("summary") or ()
    )
    content, reasoning = split_reasoning(
        "\n\n".join(text_of(item.get("content")) for item in _of_type("message", items)),
        "\n\n".join(thoughts),
    )
    calls = tuple(ToolCall.read(i.get("call_id"), i) for i in _of_type("function_call", items))
    finish_reason = "tool_calls" if calls else "stop"
    if status == "incomplete":
        why = (reply.get("incomplete_details") or {}).get("reason")
        finish_reason = "content_filter" if why == "content_filter" else "length"
    tokens_in, tokens_out = count_tokens(reply.get("usage"), "input_tokens", "output_tokens")
    return Completion(
        content=content,
        reasoning=reasoning,
        calls=calls,
        finish_reason=finish_reason,
        tokens_in=tokens_in,
        tokens_out=tokens_out,
        items=items,
    )


def _replay(turn: Turn) -> Iterator[Json]:
    stored = _rebuild(turn) if turn.items is None else turn.items
    items = [{name: value for name, value in item.items() if value is not None} for item in stored]
    while items and items[-1].get("type") == "reasoning":
        items.pop()  # It was cut off, and OpenAI refuses reasoning that leads to nothing.
    calls = _of_type("function_call", items)
    for item, call in zip(calls, turn.calls, strict=False):
        item |= {"call_id": call.id, **conversation.function_of(call)}
    yield from items or [_message(NO_ANSWER)]
    if not calls:
        yield conversation.user_message(turn)
        return
    for call_id, result in conversation.tool_results(turn):
        yield {"type": "function_call_output", "call_id": call_id, "output": result}


def _rebuild(turn: Turn) -> list[Json]:
    """The items of a turn that was played on chat completions."""
    calls = turn.calls if conversation.called_tools(turn) else []
    text = conversation.without_calls(turn.content) if calls else turn.content
    return [_message(text)] * bool(text) + [{"type": "function_call"} for _ in calls]


def _message(text: str) -> Json:
    return {"type": "message", "role": "assistant", "content": text}


def _of_type(kind: str, items: Sequence[Json]) -> list[Json]:
    return [item for item in items if item.get("type") == kind]
