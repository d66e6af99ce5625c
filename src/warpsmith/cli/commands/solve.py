"""`warpsmith solve`."""

import json
import os
import signal
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from warpsmith.agent import Backend, Settings
from warpsmith.agent.chat.endpoint import RETRIES, RETRIES_IF_NEVER_REACHED, Api, Endpoint
from warpsmith.agent.folder import find_problems, run_folders
from warpsmith.cli.options import (
    JsonOption,
    LevelOption,
    ListOption,
    ProblemsOption,
    ToolsOption,
    VariantOption,
    read_selection,
    takes_judge_options,
)
from warpsmith.cli.printing import echo, require
from warpsmith.common.diagnostics import CompileError
from warpsmith.common.report import FORMAT
from warpsmith.common.source import read_source
from warpsmith.judge import Options, Status, UsageError
from warpsmith.problems import NAMES

_USUAL_KEY = "OPENAI_API_KEY"
_SERVER, _BUDGET, _SAMPLING = "Server", "Budget", "Sampling"


def _option(panel: str, text: str, metavar: str | None = None, **limits: Any) -> Any:
    return Option(help=text, metavar=metavar, rich_help_panel=panel, **limits)


@takes_judge_options
def solve(
    problems: Annotated[
        list[str],
        Argument(metavar="PROBLEM...", help=f"Files, folders of them, or {', '.join(NAMES)}."),
    ],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The same command resumes a run there.")
    ] = None,
    model: Annotated[
        list[str] | None, _option(_SERVER, "As the server knows it. Repeat it for several.", "NAME")
    ] = None,
    level: LevelOption = None,
    only: ProblemsOption = None,
    variant: VariantOption = None,
    list_only: ListOption = False,
    base_url: Annotated[
        str | None, _option(_SERVER, "By default $OPENAI_BASE_URL, else OpenAI's.", "URL")
    ] = None,
    api: Annotated[
        Api | None, _option(_SERVER, "By default responses on OpenAI's address, else chat.")
    ] = None,
    api_key_env: Annotated[
        str, _option(_SERVER, "The variable that holds the key.", "NAME")
    ] = _USUAL_KEY,
    retries: Annotated[
        int | None,
        _option(
            _SERVER,
            f"After 429, 5xx, an outage or a lost connection. By default {RETRIES}, "
            f"but {RETRIES_IF_NEVER_REACHED} until the server has answered once.",
            min=0,
        ),
    ] = None,
    request_timeout: Annotated[
        float,
        _option(
            _SERVER, "The longest silence before or within a reply.", "SECONDS", min=0.001, max=1e6
        ),
    ] = 1200,
    parallel: Annotated[
        int | None, _option(_SERVER, "Episodes at a time. By default 8 for each GPU.")
    ] = None,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Run the tools on a Ray cluster: HOST:PORT, auto or local."),
    ] = None,
    prompt_file: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Your own text, for the end of the system prompt."),
    ] = None,
    backend: Annotated[Backend, Option(help="The language of the kernels.")] = Backend.CUDA,
    tools: ToolsOption = "all",
    max_turns: Annotated[int, _option(_BUDGET, "In each round.")] = Settings.max_turns,
    max_tool_calls: Annotated[int, _option(_BUDGET, "In each round.")] = Settings.max_tool_calls,
    rounds: Annotated[int, _option(_BUDGET, "Each starts from the best so far, profiled.")] = 1,
    samples: Annotated[int, _option(_BUDGET, "Episodes for each problem.")] = 1,
    max_tokens: Annotated[int | None, _option(_BUDGET, "For one reply.")] = None,
    token_budget: Annotated[int | None, _option(_BUDGET, "For one episode, in and out.")] = None,
    temperature: Annotated[float | None, _option(_SAMPLING, "By default the server's.")] = None,
    top_p: Annotated[float | None, _option(_SAMPLING, "By default the server's.")] = None,
    reasoning_effort: Annotated[str | None, _option(_SAMPLING, "Such as low or high.")] = None,
    extra_body: Annotated[str, _option(_SAMPLING, "More fields for each request.", "JSON")] = "{}",
    as_json: JsonOption = False,
    *,
    options: Options,
) -> None:
    """Let a language model write the solution, through any OpenAI-compatible server."""
    selection = read_selection(level, only, variant)
    if list_only:
        found = find_problems(problems, selection)
        paths = [str(options.applied_to(problem.source).path) for problem in found]
        return echo(
            json.dumps({"format": FORMAT, "problems": paths}) if as_json else "\n".join(paths)
        )
    if out is None or not model:
        raise UsageError("give --model NAME, and --out DIR for the run")
    require("openai", "agent")
    from warpsmith.agent import run
    from warpsmith.cli.turns import LiveTurns

    endpoint = Endpoint(
        base_url=base_url,
        api=api,
        key=_take_key(api_key_env),
        retries=retries,
        timeout=request_timeout,
    )
    flags: dict[str, Any] = locals() | {
        "tools": tools.replace(",", " ").split(),
        "extra_body": _json_object(extra_body),
        "instructions": "\n\n".join(map(_read_prompt, prompt_file or ())),
    }
    shared = {field.name: flags[field.name] for field in fields(Settings) if field.name != "model"}
    runs = {path: Settings(model=name, **shared) for name, path in run_folders(out, model).items()}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with LiveTurns() as watch:
            results = run.sweep(
                problems, runs, endpoint, options, parallel, watch, selection=selection, ray=ray
            )
    except KeyboardInterrupt:
        echo("Stopped. The same command resumes the run.", err=True)
        raise typer.Exit(130) from None
    summary = run.summary(results, options)
    if as_json:
        echo(json.dumps(summary))
    else:
        for result in results:
            echo(f"{result.label}: {result.message}")
            if result.end and result.end.solution:
                echo(f"  {result.folder / result.end.solution}")
        echo(summary["message"])
    raise typer.Exit(Status(summary["status"]).exit_code)


def _take_key(variable: str) -> str:
    """Out of the environment, so that not even a compiler inherits it."""
    key = os.environ.pop(variable, "").strip()
    if not key and variable != _USUAL_KEY:  # It is not repeated: it may be the key itself.
        raise UsageError("--api-key-env takes the name of a variable that is set: export it first")
    return key


def _read_prompt(path: Path) -> str:
    try:
        return read_source(path, verbatim=True).text.strip()
    except OSError as error:
        raise UsageError(f"can't read the --prompt-file {path}: {error.strerror}") from None
    except CompileError as error:
        raise UsageError(f"the --prompt-file {path} is refused. {error}") from None


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise UsageError('--extra-body must be a JSON object, such as {"top_k": 20}')
    return value
