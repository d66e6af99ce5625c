"""Gives a solution's model the reference's weights, whatever it calls them."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from warpsmith.judge.model.calls import Holder
from warpsmith.judge.model.outputs import sample
from warpsmith.judge.model.weights import constant_in, first_in, weights

Tensors = Mapping[str, torch.Tensor]
Pairs = dict[str, list[str]]
"""For weights of the model, those of the reference that each holds, one after another."""


@dataclass
class Adoption:
    """All names are the reference's."""

    holders: dict[str, Holder]
    by_name: list[str]
    replaced: list[str]
    """Those whose namesakes held other values."""
    by_shape: list[str]
    """Those that only a shape would place. The model's may be a copy, or be folded from several."""
    in_order: list[str]
    """Those that the order of making would place otherwise."""
    unpaired: list[str]
    """Those that neither their names nor their values place."""


def adopt(
    model: Any,
    theirs: Tensors,
    starts: Mapping[str, float],
    withheld: Collection[str],
    *,
    by_shape: bool,
    in_order: bool,
) -> Adoption:
    """Pairs weights by name and by equal values, and on request by their shapes or their order.

    `starts` has the constant that each of their varied weights had. The values of those that are
    `withheld` are never copied.
    """
    ours = {name: t.detach() for name, t in weights(model).items() if 0 not in t.stride()}
    named = [name for name in ours if name in theirs and _form(theirs[name]) == _form(ours[name])]
    holders, replaced = {name: Holder(name) for name in named}, []
    for name in named:
        values = theirs[name].reshape(ours[name].shape).to(ours[name])
        if torch.equal(ours[name], values):
            continue
        if name in withheld:
            holders[name] = Holder(None)
        else:
            ours[name].copy_(values)
            replaced.append(name)

    own, wanted = _others(ours, named), _others(theirs, named)
    equal, shaped = _by_value_and_shape(own, wanted, starts, withheld)
    shaped |= _stacked_constants(*_rest(own, wanted, equal | shaped), starts)
    for twin, parts in _by_order(*_rest(own, wanted, equal | shaped)).items():
        if _equal(own[twin], _joined([wanted[name] for name in parts], own[twin])):
            equal[twin] = parts
    likely = equal | shaped
    ordered = _in_order(own, wanted, likely, withheld)

    pairs = ordered if in_order else likely if by_shape else equal
    for twin, parts in pairs.items():
        if equal.get(twin) != parts:
            ours[twin].copy_(_joined([theirs[name] for name in parts], ours[twin]))
    placed = {*_parts(equal), *withheld}
    return Adoption(
        holders=holders | dict(_holders(ours, theirs, pairs)),
        by_name=named,
        replaced=replaced,
        by_shape=_parts(shaped),
        in_order=_parts({t: p for t, p in ordered.items() if likely.get(t) != p}),
        unpaired=[name for name in wanted if name not in placed],
    )


def restore_spare_constants(
    model: Any, starts: Mapping[str, float], theirs: Tensors, adoption: Adoption
) -> None:
    """A varied weight that stands for none of the reference's is a constant of the model's own."""
    ours = weights(model)
    left = {tensor.numel() for tensor in _others(theirs, adoption.holders).values()}
    paired = {ours[holder.name or name].data_ptr() for name, holder in adoption.holders.items()}
    for name, value in starts.items():
        if ours[name].data_ptr() not in paired and ours[name].numel() not in left:
            ours[name].detach().fill_(value)


def indistinct(theirs: Tensors, varied: Collection[str]) -> set[str]:
    """The varied weights that got the same values as another, so that only a name places them."""
    keys = {name: (theirs[name].numel(), first_in(theirs[name])) for name in varied}
    counts = Counter(keys[name] for name in _others({name: theirs[name] for name in varied}, ()))
    return {name for name in varied if counts[keys[name]] > 1}


def _by_value_and_shape(
    ours: Tensors, theirs: Tensors, starts: Mapping[str, float], withheld: Collection[str]
) -> tuple[Pairs, Pairs]:
    """The pairs that are equal, and those with a shape that no other has.

    A constant that one of theirs started as counts as part of its shape. So does its name, where
    the model has `bn_bias` for `bn.bias`.
    """
    equal, shaped, own_groups = Pairs(), Pairs(), _by_form(ours)
    for form, wanted in _by_form(theirs).items():
        own = own_groups[form]
        for name in list(wanted):
            if twin := next((n for n in own if _flat(n) == _flat(name)), None):
                if _equal(ours[twin], theirs[name]):
                    equal[twin] = [name]
                elif name not in withheld:
                    shaped[twin] = [name]
                own.remove(twin)
                wanted.remove(name)
        for name in list(wanted):
            if twin := next((n for n in own if _equal(ours[n], theirs[name])), None):
                equal[twin] = [name]
                own.remove(twin)
                wanted.remove(name)
        for name in [name for name in wanted if name in starts]:
            rivals = [n for n in wanted if starts.get(n) == starts[name]]
            twins = [n for n in own if constant_in(ours[n]) == starts[name]]
            if len(rivals) == len(twins) == 1:
                shaped[twins[0]] = [name]
                own.remove(twins[0])
                wanted.remove(name)
        if len(own) == len(wanted) == 1 and wanted[0] not in withheld:
            shaped[own[0]] = wanted
    return equal, shaped


def _stacked_constants(ours: Tensors, theirs: Tensors, starts: Mapping[str, float]) -> Pairs:
    """A constant of the model's that has room for all of theirs that started as it."""
    pairs = Pairs()
    for value in set(starts.values()):
        parts = [name for name in theirs if starts.get(name) == value]
        size = sum(theirs[name].numel() for name in parts)
        stacks = [n for n, t in ours.items() if 0 < t.numel() == size and constant_in(t) == value]
        if len(stacks) == 1:
            pairs[stacks[0]] = parts
    return pairs


def _in_order(ours: Tensors, theirs: Tensors, likely: Pairs, withheld: Collection[str]) -> Pairs:
    """Of the `likely` pairs it keeps few: one seed gives equal values to unrelated layers too."""
    kept = {t: p for t, p in likely.items() if p[0] in withheld or _flat(t) == _flat(p[0])}
    free = {name: tensor for name, tensor in theirs.items() if name not in withheld}
    return kept | {
        twin: parts
        for twin, parts in _by_order(*_rest(ours, free, kept)).items()
        if not _is_mangled(ours[twin], _joined([theirs[name] for name in parts], ours[twin]))
    }


def _is_mangled(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Whether the model had these very values, and mixed or rounded them. A copy hides that."""
    if _equal(ours, theirs):
        return False
    wide = torch.complex64 if ours.is_complex() else torch.float32
    own, other = (t.to(ours.dtype).to(wide) for t in (ours, theirs))
    sums = [float(t.abs().sum(dtype=torch.float64)) for t in (own, other)]
    own, other = sample(own), sample(other)
    return math.isclose(*sums) or bool((own - other).norm() < other.norm() / 10)


def _by_order(ours: Tensors, theirs: Tensors) -> Pairs:
    """Each of ours takes the first of theirs that fit it, as q, k and v fill one layer."""
    pairs, left = Pairs(), dict(theirs)
    for twin, tensor in ours.items():
        alike = [n for n, t in left.items() if t.numel() and _row(t) == _row(tensor)]
        filled = list(itertools.accumulate(left[n].numel() for n in alike))
        stack = alike[: filled.index(tensor.numel()) + 1] if tensor.numel() in filled else []
        for name, other in left.items():
            if name in stack or _form(other) == _form(tensor) or _is_transposed(other, tensor):
                pairs[twin] = stack if name in stack else [name]
                break
        for name in pairs.get(twin, ()):
            del left[name]
    return pairs


def _holders(ours: Tensors, theirs: Tensors, pairs: Pairs) -> Iterator[tuple[str, Holder]]:
    for twin, parts in pairs.items():
        start = 0
        for name in parts:
            if len(parts) == 1 and _is_transposed(theirs[name], ours[twin]):
                yield name, Holder(twin, torch.t)
            else:
                yield name, Holder(twin, functools.partial(_part, start, theirs[name].shape))
            start += theirs[name].numel()


def _part(start: int, shape: torch.Size, whole: torch.Tensor) -> torch.Tensor:
    return whole.flatten()[start : start + shape.numel()].view(shape)


def _joined(parts: list[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    if len(parts) == 1:
        return parts[0].T if _is_transposed(parts[0], like) else parts[0].reshape(like.shape)
    return torch.cat([part.flatten().to(like.dtype) for part in parts]).view(like.shape)


def _parts(pairs: Pairs) -> list[str]:
    return [*itertools.chain(*pairs.values())]


def _rest(ours: Tensors, theirs: Tensors, pairs: Pairs) -> tuple[Tensors, Tensors]:
    return _others(ours, pairs), _others(theirs, theirs.keys() & _parts(pairs))


def _others(tensors: Tensors, names: Collection[str]) -> Tensors:
    """Without a second name for any tensor."""
    seen, others = {tensors[name].data_ptr() for name in names}, {}
    for name, tensor in tensors.items():
        if tensor.data_ptr() not in seen:
            seen.add(tensor.data_ptr())
            others[name] = tensor
    return others


def _by_form(tensors: Tensors) -> defaultdict[object, list[str]]:
    groups = defaultdict(list)
    for name, tensor in tensors.items():
        groups[_form(tensor)].append(name)
    return groups


def _flat(name: str) -> str:
    return name.replace(".", "_")


def _form(tensor: torch.Tensor) -> object:
    return tensor.squeeze().shape, tensor.is_floating_point()


def _row(tensor: torch.Tensor) -> object:
    return tensor.shape[1:], tensor.is_floating_point()


def _is_transposed(theirs: torch.Tensor, ours: torch.Tensor) -> bool:
    return theirs.dim() == 2 and theirs.shape != ours.shape == theirs.shape[::-1]


def _equal(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return torch.equal(sample(ours.squeeze()), sample(theirs.squeeze()).to(ours.dtype))
