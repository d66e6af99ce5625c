"""The torch.compile backend. It generates reduction kernels, and leaves all else to Inductor.

    inductor.py    the backend, which hooks the pass into Inductor
    fusion.py      the pass over each forward and backward graph. For each reduction it calls:
    finding/       grows a region around the reduction, and lowers its nodes
    ir/            to scalar expressions, in which dependent reductions share one pass
    printing.py    prints those as a C++ policy, on the parts in states.cuh
    cost.py        says whether the policy's kernel beats Inductor
    rewriting.py   puts one call in the region's place
    strides.py     tells Inductor how that call's operands must lie in memory
    program.py     is the operator that this call runs

This module is `ws.backend`, so it can be called as a backend. It imports Dynamo only then.
"""

import importlib
import sys
from types import ModuleType
from typing import Any


class _Backend(ModuleType):
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        from warpsmith.backend.inductor import compile_graph

        return compile_graph(*arguments, **keywords)

    def reset(self) -> None:
        """`torch.compiler.reset` calls it, to free the memory of CUDA graphs."""
        if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
            trees.reset_cudagraph_trees()

    def __reduce__(self) -> tuple[Any, ...]:
        """A compiled module holds its backend, and can be copied and pickled."""
        return importlib.import_module, (__name__,)


sys.modules[__name__].__class__ = _Backend
