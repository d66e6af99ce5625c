"""Lets a language model write the kernel.

    with Judge() as judge:
        reply = Toolbox(judge, "logsumexp").call("run_correctness", {"kernel_code": code})

The tools need no SDK. `run.solve` needs `openai`, and `mcp_server.serve` needs `mcp`.

    tools       the tools, defined once for the loop, for MCP and for Python callers
    run         many episodes side by side, in one folder
    placement   which GPU an episode's tools run on
    episode     one model's attempts at one problem
    transcript  an episode's records, which are also all of its state
    chat        the exchange with the model's server
"""

from warpsmith.agent.settings import Backend, Settings
from warpsmith.agent.tools import TOOLS, Reply, Tool, Toolbox

__all__ = ["TOOLS", "Backend", "Reply", "Settings", "Tool", "Toolbox"]
