"""Other libraries' kernels, which are timed beside ours where they are installed."""

import importlib
import importlib.metadata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Library(NamedTuple):
    title: str
    distribution: str
    module: str


LIBRARIES = {
    "quack": Library("quack", "quack-kernels", "quack"),
    "liger": Library("Liger", "liger-kernel", "liger_kernel.transformers.functional"),
    "pyg": Library("PyG", "torch-geometric", "warpsmith.bench.operators.pyg"),
    "pyg_compiled": Library("PyG compiled", "torch-geometric", "warpsmith.bench.operators.pyg"),
}


@dataclass(frozen=True)
class Rival:
    """A function of one of `LIBRARIES`. It may overwrite its inputs."""

    library: str
    function: str
    options: Mapping[str, Any] = field(default_factory=dict)
    compiles: bool = False
    """Whether it runs under torch.compile."""

    def __call__(self, *inputs: Any) -> Any:
        module = importlib.import_module(LIBRARIES[self.library].module)
        return getattr(module, self.function)(*inputs, **self.options)


def installed_rivals() -> dict[str, str]:
    """Their versions."""
    return {
        name: found.version
        for name, library in LIBRARIES.items()
        for found in importlib.metadata.distributions(name=library.distribution)
    }
