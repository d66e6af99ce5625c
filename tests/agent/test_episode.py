import json
import re
import socket
import threading

import pytest

from warpsmith.agent import Settings, prompt
from warpsmith.agent.folder import find_problems
from warpsmith.agent.transcript import Transcript, Turn
from warpsmith.batch.report.runs import read_run
from warpsmith.judge import Options, Status, UsageError, Verdict

pytest.importorskip("openai", reason="needs the agent extra")

from warpsmith.agent import run
from warpsmith.agent.chat import Endpoint

pytestmark = pytest.mark.slow

CPU = Options(device="cpu")


@pytest.fixture
def solve(judge, server, problem, tmp_path):
    def play(*problems, url=server.url, retries=8, options=CPU, **settings):
        return run.solve(
            problems or [problem],
            tmp_path / "run",
            Endpoint(base_url=url, retries=retries),
            Settings(**{"model": "scripted"} | settings),
            options,
            judge=judge,
        )

    return play


@pytest.fixture
def turns(tmp_path):
    return lambda: Transcript(tmp_path / "run/episodes/affine_sample_0.jsonl").all(Turn)


def lints(code):
    return "static_check", json.dumps({"kernel_code": code})


def test_the_request_states_the_task_and_the_settings(solve, server, problem):
    server.play(server.says("Hm."))
    tools, more = ("static_check",), {"top_k": 5}
    solve(max_turns=1, tools=tools, backend="triton", temperature=0, max_tokens=99, extra_body=more)
    [request] = server.requests
    system, user = (message["content"] for message in request["messages"])
    assert problem.read_text().strip() in user
    for fact in ("ModelNew", "0.0001", "1 turn and 30 tool calls", prompt.example("triton")):
        assert fact in system
    assert [t["function"]["name"] for t in request["tools"]] == ["static_check", "submit_kernel"]
    assert (request["temperature"], request["max_tokens"], request["top_k"]) == (0, 99, 5)
    assert "top_p" not in request


def test_with_no_submission_the_fastest_checked_solution_stands_in(solve, server, code, turns):
    tried = (code.slow, code.right, code.slow + "\n", code.wrong)
    server.play(*(server.calls("run_correctness", text) for text in tried))
    [result] = solve(max_turns=4)
    end = result.end
    assert (end.ending, end.fallback, end.code) == ("out_of_turns", True, code.right)
    assert end.verdict["time_us"] > 0
    assert "fell back" in result.message
    assert ["Budget warning" in turn.notice for turn in turns()] == [False, True, True, False]
    assert "1 turn and 27 tool calls left" in server.heard(3)


def test_a_wrong_submission_ends_the_episode_and_saves_nothing(solve, server, code, tmp_path):
    submits = ("submit_kernel", json.dumps({"kernel_code": code.wrong}))
    server.play(server.says(None, submits, lints(code.right)))
    [result] = solve()
    assert (result.status, result.end.tool_calls, len(server.requests)) == (Status.WRONG, 1, 1)
    assert not list((tmp_path / "run/solutions").iterdir())


def test_calls_past_the_budget_are_not_run(solve, server, code, turns):
    server.play(server.says(None, *[lints(code.right)] * 2), server.says(None, *[lints("x")] * 3))
    [result] = solve(max_tool_calls=3)
    assert (result.end.ending, result.end.tool_calls) == ("out_of_calls", 3)
    assert [call.status for call in turns()[1].calls] == ["compile_error", None, None]
    assert result.status.exit_code == 1


def test_the_machines_faults_cost_no_call_and_end_nothing(solve, server, code):
    server.play(
        server.calls("ert_roofline"),
        server.calls("submit_kernel", code.pytorch("return x.cuda()")),
        server.calls("submit_kernel", code.right),
    )
    [result] = solve(max_tool_calls=1)
    assert (result.status, result.end.tool_calls) == (Status.PASS, 1)
    assert "The machine is at fault" in server.heard(2)


def test_a_last_submission_that_the_machine_failed_on_is_not_lost(
    solve, server, code, judge, monkeypatch
):
    server.play(server.calls("submit_kernel", code.right))
    with monkeypatch.context() as patch:
        busy = Verdict(status=Status.UNAVAILABLE, message="The GPU is full.")
        patch.setattr(judge, "evaluate", lambda *_: busy)
        [result] = solve(max_turns=1)
    assert (result.end, result.message) == (None, "Unfinished: The GPU is full.")
    [result] = solve(max_turns=1)
    assert (result.status, result.end.code, len(server.requests)) == (Status.PASS, code.right, 1)


@pytest.mark.parametrize("tried", [("right", "on_gpu"), ("on_gpu", "wrong")])
def test_a_solution_that_is_never_judged_holds_up_no_other(solve, server, code, tried):
    texts = {"right": code.right, "wrong": code.wrong, "on_gpu": code.pytorch("return x.cuda()")}
    server.play(*(server.calls("run_correctness", texts[name]) for name in tried))
    [result] = solve(max_turns=2)
    assert result.status is (Status.PASS if "right" in tried else Status.WRONG)


def test_malformed_calls_are_explained(solve, server, code):
    server.play(
        server.says(None, ("run_correctness", '{"kernel_code": "a "quote""}')),
        server.says(None, ("run python!", "{}"), ("profile_kernel", "{}")),
        server.says(None, ("submit_kernel", '{"code": "x"}')),
        server.says(None, ("submit_kernel", '{"kernel_code": "import to'), finish="length"),
        server.says(f"```python\n{code.right}", finish="length"),
        server.says(None),
        server.fails(500, "Failed to parse tool call arguments as JSON"),
        server.says("```python\nclass Model: ...\n```"),
        server.calls("submit_kernel", code.right),
    )
    [result] = solve(tools=("run_correctness",))
    assert result.status is Status.PASS
    expected = ["not a JSON object", "no such tool", "kernel_code", "cut off", "cut off", "no tool"]
    for number, words in enumerate([*expected, "could not read", "no class ModelNew"], 1):
        assert words in server.heard(number)


def test_a_model_that_never_calls_a_tool_can_still_submit(solve, server, code, turns):
    texts = (code.wrong, code.right, code.right)
    server.play(*(server.says(f"<think>Easy.</think>Here:\n```python\n{t}```") for t in texts))
    [result] = solve()
    assert (result.end.ending, result.status) == ("submitted", Status.PASS)
    assert server.heard(1).startswith("run_correctness FAILED: wrong")
    assert [(t.reasoning, t.calls[0].from_fence) for t in turns()] == [("Easy.", True)] * 3


@pytest.mark.parametrize("form", ["{}", "Let me see. <tool_call>{}</tool_call>"])
def test_a_call_in_the_text_is_replayed_once_as_a_call(solve, server, code, form):
    call = json.dumps({"name": "static_check", "arguments": {"kernel_code": code.right}})
    server.play(server.says(form.format(call)), server.says("Done."))
    solve(max_turns=2)
    *_, said, heard = server.requests[1]["messages"]
    assert json.dumps(said).count("ModelNew") == 1
    assert (heard["role"], heard["content"][:19]) == ("tool", "static_check PASSED")


def test_a_full_context_drops_the_oldest_turns(solve, server, code, turns):
    def small_context(request):
        if json.dumps(request["messages"]).count("padding") > 250:
            return server.fails(400, "This model's maximum context length is 4096 tokens.")
        return server.says(None, lints(f"{code.right}# {len(server.requests)} {'padding' * 100}"))

    server.otherwise = small_context
    [result] = solve(max_turns=6)
    assert (result.end.ending, result.end.turns) == ("out_of_turns", 6)
    assert [turn.forgotten for turn in turns()] == [0, 0, 0, 2, 2, 4]
    assert "earlier turns were dropped" in server.requests[-1]["messages"][1]["content"]


def test_a_context_that_stays_full_ends_with_the_best_so_far(solve, server, code):
    server.play(server.calls("run_correctness", code.right))
    server.otherwise = server.fails(400, "the request exceeds the available context size")
    [result] = solve()
    assert (result.end.ending, result.status) == ("context_full", Status.PASS)


def test_passing_faults_of_the_server_are_retried(solve, server, code):
    server.play(
        server.fails(429, "slow down: too many tokens a minute"),
        (503, "<html>Bad gateway</html>", {"Retry-After": "0"}),
        {"error": {"message": "the provider is overloaded"}},
        server.fails(400, "Unsupported parameter. Use 'max_completion_tokens' instead."),
        server.calls("submit_kernel", code.right),
    )
    [result] = solve(max_tokens=500)
    assert (result.status, result.end.turns) == (Status.PASS, 1)
    assert server.requests[-1]["max_completion_tokens"] == 500


@pytest.mark.parametrize(("status", "requests"), [(500, 3), (401, 1), (404, 1)])
def test_a_lasting_fault_leaves_the_episode_to_be_resumed(solve, server, code, status, requests):
    server.otherwise = server.fails(status, "no")
    [result] = solve(retries=2, model="mistyped")
    assert (result.end, result.status, len(server.requests)) == (None, Status.UNAVAILABLE, requests)
    assert str(status) in result.message
    server.play(server.calls("submit_kernel", code.right))
    assert solve()[0].status is Status.PASS


def test_a_server_that_is_not_there(solve):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        [result] = solve(url=f"http://127.0.0.1:{deaf.getsockname()[1]}/v1", retries=0)
    assert "Check --base-url" in result.message


def test_the_token_budget_holds(solve, server):
    server.otherwise = server.says("Thinking.")
    [result] = solve(token_budget=3500)
    assert result.end.ending == "out_of_tokens"
    assert result.end.tokens_in + result.end.tokens_out <= 3500
    assert [request["max_tokens"] for request in server.requests] == [3500, 1300, 200]
    assert "Budget warning" in server.heard(2)


def test_a_large_token_budget_is_not_sent_as_the_limit_of_a_reply(solve, server):
    server.play(server.says("Hm."))
    solve(token_budget=10**7, max_turns=1)
    assert "max_tokens" not in server.requests[0]


def test_problems_of_one_file_name_are_kept_apart(write_problem):
    first, second = write_problem("a/problem.py", rows=1), write_problem("b/problem.py", rows=2)
    found = find_problems([first, second, first, "logsumexp"])
    assert [problem.name for problem in found] == ["a_problem", "b_problem", "logsumexp"]


def test_a_folder_of_problems_may_hold_the_run(solve, server, code, write_problem, tmp_path):
    write_problem(".venv/module.py")
    server.play(server.calls("submit_kernel", code.right))
    for _ in range(2):
        assert [(r.problem, r.status) for r in solve(tmp_path)] == [("affine", Status.PASS)]


def test_later_rounds_start_from_the_best_solution_and_its_profile(solve, server, code, tmp_path):
    server.play(*(server.calls("submit_kernel", t) for t in (code.slow, code.right, code.wrong)))
    solve()
    [result] = solve(rounds=3)
    assert (result.end.round, result.end.turns) == (2, 3)
    assert code.slow.strip() in server.heard(1)
    assert code.right.strip() in server.heard(2)
    assert "profile_kernel PASSED" in server.heard(2)
    assert (tmp_path / "run" / result.end.solution).read_text() == code.right


def test_episodes_run_side_by_side(solve, server, code, write_problem, tmp_path):
    together = threading.Barrier(4, timeout=300)

    def when_all_ask(_):
        together.wait()
        return server.calls("submit_kernel", code.right)

    server.otherwise = when_all_ask
    write_problem("level2/10_B.py"), write_problem("level2/9_A.py")
    results = solve(tmp_path / "level2", samples=2)
    assert [result.end.solution for result in results] == [
        f"solutions/level_2_problem_{number}_sample_{sample}_kernel.py"
        for sample in (0, 1)
        for number in (9, 10)
    ]


def test_a_broken_problem_costs_no_tokens_and_stops_no_other(solve, server, code, problem):
    broken = problem.with_name("broken.py")
    broken.write_text("import torch\n")
    server.play(server.calls("submit_kernel", code.right))
    results = solve(broken, problem)
    assert [result.status for result in results] == [Status.BAD_PROBLEM, Status.PASS]
    assert (run.summary(results, CPU)["status"], len(server.requests)) == ("bad_problem", 1)

    broken.write_text(problem.read_text())
    server.play(server.calls("submit_kernel", code.right))
    assert [result.status for result in solve(broken, problem)] == [Status.PASS] * 2


def test_the_report_agrees_with_the_run(solve, server, code, write_problem, tmp_path):
    def by_problem(request):
        rows = re.search(r"ROWS = (\d+)", request["messages"][1]["content"])[1]
        passes = server.calls("submit_kernel", code.right)
        return {"1": passes, "2": server.says("No."), "3": server.fails(400, "no")}[rows]

    server.otherwise = by_problem
    *ended, refused = solve(*(write_problem(f"p{n}.py", rows=n) for n in (1, 2, 3)), max_turns=1)
    shown = read_run(tmp_path / "run")
    assert [row.status for row in shown.rows] == [result.status for result in ended]
    assert (refused.end, shown.pending) == (None, 1)


def test_a_folder_does_not_mix_experiments(solve, server, problem):
    server.play(server.says("Hm."))
    solve(max_turns=1)
    with pytest.raises(UsageError, match="--model scripted"):
        solve(model="another")
    with pytest.raises(UsageError, match="--precision fp32"):
        solve(options=Options(device="cpu", precision="fp16"))
    problem.write_text(problem.read_text().replace("2 * x", "3 * x"))
    with pytest.raises(UsageError, match="has changed"):
        solve()
