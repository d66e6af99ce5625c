"""Gives a solution's model the reference's weights, whatever it calls them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from warpsmith.judge.model.outputs import sample
from warpsmith.judge.model.weights import weights


@dataclass
class Adoption:
    names: dict[str, str] = field(default_factory=dict)
    """For each of the reference's weights that the model has, its name there."""
    replaced: list[str] = field(default_factory=list)
    """The model's weights that have the reference's names, and held other values."""
    doubtful: dict[str, str] = field(default_factory=dict)
    """Pairs that only their shape joins. The model's may be a copy, or be folded from several."""


def adopt(model: Any, theirs: Mapping[str, torch.Tensor], *, by_shape: bool) -> Adoption:
    """Pairs weights by name, then by equal values, and then by a shape that no other has."""
    ours = {name: t.detach() for name, t in weights(model).items() if 0 not in t.stride()}
    adoption = Adoption()
    for name, tensor in ours.items():
        if name in theirs and _form(theirs[name]) == _form(tensor):
            before = sample(tensor)
            tensor.copy_(theirs[name].reshape(tensor.shape))
            adoption.names[name] = name
            if not torch.equal(before, sample(tensor)):
                adoption.replaced.append(name)
    own_groups = _unpaired(ours, adoption.names)
    for form, wanted in _unpaired(theirs, adoption.names).items():
        own = own_groups[form]
        for name in list(wanted):
            if twin := next((n for n in own if _equal(ours[n], theirs[name])), None):
                adoption.names[name] = twin
                own.remove(twin)
                wanted.remove(name)
        if len(own) == len(wanted) == 1:
            adoption.doubtful[wanted[0]] = own[0]
    if by_shape:
        adoption.names |= adoption.doubtful
        for name, twin in adoption.doubtful.items():
            ours[twin].copy_(theirs[name].reshape(ours[twin].shape))
    return adoption


def _unpaired(
    tensors: Mapping[str, torch.Tensor], paired: Mapping[str, str]
) -> defaultdict[object, list[str]]:
    """Their names by form, leaving out a second name for the same tensor."""
    seen = {tensors[name].data_ptr() for name in paired}
    groups = defaultdict(list)
    for name, tensor in tensors.items():
        if tensor.data_ptr() not in seen:
            seen.add(tensor.data_ptr())
            groups[_form(tensor)].append(name)
    return groups


def _form(tensor: torch.Tensor) -> object:
    return tensor.squeeze().shape, tensor.is_floating_point()


def _equal(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return torch.equal(sample(ours.squeeze()), sample(theirs.squeeze()).to(ours.dtype))
