"""The lint's warnings: code that may even pass, but does not do what its author meant."""

import ast
import re
from collections.abc import Iterator

from warpsmith.compiler.calls import is_main_block
from warpsmith.compiler.cpp import Code, Function, split
from warpsmith.compiler.cures import Finding
from warpsmith.compiler.diagnostics import Diagnostic
from warpsmith.compiler.extension import CUDA, Extension
from warpsmith.compiler.source import Source

_DEFAULT_STREAMS = r"0|NULL|nullptr|cudaStream(Default|Legacy|PerThread)|.*getDefaultCUDAStream.*"
_CPP_WAITS = r"\b(cuda(?:Device|Stream|Thread|Event)Synchronize|cudaMemcpy)\s*\(|\.(item)\s*[<(]"
_PYTHON_WAITS = {"synchronize", "item", "tolist", "cpu", "numpy"}
_WAIT_HINT = "It stalls the host on every call. Work on one stream is already in order."


def in_cuda(extension: Extension, tree: ast.Module) -> Iterator[Finding]:
    if not (code := extension.units.get(CUDA)):
        return
    mentioned = _python_mentions(tree)
    live = _reachable(extension, mentioned)
    for kernel in code.functions:
        if kernel.is_kernel and kernel.body and kernel.name not in live:
            hint = "Launch it from a function that ModelNew calls, or remove it."
            yield Finding(f"The kernel {kernel.name} is never launched", hint, CUDA, kernel.line)
    yield from _launches_off_stream(code)
    for wait in re.finditer(_CPP_WAITS, code.bare):
        line = code.line_at(wait.start())
        function = code.function_at(line)
        on_device_only = "DeviceToDevice" in code.bare[wait.end() :].partition(";")[0]
        if function and function.name in live and not on_device_only:
            message = f"{wait[1] or wait[2]} synchronises with the device"
            yield Finding(message, _WAIT_HINT, CUDA, line)


def in_python(source: Source, tree: ast.Module) -> Iterator[Diagnostic]:
    on_forward_path = _forward_path(tree)
    for node in (inner for function in on_forward_path for inner in ast.walk(function)):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _PYTHON_WAITS:
            assert isinstance(node.func, ast.Attribute)
            message = f"{node.func.attr}() in forward synchronises with the device"
            yield source.at(node.lineno, message, _WAIT_HINT)
    yield from _fallbacks(source, tree, on_forward_path)
    used = _python_mentions(tree)
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and _is_triton(node) and node.name not in used:
            hint = "Launch it from forward, or remove it."
            yield source.at(node.lineno, f"The kernel {node.name} is never launched", hint)


def _launches_off_stream(code: Code) -> Iterator[Finding]:
    for launch in re.finditer(r"<<<([^;]*?)>>>\s*\(", code.bare):
        stream = "".join(split(launch[1], "(){}[]")[3:][-1:]) or "0"
        if stream.isidentifier():
            value = re.search(rf"\b(?:cudaStream_t|auto)\s+{stream}\s*=\s*([^;]*?)\s*;", code.bare)
            stream = value[1] if value else stream
        made_here = re.search(rf"cudaStreamCreate\w*\(\s*&\s*{re.escape(stream)}", code.bare)
        line = code.line_at(launch.start())
        function = code.function_at(line)
        if (made_here or re.fullmatch(_DEFAULT_STREAMS, stream)) and not (
            function and function.on_device
        ):
            hint = (
                "Launch with <<<grid, block, 0, c10::cuda::getCurrentCUDAStream()>>>, "
                "from <c10/cuda/CUDAStream.h>."
            )
            yield Finding("This launch is not on PyTorch's current stream", hint, CUDA, line)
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


def _forward_path(tree: ast.Module) -> list[ast.FunctionDef]:
    """Each `forward` outside the reference model, and the file's functions that those name."""
    kept = (s for s in tree.body if getattr(s, "name", "") != "Model" and not is_main_block(s))
    functions = [n for s in kept for n in ast.walk(s) if isinstance(n, ast.FunctionDef)]
    path = [function for function in functions if function.name == "forward"]
    for function in path:  # It grows as we go.
        calls = (node.func for node in ast.walk(function) if isinstance(node, ast.Call))
        names = {getattr(callee, "attr", None) or getattr(callee, "id", None) for callee in calls}
        path += [f for f in functions if f.name in names - {"__init__"} and f not in path]
    return path


def _is_triton(function: ast.FunctionDef) -> bool:
    return any(re.match(r"(triton\.)?jit\b", ast.unparse(item)) for item in function.decorator_list)


def _fallbacks(
    source: Source, tree: ast.Module, path: list[ast.FunctionDef]
) -> Iterator[Diagnostic]:
    own = _own_kernel_names(tree)

    def launches(nodes: list[ast.stmt]) -> bool:
        calls = (n.func for node in nodes for n in ast.walk(node) if isinstance(n, ast.Call))
        return any(own & set(re.findall(r"\w+", ast.unparse(callee))) for callee in calls)

    def raises(nodes: list[ast.stmt]) -> bool:
        return any(isinstance(n, ast.Raise) for node in nodes for n in ast.walk(node))

    hint = "Let it raise: otherwise PyTorch may be what is checked and timed, not your kernel."
    for node in (n for s in tree.body if not is_main_block(s) for n in ast.walk(s)):
        if isinstance(node, ast.Try) and launches(node.body):
            for handler in node.handlers:
                if not raises(handler.body) and not launches(handler.body):
                    message = "If the kernel fails, this falls back to PyTorch silently"
                    yield source.at(handler.lineno, message, hint)
    for function in path:
        for block in (getattr(node, "body", None) for node in ast.walk(function)):
            for index, node in enumerate(block if isinstance(block, list) else []):
                if isinstance(node, ast.If):
                    returns = isinstance(node.body[-1], ast.Return)
                    other = node.orelse or (block[index + 1 :] if returns and block else [])
                    for kernel, plain in ((node.body, other), (other, node.body)):
                        if launches(kernel) and not launches(plain) and _computes(plain):
                            message = "One branch falls back to PyTorch silently"
                            yield source.at(node.lineno, message, hint)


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
                for target in node.targets:
                    bindings.append(
                        (getattr(target, "attr", None) or getattr(target, "id", ""), words)
                    )
    while fresh := {name for name, words in bindings if words & own} - own:
        own |= fresh
    return own


def _computes(nodes: list[ast.stmt]) -> bool:
    """Whether a branch works out a result, and does not just raise, allocate or pass one on."""
    if any(isinstance(node, ast.Raise) for node in nodes):
        return False
    idle = r"empty|zeros|contiguous|clone|cuda|to$|float$|view|reshape|print|warn"
    for node in (inner for statement in nodes for inner in ast.walk(statement)):
        if isinstance(node, ast.BinOp):
            return True
        method = isinstance(node, ast.Call) and getattr(node.func, "attr", None)
        if method and not re.match(idle, method):
            return True
    return False
