"""Gives a solution's model the reference's weights, whatever it calls them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from warpsmith.judge.model.outputs import sample
from warpsmith.judge.model.weights import constant_in, weights


@dataclass
class Adoption:
    names: dict[str, str] = field(default_factory=dict)
    """For each of the reference's weights that the model has, its name there."""
    replaced: list[str] = field(default_factory=list)
    """The model's weights that have the reference's names, and held other values."""
    doubtful: dict[str, str] = field(default_factory=dict)
    """Pairs that only their shape joins. The model's may be a copy, or be folded from several."""


def adopt(
    model: Any, theirs: Mapping[str, torch.Tensor], starts: Mapping[str, float], *, by_shape: bool
) -> Adoption:
    """Pairs weights by name, then by equal values, and then by a shape that no other has.

    A constant that one of theirs started as, which is in `starts`, counts as part of its shape.
    """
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
        for name in [name for name in wanted if name in starts]:
            rivals = [n for n in wanted if starts.get(n) == starts[name]]
            twins = [n for n in own if constant_in(ours[n]) == starts[name]]
            if len(rivals) == len(twins) == 1:
                adoption.doubtful[name] = twins[0]
                own.remove(twins[0])
                wanted.remove(name)
        if len(own) == len(wanted) == 1:
            adoption.doubtful[wanted[0]] = own[0]
    if by_shape:
        adoption.names |= adoption.doubtful
        for name, twin in adoption.doubtful.items():
            ours[twin].copy_(theirs[name].reshape(ours[twin].shape))
    return adoption


def restore_spare_constants(
    model: Any, starts: Mapping[str, float], theirs: Mapping[str, torch.Tensor], adoption: Adoption
) -> None:
    """A varied weight that stands for none of the reference's is a constant of the model's own."""
    ours = weights(model)
    left = {theirs[names[0]].numel() for names in _unpaired(theirs, adoption.names).values()}
    paired = {ours[name].data_ptr() for name in adoption.names.values()}
    for name, value in starts.items():
        if ours[name].data_ptr() not in paired and ours[name].numel() not in left:
            ours[name].detach().fill_(value)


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
