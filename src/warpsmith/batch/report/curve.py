"""The fast_p curve, as coordinates for an SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 560, 250

_LEAST_RANGE, _MOST_RANGE = 3, 10


@dataclass(frozen=True)
class Curve:
    speedups: Mapping[str, Sequence[float]]
    """For each line, every problem's speedup, with 0 for a failure."""

    @property
    def range(self) -> int:
        """Far enough for nine in ten of the right solutions, so that one outlier costs no room."""
        right = sorted(filter(None, (s for line in self.speedups.values() for s in line))) or [0]
        return max(_LEAST_RANGE, math.ceil(min(right[len(right) * 9 // 10], _MOST_RANGE)))

    def path(self, line: str) -> str:
        speedups, end = sorted(self.speedups[line]), self.range
        steps = [f"M0 {self.y(sum(map(bool, speedups)) / len(speedups))}"]
        for rank, speedup in enumerate(speedups, 1):
            if 0 < speedup <= end:
                steps.append(f"H{WIDTH * speedup / end:.1f}V{self.y(1 - rank / len(speedups))}")
        return "".join([*steps, f"H{WIDTH}"])

    def x_ticks(self) -> list[tuple[float, str]]:
        end = self.range
        step = 0.5 if end <= 4 else 1
        return [(WIDTH * i * step / end, f"{i * step:g}×") for i in range(int(end / step) + 1)]

    def y_ticks(self) -> list[tuple[float, str]]:
        return [(self.y(share), f"{share:.0%}") for share in (0, 0.25, 0.5, 0.75, 1)]

    def y(self, share: float) -> float:
        return round(HEIGHT * (1 - share), 1)
