"""Imports a solution in a child process with no GPU, to see what only running it shows:
errors on import, and `load_inline` or `load` calls whose arguments are computed.

This is a convenience and no sandbox. The judge has that.
"""

import ast
import builtins
import contextlib
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from warpsmith.common.checkout import supply_helpers
from warpsmith.common.source import Source
from warpsmith.compiler.parse.extension import Extension
from warpsmith.compiler.parse.files import extension_from_json, from_load
from warpsmith.compiler.parse.load_inline_calls import Call, bound_names, is_main_block
from warpsmith.compiler.toolchain import process
from warpsmith.compiler.toolchain.discovery import find_torch

_PLAIN_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.ClassDef, ast.Expr, ast.FunctionDef, ast.Pass)
_USUAL_IMPORTS = {
    "torch.Tensor",
    "torch.autograd.Function",
    "torch.nn.Module",
    "torch.nn.Parameter",
    "torch.utils.cpp_extension.load",
    "torch.utils.cpp_extension.load_inline",
}
_USUAL_ATTRIBUTE = re.compile(
    r"(torch\.)?nn\.(Module|Parameter)"
    r"|torch\.(nn|Tensor|autograd(\.Function)?|utils(\.cpp_extension(\.load_inline)?)?)"
)
_KEPT = ("PATH", "HOME", "LANG", "LD_LIBRARY_PATH", "CUDA_HOME", "TORCH_CUDA_ARCH_LIST")


@dataclass(frozen=True)
class ImportFailure:
    stage: Literal["problem", "import", "construct"]
    kind: str
    message: str
    line: int | None
    needs_gpu: bool
    """It may only mean that the child had no GPU and no built extension."""


@dataclass(frozen=True)
class Findings:
    calls: list[tuple[int | None, Extension]]
    failure: ImportFailure | None


def is_plain(source: Source, calls: list[Call]) -> bool:
    """Whether the file only defines things and makes calls that we have read, as most do.

    Importing it would then cost seconds and show nothing new.
    """
    if not all(call.extension and call.certain for call in calls):
        return False
    read = {call.line for call in calls}
    bound = {*vars(builtins), "__file__"}
    for statement in source.parse().body:
        if is_main_block(statement):
            continue
        for node in _run_on_import(statement):
            match node:
                case ast.Import(names=names):
                    plain = all(_is_at_hand(alias.name) for alias in names)
                case ast.ImportFrom(module=module):
                    plain = all(_is_at_hand(module or "", alias.name) for alias in node.names)
                case ast.Attribute():
                    plain = bool(_USUAL_ATTRIBUTE.fullmatch(ast.unparse(node)))
                case ast.Name(id=name, ctx=ast.Load()):
                    plain = name in bound
                case ast.Call():
                    plain = node.lineno in read
                case ast.stmt():
                    plain = isinstance(node, _PLAIN_STATEMENTS)
                case _:
                    plain = not isinstance(node, ast.Div | ast.FloorDiv | ast.Subscript)
            if not plain:
                return False
        is_definition = isinstance(statement, ast.ClassDef | ast.FunctionDef)
        bound |= {getattr(statement, "name", "")} if is_definition else bound_names(statement)
    return source.is_cpp or "ModelNew" in bound


def _run_on_import(node: ast.AST) -> Iterator[ast.AST]:
    """The node and all within it, but for the bodies of functions."""
    pending = [node]
    while pending:
        yield (node := pending.pop())
        body = node.body if isinstance(node, ast.FunctionDef) else []
        pending += [child for child in ast.iter_child_nodes(node) if child not in body]


def _is_at_hand(module: str, name: str | None = None) -> bool:
    """Whether importing the module, or a name from it, is sure to work."""
    if name and module in sys.stdlib_module_names:
        return hasattr(sys.modules.get(module), name)
    if name:
        return f"{module}.{name}" in _USUAL_IMPORTS or _is_at_hand(f"{module}.{name}")
    package, *rest = module.split(".")
    path = find_torch().root.joinpath(*rest)
    in_torch = package == "torch" and (path.is_dir() or path.with_suffix(".py").exists())
    return in_torch or module in sys.stdlib_module_names


@contextlib.contextmanager
def dry_import(
    source: Source, problem: Source | None, deadline: float | None
) -> Iterator[Callable[[], Findings]]:
    """Starts the child, and gives a function that waits for its findings."""
    environment = {name: os.environ[name] for name in _KEPT if name in os.environ}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONDONTWRITEBYTECODE": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
    command = [sys.executable, "-c", f"from {__name__} import _child; _child()"]
    with tempfile.TemporaryDirectory(prefix="warpsmith-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        files = [file and [file.text, file.path and str(file.path)] for file in (source, problem)]
        (folder / "request.json").write_text(json.dumps(files))
        with process.started(command, folder, subprocess.DEVNULL, environment) as child:

            def findings() -> Findings:
                status = process.wait(child, deadline)
                try:
                    reply = json.loads((folder / "reply.json").read_text())
                    calls = [(line, extension_from_json(fields)) for line, fields in reply["calls"]]
                    failure = reply["failure"] and ImportFailure(**reply["failure"])
                    return Findings(calls, failure)
                except (OSError, ValueError, LookupError, TypeError):
                    message = f"importing the file ended the process with status {status}"
                    return Findings([], ImportFailure("import", "Crash", message, None, False))

            yield findings


class _Unbuilt:
    """Stands in for the module that `load_inline` would return."""

    called = False

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)

        def function(*args: object, **kwargs: object) -> None:
            _Unbuilt.called = True
            raise RuntimeError(f"{name} can't be called here")

        return function


def _child() -> None:
    os.nice(5)  # The compilers run meanwhile, and if they fail nobody waits for us.
    import torch
    from torch.utils import cpp_extension

    import warpsmith.compiler

    folder = Path.cwd()
    request = json.loads((folder / "request.json").read_text())
    source, problem = (item and Source(item[0], item[1] and Path(item[1])) for item in request)
    reply: dict[str, Any] = {"calls": [], "failure": None}

    def record(make: Any, *args: Any, stock_build: bool = False, **kwargs: Any) -> _Unbuilt:
        if (extension := make(*args, **kwargs)) is None:
            return _Unbuilt()
        lines = (frame.lineno for frame in inspect.stack(0) if frame.filename == source.filename)
        reply["calls"].append([next(lines, None), extension.to_json()])
        _Unbuilt.called |= not extension.is_python_module  # Its operators will be missed.
        return _Unbuilt()

    cpp_extension.load_inline = warpsmith.compiler.load_inline = partial(record, Extension)
    cpp_extension.load = warpsmith.compiler.load = partial(record, partial(from_load, source.path))
    module = type(sys)("solution")
    sys.modules[module.__name__] = module
    names = vars(module)
    names["Model"] = torch.nn.Module  # A solution may extend the problem's.
    stage = "problem"
    try:
        for stage, file in (("problem", problem), ("import", source)):  # noqa: B007
            if file:
                names.pop("ModelNew", None)
                names["__file__"] = file.filename
                sys.path[:0] = [str(file.path.parent)] if file.path else []
                names |= supply_helpers(file)
                exec(compile(file.text, file.filename, "exec", dont_inherit=True), names)
        if "ModelNew" not in names:
            raise LookupError("the file defines no ModelNew")
        stage = "construct"
        with torch.device("meta"):  # Weights take neither time nor memory.
            names["ModelNew"](*(names["get_init_inputs"]() if problem else []))
    except BaseException as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == source.filename]
        words = ("cuda", "gpu", "nvidia", "active driver", "meta")
        plain = isinstance(error, NameError | ModuleNotFoundError | TypeError | ValueError)
        about_gpu = not plain and any(word in str(error).lower() for word in words)
        reply["failure"] = {
            "stage": stage,
            "kind": type(error).__name__,
            "message": str(error).strip().partition("\n")[0][:300],
            "line": lines[-1] if lines else None,
            "needs_gpu": _Unbuilt.called or about_gpu,
        }
    text = json.dumps(reply, default=str)
    (folder / "reply.json").write_text(text)
    os._exit(0)  # The solution's threads and exit handlers are not waited for.
