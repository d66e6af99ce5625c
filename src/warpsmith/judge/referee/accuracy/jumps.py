"""Finds out whether wrong elements only lie on the other side of a rounding step or of a tie.

The reference runs on inputs that are moved by a tiny step, one way and then the opposite way. A
smooth element moves both ways alike, and less for a smaller step. One at a jump moves only one way,
or as far for any step, as a gradient does that is shared at a tie. Such an element may have any
value between those that the reference gave it. But what lies between two indices is no answer, so
most elements of an int64 output must have a value that it did give.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch

from warpsmith.judge.model.outputs import slices
from warpsmith.judge.referee.accuracy.compare import Errors, Read, is_exact

Probe = Callable[[float, int | None], torch.Tensor | None]
"""From a share of the step and a seed to the output. With no seed, ties are broken by place."""

MOST_FAULTS = 1 << 22

_MOST_PAIRS = 32
_PAIRS_TO_JUMP = 3
_FEW_FAULTS = 16


@dataclass(frozen=True)
class Faults:
    """The elements that are past the tolerance."""

    expected: torch.Tensor
    places: torch.Tensor
    """A row of indices for each."""
    got: torch.Tensor
    worst_of_the_rest: float

    @classmethod
    def find(cls, expected: torch.Tensor, read: Read, errors_of: Errors, tolerance: float) -> Self:
        places, values, worst = [], [], 0.0
        for index in slices(expected.shape):
            got = read(index)
            errors = errors_of(got, index)
            wrong = errors > tolerance
            corner = torch.tensor([cut.start for cut in index], dtype=torch.int64)
            places.append(wrong.nonzero().cpu() + corner)
            values.append(got.double()[wrong].cpu())
            worst = max(worst, float(errors.masked_fill_(wrong, 0).max()))
        return cls(expected, torch.cat(places), torch.cat(values), worst)

    def pick(self, output: torch.Tensor) -> torch.Tensor:
        return output[tuple(self.places.T)].to("cpu", torch.float64).reshape(-1)

    def lie_at_jumps(
        self, centre: torch.Tensor, probe: Probe, seed: int, tolerance: float, scale: float
    ) -> bool:
        """`centre` is the probe's output with no step."""
        expected, middle = self.pick(self.expected), self.pick(centre)
        exact = is_exact(self.expected)
        slack = (0 if exact else tolerance) * expected.abs().clamp_min(scale)
        low, high = expected.minimum(middle), expected.maximum(middle)
        jumped = torch.zeros_like(expected, dtype=torch.bool)
        met = torch.full_like(jumped, self.expected.dtype is not torch.int64)
        for number in range(_MOST_PAIRS):
            pair, moves = [], None if number == 1 else seed + (number << 32)
            for sign in (1, -1):
                output = probe(sign, moves)
                if output is None or output.shape != self.expected.shape:
                    return False
                pair.append(self.pick(output))
                low, high = low.fmin(pair[-1]), high.fmax(pair[-1])
                met |= pair[-1] == self.got
                del output
            up, down = pair[0] - middle, pair[1] - middle
            moved = up.abs().maximum(down.abs())
            jumped |= (moved > slack) & (exact | ((up + down).abs() > moved / 2))
            # A narrower dtype can't take a smaller step.
            unsure = centre.dtype is torch.float64 and ((moved > slack) & ~jumped).any()
            if unsure and (near := probe(1 / 16, moves)) is not None and near.shape == centre.shape:
                jumped |= (moved > slack) & ((self.pick(near) - middle).abs() > moved / 2)
            between = (low - slack <= self.got) & (self.got <= high + slack)
            if (jumped & between).all() and 2 * int(met.sum()) > len(met):
                return True
            patient = number + 1 < _PAIRS_TO_JUMP and len(jumped) <= _FEW_FAULTS
            if 2 * int(jumped.sum()) < len(jumped) and not patient:
                break
        return False
