"""A call's arguments: tensors and plain values, nested in lists, tuples and dictionaries."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves

from warpsmith.judge.model.ipc import is_dense

Inputs = list[Any]


def dense_leaves(nest: Any) -> dict[int, torch.Tensor]:
    """By their place among all the leaves."""
    return {i: leaf for i, leaf in enumerate(tree_leaves(nest)) if is_dense(leaf)}


def whole_numbers(nest: Any) -> list[int]:
    return [leaf for leaf in tree_leaves(nest) if type(leaf) is int]


def form_of(inputs: Inputs) -> object:
    """What decides how much work a call is, as far as can be seen from outside."""
    return [tuple(tensor.shape) for tensor in dense_leaves(inputs).values()], whole_numbers(inputs)


def replace_tensors(inputs: Inputs, change: Callable[[int, torch.Tensor], torch.Tensor]) -> Inputs:
    """`change` takes a tensor's place and the tensor."""
    leaves, structure = tree_flatten(inputs)
    for i, tensor in dense_leaves(inputs).items():
        leaves[i] = change(i, tensor.detach()).detach().requires_grad_(tensor.requires_grad)
    return list(structure.unflatten(leaves))


def bytes_of(nest: Any, apart_from: Any = ()) -> int:
    """The bytes behind the tensors, leaving out views of those in `apart_from`."""
    sizes = {}
    for tensor in dense_leaves(nest).values():
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = min(tensor.nbytes, storage.nbytes())
    for tensor in dense_leaves(apart_from).values():
        sizes.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(sizes.values())
