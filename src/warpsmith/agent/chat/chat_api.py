"""Chat completions, as OpenAI defined them and others have extended them."""

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from warpsmith.agent.chat import conversation, deltas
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

PATH = "/chat/completions"

# The fields that a service wants back, such as OpenRouter's `reasoning_details` and Gemini's
# `extra_content`. Groq and Mistral refuse a request with others that they wrote themselves.
_MODEL_STATE = re.compile(r"reasoning|thinking|thought|signature|extra_content|provider_specific")
_SERVER_FAILED = re.compile(r"error|abort|insufficient_system_resource|malformed", re.IGNORECASE)


def request(history: Conversation, settings: Settings, limit: int | None) -> Json:
    return {
        "messages": [*history.opening, *(said for turn in history.turns for said in _replay(turn))],
        "tools": [KNOWN_TOOLS[name].for_openai() for name in settings.tools],
        "reasoning_effort": settings.reasoning_effort,
        "max_tokens": limit,
        "stream_options": {"include_usage": True},
    }


def join(chunks: Sequence[Json]) -> Json:
    """A stream as the reply that would have come whole."""
    pieces, choice, usage = [], Json(), None
    for chunk in chunks:
        latest = (chunk.get("choices") or [{}])[0]
        pieces.append(latest.get("delta") or {})
        choice |= {name: value for name, value in latest.items() if value}
        # Each count includes those before it. Kimi and Groq have their own places for it.
        for place in (latest, chunk.get("x_groq") or {}, chunk):
            usage = place.get("usage") or usage
    ends_with_usage = chunks and chunks[-1].get("usage") and not chunks[-1].get("choices")
    if not (choice.get("finish_reason") or choice.get("error") or ends_with_usage):
        raise TransientError("the server's reply broke off")
    return {"choices": [choice | {"message": deltas.join(pieces)}], "usage": usage}


def read(reply: Json) -> Completion:
    choice = reply["choices"][0]
    finish_reason = text_of(choice.get("finish_reason"))
    if choice.get("error") or _SERVER_FAILED.search(finish_reason):
        cause = choice.get("native_finish_reason") or finish_reason
        raise ErrorReply.inside_success(choice.get("error") or f"it finished with {cause}")
    message = choice["message"]
    content, reasoning = split_reasoning(
        text_of(message.get("content") or message.get("refusal")),
        text_of(message.get("reasoning_content") or message.get("reasoning")),
    )
    calls = message.get("tool_calls") or ()
    tokens_in, tokens_out = count_tokens(reply.get("usage"), "prompt_tokens", "completion_tokens")
    return Completion(
        content=content,
        reasoning=reasoning,
        calls=tuple(ToolCall.read(call.get("id"), call.get("function") or {}) for call in calls),
        finish_reason=finish_reason,
        tokens_in=tokens_in,
        tokens_out=tokens_out,
        message=message,
    )


def _replay(turn: Turn) -> Iterator[Json]:
    stored = turn.message or (
        {turn.reasoning_field: turn.reasoning} if turn.reasoning_field else {}
    )
    said = {"role": "assistant", **_model_state(stored)}
    if not conversation.called_tools(turn):
        yield said | {"content": turn.content or NO_ANSWER}
        yield conversation.user_message(turn)
        return
    # Some models keep their reasoning in the content, and need it there between calls.
    content = stored.get("content") or turn.content
    if not isinstance(content, list):
        content = conversation.without_calls(text_of(content))
    calls = [
        {"id": call.id, "type": "function", "function": conversation.function_of(call)}
        | _model_state(original or {})
        for call, original in zip_longest(turn.calls, stored.get("tool_calls") or ())
    ]
    yield said | {"content": content, "tool_calls": calls}
    for call_id, result in conversation.tool_results(turn):
        yield {"role": "tool", "tool_call_id": call_id, "content": result}


def _model_state(fields: Json) -> Json:
    state = {name: value for name, value in fields.items() if _MODEL_STATE.search(name)}
    if "reasoning_content" in state:  # DeepSeek needs it even when it is empty.
        state["reasoning_content"] = text_of(state["reasoning_content"])
    return {name: value for name, value in state.items() if value is not None}
