"""A run that release 0.1.0 left unfinished goes on where it stopped."""

import json
import shutil
from pathlib import Path

RELEASE = Path(__file__).parents[1] / "released/0.1.0"


def test_a_released_run_resumes(warpsmith, server, code, tmp_path):
    run = shutil.copytree(RELEASE / "solve", tmp_path / "solve")
    before = {path: path.read_text() for path in run.glob("episodes/*.jsonl")}
    server.play(server.calls("submit_kernel", code.pytorch("return x.clamp(min=0)")))
    problems = [RELEASE / "problems" / name for name in ("double.py", "relu.py")]
    options = ("--model", "scripted", "--base-url", server.url, "--device", "cpu", "--json")
    done = warpsmith("solve", *problems, "--out", run, *options)

    assert done.code == 0, done.err
    episodes = json.loads(done.out)["episodes"]
    assert [(e["verdict"]["status"], e["turns"]) for e in episodes] == [("pass", 2)] * 2
    (request,) = server.requests
    assert request["messages"][-2]["content"] == "Trying x + x."
    assert request["messages"][-1]["content"].startswith("run_correctness FAILED: wrong")
    assert all(path.read_text().startswith(text) for path, text in before.items())
