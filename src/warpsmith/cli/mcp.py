"""`warpsmith mcp`."""

from typing import Annotated

from typer import Option

from warpsmith.cli import judge as shared
from warpsmith.cli.printing import require, usage_errors
from warpsmith.judge import Options, UsageError
from warpsmith.judge.api import DEFAULTS
from warpsmith.judge.job import load_problem
from warpsmith.judge.verdict import Failure


def mcp(
    problem: Annotated[
        str | None, Option(metavar="FILE|NAME", help="For the calls that name no problem.")
    ] = None,
    device: shared.DeviceOption = None,
    precision: shared.PrecisionOption = DEFAULTS.precision,
    protocol: shared.ProtocolOption = DEFAULTS.protocol,
    tolerance: shared.ToleranceOption = None,
    tf32: shared.Tf32Option = False,
    timeout: shared.TimeoutOption = DEFAULTS.timeout,
    build_timeout: shared.BuildTimeoutOption = DEFAULTS.build_timeout,
    require_kernel: shared.RequireKernelOption = False,
) -> None:
    """Serve the kernel tools to an MCP client, on standard input and output."""
    with usage_errors():
        require("mcp", "agent")
        options = Options(
            device=device,
            precision=precision,
            protocol=protocol,
            tolerance=tolerance,
            tf32=tf32,
            timeout=timeout,
            build_timeout=build_timeout,
            require_kernel=require_kernel,
        )
        try:
            if problem is not None:
                load_problem(problem)
        except Failure as failure:
            raise UsageError(failure.message) from None
    from warpsmith.agent.mcp_server import serve

    serve(problem, options)
