import json
import subprocess
import sys

import pytest

from warpsmith.agent import TOOLS, Toolbox, prompt
from warpsmith.agent.tools import LONGEST_REPLY
from warpsmith.common.diagnostics import ToolchainError
from warpsmith.common.source import Source
from warpsmith.compiler.toolchain.discovery import find_tool
from warpsmith.judge import Options, Status

ADD = Source(
    "import torch\n"
    "class Model(torch.nn.Module):\n    def forward(self, a, b):\n        return a + b\n"
    "def get_inputs():\n    return [torch.randn(33, 77), torch.randn(33, 77)]\n"
    "def get_init_inputs():\n    return []\n"
)
TAKE_CODE = [name for name, tool in TOOLS.items() if tool.takes_code]


@pytest.fixture
def call(judge, problem):
    toolbox = Toolbox(judge, problem, Options(device="cpu"))
    return lambda name, code=None, **more: toolbox.call(name, {"kernel_code": code}, **more)


@pytest.fixture
def nvcc():
    try:
        find_tool("nvcc")
    except ToolchainError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("name", TAKE_CODE)
def test_each_reply_leads_with_its_result_and_has_it_as_data(call, code, name):
    for text, word, status in (
        (code.cpp(), "PASSED", "pass"),
        ("def (", "FAILED", "compile_error"),
    ):
        reply = call(name, text)
        assert reply.text.startswith(f"{name} {word}: ")
        assert (json.loads(json.dumps(reply.data))["status"], reply.counts) == (status, True)


@pytest.mark.parametrize(
    "text", [None, "", 7, ["x"], "x" * 2_000_001, "\0", "'\ud83d'"], ids=range(7)
)
def test_any_argument_gets_a_reply(call, text):
    for name in TAKE_CODE:
        reply = call(name, text)
        assert reply.text.startswith(f"{name} FAILED: ")
        assert reply.counts


def test_the_static_check_names_each_reason_for_a_slow_build(call, code):
    usual, slow = "#include <torch/extension.h>", ("<ATen/Parallel.h>", "<torch/script.h>")
    text = code.cpp().replace(usual, "\n".join([usual, *(f"#include {name}" for name in slow)]))
    reply = call(
        "static_check", text.replace(usual, f"{usual}\n#if TORCH_VERSION_MAJOR > 1\n#endif")
    )
    assert "a minute or more" in reply.text
    assert "it tests the macro TORCH_VERSION_MAJOR" in reply.text
    assert all(f"it includes {name}" in reply.text for name in slow)


def test_with_no_gpu(call):
    specs, roofline = call("get_gpu_specs"), call("ert_roofline")
    assert specs.text.startswith("GPU specs for this machine: no GPU")
    assert specs.data["gpu"] is None
    assert roofline.text.startswith("ert_roofline FAILED: The machine is at fault")
    assert not roofline.counts


def test_a_broken_problem_is_not_the_models_fault(call, code):
    reply = call("run_correctness", code.right, problem=Source("raise KeyError"))
    assert (reply.status, reply.counts) == (Status.BAD_PROBLEM, False)


def test_a_reply_stays_short_and_printable(call, code):
    reply = call(
        "run_correctness", code.pytorch("print('\\x1b' * 9999); raise KeyError('k' * 9999)")
    )
    assert reply.status is Status.RUNTIME_ERROR
    assert len(reply.text) <= LONGEST_REPLY
    assert "\x1b" not in reply.text


def test_compiling_imports_the_file(call, code):
    reply = call("compile_kernel", code.pytorch("return x", top="import no_such_module"))
    assert reply.status is Status.COMPILE_ERROR
    assert "no_such_module" in reply.text


def test_the_cuda_example_builds_and_disassembles_with_no_gpu(call, nvcc):
    example = prompt.example("cuda")
    assert "fast build" in call("compile_kernel", example, problem=ADD).text
    reply = call("disassemble_kernel", example, problem=ADD)
    assert reply.data["kernels"][0]["global_loads"] == {"32": 2}
    assert "registers" in reply.text
    assert not call("run_correctness", example, problem=ADD).counts


@pytest.mark.parametrize(
    "language",
    [
        "cpp",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("triton", marks=pytest.mark.gpu),
    ],
)
def test_the_prompts_example_is_right(judge, language):
    options = Options(device="cpu" if language == "cpp" else "cuda", require_kernel=True)
    reply = Toolbox(judge, ADD, options).call(
        "run_correctness", {"kernel_code": prompt.example(language)}
    )
    assert reply.passed, reply.text


@pytest.mark.gpu
def test_the_gpus_specs_and_roofline(judge):
    import torch

    toolbox = Toolbox(judge)
    specs, roofline = toolbox.call("get_gpu_specs"), toolbox.call("ert_roofline")
    print(specs.text, roofline.text, sep="\n")
    assert specs.text.startswith(f"GPU specs for {torch.cuda.get_device_name(0)}: sm_")
    assert roofline.text.startswith("ert_roofline PASSED: ")
    assert 0 < roofline.data["ceilings"]["copy_gbps"] < specs.data["gpu"]["peak_gbps"]


def test_the_tools_need_no_sdk_and_no_torch():
    heavy = "{'torch', 'openai', 'mcp', 'pydantic'}"
    script = f"import sys, warpsmith.agent, warpsmith.cli; print({heavy} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "set()", done.stderr
