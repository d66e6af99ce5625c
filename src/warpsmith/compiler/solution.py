"""Builds all that a solution's file builds, with no GPU."""

import ast
import contextlib
import dataclasses
import re
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

from warpsmith.common.diagnostics import CompileError, Diagnostic, ToolchainError, printable
from warpsmith.common.report import Report, Status
from warpsmith.common.source import Source
from warpsmith.compiler.build import Build, BuildFailure, build
from warpsmith.compiler.dry_import import Findings, ImportFailure, dry_import, is_plain
from warpsmith.compiler.explain import hints
from warpsmith.compiler.explain.source_map import SourceMap
from warpsmith.compiler.lint import model_faults
from warpsmith.compiler.parse.extension import Extension
from warpsmith.compiler.parse.load_inline_calls import Call, find_calls
from warpsmith.compiler.toolchain import discovery
from warpsmith.compiler.toolchain.options import BuildOptions

# A solution may rightly use these, and a machine without a GPU often lacks them.
_GPU_PACKAGES = ("triton", "cupy", "cutlass", "numba", "tilelang", "helion")


@dataclass(frozen=True, kw_only=True)
class CompileReport(Report):
    builds: tuple[Build, ...] = ()
    route: str | None = None
    """The slowest route that any build took, or None if there was no build."""
    seconds: float = 0.0
    log: str = ""

    def summary(self) -> str:
        rows = []
        for item in self.builds:
            cost = "from the cache" if item.cached else f"in {item.seconds:.1f} s"
            why = f", because {item.reason}" if item.reason else ""
            rows += [f"{item.name}: {item.route} build {cost}{why}"]
            rows += [f"  {kernel}" for kernel in item.kernels]
        return printable("\n".join([super().summary(), *rows]))

    def to_json(self, log: bool = False) -> dict[str, Any]:
        return {name: value for name, value in super().to_json().items() if log or name != "log"}


def prebuild(
    source: Source, stock: bool = False, arch: str | None = None, timeout: float | None = None
) -> list[Build]:
    """Readies for loading each extension that the syntax tree shows, and runs none of the file.

    Raises `CompileError`, `ToolchainError` or `TimeoutError`.
    """
    options = BuildOptions(stock, arch, None if timeout is None else time.monotonic() + timeout)
    outcomes = _build_all(source, find_calls(source), options, to_load=True)
    return [outcome for outcome in outcomes if isinstance(outcome, Build)]


def compile_solution(
    source: Source,
    arch: str | None = None,
    stock: bool = False,
    problem: Source | None = None,
    timeout: float = 600,
    run: bool = True,
) -> CompileReport:
    """Builds a solution, and reports its kernels or its first errors.

    With `run`, a file that does more than define things is also imported, in a child process that
    is no sandbox, to find errors on import and calls with computed arguments. `problem` then gives
    the constructor its arguments.
    Raises `ArchError` if nvcc does not know `arch`.
    """
    start = time.monotonic()
    options = BuildOptions(stock, arch, start + timeout)
    try:
        builds, warnings = _compile(source, problem, options, run)
    except CompileError as error:
        report = CompileReport(
            status=Status.COMPILE_ERROR,
            message="The solution does not build.",
            diagnostics=error.diagnostics,
            log=error.log,
        )
    except _BadProblem as error:
        report = CompileReport(status=Status.BAD_PROBLEM, message=f"The problem fails: {error}")
    except ToolchainError as error:
        report = CompileReport(status=Status.UNAVAILABLE, message=str(error))
    except TimeoutError:
        message = f"The solution was not built and imported within {timeout:g} s."
        report = CompileReport(status=Status.TIMEOUT, message=message)
    else:
        report = CompileReport(
            status=Status.PASS,
            message="The solution builds." if builds else _nothing_built(source),
            warnings=tuple(warnings),
            builds=tuple(builds),
            route=max((item.route for item in builds), key="stock".__eq__, default=None),
            log="".join(item.log for item in builds),
        )
    return dataclasses.replace(report, seconds=time.monotonic() - start)


def _nothing_built(source: Source) -> str:
    """A pass must not be taken to mean that the kernels compile."""
    languages = re.findall(rf"^\s*(?:import|from) ({'|'.join(_GPU_PACKAGES)})\b", source.text, re.M)
    why = "no C++ or CUDA extension was found"
    if languages:
        why = f"{languages[0]} compiles a kernel only when it is called"
    no_gpu = " With no GPU, set TRITON_INTERPRET=1 for it." if "triton" in languages else ""
    return (
        f"Nothing was built: {why}. `warpsmith check PROBLEM SOLUTION` builds and runs it.{no_gpu}"
    )


class _BadProblem(Exception):
    pass


def _compile(
    source: Source, problem: Source | None, options: BuildOptions, run: bool
) -> tuple[list[Build], list[Diagnostic]]:
    calls = find_calls(source)
    try:
        if problem:
            problem.parse()
    except CompileError as error:
        raise _BadProblem(error) from None
    if faults := model_faults(source, problem):
        raise CompileError(faults)

    with contextlib.ExitStack() as stack:
        wait = None
        if run and not is_plain(source, calls):
            wait = stack.enter_context(dry_import(source, problem, options.deadline))
        outcomes = _build_all(source, calls, options)
        found = wait() if wait else Findings([], None)
    late = _calls_beyond(calls, found, source)
    outcomes += _build_all(source, late, options)
    warnings = [*_judge_failure(found.failure, source, problem)]

    builds: dict[str, Build] = {}
    any_built = any(isinstance(outcome, Build) for outcome in outcomes)
    for call, outcome in zip([*calls, *late], outcomes, strict=True):
        if isinstance(outcome, Build) and call.extension:
            builds.setdefault(outcome.key, outcome)
            place = SourceMap(source, call.extension, call.line).place
            warnings += map(place, hints.result_mismatches(call.extension))
            warnings += map(place, hints.overridden_arch(call.extension, options.arch))
        elif isinstance(outcome, Exception) and not any_built:
            raise outcome
        elif isinstance(outcome, CompileError):  # Another call may be there to take its place.
            warnings += outcome.diagnostics
        elif outcome or all(call.line != other.line for other in late):
            hint = None if problem else "If ModelNew's constructor makes it, give the problem too."
            message = "This call's extension was not built"
            warnings.append(source.at(call.line, message, str(outcome) if outcome else hint))
    return list(builds.values()), list(dict.fromkeys(warnings))


def _calls_beyond(calls: Sequence[Call], found: Findings, source: Source) -> list[Call]:
    """The calls that the import made and the syntax tree could not promise."""
    known = [call.extension.content() for call in calls if call.extension and call.certain]
    tries = [node for node in ast.walk(source.parse()) if isinstance(node, ast.Try)]
    caught = {line for node in tries for line in range(node.lineno, node.end_lineno or 0)}
    return [
        Call(line or 0, extension, certain=line not in caught)
        for line, extension in found.calls
        if extension.content() not in known
    ]


def _build_all(
    source: Source, calls: Sequence[Call], options: BuildOptions, to_load: bool = False
) -> list[Build | Exception | None]:
    """Raises the error of a certain call, and returns that of one that may not run or matter."""

    def one(call: Call) -> Build | Exception | None:
        try:
            if call.refusal:
                raise CompileError([call.refusal])
            return _build_one(source, call.line, call.extension, options, to_load)
        except (CompileError, ToolchainError) as error:
            if call.certain:
                raise
            return error

    if len(calls) < 2:
        return list(map(one, calls))
    pool, context = ThreadPoolExecutor(4), copy_context()  # It holds the caller's cancellation.
    try:
        return list(pool.map(lambda call: context.copy().run(one, call), calls))
    finally:
        pool.shutdown(cancel_futures=True)


def _build_one(
    source: Source, line: int, extension: Extension | None, options: BuildOptions, to_load: bool
) -> Build | None:
    if extension is None or extension.sycl_sources:
        return None
    runs_here = discovery.find_torch().has_cuda or not extension.has_cuda_unit
    try:
        return build(extension, options, to_load and runs_here)
    except BuildFailure as failure:
        raise SourceMap(source, extension, line).error(failure.faults, failure.log) from None


def _judge_failure(
    failure: ImportFailure | None, source: Source, problem: Source | None
) -> Iterable[Diagnostic]:
    """Raises if the import's failure would recur with a GPU, and else gives any warning."""
    if failure is None:
        return []
    text = f"{failure.kind}: {failure.message}"
    if failure.needs_gpu:
        message = "The file was imported only up to here, since it needs a GPU or its extension"
        return [source.at(failure.line, message)] if failure.stage != "construct" else []
    if failure.stage == "problem":
        raise _BadProblem(text)
    if failure.kind == "ModuleNotFoundError":
        for package in _GPU_PACKAGES:
            if f"'{package}'" in failure.message:
                raise ToolchainError(f"The solution needs {package}, which is not installed.")
    if failure.stage == "construct":  # Whether it can be made is for `check` to say.
        return [source.at(failure.line, text)] if problem else []
    hint = None
    if failure.kind == "NameError" and not problem:
        hint = "If the problem defines it, give the problem too (--problem)."
    elif failure.kind == "FileNotFoundError":
        hint = "Solutions run in an empty folder: start the path at Path(__file__).parent."
    raise CompileError([source.at(failure.line, text, hint)])
