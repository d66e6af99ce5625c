"""The helpers that a checkout of KernelBench, or of a fork, gives its problems."""

import importlib
import sys
import types
from pathlib import Path

from warpsmith.common.source import Source

PACKAGE = "kernelbench"
SUPPLIED = {"popcorn_pri": "popcorn_random_inputs"}
"""Names that a fork's evaluator gives to every problem, and the helpers that they stand for."""


def find_helpers(file: Path | None) -> Path | None:
    """The package's folder: beside the file, as in a copy of it, or else in the checkout."""
    if file is None:
        return None
    checkouts = dict.fromkeys((*file.parents, *file.resolve().parents))
    places = (file.parent / PACKAGE, *(root / "src" / PACKAGE for root in checkouts))
    return next((place for place in places if any(place.glob("*.py"))), None)


def supply_helpers(source: Source) -> dict[str, types.ModuleType]:
    """Lets this process import the file's helpers, and returns the names that the file starts with.

    The package's `__init__` is not run, since it imports all that the evaluator depends on.
    """
    if not (folder := find_helpers(source.path)):
        return {}
    package = sys.modules.setdefault(PACKAGE, types.ModuleType(PACKAGE))
    package.__path__ = [*getattr(package, "__path__", ()), str(folder)]
    return {
        name: importlib.import_module(f"{PACKAGE}.{module}")
        for name, module in SUPPLIED.items()
        if name in source.text and (folder / f"{module}.py").is_file()
    }
