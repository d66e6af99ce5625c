"""The backend: Inductor, with our pass ahead of its own on each forward and backward graph."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule

from warpsmith.backend.fusion import fuse
from warpsmith.runtime import gpu

FORCE = "warpsmith.force"
# The later hook would show softmax and scatter as Inductor's own primitives.
_HOOK = "post_grad_custom_pre_pass"


def compile_graph(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    options = dict(options or {})
    force = bool(options.pop(FORCE, False))
    # What `backend="inductor"` stands for. It checks the options, and readies CUDA graphs.
    inductor = torch._TorchCompileInductorWrapper(mode, options, None)
    given = inductor.config.get(_HOOK, getattr(config, _HOOK))
    others = given if isinstance(given, (list, tuple)) else [given] if given else []
    inductor.config[_HOOK] = _Fusion(force, others)
    return inductor(graph, inputs)


class _Fusion(CustomGraphPass):
    """It runs the user's own passes first."""

    def __init__(self, force: bool, others: Sequence[Callable[[Graph], None]]) -> None:
        self._force, self._others = force, others

    def __call__(self, graph: Graph) -> None:
        for other in self._others:
            other(graph)
        fuse(graph, self._force)

    def uuid(self) -> Any:
        """Part of the key of Inductor's caches. None turns them off."""
        others = [other.uuid() if hasattr(other, "uuid") else None for other in self._others]
        return None if None in others else (_version(), self._force, gpu.portable_forced, *others)


@functools.cache
def _version() -> str:
    """A hash of the compiler, and of the kernels that its programs are written for."""
    here = Path(__file__).parent
    files = (file for folder in (here, here.parent / "ops/reduction") for file in folder.rglob("*"))
    sources = sorted(file for file in files if file.suffix in (".py", ".cuh"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
