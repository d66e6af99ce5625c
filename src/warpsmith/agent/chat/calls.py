"""Finds the calls in a model's reply, however it wrote them."""

import ast
import json
import re
import warnings
from dataclasses import dataclass
from typing import Any

from warpsmith.agent.chat.completion import Completion, ToolCall
from warpsmith.agent.tools import CODE, KNOWN_TOOLS
from warpsmith.common.diagnostics import CompileError
from warpsmith.common.source import Source

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_FENCE_LINE = re.compile(r"^[ \t]*(?:```|~~~)", re.MULTILINE)
_MODEL_NEW = re.compile(r"^(class ModelNew\b|ModelNew\s*=)", re.MULTILINE)


@dataclass(frozen=True)
class Arguments:
    code: str | None = None
    fault: str | None = None
    """What to tell the model, if they can't be read."""


def find_calls(completion: Completion) -> list[ToolCall]:
    """Also the calls that stayed in the text, because the server has no parser for the model."""
    if completion.calls:
        return list(completion.calls)
    text = completion.content.strip()
    bare = text.removeprefix("```json").removesuffix("```")
    found = []
    for candidate in _TAGGED.findall(text) or [bare]:
        call = _decode(candidate)
        if isinstance(call, dict) and isinstance(name := call.get("name"), str):
            arguments = call.get("arguments", call.get("parameters", {}))
            found.append(ToolCall("", _whole(name), json.dumps(arguments)))
        elif candidate is not bare and (named := re.search(r'"name":\s*"(\w+)"', candidate)):
            found.append(ToolCall("", named[1], candidate))
    return found


def read_arguments(request: ToolCall, cut_off: bool) -> Arguments:
    """Mends only what has one reading: code that was guessed at would mislead the model."""
    if request.name in KNOWN_TOOLS and not KNOWN_TOOLS[request.name].takes_code:
        return Arguments()
    value = _decode(request.arguments or "{}")
    if isinstance(value, str):  # Encoded twice.
        value = _decode(value)
    if isinstance(value, dict):
        code = value.get(CODE)
        return Arguments(_whole(code) if isinstance(code, str) else None)
    if cut_off:
        return Arguments(fault="The call was cut off at the token limit. Send shorter code.")
    return Arguments(
        fault=f'Its arguments are not a JSON object. Send {{"{CODE}": "..."}}, with the '
        "code's quotes, backslashes and newlines escaped."
    )


def fenced_code(completion: Completion) -> str | None:
    """The solution that a reply holds as text, unless it was cut off."""
    text = completion.content
    fences = len(_FENCE_LINE.findall(text))
    if completion.finish_reason == "length" and (fences == 0 or fences % 2):
        return None
    try:
        code = Source.from_text(text).text
    except CompileError:
        return None
    return code.strip("\n") + "\n" if _MODEL_NEW.search(code) else None


def _decode(text: str) -> Any:
    """JSON, also with raw newlines in strings or junk after it; else a Python literal."""
    text = text.strip()
    try:
        return json.JSONDecoder(strict=False).raw_decode(text)[0]
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _whole(text: str) -> str:
    return text.encode(errors="replace").decode()
