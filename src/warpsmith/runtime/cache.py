"""The disk cache of compiled kernels.

An entry is written under another name and then renamed, so processes share the cache without
locks. It starts with its format and a checksum, so a damaged entry is simply a miss.
"""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

_FORMAT = b"warpsmith kernel 1\n"


def cache_root() -> Path:
    """The first writable of `$WARPSMITH_CACHE_DIR`, the user's cache and a temporary folder."""
    for folder in _candidates():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK | os.X_OK):
                return folder
    return _folder_of_this_process()


def _candidates() -> Iterator[Path]:
    if chosen := os.environ.get("WARPSMITH_CACHE_DIR"):
        yield Path(chosen).absolute()
    with contextlib.suppress(RuntimeError):  # The user may have no home at all.
        yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "warpsmith"
    with contextlib.suppress(OSError):
        shared = Path(tempfile.gettempdir()) / f"warpsmith-{os.getuid()}"
        shared.mkdir(mode=0o700, exist_ok=True)
        # Entries are code that we run: never take them from a folder that another user made.
        if shared.lstat().st_uid == os.getuid():
            yield shared


@functools.cache
def _folder_of_this_process() -> Path:
    folder = tempfile.mkdtemp(prefix="warpsmith-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from disk if a sound entry for `key` is there."""
    name = hashlib.sha256(key.encode()).hexdigest()
    header_bytes = len(_header(name, b""))
    with contextlib.suppress(OSError):
        entry = (cache_root() / "kernels" / name).read_bytes()
        if entry[:header_bytes] == _header(name, entry[header_bytes:]):
            return entry[header_bytes:]
    content = build()
    with contextlib.suppress(OSError):  # A full disk costs the next process a compilation.
        _write(cache_root() / "kernels" / name, _header(name, content) + content)
    return content


def _header(name: str, content: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(name.encode() + content).digest()


def _write(path: Path, entry: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    draft = path.with_suffix(f".{os.urandom(8).hex()}")
    try:
        draft.write_bytes(entry)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
