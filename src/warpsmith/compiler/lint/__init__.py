"""Finds known mistakes in a solution from its syntax tree, with no compiler and no torch."""

import ast
import inspect
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from warpsmith.common.diagnostics import CompileError, Diagnostic
from warpsmith.common.report import Report, Status
from warpsmith.common.source import Source
from warpsmith.compiler.explain import hints
from warpsmith.compiler.explain.hints import Finding
from warpsmith.compiler.explain.source_map import SourceMap
from warpsmith.compiler.lint import rules
from warpsmith.compiler.parse.extension import Extension
from warpsmith.compiler.parse.load_inline_calls import bound_names, find_calls, is_main_block
from warpsmith.compiler.shim import headers
from warpsmith.compiler.toolchain.discovery import find_torch

_MOST = 20  # Errors, and warnings, for each call.
_DECLARES = r"#\s*define|using|struct|float|double|int|long|short|unsigned|auto|\w+_t"


@dataclass(frozen=True, kw_only=True)
class LintReport(Report):
    """Its diagnostics will stop the solution from building. Its warnings will not."""


def lint(source: Source, problem: Source | None = None) -> LintReport:
    try:
        if problem:
            problem.parse()
    except CompileError as error:
        return LintReport(status=Status.BAD_PROBLEM, message=f"The problem fails: {error}")
    try:
        tree, calls = source.parse(), find_calls(source)
    except CompileError as error:
        return _report(list(error.diagnostics), [])

    errors = model_faults(source, problem)
    warnings = list(rules.in_python(source, tree))
    for call in calls:
        errors += filter(None, [call.refusal])
        if extension := call.extension:
            source_map = SourceMap(source, extension, call.line)
            faults = [*hints.module_faults(extension), *hints.export_faults(extension)]
            errors += _placed(source_map, [*faults, *_missing_headers(extension)])
            suspect = [*hints.result_mismatches(extension), *_borrowed_limits(extension)]
            warnings += _placed(source_map, [*suspect, *rules.in_cuda(extension, tree)])
            # These decide the route even where the preprocessor would skip them.
            warnings += map(source_map.place, itertools.islice(_slow_route(extension), _MOST))
        elif not call.refusal:
            message = "This call's arguments are computed, so its C++ was not read"
            warnings.append(source.at(call.line, message, "Use compile, which runs the file."))
    return _report(errors, warnings)


def model_faults(source: Source, problem: Source | None) -> list[Diagnostic]:
    """That there is no `ModelNew`, or that its constructor does not fit the problem's."""
    if source.is_cpp:  # It has the problem's constructor.
        return []
    body = [statement for statement in source.parse().body if not is_main_block(statement)]
    if not {"ModelNew", "*"} & bound_names(ast.Module(body, [])):
        hint = "Define class ModelNew(nn.Module), with the constructor and forward of Model."
        return [Diagnostic(None, "The file defines no ModelNew", hint)]
    misfit = constructor_misfit(source, problem) if problem else None
    return [misfit] if misfit else []


def constructor_misfit(source: Source, problem: Source) -> Diagnostic | None:
    """Why `ModelNew(*get_init_inputs())` must fail, if the two syntax trees show that it must."""
    theirs = problem.parse()
    model, reference = _last(source.parse(), "ModelNew"), _last(theirs, "Model")
    if not isinstance(model, ast.ClassDef) or model.decorator_list:
        return None
    own, wanted = _last(model, "__init__"), reference and _last(reference, "__init__")
    if isinstance(own, ast.FunctionDef) and not own.decorator_list:
        signature = _signature(own.args)
    elif own is None and all(ast.unparse(base).endswith("nn.Module") for base in model.bases):
        signature = inspect.signature(lambda self: None)
    else:
        return None
    for count in (counts := _init_input_counts(theirs, wanted)):
        try:
            signature.bind(*range(count + 1))
        except TypeError:
            continue
        return None
    if not counts:
        return None
    given = (
        f"{counts[0]} argument{'s' * (counts[0] != 1)}" if len(counts) == 1 else "other arguments"
    )
    head = ast.unparse(wanted.args) if isinstance(wanted, ast.FunctionDef) else "self"
    message = f"ModelNew's constructor does not fit the problem, which passes {given}"
    return source.at((own or model).lineno, message, f"Write: def __init__({head}):")


def _placed(source_map: SourceMap, findings: list[Finding]) -> list[Diagnostic]:
    sure = (f for f in findings if not f.file or source_map.extension.is_compiled(f.file, f.line))
    return [source_map.place(finding) for finding in itertools.islice(sure, _MOST)]


def _report(errors: list[Diagnostic], warnings: list[Diagnostic]) -> LintReport:
    errors, warnings = (
        sorted(dict.fromkeys(found), key=lambda item: item.line or 0)
        for found in (errors, warnings)
    )
    counts = [
        f"{len(found)} {noun}{'s' * (len(found) > 1)}"
        for found, noun in ((errors, "error"), (warnings, "warning"))
        if found
    ]
    return LintReport(
        status=Status.COMPILE_ERROR if errors else Status.PASS,
        message=f"Found {' and '.join(counts) or 'no known mistake'}.",
        diagnostics=tuple(errors),
        warnings=tuple(warnings),
    )


def _uses(extension: Extension) -> Iterator[tuple[hints.Header, str, str, int]]:
    """Each unit's first use of a name whose header we know, unless the code defines the name."""
    everything = extension.everything
    flags = " ".join([*extension.cflags, *extension.cuda_cflags])
    if "include" in flags:
        return
    for file, code in extension.units.items():
        text = re.sub(r"(?m)^[ \t]*#(?!\s*define).*", lambda row: " " * len(row[0]), code.bare)
        for entry in hints.HEADERS:
            # As a type or a value, and not as a variable called `half`.
            for use in re.finditer(
                rf"\b(?!half2?\b(?!\s*\*?\s+[A-Za-z_]\w*\s*[,;)=\[]))({entry.names})\b", text
            ):
                declared = rf"(?:{_DECLARES})\s+{use[0]}\b"
                if use[0] in flags or re.search(declared, everything.bare):
                    continue
                if extension.is_compiled(file, line := code.line_at(use.start())):
                    yield entry, use[0], file, line
                    break


def _missing_headers(extension: Extension) -> Iterator[Finding]:
    for _, name, file, line in _uses(extension):
        superfluous = name == "PYBIND11_MODULE" and extension.functions is not None
        if (header := hints.header_for(name, extension, file)) and not superfluous:
            yield hints.without_header(name, header, extension, file, line)


def _borrowed_limits(extension: Extension) -> Iterator[Finding]:
    """Whether PyTorch's headers bring <cfloat> varies with the versions of it and of CUDA."""
    if {"cfloat", "float.h"} & set(extension.everything.includes):
        return
    for entry, name, file, line in _uses(extension):
        if entry.header == "cfloat" and not hints.header_for(name, extension, file):
            message = f"{name} is used without its header, and builds only if another brings it"
            yield Finding(message, hints.add_header(entry.header, extension, file), file, line)


def _slow_route(extension: Extension) -> Iterator[Finding]:
    hint = "Do without it, and the build takes seconds."
    for reason, text in headers.obstacles(extension, find_torch()).items():
        message = f"The build will take a minute or more, with PyTorch's own headers: {reason}"
        places = ((file, code.text.find(text)) for file, code in extension.units.items() if text)
        file, at = next(((file, at) for file, at in places if at >= 0), (None, 0))
        yield Finding(message, hint, file, extension.units[file].line_at(at) if file else 0)


def _last(scope: ast.AST, name: str) -> ast.stmt | None:
    """The last statement of a module or class that binds a name."""
    for statement in reversed(getattr(scope, "body", [])):
        assert isinstance(statement, ast.stmt)
        is_definition = isinstance(statement, ast.ClassDef | ast.FunctionDef)
        names = {getattr(statement, "name", "")} if is_definition else bound_names(statement)
        if name in names:
            return statement
    return None


def _signature(arguments: ast.arguments) -> inspect.Signature:
    parameter = inspect.Parameter
    positional = [*arguments.posonlyargs, *arguments.args]
    required = len(positional) - len(arguments.defaults)
    parameters = [
        parameter(
            f"p{i}", parameter.POSITIONAL_ONLY, default=parameter.empty if i < required else 0
        )
        for i in range(len(positional))
    ]
    if arguments.vararg:
        parameters.append(parameter("rest", parameter.VAR_POSITIONAL))
    if None in arguments.kw_defaults:
        parameters.append(parameter("needed", parameter.KEYWORD_ONLY))
    return inspect.Signature(parameters)


def _init_input_counts(problem: ast.Module, constructor: ast.AST | None) -> list[int]:
    """How many arguments the problem may pass: those it lists, else any that `Model` takes."""
    function = _last(problem, "get_init_inputs")
    returns = [n.value for n in ast.walk(function or ast.Pass()) if isinstance(n, ast.Return)]
    match returns:
        case [ast.List(elts=items) | ast.Tuple(elts=items)]:
            if not any(isinstance(item, ast.Starred) for item in items):
                return [len(items)]
    if not isinstance(constructor, ast.FunctionDef) or constructor.args.vararg:
        return []
    most = len(constructor.args.posonlyargs) + len(constructor.args.args) - 1
    return list(range(most - len(constructor.args.defaults), most + 1))
