"""How one build is to be run."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class BuildOptions:
    stock: bool = False
    arch: str | None = None
    deadline: float | None = None
    """On the monotonic clock."""
    while_building: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    """Entered around each real compilation, and never for a hit in the cache."""
