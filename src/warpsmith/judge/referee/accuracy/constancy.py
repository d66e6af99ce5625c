"""Notices a problem whose output is the same whatever its inputs are."""

from collections.abc import Mapping

import torch

from warpsmith.judge.model.outputs import sample
from warpsmith.judge.referee.accuracy import compare
from warpsmith.judge.referee.accuracy.conditioning import ErrorMetric


class Constancy:
    """Nearly every problem shows a change in a sample, so only the others' outputs are kept."""

    def __init__(self) -> None:
        self.holds = True
        self._kept: dict[str, torch.Tensor] = {}
        self._whole = False

    def see(self, outputs: Mapping[str, torch.Tensor], tolerance: float) -> None:
        if not self.holds:
            return
        seen = outputs if self._whole else {path: sample(t) for path, t in outputs.items()}
        if not self._kept:
            self._kept = dict(seen)
        elif not all(_near(self._kept.get(path), t, tolerance) for path, t in seen.items()):
            self.holds, self._kept = False, {}
        elif not self._whole:
            self._kept, self._whole = {path: t.clone() for path, t in outputs.items()}, True


def _near(kept: torch.Tensor | None, output: torch.Tensor, tolerance: float) -> bool:
    """An overflow on extreme inputs is no change. Nor is another shape filled with one value."""
    if kept is None or kept.dtype != output.dtype:
        return False
    if kept.shape != output.shape:
        fill = kept.flatten()[:1].sum().to(kept.dtype)
        return all(_near(fill.expand_as(each), each, tolerance) for each in (kept, output))
    least = torch.finfo(torch.float32).eps / tolerance if tolerance else torch.finfo().tiny
    metric = ErrorMetric(output, max(compare.scale_of(kept), least), finite_only=True)
    return not metric.exceeds(kept, tolerance)
