import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from warpsmith.judge import Judge

PROBLEM = """\
import torch
from torch import nn

ROWS = {rows}
COLUMNS = {columns}


class Model(nn.Module):
    def forward(self, x):
        return 2 * x + 1


def get_inputs():
    return [torch.randn(ROWS, COLUMNS)]


def get_init_inputs():
    return []
"""

KERNEL = '''\
from torch import nn
from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <torch/extension.h>

__global__ void affine(const float* x, float* y, int rows, int columns) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  const int i = INDEX;
  if (thread < rows * columns) y[i] = FORMULA;
}

torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x);
  affine<<<(x.numel() + 255) / 256, 256>>>(
      x.data_ptr<float>(), y.data_ptr<float>(), x.size(0), x.size(1));
  return y;
}
"""
extension = load_inline(
    "affine", "torch::Tensor run(torch::Tensor x);", cuda_sources=SOURCE, functions=["run"]
)


class ModelNew(nn.Module):
    def forward(self, x):
        return extension.run(x)
'''

LOOP = '''\
from torch import nn
from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <torch/extension.h>

torch::Tensor run(torch::Tensor input) {
  auto output = torch::empty_like(input);
  const float* x = input.data_ptr<float>();
  float* y = output.data_ptr<float>();
  for (int64_t i = 0, n = input.numel(); i < n; i++) y[i] = FORMULA;
  return output;
}
"""
extension = load_inline("affine", SOURCE, functions=["run"])


class ModelNew(nn.Module):
    def forward(self, x):
        return extension.run(x)
'''


def _in_pytorch(forward, top=""):
    model = f"class ModelNew(torch.nn.Module):\n    def forward(self, x):\n        {forward}\n"
    return f"import os, time\nimport torch\n{top}\n{model}"


@pytest.fixture(scope="session")
def code():
    """Solutions of the `problem`."""
    return SimpleNamespace(
        pytorch=_in_pytorch,
        right=_in_pytorch("return x + x + 1"),
        slow=_in_pytorch("return time.sleep(0.005) or x + x + 1"),
        wrong=_in_pytorch("return x + x"),
        cpp=lambda formula="2 * x[i] + 1": LOOP.replace("FORMULA", formula),
        cuda=lambda formula="2 * x[i] + 1", index="thread": KERNEL.replace(
            "FORMULA", formula
        ).replace("INDEX", index),
    )


@pytest.fixture(scope="session")
def judge():
    with Judge() as shared:
        yield shared


@pytest.fixture
def write_problem(tmp_path):
    def write(name="affine.py", rows=32, columns=48):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(PROBLEM.format(rows=rows, columns=columns))
        return path

    return write


@pytest.fixture
def problem(write_problem):
    return write_problem()


@pytest.fixture
def warpsmith():
    """Starts the command line, with none of the caller's own server settings."""
    started = []

    def start(*arguments, wait=True, **variables):
        kept = {k: v for k, v in os.environ.items() if not k.upper().startswith("OPENAI_")}
        path = [str(Path(__file__).parents[2] / "src"), *filter(None, [kept.get("PYTHONPATH")])]
        process = subprocess.Popen(
            [sys.executable, "-m", "warpsmith", *map(str, arguments)],
            env=kept | {"PYTHONPATH": os.pathsep.join(path)} | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        if not wait:
            return process
        out, err = process.communicate(timeout=900)
        assert "Traceback" not in err, err
        return SimpleNamespace(code=process.returncode, out=out, err=err)

    yield start
    for process in started:
        process.kill()
        process.communicate()


class ScriptedServer(ThreadingHTTPServer):
    """Answers from a script, and refuses a history that a strict server would.

    A step is a body, a (status, body, headers) triple, or a function from the request to either.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script, self.requests, self.keys, self.paths = [], [], [], []
        self.otherwise = (400, {"error": {"message": "the script has ended"}}, {})

    def play(self, *steps):
        self.script += steps

    @staticmethod
    def says(content=None, *calls, finish="stop", **fields):
        """Each call is a name, and its arguments as the model wrote them."""
        message = {"role": "assistant", "content": content, **fields}
        if calls:
            message["tool_calls"] = [
                {"id": "same", "type": "function", "function": {"name": name, "arguments": text}}
                for name, text in calls
            ]
        return {
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": {"prompt_tokens": 1000, "completion_tokens": 100},
        }

    def calls(self, name, code=None, **fields):
        arguments = json.dumps({} if code is None else {"kernel_code": code})
        return self.says(None, (name, arguments), finish="tool_calls", **fields)

    @staticmethod
    def fails(status, message, **headers):
        return status, {"error": {"message": message}}, {"Retry-After": "0", **headers}

    @staticmethod
    def streams(*events):
        text = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        return 200, f": keep-alive\n\n{text}data: [DONE]\n\n", {"Content-Type": "text/event-stream"}

    def heard(self, number):
        """The last message of a request."""
        return self.requests[number]["messages"][-1]["content"]

    def answer(self, request):
        self.requests.append(request)
        try:
            _check_items(request) if "input" in request else _check_history(request["messages"])
        except (AssertionError, ValueError) as error:
            return self.fails(400, f"bad history: {error!r}")
        step = self.script.pop(0) if self.script else self.otherwise
        step = step(request) if callable(step) else step
        return step if isinstance(step, tuple) else (200, step, {})

    def handle_error(self, *_):
        """A client that a test has killed leaves a broken pipe."""


def _check_history(messages):
    unanswered, seen = [], set()
    for message in messages:
        if message["role"] == "tool":
            assert message["tool_call_id"] == unanswered.pop(0)
            continue
        assert not unanswered
        assert message["content"] or message.get("tool_calls")
        for call in message.get("tool_calls", ()):
            assert isinstance(json.loads(call["function"]["arguments"]), dict)
            assert call["id"] not in seen
            seen.add(call["id"])
            unanswered.append(call["id"])
    assert not unanswered
    assert messages[-1]["role"] in ("user", "tool")


def _check_items(request):
    """With nothing stored, reasoning comes back with its content, and before what it led to."""
    assert request["store"] is False and "previous_response_id" not in request
    unanswered, items = [], request["input"]
    for item, following in zip(items, [*items[1:], {}], strict=True):
        if item.get("type") == "reasoning":
            assert item["encrypted_content"]
            assert following.get("type") in ("function_call", "message", "reasoning")
        elif item.get("type") == "function_call":
            unanswered.append(item["call_id"])
        elif item.get("type") == "function_call_output":
            unanswered.remove(item["call_id"])
    assert not unanswered


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.paths.append(self.path)
        self.server.keys.append(self.headers["Authorization"])
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, body, headers = self.server.answer(request)
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        fixed = {"Content-Type": "application/json", "Content-Length": len(data)}
        for name, value in (fixed | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    pytest.importorskip("openai", reason="needs the agent extra")
    with ScriptedServer() as scripted:
        threading.Thread(target=scripted.serve_forever, args=[0.01], daemon=True).start()
        yield scripted
        scripted.shutdown()
