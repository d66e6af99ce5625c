"""Fused CUDA operators for PyTorch, and a workbench for writing the next kernel."""

import importlib
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from warpsmith import backend, distributed, nn
    from warpsmith.backend.explanation import explain
    from warpsmith.ops.edge_mlp.function import edge_mlp
    from warpsmith.ops.edge_mlp.graph import Graph
    from warpsmith.ops.importance_sampling.function import (
        Estimate,
        importance_sampling,
        mixture_log_prob,
        self_normalize,
    )
    from warpsmith.ops.l1_normalize.function import l1_normalize
    from warpsmith.ops.logsumexp.function import logsumexp
    from warpsmith.ops.pairwise_readout.function import pairwise_readout
    from warpsmith.ops.softmax.function import log_softmax, softmax
    from warpsmith.ops.token_log_probs.function import (
        TokenLogProbs,
        cross_entropy,
        linear_token_log_probs,
        token_log_probs,
    )

__version__ = "0.2.0"
__all__ = [
    "Estimate",
    "Graph",
    "TokenLogProbs",
    "backend",
    "cross_entropy",
    "distributed",
    "edge_mlp",
    "explain",
    "importance_sampling",
    "l1_normalize",
    "linear_token_log_probs",
    "log_softmax",
    "logsumexp",
    "mixture_log_prob",
    "nn",
    "pairwise_readout",
    "self_normalize",
    "softmax",
    "token_log_probs",
]

_FOLDERS = {
    "Estimate": "importance_sampling",
    "Graph": "edge_mlp",
    "TokenLogProbs": "token_log_probs",
    "cross_entropy": "token_log_probs",
    "linear_token_log_probs": "token_log_probs",
    "log_softmax": "softmax",
    "mixture_log_prob": "importance_sampling",
    "self_normalize": "importance_sampling",
}


def _load_operators() -> None:
    for name in __all__:
        if name in ("backend", "distributed", "nn"):
            importlib.import_module(f"{__name__}.{name}")
        elif name != "explain":
            module = importlib.import_module(f"{__name__}.ops.{_FOLDERS.get(name, name)}.function")
            globals()[name] = getattr(module, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:
    # The operators need torch, which takes seconds to import, and `warpsmith --help` must not wait
    # for it. So they load now if torch already has, and otherwise on first use.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "explain":  # It imports Dynamo, which takes seconds more.
            return importlib.import_module(f"{__name__}.backend.explanation").explain
        _load_operators()
        return globals()[name]

    if "torch" in sys.modules:
        _load_operators()
