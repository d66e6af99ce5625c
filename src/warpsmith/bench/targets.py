"""Targets: bounds on ratios between things measured in one run."""

from dataclasses import dataclass, replace
from typing import Literal, Self

Metric = Literal[
    "limit_share",
    "median_limit_share",
    "vs_eager",
    "vs_compiled",
    "vs_liger",
    "vs_pyg",
    "vs_pyg_compiled",
    "vs_baseline",
    "launches",
    "extra_mib",
    "eager_memory_share",
]

_AT_MOST = {"launches", "extra_mib", "eager_memory_share"}
_WORDING = {
    "limit_share": "{:.0%} of roofline",
    "median_limit_share": "median {:.0%} of roofline",
    "vs_eager": "{:.3g}× eager",
    "vs_compiled": "{:.3g}× compile",
    "vs_liger": "{:.3g}× Liger",
    "vs_pyg": "{:.3g}× PyG",
    "vs_pyg_compiled": "{:.3g}× PyG compiled",
    "vs_baseline": "{:.3g}× its baseline",
    "launches": "launches ≤ {:g}",
    "extra_mib": "≤ {:g} MiB",
    "eager_memory_share": "≤ {:.0%} of eager's memory",
}


@dataclass(frozen=True)
class Target:
    """A bound on a metric. `met` is None while the metric has not been measured."""

    metric: Metric
    value: float
    stretch: bool = False
    """A further goal, beyond a lower target on the same metric."""
    baseline: str | None = None
    """For `vs_baseline`, the name of the workload whose time is divided by this one's."""
    measured: float | None = None
    met: bool | None = None

    def judged(self, measured: float | None) -> Self:
        if measured is None:
            return self
        met = measured <= self.value if self.metric in _AT_MOST else measured >= self.value
        return replace(self, measured=measured, met=met)

    def __str__(self) -> str:
        return _WORDING[self.metric].format(self.value)


LITTLE_MEMORY = Target("extra_mib", 32)
TENTH_OF_EAGER_MEMORY = Target("eager_memory_share", 0.1)
AS_FAST_AS_EAGER = Target("vs_eager", 1)
NEAR_EAGER = Target("vs_eager", 1 / 1.5)
AS_FAST_AS_COMPILED = Target("vs_compiled", 1 / 1.03)
SWEEP_FLOOR = Target("limit_share", 0.75)
SWEEP_MEDIAN = Target("median_limit_share", 0.93)
"""Over the workloads of the sweep that have `SWEEP_FLOOR`."""
