"""The arguments that commands share, and the judge's options, which are defined here alone."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from warpsmith.common.selection import Selection
from warpsmith.judge import FurtherCheck, Options, Precision, Protocol, UsageError
from warpsmith.problems import NAMES

SOLUTION_HELP = "A file with ModelNew, or a .cu or .cpp file. A bundled problem brings its own."

ToolsOption = Annotated[
    str,
    Option(
        metavar="A,B,...",
        help="The tools on offer, beside submit_kernel. 'all' leaves out sanitize_kernel.",
    ),
]
ProblemArgument = Annotated[
    str, Argument(metavar="PROBLEM", help=f"A file, or one of {', '.join(NAMES)}.")
]
SolutionArgument = Annotated[
    str | None,
    Argument(metavar="[SOLUTION]", help=SOLUTION_HELP),
]
LevelOption = Annotated[
    list[str] | None, Option("--level", metavar="N,…", help="Only these levels.")
]
ProblemsOption = Annotated[
    list[str] | None,
    Option("--problems", metavar="LIST", help="Only these, such as 1,5-9,softmax."),
]
VariantOption = Annotated[
    str | None, Option(metavar="NAME", help="The problems in level1/NAME, level2/NAME…")
]
ListOption = Annotated[bool, Option("--list", help="Show what would run, and stop.")]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object.")]


def read_selection(
    level: list[str] | None, only: list[str] | None, variant: str | None, samples: int | None = None
) -> Selection:
    return Selection(list(map(_level, _terms(level))), _terms(only), samples, variant)


def _terms(values: list[str] | None) -> list[str]:
    """KernelBench's users write lists in brackets."""
    terms = (term.strip() for value in values or () for term in value.strip("[]").split(","))
    return list(filter(None, terms))


def _level(term: str) -> int:
    if not (match := re.fullmatch(r"(?:level)?([0-9]{1,9})", term)):
        raise UsageError(f"{term!r} is not a level: give a number")
    return int(match[1])


def _option(text: str, *flags: str, metavar: str | None = None) -> Any:
    return Option(*flags, help=text, metavar=metavar, rich_help_panel="Judge")


def _read_options(
    device: Annotated[
        str | None, _option("By default a GPU, or all for many jobs.", metavar="cpu|cuda[:N]")
    ] = None,
    precision: Annotated[Precision, _option("The dtype of inputs and weights.")] = Precision.FP32,
    protocol: Annotated[Protocol, _option("Our rules, or KernelBench's.")] = Protocol.STRICT,
    seed: Annotated[int | None, _option("Repeat a run. By default each has a fresh seed.")] = None,
    tolerance: Annotated[float | None, _option("Replaces the tolerance of the dtype.")] = None,
    tf32: Annotated[bool, _option("Allow TF32, with a tolerance to match.", "--tf32")] = False,
    timeout: Annotated[
        float, _option("For a solution in all, apart from its builds.", metavar="SECONDS")
    ] = Options.timeout,
    build_timeout: Annotated[
        float, _option("For its builds.", metavar="SECONDS")
    ] = Options.build_timeout,
    memory_limit: Annotated[
        float | None, _option("Its host memory. By default half of what there is.", metavar="GIB")
    ] = None,
    require_kernel: Annotated[
        bool, _option("Reject a solution that launches no kernel of its own.", "--require-kernel")
    ] = False,
    stock_build: Annotated[
        bool, _option("Build with PyTorch's own headers and flags, slowly.", "--stock-build")
    ] = False,
    against_compile: Annotated[
        bool, _option("When timing, also time the reference under torch.compile.", "--compile")
    ] = False,
    also: Annotated[
        list[str], _option(f"Further checks: {', '.join(FurtherCheck)}.", metavar="KIND,...")
    ] = [],  # noqa: B006 (it is only read)
    thorough: Annotated[
        bool, _option("Make every further check that can be made.", "--thorough")
    ] = False,
    backward: Annotated[
        bool, _option("Check gradients, and also time forward and backward together.", "--backward")
    ] = False,
    env: Annotated[
        list[str], _option("Let the code see this environment variable.", metavar="NAME")
    ] = [],  # noqa: B006
    overrides: Annotated[
        list[str], _option("Override a constant of the problem.", "--set", metavar="NAME=VALUE")
    ] = [],  # noqa: B006
) -> Options:
    """Each parameter is a flag, and the field of `Options` with the same name."""
    memory_limit = None if memory_limit is None else memory_limit * 2**30
    return Options(**locals())


def takes_judge_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the judge's flags in place of the command's parameter `options`."""
    flags = inspect.signature(_read_options).parameters
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]

    @functools.wraps(command, assigned=("__name__", "__doc__"))
    def run(**arguments: Any) -> None:
        options = _read_options(**{name: arguments.pop(name) for name in flags})
        command(**arguments, options=options)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *flags.values())]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run
