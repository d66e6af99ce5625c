"""Other indices and offsets, which keep what every draw of the problem's has in common."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from warpsmith.judge.model.calls import Observer

Change = Callable[[torch.Tensor], torch.Tensor]
"""Works on the CPU, and draws from its default generator."""

_MOST_DRAWS = 8  # A loop that draws until it has no repeats must come to an end.
_LEAST_DRAWN = 8  # Fewer numbers may be a shape.
_MOST_CHANGED = 1 << 16
_SHORT_ROW = 8  # Among many short rows, one is sorted by chance.
_aten = torch.ops.aten
_PUTS = {_aten.index_put.default, _aten.index_put_.default}
_WRITES = {
    *_PUTS,
    _aten.scatter.src,
    _aten.scatter_.src,
    _aten.index_copy.default,
    _aten.index_copy_.default,
}


class EndsOfRanges(TorchFunctionMode):
    """Has `randint` give its least and its largest value, `often` or just once.

    One of them tends to mean padding. The problem could have drawn these numbers itself, so all
    that it makes of them is valid.
    """

    def __init__(self, *, often: bool) -> None:
        super().__init__()
        self._often = often
        self._changed = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        is_drawn = func is torch.randint and result.numel() >= _LEAST_DRAWN
        if is_drawn and holds_integers(result) and self._changed < _MOST_DRAWS:
            given = [bound for bound in args if not isinstance(bound, tuple | list)]
            *_, low, high = 0, *given, *(kwargs[name] for name in ("low", "high") if name in kwargs)
            first = result.view(-1)[:_MOST_CHANGED]
            first.copy_(self._with_ends(first.to("cpu", torch.int64), low, high - 1))
            self._changed += 1
        return result

    def _with_ends(self, values: torch.Tensor, least: int, most: int) -> torch.Tensor:
        """The places differ between draws, so that two of them do not come out alike."""
        generator = torch.Generator().manual_seed(self._changed)
        places = torch.randperm(len(values), generator=generator, device="cpu")
        for end, quarter in zip((least, most), places.chunk(4), strict=False):
            if self._often or end not in values:
                values[quarter if self._often else quarter[0]] = end
        return values


class IndexedWrites(Observer):
    """Notes a write by index, which PyTorch leaves undefined where an index repeats."""

    def __init__(self) -> None:
        super().__init__()
        self.seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        accumulates = func in _PUTS and len(args) > 3 and args[3]
        self.seen |= func in _WRITES and not accumulates
        return func(*args, **(kwargs or {}))


def holds_integers(tensor: torch.Tensor) -> bool:
    """Bytes are taken for data, such as packed weights or a mask."""
    return tensor.dtype in (torch.int16, torch.int32, torch.int64) and tensor.numel() > 1


def is_structured(tensor: torch.Tensor) -> bool:
    """Whether it is sorted or free of repeats, which cutting and clamping it would not keep."""
    return is_sorted(tensor) or _is_distinct(tensor)


def is_sorted(tensor: torch.Tensor) -> bool:
    """Each row, or one long one, as in edges that are in the order of their sources."""
    rows = _sorted_rows(tensor)
    return bool(rows.all() or (tensor.shape[-1] > _SHORT_ROW and rows.any()))


def is_sample(tensor: torch.Tensor) -> bool:
    """Whether it holds a few indices out of many, in no order, so that its length may be cut."""
    spread = int(tensor.max() - tensor.min()) >= tensor.numel()
    return tensor.dim() == 1 and spread and not is_sorted(tensor)


def below(indices: torch.Tensor, size: int) -> torch.Tensor:
    """Moves those that reach `size` down, to unused ones if no index repeats."""
    if indices.numel() >= size or not _is_distinct(indices):
        return indices.clamp(max=size - 1)
    last = torch.arange(size - indices.numel(), size, dtype=indices.dtype, device=indices.device)
    return indices.masked_scatter(indices >= size, last[~torch.isin(last, indices)].flip(0))


def changes_for(
    draws: Sequence[torch.Tensor], sizes: Collection[int], numbers: Collection[int]
) -> dict[str, Change]:
    """By name. `sizes` are those of all the inputs, and `numbers` the problem's Python integers."""
    first = draws[0]
    if all(int(draw.sum()) in sizes and draw.dim() == 1 and draw.min() >= 0 for draw in draws):
        return {"other group sizes": _other_parts}
    if all(bool((draw == draw.max()).all()) for draw in draws):
        return {}
    distinct = all(map(_is_distinct, draws))
    if distinct and all(int(draw.max() - draw.min()) == draw.numel() - 1 for draw in draws):
        # Only their order can differ, and not even that if they are the offsets of single rows.
        offsets = first.dim() == 1 and int(first[-1]) == len(first) - 1 and int(first[-1]) in sizes
        return {} if offsets else {"shuffled indices": _shuffled}
    if all(_sorted_rows(draw).all() for draw in draws):
        if all((draw.squeeze().diff() > 0).all() for draw in draws):
            # The longest step may be promised by another argument, as `max_seqlen` does.
            promised = int(first.squeeze().diff().max()) in numbers
            return {"other offsets": _by_row(_shuffled_steps if promised else _other_steps)}
        return {"other runs of indices": _by_row(_other_runs)}
    if all(map(is_sorted, draws)):
        return {}
    if distinct:
        return {"shuffled indices": _shuffled}
    changes: dict[str, Change] = {"shuffled indices": _shuffled_slices}
    axis = _longest_axis(first)
    repeats = all(draw.unique(dim=axis).shape != draw.shape for draw in draws)
    if repeats and any(not torch.equal(_ordered(first), _ordered(draw)) for draw in draws):
        changes["often repeated indices"] = _repeated_slices
    return changes


def _sorted_rows(tensor: torch.Tensor) -> torch.Tensor:
    rows = tensor.squeeze()
    return (rows.diff() >= 0).all(-1) & (rows[..., -1] > rows[..., 0])


def _is_distinct(tensor: torch.Tensor) -> bool:
    return len(tensor.unique()) == tensor.numel()


def _ordered(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().sort().values


def _longest_axis(tensor: torch.Tensor) -> int:
    return tensor.shape.index(max(tensor.shape))


def _shuffled(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten()[torch.randperm(tensor.numel())].view(tensor.shape)


def _shuffled_slices(tensor: torch.Tensor) -> torch.Tensor:
    axis = _longest_axis(tensor)
    return tensor.index_select(axis, torch.randperm(tensor.shape[axis]))


def _repeated_slices(tensor: torch.Tensor) -> torch.Tensor:
    axis = _longest_axis(tensor)
    places = torch.arange(tensor.shape[axis])
    return tensor.index_select(axis, places.masked_fill(torch.rand(len(places)) < 0.5, 0))


def _parts(total: int, count: int) -> torch.Tensor:
    """Uneven whole numbers with this sum. They are positive if the sum allows it."""
    least = int(total >= count)
    cuts = torch.randint(total - least * count + 1, (count - 1,)).sort().values
    ends = torch.tensor([0]), torch.tensor([total - least * count])
    return cuts.diff(prepend=ends[0], append=ends[1]) + least


def _other_parts(tensor: torch.Tensor) -> torch.Tensor:
    return _parts(int(tensor.sum()), len(tensor))


def _by_row(change: Change) -> Change:
    def apply(tensor: torch.Tensor) -> torch.Tensor:
        rows = tensor.reshape(-1, tensor.squeeze().shape[-1])
        return torch.stack([change(row) for row in rows]).view(tensor.shape)

    return apply


def _other_steps(row: torch.Tensor) -> torch.Tensor:
    return torch.cat([row[:1], _parts(int(row[-1] - row[0]), len(row) - 1)]).cumsum(0)


def _shuffled_steps(row: torch.Tensor) -> torch.Tensor:
    return torch.cat([row[:1], _shuffled(row.diff())]).cumsum(0)


def _other_runs(row: torch.Tensor) -> torch.Tensor:
    values = row.unique()
    return torch.repeat_interleave(values, _parts(len(row), len(values)))
