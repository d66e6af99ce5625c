"""Finished builds, kept by content.

An entry is a folder that is filled under a private name and then renamed, so a killed build leaves
nothing that counts as one. The lock only spares parallel builds from doing the same work twice.
"""

import contextlib
import fcntl
import functools
import hashlib
import io
import json
import os
import shutil
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from warpsmith.common.diagnostics import ToolchainError
from warpsmith.compiler.toolchain.process import remaining
from warpsmith.runtime import cache_root

FORMAT = 1
DEFAULT_CAP_MB = 1024

_MANIFEST = "manifest.json"


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps([FORMAT, *parts], default=str).encode()).hexdigest()[:32]


def digest(*files: Path) -> str:
    return key_of(*(hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(files)))


def root() -> Path:
    return cache_root() / "builds"


def find(key: str) -> Path | None:
    """The entry's folder, if it is there and whole."""
    entry = root() / key
    try:
        if json.loads((entry / _MANIFEST).read_bytes()) != _manifest(entry):
            return None
    except (OSError, ValueError):
        return None
    with contextlib.suppress(OSError):
        os.utime(entry)  # Eviction goes by this time.
    return entry


def make(key: str, fill: Callable[[Path], None], deadline: float | None = None) -> Path:
    """The entry's folder. If there is none, `fill` is given an empty one to write."""
    if entry := find(key):
        return entry
    try:
        root().mkdir(exist_ok=True)
        with _alone(key, deadline):
            if entry := find(key):
                return entry
            with scratch() as folder:
                fill(folder)
                (folder / _MANIFEST).write_text(json.dumps(_manifest(folder)))
                _publish(folder, key)
    except (ToolchainError, TimeoutError):
        raise
    except OSError as error:
        hint = "Free some space, or set WARPSMITH_CACHE_DIR."
        raise ToolchainError(f"Can't write the build cache: {error.strerror}. {hint}") from error
    _trim(keep=key)
    return root() / key


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A folder for work in progress. Its lock tells it from one that a killed build left."""
    root().mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="tmp-", dir=root()))
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_SH)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(handle)


def pack(keys: Iterable[str]) -> bytes:
    """The entries as a zip file, for a machine that does not share this cache."""
    with zipfile.ZipFile(parcel := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for entry in filter(None, map(find, set(keys))):
            for file in entry.iterdir():
                archive.write(file, f"{entry.name}/{file.name}")
    return parcel.getvalue()


def unpack(parcel: bytes) -> None:
    """Adds what `pack` gave. An entry from another toolchain has another key, and is never used."""

    def fill(entry: zipfile.Path, folder: Path) -> None:
        for file in entry.iterdir():
            (folder / file.name).write_bytes(file.read_bytes())

    for entry in zipfile.Path(io.BytesIO(parcel)).iterdir():
        if entry.name.isalnum():
            make(entry.name, functools.partial(fill, entry))


def _manifest(folder: Path) -> dict[str, object]:
    files = (file for file in folder.iterdir() if file.name != _MANIFEST)
    return {"format": FORMAT, "files": {file.name: digest(file) for file in files}}


@contextlib.contextmanager
def _alone(key: str, deadline: float | None) -> Iterator[None]:
    from filelock import FileLock, Timeout

    path, seconds = root() / f"{key}.lock", remaining(deadline)
    try:
        held = FileLock(path).acquire(timeout=-1 if seconds is None else seconds)
    except Timeout:
        raise TimeoutError("The build ran out of time.") from None
    with held:
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _publish(folder: Path, key: str) -> None:
    if find(key):
        return
    shutil.rmtree(root() / key, ignore_errors=True)  # A damaged entry.
    try:
        folder.rename(root() / key)
    except OSError:
        if not find(key):
            raise


def _trim(keep: str) -> None:
    """Removes what killed builds left, and the least recently used entries beyond the cap."""
    entries = []
    for item in os.scandir(root()):
        with contextlib.suppress(OSError):  # Others trim too.
            if item.name.startswith("tmp-"):
                _remove_if_abandoned(item)
            elif item.is_dir():
                size = sum(file.stat().st_blocks * 512 for file in os.scandir(item))
                entries.append((item.name == keep, item.stat().st_mtime, size, item.path))
    room = _cap()
    for kept, _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0 and not kept:
            shutil.rmtree(path, ignore_errors=True)


def _remove_if_abandoned(folder: os.DirEntry[str]) -> None:
    if time.time() - folder.stat().st_mtime < 10:  # Its maker may not have locked it yet.
        return
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        os.close(handle)


def _cap() -> float:
    setting = os.environ.get("WARPSMITH_BUILD_CACHE_MB") or str(DEFAULT_CAP_MB)
    try:
        return float(setting) * 2**20
    except ValueError:
        raise ToolchainError(f"WARPSMITH_BUILD_CACHE_MB is {setting!r}, not a number.") from None
