"""Reads a file's `load_inline` and `load` calls from its syntax tree, without running any of it."""

import ast
import operator
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from warpsmith.common.diagnostics import Diagnostic
from warpsmith.common.source import MAX_BYTES, Source
from warpsmith.compiler.parse.extension import Extension
from warpsmith.compiler.parse.files import from_solution

_OPERATORS: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_STRING_METHODS = {"format", "join", "lstrip", "replace", "rstrip", "split", "strip"}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "dedent": textwrap.dedent,
    "textwrap.dedent": textwrap.dedent,
    "str": str,
}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Call:
    line: int
    extension: Extension | None
    """None if its arguments are known only at run time, or are refused."""
    certain: bool
    """It runs whenever the file is imported and `ModelNew` is made, and nothing catches errors."""
    refusal: Diagnostic | None = None


class _Unknown(Exception):
    """The value is known only at run time."""


def find_calls(source: Source) -> list[Call]:
    """Raises `CompileError` if the file does not parse."""
    tree = source.parse()
    if source.is_cpp:
        extension, line = from_solution(source)
        return [Call(line or 0, extension, certain=True)]
    return sorted(_Reader(source, tree).scope(tree.body, {}, True), key=lambda call: call.line)


def load_names(tree: ast.Module) -> set[str]:
    """The names under which the file imports the `load` that builds extensions."""
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    ours = (i for i in imports if i.module in ("torch.utils.cpp_extension", "warpsmith.compiler"))
    return {alias.asname or "load" for i in ours for alias in i.names if alias.name == "load"}


def is_load(function: ast.expr, names: set[str]) -> bool:
    if isinstance(function, ast.Attribute) and function.attr == "load":
        return ast.unparse(function.value).endswith("cpp_extension")
    return isinstance(function, ast.Name) and function.id in names


def is_main_block(node: ast.AST) -> bool:
    test = node.test if isinstance(node, ast.If) else None
    return isinstance(test, ast.Compare) and bool(
        re.fullmatch(r"__name__ == '__main__'|'__main__' == __name__", ast.unparse(test))
    )


def bound_names(node: ast.AST) -> set[str]:
    """Every name that anything within the node assigns, defines or imports."""
    names = set()
    for inner in ast.walk(node):
        if isinstance(inner, ast.Name) and not isinstance(inner.ctx, ast.Load):
            names.add(inner.id)
        elif isinstance(inner, _DEFINITIONS):
            names.add(inner.name)
        elif isinstance(inner, ast.alias):
            names.add((inner.asname or inner.name).partition(".")[0])
        elif isinstance(inner, ast.arg):
            names.add(inner.arg)
    return names


class _Reader:
    def __init__(self, source: Source, tree: ast.Module) -> None:
        self.source = source
        self.loaders = {"load_inline"}
        self.file_loaders = load_names(tree)
        self.rebound: set[str] = set()  # By a function, at a time that we can't know.
        self.mutable: set[str] = set()  # A list or dict of this name may be changed in place.
        for node in ast.walk(tree):
            if isinstance(node, ast.alias) and node.name == "load_inline" and node.asname:
                self.loaders.add(node.asname)
            elif isinstance(node, ast.FunctionDef) and node.name == "load_inline":
                self.loaders.discard("load_inline")
            elif isinstance(node, ast.Global | ast.Nonlocal):
                self.rebound.update(node.names)
            elif isinstance(node, ast.Attribute | ast.Subscript):
                self.mutable.update([node.value.id] if isinstance(node.value, ast.Name) else [])

    def scope(self, body: list[ast.stmt], values: dict[str, Any], certain: bool) -> Iterator[Call]:
        """The calls in a module, class or function. Definitions see its names' last values."""
        later: list[ast.stmt] = []
        yield from self._block(body, values, certain, later)
        names = Counter(getattr(node, "name", "") for node in later)
        for node in later:
            assert isinstance(node, _DEFINITIONS)
            is_class = isinstance(node, ast.ClassDef)
            inner = {name: values[name] for name in values.keys() - bound_names(node)}
            runs = node.name == ("ModelNew" if is_class else "__init__") and node in body
            yield from self.scope(node.body, inner, certain and runs and names[node.name] == 1)

    def _block(
        self, body: list[ast.stmt], values: dict[str, Any], certain: bool, later: list[ast.stmt]
    ) -> Iterator[Call]:
        for statement in body:
            if is_main_block(statement):
                continue
            if isinstance(statement, _DEFINITIONS):
                later.append(statement)
                values.pop(statement.name, None)
                continue
            blocks = list(_blocks(statement))
            if blocks:
                for name in bound_names(statement):
                    values.pop(name, None)
                for block in blocks:
                    yield from self._block(block, dict(values), False, later)
                certain &= not any(isinstance(n, ast.Return) for n in ast.walk(statement))
                continue
            for node in ast.walk(statement):
                if isinstance(node, ast.Call) and self._is_loader(node.func):
                    direct = node is getattr(statement, "value", None)
                    yield self._call(node, values if direct else {}, certain and direct)
                elif isinstance(node, ast.Call) and is_load(node.func, self.file_loaders):
                    yield Call(node.lineno, None, False)  # Only running it shows its files.
            self._assign(statement, values)

    def _is_loader(self, function: ast.expr) -> bool:
        if isinstance(function, ast.Attribute):
            return function.attr == "load_inline"
        return isinstance(function, ast.Name) and function.id in self.loaders

    def _call(self, node: ast.Call, values: dict[str, Any], certain: bool) -> Call:
        try:
            args, kwargs = _arguments(node, values)
        except _Unknown:
            return Call(node.lineno, None, certain)
        kwargs.pop("stock_build", None)
        try:
            return Call(node.lineno, Extension(*args, **kwargs), certain)
        except (TypeError, ValueError) as error:
            message = str(error).replace("Extension.__init__", "load_inline")
            return Call(node.lineno, None, certain, self.source.at(node.lineno, message))

    def _assign(self, statement: ast.stmt, values: dict[str, Any]) -> None:
        known = {}
        match statement:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ):
                known[name] = value
            case ast.AugAssign(target=ast.Name(id=name) as target, op=op, value=value):
                known[name] = ast.BinOp(target, op, value)
        for name in bound_names(statement):
            try:
                result = _evaluate(known[name], values)
            except (_Unknown, KeyError):
                values.pop(name, None)
                continue
            values[name] = result
            if name in self.rebound or (name in self.mutable and isinstance(result, list | dict)):
                del values[name]


def _blocks(statement: ast.AST) -> Iterator[list[ast.stmt]]:
    for name in ("body", "orelse", "finalbody"):
        if block := getattr(statement, name, None):
            yield block
    for part in [*getattr(statement, "handlers", []), *getattr(statement, "cases", [])]:
        yield part.body


def _arguments(call: ast.Call, values: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    kwargs: dict[str, Any] = {}
    for keyword in call.keywords:
        value = _evaluate(keyword.value, values)
        if not (keyword.arg or isinstance(value, dict)):
            raise _Unknown
        kwargs.update({keyword.arg: value} if keyword.arg else value)
    return [_evaluate(argument, values) for argument in call.args], kwargs


def _evaluate(node: ast.expr, values: dict[str, Any]) -> Any:
    try:
        value = _value(node, values)
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise _Unknown from None
    if _size(value) > MAX_BYTES or (isinstance(value, int) and value.bit_length() > 128):
        raise _Unknown
    return value


def _value(node: ast.expr, values: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=name):
            return values[name]
        case ast.List(elts=items):
            return [_evaluate(item, values) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_evaluate(item, values) for item in items)
        case ast.Dict(keys=keys, values=items) if None not in keys:
            pairs = zip(filter(None, keys), items, strict=True)
            return {_evaluate(key, values): _evaluate(item, values) for key, item in pairs}
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate(operand, values)
        case ast.JoinedStr(values=parts):
            return "".join(_evaluate(part, values) for part in parts)
        case ast.FormattedValue(value=inner, conversion=-1, format_spec=spec):
            pattern = _evaluate(spec, values) if spec else ""
            _refuse_if_large(f"{{:{pattern}}}", ())
            return format(_evaluate(inner, values), pattern)
        case ast.BinOp(left=left, op=op, right=right):
            a, b = _evaluate(left, values), _evaluate(right, values)
            if isinstance(op, ast.Mult) and not all(isinstance(x, int | float) for x in (a, b)):
                raise _Unknown
            if isinstance(op, ast.Mod) and isinstance(a, str):
                _refuse_if_large(a, b)
            return _OPERATORS[type(op)](a, b)
        case ast.Call(func=function) if ast.unparse(function) in _FUNCTIONS:
            return _FUNCTIONS[ast.unparse(function)](*_arguments(node, values)[0])
        case ast.Call(func=ast.Attribute(value=owner, attr=method)) if method in _STRING_METHODS:
            text, (args, kwargs) = _evaluate(owner, values), _arguments(node, values)
            _refuse_if_large(text, [args, kwargs])
            return getattr(str, method)(text, *args, **kwargs)
    raise _Unknown


def _refuse_if_large(text: str, filling: object) -> None:
    """The file is not trusted: it must not fill our memory, or reach beyond plain values."""
    if len(text) * _size(filling) > 50 * MAX_BYTES:
        raise _Unknown
    if re.search(r"%[-+#0 ]*\.?(\d{4}|\*)|\{\w*(!\w)?:[^{}\s]*(\d{4}|\{)|\{\w*[.\[]_", text):
        raise _Unknown


def _size(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return 100 + sum(map(_size, value))
    return len(value) + 1 if isinstance(value, str | bytes) else 1
