"""What the loop makes of a model's text, and the file that it saves."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpsmith.agent.standalone import standalone
from warpsmith.common.source import Source

pytest.importorskip("openai", reason="needs the agent extra")

from warpsmith.agent.chat.calls import fenced_code, find_calls, read_arguments
from warpsmith.agent.chat.completion import Completion, ToolCall

CODE = 'a = "b"\nModelNew = Model\n'
CALL = json.dumps({"name": "static_check", "arguments": {"kernel_code": CODE}})
PROBLEM = Source(
    "from __future__ import annotations\nimport math\nsize = 3\nclass Model: ...\n"
    "if __name__ == '__main__':\n    raise SystemExit\n"
)


def reply(content, finish_reason="stop"):
    counts = {"tokens_in": 0, "tokens_out": 0, "calls": ()}
    return Completion(content=content, reasoning="", finish_reason=finish_reason, **counts)


@pytest.mark.parametrize(
    "arguments",
    [
        json.dumps({"kernel_code": CODE}),
        json.dumps({"kernel_code": CODE}).replace("\\n", "\n"),
        json.dumps({"kernel_code": CODE}) + "}<|end|>",
        json.dumps(json.dumps({"kernel_code": CODE})),
        repr({"kernel_code": CODE}),
    ],
)
def test_arguments_with_one_reading_are_mended(arguments):
    assert read_arguments(ToolCall("", "static_check", arguments), cut_off=False).code == CODE


@pytest.mark.parametrize(
    "text", [CALL, f"```json\n{CALL}\n```", f"Ok <tool_call>{CALL}</tool_call>"]
)
def test_a_call_that_the_server_left_in_the_text(text):
    [request] = find_calls(reply(text))
    assert (request.name, read_arguments(request, cut_off=False).code) == ("static_check", CODE)


def test_only_a_whole_solution_is_taken_from_a_fence():
    assert fenced_code(reply(f"So:\n```python\n{CODE}```\nIt works bec", "length")) == CODE
    assert fenced_code(reply(f"So:\n```python\n{CODE}", "length")) is None
    assert fenced_code(reply("I will write ModelNew.\n```python\nimport torch\n```")) is None


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(
        st.sampled_from([CALL, CODE, *"{}[]\"'\\\n:,1", "<tool_call>", "```", "\\ud83d", '"name":'])
    ).map("".join)
)
def test_no_text_breaks_the_reading(text):
    for request in [*find_calls(reply(text)), ToolCall("", "static_check", text)]:
        arguments = read_arguments(request, cut_off=False)
        assert not (arguments.code and arguments.fault)
        (arguments.code or "").encode()
    assert "ModelNew" in (fenced_code(reply(text)) or "ModelNew")


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("def ModelNew():\n    return size\ndef other(size): ...", 3),
        ("size = size + 1\ndef ModelNew():\n    return size", 4),
        ("size += 2\ndef ModelNew():\n    return size", 5),
        ("from __future__ import division\ndef ModelNew():\n    return math.ceil(1.5)", 2),
        ("Prose.\n```python\ndef helper(n=size):\n    return n\nModelNew = helper\n```", 3),
    ],
)
def test_a_saved_file_brings_the_names_that_it_borrows(code, value):
    names = {"__name__": "__main__"}
    exec(standalone(code, PROBLEM), names)
    assert names["ModelNew"]() == value


def test_a_file_that_borrows_nothing_is_saved_as_it_is():
    code = "import math\nsize = 7\ndef ModelNew():\n    return math.sqrt(size)\n"
    assert standalone(code, PROBLEM) == code
