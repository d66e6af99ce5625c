"""What a request tells the model of its round so far, whichever the API."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from warpsmith.agent.chat.completion import Json
from warpsmith.agent.prompt import fence
from warpsmith.agent.tools import CODE
from warpsmith.agent.transcript import Call, Round, Turn
from warpsmith.common.diagnostics import shorten

NO_ANSWER = "(no answer)"
"""Stands for an empty reply, which some servers refuse in a request."""

_MOST_RECALLED_CALLS = 8
_CALL_IN_TEXT = re.compile(r'(<tool_call>|\A\s*(```json)?\s*\{\s*"(name|arguments)").*', re.DOTALL)


@dataclass(frozen=True)
class Conversation:
    opening: list[Json]
    """The system's message and the user's."""
    turns: Sequence[Turn]


def recall(opening: Round, turns: Sequence[Turn], forgotten: int) -> Conversation:
    """The first `forgotten` turns shrink to a digest, which has the latest code among them.

    Past the number of turns, the digest loses its code too.
    """
    prompt = opening.prompt
    if forgotten and turns:
        prompt += f"\n\n{_digest(turns[:forgotten], with_code=forgotten == len(turns))}"
        if forgotten >= len(turns):
            prompt += f"\n\n{turns[-1].notice}".rstrip()
    start = [{"role": "system", "content": opening.system}, {"role": "user", "content": prompt}]
    return Conversation(start, turns[forgotten:])


def called_tools(turn: Turn) -> bool:
    return bool(turn.calls) and not turn.calls[0].from_fence


def without_calls(content: str) -> str:
    """A call that the server left in the text is replayed as a call, and so is not needed twice."""
    return _CALL_IN_TEXT.sub("", content)


def function_of(call: Call) -> Json:
    """Servers refuse a history with broken JSON or an odd name in it, though they wrote it."""
    return {
        "name": re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64] or "unnamed",
        "arguments": json.dumps({} if call.code is None else {CODE: call.code}, ensure_ascii=False),
    }


def tool_results(turn: Turn) -> list[tuple[str, str]]:
    """By call id. The last has the notice: some chat templates allow no user message there."""
    *others, last = turn.calls
    ending = f"{last.reply}\n\n{turn.notice}" if turn.notice else last.reply
    return [*((call.id, call.reply) for call in others), (last.id, ending)]


def user_message(turn: Turn) -> Json:
    """The answer to a turn that called no tool."""
    parts = [*(call.reply for call in turn.calls), turn.notice]
    return {"role": "user", "content": "\n\n".join(filter(None, parts))}


def _digest(turns: Sequence[Turn], with_code: bool) -> str:
    calls = [call for turn in turns for call in turn.calls]
    lines = ["Your earlier turns were dropped to fit the context."]
    for call in calls[-_MOST_RECALLED_CALLS:]:
        lines.append("- " + shorten(call.reply.partition("\n")[0], 160))
    if with_code and (latest := [call for call in calls if call.code]):
        lines += ["Your latest code:", fence(str(latest[-1].code)), latest[-1].reply]
    return "\n".join(lines)
