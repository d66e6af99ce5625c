"""A round's records as the messages of the next request."""

import json
import re
from collections.abc import Iterator, Sequence

from warpsmith.agent.chat.client import Message
from warpsmith.agent.prompt import fence
from warpsmith.agent.tools import CODE
from warpsmith.agent.transcript import Call, Round, Turn
from warpsmith.common.diagnostics import shorten

_MOST_RECALLED_CALLS = 8
_CALL_IN_TEXT = re.compile(r'(<tool_call>|\A\s*(```json)?\s*\{\s*"(name|arguments)").*', re.DOTALL)


def messages(opening: Round, turns: Sequence[Turn], forgotten: int) -> list[Message]:
    """The first `forgotten` turns shrink to a digest, which has the latest code among them.

    Past the number of turns, the digest loses its code too.
    """
    prompt = opening.prompt
    if forgotten and turns:
        prompt += f"\n\n{_digest(turns[:forgotten], with_code=forgotten == len(turns))}"
        if forgotten >= len(turns):
            prompt += f"\n\n{turns[-1].notice}".rstrip()
    start = [{"role": "system", "content": opening.system}, {"role": "user", "content": prompt}]
    return [*start, *(message for turn in turns[forgotten:] for message in _replay(turn))]


def _replay(turn: Turn) -> Iterator[Message]:
    said: Message = {"role": "assistant", "content": turn.content}
    if turn.reasoning_field:
        said[turn.reasoning_field] = turn.reasoning
    if not turn.calls or turn.calls[0].from_fence:
        yield said | {"content": turn.content or "(no answer)"}  # Some servers refuse an empty one.
        parts = [*(call.reply for call in turn.calls), turn.notice]
        yield {"role": "user", "content": "\n\n".join(filter(None, parts))}
        return
    content = _CALL_IN_TEXT.sub("", turn.content)  # Or the request would hold its code twice.
    yield said | {"content": content, "tool_calls": [_request(call) for call in turn.calls]}
    for call in turn.calls:
        # Some chat templates allow no user message straight after a tool's.
        notice = f"\n\n{turn.notice}" if turn.notice and call is turn.calls[-1] else ""
        yield {"role": "tool", "tool_call_id": call.id, "content": call.reply + notice}


def _request(call: Call) -> Message:
    """Servers refuse a history with broken JSON or an odd name in it, though they wrote it."""
    arguments = json.dumps({} if call.code is None else {CODE: call.code})
    name = re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64] or "unnamed"
    return {"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _digest(turns: Sequence[Turn], with_code: bool) -> str:
    calls = [call for turn in turns for call in turn.calls]
    lines = ["Your earlier turns were dropped to fit the context."]
    for call in calls[-_MOST_RECALLED_CALLS:]:
        lines.append("- " + shorten(call.reply.partition("\n")[0], 160))
    if with_code and (latest := [call for call in calls if call.code]):
        lines += ["Your latest code:", fence(str(latest[-1].code)), latest[-1].reply]
    return "\n".join(lines)
