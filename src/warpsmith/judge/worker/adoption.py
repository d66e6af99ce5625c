"""Gives a solution's model the reference's weights, whatever it calls them."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping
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
    by_shape: dict[str, str] = field(default_factory=dict)
    """Pairs that only their shape joins. The model's may be a copy, or be folded from several."""
    stacks: dict[str, list[str]] = field(default_factory=dict)
    """The model's constants that have room for several of the reference's, one after another."""
    in_order: dict[str, list[str]] = field(default_factory=dict)
    """A guess at the rest: what each of the model's would hold, if it made them in their order."""
    unpaired: list[str] = field(default_factory=list)
    """The reference's weights that only this guess could place."""


def adopt(
    model: Any,
    theirs: Mapping[str, torch.Tensor],
    starts: Mapping[str, float],
    withheld: Collection[str],
    *,
    by_shape: bool,
    in_order: bool,
) -> Adoption:
    """Pairs weights by name, then by equal values, and then by a shape that no other has.

    A constant that one of theirs started as, which is in `starts`, counts as part of its shape. So
    does its name, where the model has `bn_bias` for `bn.bias`.
    The values of those that are `withheld` are never copied.
    """
    ours = {name: t.detach() for name, t in weights(model).items() if 0 not in t.stride()}
    adoption = Adoption()
    for name, tensor in ours.items():
        if name in theirs and _form(theirs[name]) == _form(tensor):
            adoption.names[name] = name
            values = theirs[name].reshape(tensor.shape).to(tensor)
            if name not in withheld and not torch.equal(tensor, values):
                tensor.copy_(values)
                adoption.replaced.append(name)
    own_groups = _unpaired(ours, adoption.names)
    for form, wanted in _unpaired(theirs, adoption.names).items():
        own = own_groups[form]
        for name in list(wanted):
            if twin := next((n for n in own if _flat(n) == _flat(name)), None):
                if _equal(ours[twin], theirs[name]):
                    adoption.names[name] = twin
                elif name not in withheld:
                    adoption.by_shape[name] = twin
                own.remove(twin)
                wanted.remove(name)
        for name in list(wanted):
            if twin := next((n for n in own if _equal(ours[n], theirs[name])), None):
                adoption.names[name] = twin
                own.remove(twin)
                wanted.remove(name)
        for name in [name for name in wanted if name in starts]:
            rivals = [n for n in wanted if starts.get(n) == starts[name]]
            twins = [n for n in own if constant_in(ours[n]) == starts[name]]
            if len(rivals) == len(twins) == 1:
                adoption.by_shape[name] = twins[0]
                own.remove(twins[0])
                wanted.remove(name)
        if len(own) == len(wanted) == 1 and wanted[0] not in withheld:
            adoption.by_shape[wanted[0]] = own[0]
    paired = adoption.names | adoption.by_shape
    left = [name for names in own_groups.values() for name in names if name not in paired.values()]
    for value in set(starts.values()):
        parts = [name for name in starts if starts[name] == value and name not in paired]
        size = sum(theirs[name].numel() for name in parts)
        stacks = [n for n in left if 0 < ours[n].numel() == size and constant_in(ours[n]) == value]
        if len(stacks) == 1:
            adoption.stacks[stacks[0]] = parts
    placed = {*paired, *withheld, *itertools.chain(*adoption.stacks.values())}
    wanting = {*itertools.chain(*_unpaired(theirs, paired).values())} - placed
    adoption.unpaired = [name for name in theirs if name in wanting]
    adoption.in_order = _guess(
        {name: ours[name] for name in ours if name in left and name not in adoption.stacks},
        {name: theirs[name] for name in adoption.unpaired},
    )
    if in_order:
        for twin, parts in adoption.in_order.items():
            if _form(ours[twin]) == _form(theirs[parts[0]]):
                paired[parts[0]] = twin
            else:
                adoption.stacks[twin] = parts
    if by_shape:
        sources = {twin: [name] for name, twin in paired.items() if name not in adoption.names}
        adoption.names = paired
        for twin, parts in (sources | adoption.stacks).items():
            ours[twin].copy_(_joined([theirs[name] for name in parts], ours[twin]))
    return adoption


def _guess(ours: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor]) -> dict[str, list[str]]:
    """Each of ours takes the next of theirs that fill its rows, as q, k and v fill one layer."""
    guesses = {}
    for name, tensor in ours.items():
        alike = [n for n, t in theirs.items() if t.numel() and _row(t) == _row(tensor)]
        filled = list(itertools.accumulate(theirs[n].numel() for n in alike))
        if tensor.numel() in filled:
            parts = alike[: filled.index(tensor.numel()) + 1]
        else:
            fits = (
                n
                for n, t in theirs.items()
                if _form(t) == _form(tensor) or _is_transposed(t, tensor)
            )
            parts = list(itertools.islice(fits, 1))
        if parts:
            guesses[name] = parts
            theirs = {n: t for n, t in theirs.items() if n not in parts}
    return guesses


def _joined(parts: list[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    if len(parts) == 1 and _is_transposed(parts[0], like):
        return parts[0].T
    return torch.cat([part.flatten() for part in parts]).view(like.shape)


def _is_transposed(theirs: torch.Tensor, ours: torch.Tensor) -> bool:
    return theirs.dim() == 2 and theirs.shape != ours.shape == theirs.shape[::-1]


def restore_spare_constants(
    model: Any, starts: Mapping[str, float], theirs: Mapping[str, torch.Tensor], adoption: Adoption
) -> None:
    """A varied weight that stands for none of the reference's is a constant of the model's own."""
    ours = weights(model)
    left = {theirs[names[0]].numel() for names in _unpaired(theirs, adoption.names).values()}
    paired = {ours[name].data_ptr() for name in (*adoption.names.values(), *adoption.stacks)}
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


def _flat(name: str) -> str:
    return name.replace(".", "_")


def _form(tensor: torch.Tensor) -> object:
    return tensor.squeeze().shape, tensor.is_floating_point()


def _row(tensor: torch.Tensor) -> object:
    return tensor.shape[1:], tensor.is_floating_point()


def _equal(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return torch.equal(sample(ours.squeeze()), sample(theirs.squeeze()).to(ours.dtype))
