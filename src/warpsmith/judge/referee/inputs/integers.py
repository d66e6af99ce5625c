"""Other indices and offsets, which keep what every draw of the problem's has in common."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

Change = Callable[[torch.Tensor], torch.Tensor]
"""Works on the CPU, and draws from its default generator."""

_MOST_DRAWS = 8  # A loop that draws until it has no repeats must come to an end.
_LEAST_DRAWN = 8  # Fewer numbers may be a shape.


class EndsOfRanges(TorchFunctionMode):
    """Has `randint` give its least and its largest value often.

    One of them tends to mean padding. The problem could have drawn these numbers itself, so all
    that it makes of them is valid.
    """

    def __init__(self) -> None:
        super().__init__()
        self.changed = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is torch.randint and result.numel() >= _LEAST_DRAWN and self.changed < _MOST_DRAWS:
            given = [bound for bound in args if not isinstance(bound, tuple | list)]
            *_, low, high = 0, *given, *(kwargs[name] for name in ("low", "high") if name in kwargs)
            values = result.detach().view(-1)
            values[1::4], values[2::4] = low, high - 1
            self.changed += 1
        return result


def holds_integers(tensor: torch.Tensor) -> bool:
    """Bytes are taken for data, such as packed weights or a mask."""
    return tensor.dtype in (torch.int16, torch.int32, torch.int64) and tensor.numel() > 1


def is_structured(tensor: torch.Tensor) -> bool:
    """Whether it is sorted or free of repeats, which cutting and clamping it would not keep."""
    return bool(_sorted_rows(tensor).any()) or _is_distinct(tensor)


def is_sample(tensor: torch.Tensor) -> bool:
    """Whether it is some indices out of many in no order, as labels are. Fewer would do as well."""
    spread = int(tensor.max() - tensor.min()) >= tensor.numel()
    return tensor.dim() == 1 and spread and not _sorted_rows(tensor)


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
    if first.shape[-1] > 8 and all(_sorted_rows(draw).any() for draw in draws):
        return {}  # Such as edges in the order of their sources.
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
