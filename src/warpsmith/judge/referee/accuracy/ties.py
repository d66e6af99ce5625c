"""Breaks the ties of a top-k, a sort or an argmax another way.

Large inputs make a sigmoid or a softmax give many exact zeros and ones. No small step in the inputs
separates those, and which of them an operator picks is an accident of its algorithm.
"""

from typing import Any

import torch

from warpsmith.judge.model.calls import Observer

_aten = torch.ops.aten
_CHOICES = {
    *(_aten.topk.default, _aten.sort.default, _aten.sort.stable, _aten.kthvalue.default),
    *(_aten.argmax.default, _aten.argmin.default, _aten.max.dim, _aten.min.dim),
}


class ShuffledTies(Observer):
    """Such an operator sees its candidates in a random order, or in reverse if there is no seed."""

    def __init__(self, seed: int | None) -> None:
        super().__init__()
        self._generator = None if seed is None else torch.Generator().manual_seed(seed)
        self.has_shuffled = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _CHOICES or kwargs.get("stable") or not args[0].is_floating_point():
            return func(*args, **kwargs)
        defaults = {argument.name: argument.default_value for argument in func._schema.arguments}
        dim = (defaults | dict(zip(defaults, args, strict=False)) | kwargs)["dim"]
        if dim is None or not args[0].dim():
            return func(*args, **kwargs)
        size = args[0].shape[dim]
        if self._generator:
            order = torch.randperm(size, generator=self._generator).to(args[0].device)
        else:
            order = torch.arange(size - 1, -1, -1, device=args[0].device)
        self.has_shuffled = True
        result = func(args[0].index_select(dim, order), *args[1:], **kwargs)
        return order[result] if isinstance(result, torch.Tensor) else (result[0], order[result[1]])
