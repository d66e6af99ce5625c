import functools
import json
import os
import subprocess
import sys

import psutil
import pytest

from warpsmith.agent import TOOLS

pytestmark = pytest.mark.slow

mcp = pytest.importorskip("mcp", reason="needs the agent extra")
anyio = pytest.importorskip("anyio")

COMMAND = ["-m", "warpsmith", "mcp", "--device", "cpu"]


def talk(conversation, *arguments):
    async def connect():
        server = mcp.StdioServerParameters(
            command=sys.executable, args=[*COMMAND, *map(str, arguments)], env=dict(os.environ)
        )
        async with (
            mcp.stdio_client(server, sys.__stderr__) as streams,
            mcp.ClientSession(*streams) as session,
        ):
            await session.initialize()
            await conversation(session)

    anyio.run(connect)


def test_the_sdks_client_lists_and_calls_every_tool(problem, code):
    async def conversation(session):
        listed = (await session.list_tools()).tools
        assert [tool.name for tool in listed] == list(TOOLS)
        leads = {"get_gpu_specs": "GPU specs for ", "ert_roofline": "ert_roofline FAILED: "}
        for tool in listed:
            arguments = dict.fromkeys(tool.input_schema.get("required", ()), code.cpp())
            result = await session.call_tool(tool.name, arguments)
            assert result.content[0].text.startswith(leads.get(tool.name, f"{tool.name} PASSED: "))
            assert result.is_error is (tool.name == "ert_roofline")  # There is no GPU.
            assert result.structured_content["format"] == 1
        assert result.structured_content["speedup"] > 0

    talk(conversation, "--problem", problem)


def test_a_call_names_its_problem(problem, code):
    async def conversation(session):
        async def check(**arguments):
            result = await session.call_tool("run_correctness", arguments)
            return result.is_error, result.content[0].text.partition(".")[0]

        failed = "run_correctness FAILED: "
        assert await check(kernel_code=code.wrong, problem=str(problem)) == (
            False,
            f"{failed}wrong",
        )
        for faulty in ({}, {"problem": "missing"}, {"problem": 7}):
            is_error, text = await check(kernel_code=code.right, **faulty)
            assert is_error
            assert text.startswith(failed)
        assert (await session.call_tool("no_such_tool", {})).is_error
        bundled = await check(kernel_code="ModelNew = Model", problem="logsumexp")
        assert bundled[1].startswith("run_correctness PASSED")

    talk(conversation)


def test_nothing_that_a_solution_prints_reaches_the_stream(problem, code):
    noise = "print('noise'); os.write(1, b'noise\\n'); os.system('echo noise; cat')"
    arguments = {"kernel_code": code.pytorch(f"{noise}; return x + x + 1", top=noise)}
    client = {"name": "test", "version": "1"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    command = [sys.executable, *COMMAND, "--problem", problem]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:

        def send(**message):
            server.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
            server.stdin.flush()
            return json.loads(server.stdout.readline()) if "id" in message else None

        send(id=0, method="initialize", params=hello)
        send(method="notifications/initialized")
        for name in ("compile_kernel", "disassemble_kernel", "run_correctness"):
            answer = send(
                id=name, method="tools/call", params={"name": name, "arguments": arguments}
            )
            assert answer["result"]["content"][0]["text"].startswith(f"{name} PASSED")
        assert "noise" in answer["result"]["structuredContent"]["output"]
        assert server.communicate(timeout=60)[0] == b""
    assert server.returncode == 0


def test_text_that_utf_8_lacks_does_not_stop_the_server(problem, code):
    async def conversation(session):
        arguments = {"kernel_code": code.pytorch("raise ValueError('half ' + chr(0xD800))")}
        with anyio.fail_after(300):
            result = await session.call_tool("run_correctness", arguments)
        assert result.structured_content["status"] == "runtime_error"
        assert "half" in result.structured_content["message"]

    talk(conversation, "--problem", problem, "--build-timeout", 600)


def test_the_sanitizer_is_a_tool_only_when_it_is_named(problem, code):
    async def conversation(session):
        listed = (await session.list_tools()).tools
        assert [tool.name for tool in listed] == ["sanitize_kernel", "submit_kernel"]
        result = await session.call_tool("sanitize_kernel", {"kernel_code": code.cpp()})
        assert "compute-sanitizer can't run here: it needs a GPU" in result.content[0].text

    assert "sanitize_kernel" not in TOOLS
    talk(conversation, "--problem", problem, "--tools", "sanitize_kernel")


def test_a_call_reports_progress_and_stops_when_it_is_cancelled(problem, code, tmp_path):
    started = tmp_path / "pid"
    forward = f"open({str(started)!r}, 'w').write(str(os.getpid())); time.sleep(600)"
    heard = []

    async def conversation(session):
        async def on_progress(_progress, _total, message):
            heard.append(message)

        call = functools.partial(session.call_tool, progress_callback=on_progress)
        with anyio.fail_after(100):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(call, "run_correctness", {"kernel_code": code.pytorch(forward)})
                while not (started.exists() and any("checking" in stage for stage in heard)):
                    await anyio.sleep(0.1)
                tasks.cancel_scope.cancel()
            while psutil.pid_exists(int(started.read_text())):
                await anyio.sleep(0.1)
        assert not (await session.call_tool("static_check", {"kernel_code": code.right})).is_error

    talk(conversation, "--problem", problem)
