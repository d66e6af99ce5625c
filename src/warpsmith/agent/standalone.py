"""Makes a solution a file that runs by itself. The judge lends it the problem's names."""

import ast
import symtable
from pathlib import Path

from warpsmith.common import checkout
from warpsmith.common.source import Source
from warpsmith.common.storage import write_atomically
from warpsmith.common.stored_source import find_neighbours
from warpsmith.compiler.parse.load_inline_calls import bound_names, is_main_block


def save_standalone(path: Path, code: str, problem: Source) -> None:
    """The modules of the problem's that the solution needs are put beside it."""
    text = standalone(code, problem)
    for name, neighbour in find_neighbours(Source(text, problem.path)).items():
        if name != path.name:
            (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
            (path.parent / name).write_bytes(neighbour.data)
    write_atomically(path, text)


def standalone(code: str, problem: Source) -> str:
    """The solution as plain Python, after the problem's code if it uses any of that."""
    solution = Source.from_text(code)
    supplied = {
        n: m
        for n, m in checkout.SUPPLIED.items()
        if n in _read(_table(problem)) - _globals(_table(problem))
    }
    if not _borrowed(solution) & {*_globals(_table(problem)), *supplied}:
        return solution.text.strip("\n") + "\n"
    futures, parts = [], []
    for source, title in (
        (problem, "The problem, whose names the solution uses"),
        (solution, "The solution"),
    ):
        lines = list(source.lines)
        for statement in reversed(source.parse().body):
            is_future = isinstance(statement, ast.ImportFrom) and statement.module == "__future__"
            if is_future:  # These must stand first in a file.
                futures.append(ast.unparse(statement))
            if is_future or (source is problem and is_main_block(statement)):
                del lines[statement.lineno - 1 : statement.end_lineno]
        parts.append(f"# {title}.\n" + "\n".join(lines).strip("\n"))
    imports = [f"from {checkout.PACKAGE} import {module} as {n}" for n, module in supplied.items()]
    return "\n\n\n".join([*dict.fromkeys(futures), *imports, *parts]) + "\n"


def _table(source: Source) -> symtable.SymbolTable:
    return symtable.symtable(source.text, source.filename, "exec")


def _globals(table: symtable.SymbolTable) -> set[str]:
    return {s.get_name() for s in table.get_symbols() if s.is_assigned() or s.is_imported()}


def _borrowed(solution: Source) -> set[str]:
    """The global names that it reads and never binds, or reads before it binds them."""
    table = _table(solution)
    borrowed, bound = _read(table) - _globals(table), set[str]()
    for statement in solution.parse().body:
        now = getattr(statement, "bases", None) or [getattr(statement, "value", None)]
        read = {
            n.id for part in filter(None, now) for n in ast.walk(part) if isinstance(n, ast.Name)
        }
        if isinstance(statement, ast.AugAssign):
            read |= bound_names(statement)
        borrowed |= read - bound
        bound |= bound_names(statement)
    return borrowed


def _read(table: symtable.SymbolTable) -> set[str]:
    here = {s.get_name() for s in table.get_symbols() if s.is_referenced() and s.is_global()}
    return here.union(*map(_read, table.get_children()))
