"""`ws.explain`: what the backend does with a function, and why."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._inductor.compile_fx import compile_fx
from torch.fx import GraphModule

from warpsmith.backend.fusion import Decision, fuse

_EARLY_BACKWARD = "force_non_lazy_backward_lowering"  # torch 2.9 lacks it.


@dataclass(frozen=True, repr=False)
class Explanation:
    regions: list[Decision]
    shows_source: bool = False

    def __repr__(self) -> str:
        return "\n".join(map(self._describe, self.regions)) or "There are no reductions."

    def _describe(self, region: Decision) -> str:
        verdict = "taken" if region.taken else f"left to Inductor, since {region.reason}"
        lines = [f"operations: {', '.join(region.operations)}"]
        if region.kernels:
            ours, theirs = (size / 2**20 for size in (region.bytes_moved, region.inductor_bytes))
            lines.append(f"kernel: {', '.join(region.kernels)}")
            lines.append(f"moves {ours:,.1f} MiB, and Inductor the equal of {theirs:,.1f} MiB")
        if self.shows_source and region.source:
            lines.append(region.source)
        body = textwrap.indent("\n".join(lines), "  ")
        return f"{'backward' if region.backward else 'forward'} {region.shape}: {verdict}\n{body}"


def explain(
    function: Callable[..., Any], *inputs: Any, source: bool = False, **keywords: Any
) -> Explanation:
    """Lists the regions of `function(*inputs, **keywords)`, and of any backward pass.

    It runs the function once, and leaves `.grad` alone. Like `torch._dynamo.explain`, it clears
    what torch.compile holds in memory. With `source`, the listing shows each region's C++.
    """
    regions: list[Decision] = []
    torch.compiler.reset()
    try:
        with config.patch({_EARLY_BACKWARD: True} if hasattr(config, _EARLY_BACKWARD) else {}):
            compiled = torch.compile(function, backend=without_codegen(regions), dynamic=False)
            compiled(*inputs, **keywords)
    finally:
        torch.compiler.reset()
    return Explanation(regions, source)


def without_codegen(regions: list[Decision], force: bool = False) -> Callable[..., Any]:
    """A backend that sees Inductor's graphs, but runs what our pass leaves of them eagerly."""

    def finish(graph: GraphModule, _inputs: Any, is_backward: bool = False, **_: Any) -> Any:
        for decision in fuse(graph.graph, force):
            decision.backward = is_backward
            regions.append(decision)
        graph.recompile()
        return make_boxed_func(graph.forward)

    def backend(graph: GraphModule, inputs: Sequence[Tensor]) -> Any:
        with config.patch(enable_autograd_cache=False):
            return compile_fx(graph, inputs, inner_compile=finish)

    return backend
