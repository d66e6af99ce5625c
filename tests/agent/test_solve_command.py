import json
import signal
import subprocess
import sys
import threading

import pytest

pytestmark = pytest.mark.slow

KEY = "sk-test-5f2c9e71d0a84b36"


@pytest.fixture
def solve(warpsmith, server, tmp_path):
    def run(*arguments, device="cpu", **more):
        fixed = ("--model", "scripted", "--base-url", server.url, "--out", tmp_path / "run")
        return warpsmith("solve", *fixed, "--device", device, *arguments, **more)

    return run


def records(tmp_path, name="affine_sample_0"):
    lines = (tmp_path / f"run/episodes/{name}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_from_a_build_error_through_a_wrong_answer_to_a_timed_pass(
    solve, server, code, write_problem, tmp_path, device
):
    kernel = code.cpp if device == "cpu" else code.cuda
    server.play(
        server.calls("compile_kernel", kernel("two * x[i]"), reasoning_content="Double it."),
        server.calls("run_correctness", kernel("2 * x[i]")),
        server.calls("run_correctness", kernel()),
        server.calls("submit_kernel", kernel()),
    )
    problem = write_problem("level1/38_Affine.py", 1024, 1024)
    done = solve(problem, "--json", "--require-kernel", device=device)
    print(done.err)

    assert done.code == 0, done.out
    [episode] = json.loads(done.out)["episodes"]
    verdict = episode["verdict"]
    assert (episode["ending"], episode["fallback"], episode["turns"]) == ("submitted", False, 4)
    assert verdict["device"].partition(":")[0] == device
    assert verdict["speedup"] == pytest.approx(verdict["reference_time_us"] / verdict["time_us"])
    assert [kernel["own"] for kernel in verdict["kernels"]].count(True) == 1

    line = 1 + next(i for i, row in enumerate(kernel("two").split("\n")) if "= two" in row)
    assert server.heard(1).startswith("compile_kernel FAILED: compile_error")
    assert f"line {line}:" in server.heard(1)
    assert server.heard(2).startswith("run_correctness FAILED: wrong")
    assert server.heard(3).startswith("run_correctness PASSED:")

    start, _, *turns, _, end = records(tmp_path, "level1_38_Affine_sample_0")
    assert (start["format"], start["level"], start["problem_id"]) == (2, 1, 38)
    assert [t["calls"][0]["status"] for t in turns] == ["compile_error", "wrong", "pass", "pass"]
    assert turns[0]["reasoning"] == "Double it."
    assert all(turn["model_seconds"] > 0 and turn["tool_seconds"] > 0 for turn in turns)
    assert (end["tokens_in"], end["tokens_out"]) == (4000, 400)
    saved = tmp_path / "run/solutions/level_1_problem_38_sample_0_kernel.py"
    assert saved.read_text() == kernel()
    assert all(f"turn {number}: model" in done.err for number in range(1, 5))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_run_resumes_where_it_stopped(solve, server, code, problem, tmp_path, how):
    asked, released = threading.Event(), threading.Event()

    def hang(_):
        asked.set()
        released.wait(300)

    server.play(server.calls("static_check", code.right), hang)
    process = solve(problem, wait=False)
    assert asked.wait(300)
    assert "another run is using" in solve(problem).err
    process.send_signal(how)
    assert process.wait(60) == (130 if how is signal.SIGTERM else -how)
    released.set()
    with (tmp_path / "run/episodes/affine_sample_0.jsonl").open("a") as file:
        file.write('{"type": "turn", "rou')

    server.play(server.calls("submit_kernel", code.right))
    assert solve(problem).code == 0
    assert server.requests[2] == server.requests[1]
    kinds = [record["type"] for record in records(tmp_path)]
    assert kinds == ["start", "round", "turn", "turn", "outcome", "end"]

    before = records(tmp_path)
    assert "Submitted: pass" in solve(problem).out
    assert (len(server.requests), records(tmp_path)) == (3, before)


def test_the_key_reaches_only_the_server_and_text_stays_text(
    solve, server, code, problem, tmp_path
):
    shows_environment = code.pytorch("print(dict(os.environ)); return x + x + 1")
    server.play(
        server.fails(500, f"upstream refused {KEY}"),
        server.says(f"[bold]{KEY}[/nonsense] \x1b[2J \ud83d"),
        server.calls("submit_kernel", shows_environment),
    )
    done = solve(problem, OPENAI_API_KEY=KEY)
    assert done.code == 0
    assert set(server.keys) == {f"Bearer {KEY}"}
    written = "".join(path.read_text() for path in (tmp_path / "run").rglob("*") if path.is_file())
    assert KEY not in written + done.out + done.err
    printed = records(tmp_path)[-1]["verdict"]["output"]
    assert "WARPSMITH_CACHE_DIR" in printed
    assert "[key]" not in printed
    assert "[bold][key][/nonsense] \\x1b[2J" in done.err
    assert "\x1b" not in done.err


def test_a_saved_solution_runs_by_itself(solve, server, problem, tmp_path):
    borrows = "class ModelNew(Model):\n    rows = ROWS\n"
    server.play(server.calls("submit_kernel", borrows))
    assert solve(problem).code == 0
    use = "import affine, torch; print(affine.ModelNew()(torch.ones(1)).item())"
    done = subprocess.run(
        [sys.executable, "-c", use], cwd=tmp_path / "run/solutions", capture_output=True, text=True
    )
    assert done.stdout.strip() == "3.0"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--tools", "run_corectness"], "is not a tool"),
        (["--max-turns", "0"], "--max-turns must be at least 1"),
        (["--top-p", "2"], "--top-p"),
        (["--extra-body", "[1]"], "JSON object"),
        (["--api-key-env", "WARPSMITH_UNSET"], "a variable that is set"),
        (["--parallel", "0"], "--parallel"),
        (["missing.py"], "can't read the problem missing.py"),
    ],
)
def test_bad_input_is_refused_before_any_request(solve, server, problem, arguments, complaint):
    done = solve(problem, *arguments)
    assert (done.code, done.out, server.requests) == (2, "", [])
    assert complaint in done.err
