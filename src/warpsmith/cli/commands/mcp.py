"""`warpsmith mcp`."""

from typing import Annotated

from typer import Option

from warpsmith.cli.options import ToolsOption, takes_judge_options
from warpsmith.cli.printing import require
from warpsmith.judge import Options, UsageError
from warpsmith.judge.job import load_problem
from warpsmith.judge.verdict import Failure


@takes_judge_options
def mcp(
    problem: Annotated[
        str | None, Option(metavar="FILE|NAME", help="For the calls that name no problem.")
    ] = None,
    tools: ToolsOption = "all",
    *,
    options: Options,
) -> None:
    """Serve the kernel tools to an MCP client, on standard input and output."""
    require("mcp", "agent")
    try:
        if problem is not None:
            load_problem(problem)
    except Failure as failure:
        raise UsageError(failure.message) from None
    from warpsmith.agent.mcp_server import serve
    from warpsmith.agent.tools import choose_tools

    serve(problem, options, choose_tools(tools.replace(",", " ").split()))
