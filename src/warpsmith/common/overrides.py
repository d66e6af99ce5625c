"""`--set NAME=VALUE`: changes a constant in a file's text, so that all derived from it follows."""

import ast
import builtins
from collections.abc import Iterator

from warpsmith.common.diagnostics import CompileError, shorten
from warpsmith.common.report import UsageError
from warpsmith.common.source import Source

_Assignment = ast.Assign | ast.AnnAssign | ast.AugAssign


def split_override(override: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in override.partition("="))
    if not name.isidentifier() or not value or not value.isprintable():
        raise UsageError(f"--set takes NAME=VALUE, not {shorten(override, 60)!r}")
    return name, value


def apply_override(source: Source, override: str) -> Source:
    """Every line keeps its number. A file that does not parse is left for the judge to report."""
    name, value = split_override(override)
    try:
        statements = list(_at_module_level(source.parse()))
    except CompileError:
        return source
    assignments = [node for node in statements if isinstance(node, _Assignment) and node.value]
    targets = [node for node in assignments if name in _bound(node)]
    if not targets:
        known = ", ".join(dict.fromkeys(name for node in assignments for name in _bound(node)))
        where = source.path.name if source.path else "the problem"
        raise UsageError(f"--set: {where} has no constant {name}; it has {known[:300] or 'none'}")
    earlier = statements[: statements.index(targets[0])]
    code = _as_code(name, value, targets[-1], {n for node in earlier for n in _bound(node)})
    lines = [line.encode() for line in source.lines]  # The tree's columns count bytes.
    for node in reversed(targets):
        row = (node.end_lineno or 1) - 1
        before, after = lines[row][: node.end_col_offset], lines[row][node.end_col_offset :]
        setting = f"{name} = {code}".encode()
        alone = node.lineno == node.end_lineno and _bound(node) == [name]
        if alone:
            lines[row] = before[: node.col_offset] + setting + after
        elif not after.startswith(f"; {name} = ".encode()):  # Such as `rows, columns = 4, 8`.
            lines[row] = before + b"; " + setting + after
    return Source(b"\n".join(lines).decode(), source.path)


def _as_code(name: str, value: str, replaced: _Assignment, known: set[str]) -> str:
    """A Python expression over the names defined so far. Text in place of text needs no quotes."""
    was_text = isinstance(getattr(replaced.value, "value", None), str)
    if was_text and value != "None" and value[0] not in "'\"":
        return repr(value)
    try:
        tree = ast.parse(value, mode="eval")
    except (SyntaxError, RecursionError):
        cause = "it is no Python expression"
    else:
        used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        if not (unknown := used - known - vars(builtins).keys()):
            return ast.unparse(tree)
        cause = f"{min(unknown)} is not defined before it"
    raise UsageError(f"--set: {name} can't be {shorten(value, 60)}, since {cause}. Quote any text")


def _at_module_level(parent: ast.AST) -> Iterator[ast.stmt]:
    """In order, with those under `if`, `try` and the like, but not those of a `__main__` block."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test):
            continue
        if isinstance(node, ast.stmt):
            yield node
        if not isinstance(node, ast.expr | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _at_module_level(node)


def _bound(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [(alias.asname or alias.name).partition(".")[0] for alias in node.names]
    if not isinstance(node, _Assignment):
        return [node.name] if isinstance(node, ast.FunctionDef | ast.ClassDef) else []
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    names = (part for target in targets for part in ast.walk(target) if isinstance(part, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]
