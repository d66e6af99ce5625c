"""The host memory that this process may use: the machine's, or its cgroup's if that is less."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP, _HIERARCHY = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The limit, the usage, and the part of the usage that the kernel can drop: in version 2, and in 1.
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def total_memory() -> int:
    return int(min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroups())]))


def available_memory() -> int:
    room = (max(limit - used, 0) for limit, used in _cgroups())
    return int(min([psutil.virtual_memory().available, *room]))


def oom_kills() -> int:
    """How many processes the kernel has killed for lack of memory, in any cgroup."""
    return _counter(Path("/proc/vmstat"), "oom_kill")


def _cgroups() -> Iterator[tuple[int, int]]:
    """The limit and the usage of our cgroup and of each above it, where they have a limit."""
    for line in _lines(_MEMBERSHIP):
        _, controller, name = line.split(":", 2)
        if controller not in _FILES:
            continue
        limit_file, usage_file, droppable = _FILES[controller]
        for group in (Path(name), *Path(name).parents):
            folder = _HIERARCHY / controller / group.relative_to("/")
            with contextlib.suppress(OSError, ValueError):  # Not mounted here, or "max".
                limit, usage = (int((folder / f).read_text()) for f in (limit_file, usage_file))
                yield limit, usage - _counter(folder / "memory.stat", droppable)


def _counter(path: Path, name: str) -> int:
    return next((int(line.split()[1]) for line in _lines(path) if line.startswith(f"{name} ")), 0)


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []
