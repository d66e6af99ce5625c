"""A problem's or a solution's file, read once, with the neighbours that it needs."""

import ast
import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from warpsmith.common.diagnostics import CompileError
from warpsmith.common.source import MAX_BYTES, Source, read_source

_MOST_NEIGHBOUR_BYTES = 64 << 20


@dataclass(frozen=True)
class StoredSource:
    name: str
    """The path within its folder."""
    source: Source | None = None
    sha256: str | None = None
    """Of the file's bytes."""
    fault: str | None = None
    """Why there is no source."""
    neighbours: Mapping[str, bytes] = field(default_factory=dict)
    """The files beside it that it imports or names, by their relative paths."""

    @classmethod
    def read(cls, path: Path, name: str) -> "StoredSource":
        """Never raises: a file that can't be read has a `fault`."""
        try:
            if not path.is_file():  # Opening a pipe would wait for ever.
                return cls(name, fault="It is not a regular file.")
            with path.open("rb") as file:
                sha256 = hashlib.sha256(file.read(MAX_BYTES + 1)).hexdigest()
            source = read_source(path)
        except OSError as error:
            return cls(name, fault=f"{error.strerror}.")
        except CompileError as error:
            return cls(name, fault=error.diagnostics[0].message)
        return cls(name, source, sha256, neighbours=_neighbours(source, path))

    @property
    def digest(self) -> str:
        """Changes with anything that the judge would read."""
        beside = {name: hashlib.sha256(data).hexdigest() for name, data in self.neighbours.items()}
        facts = [self.sha256, self.source and self.source.text, self.fault, sorted(beside.items())]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def copied_to(self, folder: Path) -> Source:
        """For a machine that can't see the original."""
        assert self.source
        path = folder / Path(self.name).name
        for name, data in {**self.neighbours, path.name: self.source.text.encode()}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return Source(self.source.text, path)


def _neighbours(source: Source, path: Path) -> dict[str, bytes]:
    found: dict[str, bytes] = {}
    room, unread = _MOST_NEIGHBOUR_BYTES, [source]
    while unread:
        for file in _files_named(unread.pop(), path.parent):
            name = os.path.relpath(file, path.parent)
            with contextlib.suppress(OSError, CompileError):
                if name not in found and name != path.name and file.stat().st_size <= room:
                    found[name] = file.read_bytes()
                    room -= len(found[name])
                    if file.suffix == ".py":
                        unread.append(read_source(file))
    return found


def _files_named(source: Source, folder: Path) -> Iterator[Path]:
    """Modules and packages that are imported, and files that a string names."""
    try:
        tree = source.parse()
    except CompileError:
        return
    candidates = set()
    for node in ast.walk(tree):
        modules = []
        match node:
            case ast.Import(names=names):
                modules = [alias.name for alias in names]
            case ast.ImportFrom(module=str(module), level=0):
                modules = [module]
            case ast.Constant(value=str(text)) if _may_be_neighbour(text):
                candidates.add(folder / text)
        for top in (module.partition(".")[0] for module in modules):
            candidates.add(folder / f"{top}.py")
            with contextlib.suppress(OSError):
                candidates.update((folder / top).rglob("*.py"))
    yield from filter(os.path.isfile, sorted(candidates))


def _may_be_neighbour(text: str) -> bool:
    return len(text) < 200 and "." in text and ".." not in text and not text.startswith("/")
