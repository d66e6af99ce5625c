"""The tools as an MCP server on standard input and output."""

import functools
import json
import time
from collections.abc import Callable, Collection
from typing import Any

import anyio
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from warpsmith import __version__
from warpsmith.agent.tools import KNOWN_TOOLS, SUBMIT, TOOLS, Reply, Tool, Toolbox
from warpsmith.common.cancellation import Cancellation
from warpsmith.judge import Judge, Options
from warpsmith.judge.api import DEFAULTS, Progress
from warpsmith.problems import NAMES

_SECONDS_BETWEEN_REPORTS = 2.0
_INSTRUCTIONS = (
    "Builds, checks, times and profiles PyTorch kernels. A problem is a Python file with Model, "
    "get_inputs() and get_init_inputs(), as in KernelBench. A solution is a Python file that "
    "defines ModelNew, with the same constructor and forward, using load_inline or Triton."
)


def serve(
    problem: str | None = None, options: Options = DEFAULTS, tools: Collection[str] = TOOLS
) -> None:
    """Returns when the client hangs up. Solutions run in other processes, with other streams."""

    async def listen(server: Server[Any]) -> None:
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())

    with Judge() as judge:
        anyio.run(listen, make_server(Toolbox(judge, problem, options), problem, tools))


def make_server(
    toolbox: Toolbox, default_problem: str | None, tools: Collection[str] = TOOLS
) -> Server[Any]:
    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_offer(KNOWN_TOOLS[t], default_problem) for t in tools])

    async def call_tool(
        context: ServerRequestContext[Any], call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        arguments = call.arguments or {}
        problem = arguments.get("problem")
        if call.name in KNOWN_TOOLS and call.name not in tools:
            reply = Reply.refusal(call.name, "It is off. Start the server with it in --tools.")
        elif isinstance(problem, str | None):
            run = functools.partial(toolbox.call, call.name, arguments, problem)
            reply = await _in_a_thread(run, context)
        else:
            reply = Reply.refusal(call.name, "problem must be a path or a name, as a string.")
        return types.CallToolResult(
            content=[types.TextContent(type="text", text=reply.text)],
            # Some clients show the model only this part.
            structured_content=_encodable({"reply": reply.text, **reply.data}),
            # A wrong solution is a result. An error is a call that gave none.
            is_error=reply.status is None or not reply.counts,
        )

    return Server(
        "warpsmith",
        version=__version__,
        instructions=_INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


async def _in_a_thread(
    run: Callable[[Progress], Reply], context: ServerRequestContext[Any]
) -> Reply:
    """Reports progress meanwhile, since clients give up on silence. Cancelling it ends the job."""
    stages, started, cancellation = ["working"], time.monotonic(), Cancellation()

    async def report() -> None:
        while True:  # The total is not known, so the progress is the time in seconds.
            await context.session.report_progress(time.monotonic() - started, message=stages[-1])
            await anyio.sleep(_SECONDS_BETWEEN_REPORTS)

    job = functools.partial(run, stages.append)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(report)
        try:
            reply = await anyio.to_thread.run_sync(cancellation.run, job, abandon_on_cancel=True)
        finally:
            cancellation.cancel()
            tasks.cancel_scope.cancel()
    return reply


def _offer(tool: Tool, default_problem: str | None) -> types.Tool:
    schema = tool.parameters
    if tool.takes_code:
        about = f"The problem: a file's path, or one of {', '.join(NAMES)}."
        about += f" By default {default_problem}." if default_problem else ""
        schema["properties"]["problem"] = {"type": "string", "description": about}
        if tool.needs_problem and not default_problem:
            schema["required"].append("problem")
    timing = "Checks the solution, and times it beside the reference."  # There is no episode here.
    description = timing if tool.name == SUBMIT else tool.description
    return types.Tool(name=tool.name, description=description, input_schema=schema)


def _encodable(data: dict[str, Any]) -> Any:
    """Half of a surrogate pair, as in a solution's exception, would kill the SDK's writer."""
    return json.loads(json.dumps(data, ensure_ascii=False).encode(errors="replace"))
