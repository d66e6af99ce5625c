"""Lint rules that warn of code that may pass, but does not do what its author meant."""

import ast
import builtins
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from warpsmith.common.diagnostics import Diagnostic
from warpsmith.common.source import Source
from warpsmith.compiler.explain.hints import Finding
from warpsmith.compiler.parse.cpp import Code, Function, closing, split
from warpsmith.compiler.parse.extension import Extension, is_cuda
from warpsmith.compiler.parse.load_inline_calls import is_main_block

_OTHER_STREAMS = (
    r"0|NULL|nullptr|cudaStream(Default|Legacy|PerThread)|.*get(DefaultCUDAStream|StreamFromPool).*"
)
_CPP_WAITS = (
    r"\b(cuda(?:Device|Stream|Thread|Event)Synchronize|cudaMemcpy)\s*\("
    r"|(?:\.|cuda::)(item|cpu|(?:device_|stream_)?synchronize)\s*[<(]"
)
_LAUNCH = re.compile(r"<<<(?P<chevrons>[^;]*?)>>>\s*\(|\bcudaLaunch(?:Cooperative)?Kernel\s*\(")
_CALLED_BY_TORCH = {"ModelNew", "forward", "backward", "setup_context", "jvp", "vmap"}
_PYTHON_WAITS = {"synchronize", "item", "tolist", "cpu", "numpy"}
_WAIT_HINT = "It stalls the host on every call. Work on one stream is already in order."


def in_cuda(extension: Extension, tree: ast.Module) -> Iterator[Finding]:
    if not extension.has_cuda_unit:
        return
    live = _reachable(extension, _live_names(tree))
    for file, code in extension.units.items():
        for kernel in code.functions:
            if kernel.is_kernel and kernel.body and kernel.name not in live:
                message = f"The kernel {kernel.name} is never launched"
                hint = "Launch it from a function that the model calls, or remove it."
                yield Finding(message, hint, file, kernel.line)
        if is_cuda(file):
            yield from _launches_off_stream(code, file)
        for wait in re.finditer(_CPP_WAITS, code.bare):
            line = code.line_at(wait.start())
            function = code.function_at(line)
            runs = function.name in live if function else code.macro_at(line)
            if (
                runs
                and "DeviceToDevice" not in code.bare[wait.end() : code.bare.find(";", wait.end())]
            ):
                message = f"{wait[1] or wait[2]} synchronises with the device"
                yield Finding(message, _WAIT_HINT, file, line)


def in_python(source: Source, tree: ast.Module) -> Iterator[Diagnostic]:
    on_forward_path = _forward_path(tree)
    for node in (inner for function in on_forward_path for inner in ast.walk(function)):
        if isinstance(node, ast.Call) and (name := _last_name(node.func)) in _PYTHON_WAITS:
            message = f"{name}() in forward synchronises with the device"
            yield source.at(node.lineno, message, _WAIT_HINT)
    yield from _fallbacks(source, tree, on_forward_path)
    used = _live_names(tree)
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and _is_triton(node) and node.name not in used:
            hint = "Launch it from forward, or remove it."
            yield source.at(node.lineno, f"The kernel {node.name} is never launched", hint)


def _launches_off_stream(code: Code, file: str) -> Iterator[Finding]:
    assigned = re.findall(r"\b(?:cudaStream_t|auto)\s+(\w+)\s*=\s*([^;]*?)\s*;", code.bare)
    values = dict(reversed(assigned))
    made_here = set(re.findall(r"cudaStreamCreate\w*\(\s*&\s*(\w+)", code.bare))
    for launch in _LAUNCH.finditer(code.bare):
        if launch["chevrons"] is None:
            settings, before = code.bare[launch.end() : closing(code.bare, launch.end() - 1)], 5
        else:
            settings, before = launch["chevrons"], 3
        stream = "".join(split(settings, "(){}[]")[before:][-1:]) or "0"
        stream = values.get(stream, stream)
        line = code.line_at(launch.start())
        function = code.function_at(line)
        if line in code.conditional or (function and function.on_device):
            continue
        if re.split(r"\W", stream)[0] in made_here or re.fullmatch(_OTHER_STREAMS, stream):
            hint = (
                "Launch with <<<grid, block, 0, c10::cuda::getCurrentCUDAStream()>>>, "
                "from <c10/cuda/CUDAStream.h>."
            )
            yield Finding("This launch is not on PyTorch's current stream", hint, file, line)
            return  # The rest are nearly always the same.


def _reachable(extension: Extension, mentioned: set[str]) -> set[str]:
    """The C++ names that a call from Python can lead to."""
    code = extension.everything
    rows = code.bare.split("\n")
    definitions = [function for function in code.functions if function.body]

    def words(function: Function) -> set[str]:
        assert function.body
        return set(
            re.findall(r"\w+", " ".join(rows[function.body.start - 1 : function.body.stop - 1]))
        )

    # Macros, classes and hand-written bindings may lead anywhere, so they count as roots.
    declared = {line for f in code.functions for line in f.body or [f.line]}
    elsewhere = (row for line, row in enumerate(rows, 1) if line not in declared)
    roots = set(re.findall(r"\w+", " ".join(elsewhere)))
    roots |= {name for name in extension.exports if name in mentioned or "getattr" in mentioned}
    if "##" in code.bare:
        roots.update(code.words)
    live: set[str] = set()
    while fresh := roots - live:
        live |= fresh
        roots = {word for f in definitions if f.name in fresh for word in words(f)}
    return live


def _python_mentions(tree: ast.Module) -> set[str]:
    nodes = [
        n for statement in tree.body if not is_main_block(statement) for n in ast.walk(statement)
    ]
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return attributes | {node.id for node in nodes if isinstance(node, ast.Name)}


def _live_names(tree: ast.Module) -> set[str]:
    """The names read by code that can run. A definition or an alias counts once it is read."""
    live, waiting = set(_CALLED_BY_TORCH), list[tuple[str, ast.AST]]()
    pending: list[ast.AST] = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            live.add(_last_name(node))
        # A base class that we can't see may call any method.
        bases = node.bases if isinstance(node, ast.ClassDef) else []
        overrides = any(_last_name(base) not in ("Module", "Function") for base in bases)
        for child in ast.iter_child_nodes(node):
            if (name := _defined_name(child)) and not overrides:
                waiting.append((name, child))
            elif not is_main_block(child):
                pending.append(child)
        if not pending:
            by_string = live & {"getattr", "globals"}
            pending = [child for name, child in waiting if name in live or by_string]
            waiting = [item for item in waiting if item[0] not in live and not by_string]
    return live


def _defined_name(node: ast.AST) -> str | None:
    """The name of a definition or an alias that does nothing until something reads it."""
    match node:
        case ast.Assign(targets=[target], value=ast.Name() | ast.Attribute()):
            return _last_name(target)
        case ast.FunctionDef() if _is_triton(node):
            return node.name
        case ast.FunctionDef(decorator_list=[]) | ast.ClassDef(decorator_list=[]):
            return None if node.name.startswith("__") else node.name
    return None


def _last_name(node: ast.AST) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _forward_path(tree: ast.Module) -> list[ast.FunctionDef]:
    """Each `forward` outside the reference model, and the file's functions that those name."""
    kept = (s for s in tree.body if getattr(s, "name", "") != "Model" and not is_main_block(s))
    functions = [n for s in kept for n in ast.walk(s) if isinstance(n, ast.FunctionDef)]
    unvisited = defaultdict(list)
    for function in functions:
        unvisited[function.name].append(function)
    unvisited.pop("__init__", None)
    path = unvisited.pop("forward", [])
    for function in path:  # It grows as we go.
        for call in (node for node in ast.walk(function) if isinstance(node, ast.Call)):
            path += unvisited.pop(_last_name(call.func), [])
    return path


def _is_triton(function: ast.FunctionDef) -> bool:
    return any(re.match(r"(triton\.)?jit\b", ast.unparse(item)) for item in function.decorator_list)


def _fallbacks(
    source: Source, tree: ast.Module, path: list[ast.FunctionDef]
) -> Iterator[Diagnostic]:
    own = _own_kernel_names(tree)

    def launches(nodes: Sequence[ast.AST]) -> bool:
        calls = (n.func for node in nodes for n in ast.walk(node) if isinstance(n, ast.Call))
        return any(own & set(re.findall(r"\w+", ast.unparse(callee))) for callee in calls)

    def raises(nodes: list[ast.stmt]) -> bool:
        return any(isinstance(n, ast.Raise) for node in nodes for n in ast.walk(node))

    swallowed = "If the kernel fails, this falls back to PyTorch silently"
    hint = "Let it raise: otherwise PyTorch may be what is checked and timed, not your kernel."
    for node in (n for s in tree.body if not is_main_block(s) for n in ast.walk(s)):
        if isinstance(node, ast.Try) and launches(node.body):
            for handler in node.handlers:
                if not raises(handler.body) and not launches(handler.body):
                    yield source.at(handler.lineno, swallowed, hint)
        elif isinstance(node, ast.With) and launches(node.body):
            managers = (getattr(item.context_expr, "func", item) for item in node.items)
            if "suppress" in map(_last_name, managers):
                yield source.at(node.lineno, swallowed, hint)

    def branch(nodes: Sequence[ast.AST]) -> _Branch:
        return _Branch(
            launches(nodes), _computes(nodes), any(isinstance(n, ast.Raise) for n in nodes)
        )

    for line, first, second in (fork for function in path for fork in _forks(function, branch)):
        for kernel, plain in ((first, second), (second, first)):
            if kernel.launches and plain.computes and not (plain.launches or plain.raises):
                yield source.at(line, "One branch falls back to PyTorch silently", hint)


class _Branch(NamedTuple):
    launches: bool = False
    computes: bool = False
    raises: bool = False


def _forks(
    function: ast.FunctionDef, branch: Callable[[Sequence[ast.AST]], _Branch]
) -> Iterator[tuple[int, _Branch, _Branch]]:
    """The line and the two branches of each `if`. What follows an early return is a branch."""
    for outer in ast.walk(function):
        if isinstance(outer, ast.IfExp):
            yield outer.lineno, branch([outer.body]), branch([outer.orelse])
            continue
        for block in (getattr(outer, name, None) for name in ("body", "orelse")):
            rest, forks = _Branch(), []
            for node in reversed(block) if isinstance(block, list) else ():
                if isinstance(node, ast.If):
                    after = rest if isinstance(node.body[-1], ast.Return) else _Branch()
                    forks.append(
                        (
                            node.lineno,
                            branch(node.body),
                            branch(node.orelse) if node.orelse else after,
                        )
                    )
                rest = _Branch(*map(operator.or_, rest, branch([node])))
            yield from reversed(forks)


def _own_kernel_names(tree: ast.Module) -> set[str]:
    """The Python names that stand for an extension, a Triton kernel, or a function using one."""
    own = {"load_inline"}
    bindings: list[tuple[str, set[str]]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name not in ("__init__", "forward"):
            own.update([node.name] if _is_triton(node) else [])
            bindings.append((node.name, _python_mentions(ast.Module(node.body, []))))
        elif isinstance(node, ast.Assign):
            # The result of a launch is a tensor, and no kernel.
            value = node.value.func if isinstance(node.value, ast.Call) else node.value
            if value is node.value or "load" in ast.unparse(value):
                words = _python_mentions(ast.Module([ast.Expr(value)], []))
                bindings += [(_last_name(target), words) for target in node.targets]
    while fresh := {name for name, words in bindings if words & own} - own:
        own |= fresh
    return own


def _computes(nodes: Sequence[ast.AST]) -> bool:
    """Whether a branch works out a result, and does not just allocate or pass one on."""
    idle = r"empty|zeros|contiguous|clone|cuda|to$|float$|view|reshape|print|warn"
    for node in (inner for statement in nodes for inner in ast.walk(statement)):
        if isinstance(node, ast.BinOp):
            return True
        method = isinstance(node, ast.Call) and _last_name(node.func)
        is_builtin = isinstance(getattr(node, "func", None), ast.Name) and method in vars(builtins)
        if method and not is_builtin and not re.match(idle, method):
            return True
    return False
