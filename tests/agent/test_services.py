"""The rules of real services, each held by a scripted server; and sweeps over several models."""

import json
import socket
from concurrent.futures import Future

import pytest

from warpsmith.agent import Settings
from warpsmith.agent.folder import run_folders
from warpsmith.agent.placement import EpisodeTools, Placement
from warpsmith.agent.transcript import Transcript, Turn
from warpsmith.batch.report.comparison import runs_in
from warpsmith.common.source import read_source
from warpsmith.judge import Options

pytest.importorskip("openai", reason="needs the agent extra")

from warpsmith.agent import run
from warpsmith.agent.chat import Endpoint
from warpsmith.agent.chat.errors import ContextFullError, ErrorReply
from warpsmith.agent.episode import Receiving, Retrying

pytestmark = pytest.mark.slow


@pytest.fixture
def events():
    return []


@pytest.fixture
def solve(judge, server, problem, tmp_path, events):
    def play(max_turns=2, **endpoint):
        where = Endpoint(**{"base_url": server.url, "retries": 2} | endpoint)
        settings, options = Settings(model="m", max_turns=max_turns), Options(device="cpu")
        watch = lambda _, event: events.append(event)  # noqa: E731
        return run.solve([problem], tmp_path / "run", where, settings, options, 1, watch, judge)[0]

    return play


@pytest.fixture
def turns(tmp_path):
    return lambda: Transcript(tmp_path / "run/episodes/affine_sample_0.jsonl").all(Turn)


def response(server, name, code):
    arguments = json.dumps({"kernel_code": code})
    items = [
        {
            "type": "reasoning",
            "id": "rs",
            "encrypted_content": "sealed",
            "summary": [{"text": "Hm."}],
        },
        {"type": "function_call", "call_id": name, "name": name, "arguments": arguments},
    ]
    end = {"status": "completed", "output": [], "usage": {"input_tokens": 9, "output_tokens": 4}}
    done = ({"type": "response.output_item.done", "item": item} for item in items)
    return server.streams(*done, {"type": "response.completed", "response": end})


def test_responses_are_the_default_on_openais_address_alone(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    assert Endpoint(key="sk-0").api == "responses"
    assert Endpoint(base_url="http://127.0.0.1:1/v1").api == "chat"


def test_reasoning_items_go_back_after_a_resume(solve, server, code, turns):
    server.play(response(server, "static_check", code.right))
    assert solve(api="responses").end is None
    server.play(response(server, "submit_kernel", code.right))
    assert solve(api="responses").status == "pass"
    kinds = [item.get("type") for item in server.requests[-1]["input"][2:]]
    assert kinds == ["reasoning", "function_call", "function_call_output"]
    assert set(server.paths) == {"/v1/responses"}
    assert (turns()[0].reasoning, turns()[0].tokens) == ("Hm.", 13)


@pytest.mark.parametrize(
    ("in_message", "in_call"),
    [
        ({}, {"extra_content": {"google": {"thought_signature": "signed"}}}),  # Gemini
        ({"reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}]}, {}),  # OpenRouter
        ({"reasoning_content": ""}, {}),  # DeepSeek
    ],
)
def test_a_models_state_goes_back_after_a_resume(solve, server, code, in_message, in_call):
    first = server.calls("static_check", code.right, annotations=[], **in_message)
    first["choices"][0]["message"]["tool_calls"][0] |= in_call
    server.play(first)
    assert solve().end is None
    server.play(server.calls("submit_kernel", code.right))
    assert solve().status == "pass"
    said = server.requests[-1]["messages"][2]
    assert said.items() >= in_message.items() and said["tool_calls"][0].items() >= in_call.items()
    assert "annotations" not in said


def test_a_streamed_reply_is_joined_and_shows_life(solve, server, code, turns, events):
    text = json.dumps({"kernel_code": code.right})
    call = {"index": 0, "id": "a", "function": {"name": "submit_kernel", "arguments": text[:9]}}
    rest = {"index": 0, "function": {"arguments": text[9:]}}
    deltas = [{"reasoning_content": "Let me "}, {"reasoning_content": "see."}]
    deltas += [{"tool_calls": [call]}, {"tool_calls": [rest]}]
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    end = {"choices": [{"delta": {}, "finish_reason": "tool_calls"}]}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 900}
    server.play(
        server.streams(*chunks), server.streams(*chunks, end, {"choices": [], "usage": usage})
    )
    assert solve().status == "pass"
    assert server.requests[0]["stream"] is True
    assert any(isinstance(event, Receiving) for event in events)
    assert "broke off" in next(event for event in events if isinstance(event, Retrying)).message
    [turn] = turns()
    assert (turn.reasoning, turn.tokens) == (
        "Let me see.",
        900,
    )  # Thinking that only the total has.


@pytest.mark.parametrize("reason", ["error", "insufficient_system_resource"])
def test_an_outage_inside_a_success_never_counts_against_the_model(
    solve, server, code, turns, reason
):
    server.play(*[server.says("", finish=reason)] * 2)
    assert solve(retries=1).end is None
    server.play(server.says("", finish=reason), server.calls("submit_kernel", code.right))
    assert solve().status == "pass"
    assert len(turns()) == 1


@pytest.mark.parametrize("code_given", [429, "429", "rate_limit_exceeded"])
def test_a_rate_limit_inside_a_success_is_no_full_context(solve, server, code, turns, code_given):
    error = {"code": code_given, "message": "Too many tokens, please wait before trying again."}
    server.play(server.calls("static_check", code.right), *[server.streams({"error": error})] * 3)
    assert "Too many tokens" in solve(retries=1).message
    server.play(server.calls("submit_kernel", code.right))
    assert solve().status == "pass"
    assert [turn.forgotten for turn in turns()] == [0, 0]


def test_a_failed_response_is_retried(solve, server, code, turns):
    failed = {"status": "failed", "error": {"code": "server_error", "message": "Overloaded"}}
    server.play(
        server.streams({"type": "response.failed", "response": failed}),
        server.streams({"type": "error", "code": "server_error", "message": "Overloaded"}),
        response(server, "submit_kernel", code.right),
    )
    assert solve(api="responses").status == "pass"
    assert len(turns()) == 1


def test_a_model_that_needs_the_responses_api_says_so(solve, server):
    words = "Function tools with reasoning_effort are not supported. Use /v1/responses instead."
    server.play(server.fails(400, words))
    assert "Use --api responses" in solve().message


@pytest.mark.parametrize(
    ("complaint", "wanted"),
    [
        ("Missing `reasoning_content` field in the assistant message.", "reasoning_content"),
        ("Function call is missing a thought_signature.", "skip_thought_signature_validator"),
    ],
)
def test_state_that_a_service_never_gave_is_filled_in(solve, server, code, complaint, wanted):
    server.play(
        server.calls("static_check", code.right),
        server.fails(400, complaint),
        server.calls("submit_kernel", code.right),
    )
    assert solve().status == "pass"
    assert [wanted in str(request["messages"]) for request in server.requests[1:]] == [False, True]


@pytest.mark.parametrize(
    "words",
    [
        "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens).",  # SGLang
        "This model's maximum prompt length is 131072 but the request contains more.",  # xAI
        "Invalid request: Your request exceeded model token limit: 262144",  # Kimi
        "Range of input length should be [1, 30720]",  # DashScope
        "Please reduce the length of the messages or completion.",  # Groq
    ],
)
def test_a_full_context_is_recognised(words):
    reply = ErrorReply(400, json.dumps({"error": {"message": words}}))
    assert isinstance(reply.interpret(), ContextFullError)


def test_a_query_in_the_address_goes_with_each_request(solve, server):
    solve(base_url=f"{server.url}?api-version=2025-04-01")
    assert server.paths == ["/v1/chat/completions?api-version=2025-04-01"]


def test_a_providers_own_words_are_shown(solve, server):
    raw = json.dumps({"error": {"message": "tools are off"}})
    server.play(
        (400, {"error": {"message": "Provider returned error", "metadata": {"raw": raw}}}, {})
    )
    assert "Provider returned error: tools are off" in solve().message


def test_given_retries_hold_before_the_server_has_answered(solve, events, monkeypatch):
    monkeypatch.setattr("warpsmith.agent.chat.client._LONGEST_PAUSE", 0)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        solve(base_url=f"http://127.0.0.1:{deaf.getsockname()[1]}/v1", retries=5)
    assert sum(isinstance(event, Retrying) for event in events) == 5


def test_the_model_is_told_what_is_timed_and_tried_and_how_far_off_it_is(solve, server, code):
    server.play(server.calls("run_correctness", code.pytorch("return (x + 0.5) * 2 + 1e-6")))
    solve()
    system = server.requests[0]["messages"][0]["content"]
    assert "forward on new inputs is timed" in system and "a large offset" in system
    assert "The largest error is " in server.heard(1) and "µs" not in server.heard(1)
    assert server.heard(1).count("largest error") == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_sweep_ends_in_one_report(warpsmith, server, code, problem, tmp_path, device):
    answers = {"org/good": code.right, "bad": code.wrong}
    server.otherwise = lambda request: server.calls("submit_kernel", answers[request["model"]])
    (tmp_path / "hints.txt").write_bytes("Use float4 – always.\r\n".encode("utf-16"))
    models = ("--model", "org/good", "--model", "bad", "--prompt-file", tmp_path / "hints.txt")
    where = ("--base-url", server.url, "--out", tmp_path / "sweep", "--device", device, "--json")
    episodes = json.loads(warpsmith("solve", problem, *models, *where).out)["episodes"]
    assert {e["model"]: e["status"] for e in episodes} == {"org/good": "pass", "bad": "wrong"}
    assert server.requests[0]["messages"][0]["content"].endswith("Use float4 – always.")
    server.otherwise = server.fails(404, "no such model")
    assert warpsmith("solve", problem, "--model", "mistyped", *where).code == 2
    assert warpsmith("report", tmp_path / "sweep").code == 0
    page = (tmp_path / "sweep/report.html").read_text()
    assert "2 runs" in page and "org_good" in page and "1,100 tokens" in page
    assert "mistyped has no turn yet" in page


def test_a_sweep_may_follow_a_run_that_got_no_answer(tmp_path):
    (tmp_path / "a").mkdir()
    for folder in (tmp_path, tmp_path / "a"):
        (folder / "run.json").write_text("{}")
    assert run_folders(tmp_path, ["a"]) == {"a": tmp_path / "a"}
    assert runs_in(tmp_path) == [tmp_path / "a"]


def test_episodes_spread_over_the_gpus_and_stay(problem):
    class Gpus:
        def seats(self):
            return ["cuda:0", "cuda:1"]

        def call(self, seat, _work, _problem):
            (answer := Future()).set_result(seat)
            return answer

    placement = Placement(Gpus(), Options(), stop=None)
    episodes = [EpisodeTools(placement, read_source(problem)) for _ in range(4)]
    for _ in range(2):
        assert [e.call("static_check", "") for e in episodes] == ["cuda:0", "cuda:1"] * 2


@pytest.mark.xdist_group("ray")
def test_the_tools_run_on_a_ray_cluster(warpsmith, server, code, problem, tmp_path):
    pytest.importorskip("ray")
    server.play(server.calls("submit_kernel", code.right))
    where = ("--base-url", server.url, "--out", tmp_path / "run", "--device", "cpu")
    result = warpsmith("solve", problem, "--model", "m", *where, "--ray", "local")
    assert result.code == 0, result.err
