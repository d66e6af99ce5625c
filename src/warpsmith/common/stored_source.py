"""A problem's or a solution's file, read once, with the neighbours that it needs."""

import ast
import contextlib
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from warpsmith.common import checkout
from warpsmith.common.diagnostics import CompileError
from warpsmith.common.source import CPP_SUFFIXES, MAX_BYTES, Source, read_source

_MOST_NEIGHBOUR_BYTES = 64 << 20
_CPP_FILES = (*CPP_SUFFIXES, ".cuh", ".h", ".hpp", ".inl")


@dataclass(frozen=True)
class Neighbour:
    data: bytes
    sha256: str
    imports: frozenset[str]
    strings: frozenset[str]


Shared = dict[Path, Neighbour]
"""Those that have been read, so that one is kept once however many files name it."""


@dataclass(frozen=True)
class StoredSource:
    name: str
    """The path within its folder."""
    source: Source | None = None
    sha256: str | None = None
    """Of the file's bytes."""
    fault: str | None = None
    """Why there is no source."""
    neighbours: Mapping[str, Neighbour] = field(default_factory=dict)
    """The files that it imports or names, by their paths from its folder."""

    @classmethod
    def read(cls, path: Path, name: str, shared: Shared | None = None) -> "StoredSource":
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
        return cls(name, source, sha256, neighbours=find_neighbours(source, shared))

    @classmethod
    def of(cls, source: Source) -> "StoredSource":
        """Code in hand, with the neighbours of the file that it came from."""
        if source.path is None:
            return cls("problem.py", source)
        return cls(source.path.name, source, neighbours=find_neighbours(source))

    @property
    def digest(self) -> str:
        """Changes with anything that the judge would read."""
        beside = {name: neighbour.sha256 for name, neighbour in self.neighbours.items()}
        facts = [self.sha256, self.source and self.source.text, self.fault, sorted(beside.items())]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def copied_to(self, folder: Path) -> Source:
        """For a machine that can't see the original."""
        assert self.source
        path = folder / Path(self.name).name
        files = {name: neighbour.data for name, neighbour in self.neighbours.items()}
        for name, data in (files | {path.name: self.source.text.encode()}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return Source(self.source.text, path)


def find_neighbours(source: Source, shared: Shared | None = None) -> dict[str, Neighbour]:
    """A checkout's helpers count too, as if their package lay beside the file."""
    if source.path is None:
        return {}
    shared, found = {} if shared is None else shared, dict[str, Neighbour]()
    folder, helpers = source.path.parent, checkout.find_helpers(source.path)
    room, unread = _MOST_NEIGHBOUR_BYTES, [_mentions(source, "")]
    while unread:
        for name, file in _files_named(*unread.pop(), folder, helpers):
            with contextlib.suppress(OSError):
                if name not in found and name != source.path.name and file.stat().st_size <= room:
                    neighbour = found[name] = shared[file] = shared.get(file) or _read(file, name)
                    room -= len(neighbour.data)
                    unread.append((neighbour.imports, neighbour.strings))
    return found


def _read(file: Path, name: str) -> Neighbour:
    data, mentions = file.read_bytes(), (frozenset[str](), frozenset[str]())
    if file.suffix == ".py" or file.suffix in _CPP_FILES:
        with contextlib.suppress(CompileError):
            source = read_source(file, verbatim=file.suffix != ".py")
            mentions = _mentions(source, os.path.dirname(name))  # noqa: PTH120
    return Neighbour(data, hashlib.sha256(data).hexdigest(), *mentions)


def _mentions(source: Source, within: str) -> tuple[frozenset[str], frozenset[str]]:
    """The modules that a file in folder `within` may import, and the files that it may name."""
    includes = re.findall(r'#\s*include\s*"([^"\n]+)"', source.text)
    modules = {f"{checkout.PACKAGE}.{m}" for n, m in checkout.SUPPLIED.items() if n in source.text}
    strings = {os.path.normpath(Path(within, name)) for name in includes}
    with contextlib.suppress(CompileError):
        for node in ast.walk(source.parse()):
            match node:
                case ast.Import(names=names):
                    modules.update(alias.name for alias in names)
                case ast.ImportFrom(module=module, names=names, level=level):
                    home = (
                        Path(within).parts[: len(Path(within).parts) + 1 - level] if level else ()
                    )
                    parent = ".".join(filter(None, (*home, module)))
                    modules.update(f"{parent}.{alias.name}" for alias in names)
                case ast.Constant(value=str(text)):
                    strings.add(text)
    return frozenset(modules), frozenset(filter(_may_be_neighbour, strings))


def _files_named(
    modules: Collection[str], strings: Collection[str], folder: Path, helpers: Path | None
) -> Iterator[tuple[str, Path]]:
    """A package beside the file comes whole, and of the helpers only those that are imported."""
    files = {folder / text: folder for text in strings}
    for top, *rest in (module.split(".") for module in modules):
        if helpers and top == checkout.PACKAGE:
            for stem in (helpers.joinpath(*rest[: depth + 1]) for depth in range(len(rest))):
                files |= dict.fromkeys((Path(f"{stem}.py"), stem / "__init__.py"), helpers.parent)
        elif top:
            files[folder / f"{top}.py"] = folder
            with contextlib.suppress(OSError):
                files |= dict.fromkeys((folder / top).rglob("*.py"), folder)
    for file in filter(os.path.isfile, sorted(files)):
        yield os.path.relpath(file, files[file]), file


def _may_be_neighbour(text: str) -> bool:
    return len(text) < 200 and "." in text and ".." not in text and not text.startswith("/")
