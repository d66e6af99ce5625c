"""The results of a run, and their stored form."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from warpsmith.bench.targets import SWEEP_FLOOR, SWEEP_MEDIAN, Target
from warpsmith.common.decoding import decode
from warpsmith.measure.device import GpuProperties
from warpsmith.measure.roofline import Roofline

FORMAT = 1

Status = Literal["pass", "wrong", "error", "out_of_memory", "skipped"]
Suite = Literal["standard", "quick", "sweep", "programs", "backend"]


@dataclass
class Measurement:
    """One implementation on one workload."""

    status: Status = "pass"
    message: str | None = None
    time_us: float | None = None
    spread: float | None = None
    repeats: int = 0
    extra_bytes: int | None = None
    """Peak memory beyond inputs and results. If memory ran out, the peak until then."""
    launches: int | None = None


@dataclass
class Result:
    """One workload. `status` is that of our operator; a baseline's is in its measurement."""

    name: str
    operator: str
    label: str
    dtype: str
    timed: Literal["forward", "backward", "forward+backward"]
    timer: Literal["device", "loop", "cold"]
    headline: bool
    input_bytes: int
    bytes: int
    flops: int
    limit_us: float | None = None
    bound_by: Literal["memory", "compute"] | None = None
    status: Status = "pass"
    message: str | None = None
    error: float | None = None
    error_bound: float | None = None
    measurements: dict[str, Measurement] = field(default_factory=dict)
    """By implementation: `ours`, `eager`, `compiled`, and any installed rival."""
    targets: list[Target] = field(default_factory=list)

    def time_us(self, implementation: str = "ours") -> float | None:
        return self.measurements.get(implementation, Measurement()).time_us

    @property
    def metrics(self) -> dict[str, float]:
        """The figures that follow from the measurements; those that can't be had are left out."""
        ours, eager = (self.measurements.get(name, Measurement()) for name in ("ours", "eager"))
        metrics = {
            "gbps": _ratio(self.bytes / 1e3, ours.time_us),
            "tflops": _ratio(self.flops / 1e6 or None, ours.time_us),
            "limit_share": _ratio(self.limit_us, ours.time_us),
            **{
                f"vs_{name}": _ratio(baseline.time_us, ours.time_us)
                for name, baseline in self.measurements.items()
                if name != "ours"
            },
            "launches": ours.launches,
            "extra_mib": _ratio(ours.extra_bytes, 1 << 20),
            "eager_memory_share": _ratio(ours.extra_bytes, eager.extra_bytes),
        }
        return {name: value for name, value in metrics.items() if value is not None}


@dataclass
class Report:
    """A run. On a CPU, `card` and `ceilings` are None."""

    date: str
    device: str
    card: GpuProperties | None
    versions: dict[str, str | None]
    ceilings: Roofline | None
    suite: Suite
    path: Literal["kernels", "portable", "pytorch"]
    backward: bool
    seed: int
    seconds: float = 0.0
    results: list[Result] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    """Targets on the run as a whole."""

    @property
    def passed(self) -> bool:
        """Whether our operator ran and was right on every workload, whatever its speed."""
        return all(result.status == "pass" for result in self.results)

    def judge(self) -> None:
        """Sets every target beside what has been measured."""
        times = {result.name: result.time_us() for result in self.results}
        shares = []
        for result in self.results:
            metrics = result.metrics
            result.targets = [
                target.judged(
                    _ratio(times.get(target.baseline), result.time_us())
                    if target.baseline
                    else metrics.get(target.metric)
                )
                for target in result.targets
            ]
            shares += [
                target.measured or 0.0
                for target in result.targets
                if self.suite == "sweep" and target.metric == SWEEP_FLOOR.metric
            ]
        self.targets = [SWEEP_MEDIAN.judged(statistics.median(shares))] if shares else []

    def worst(self, count: int = 10) -> list[Result]:
        """The timed workloads that are furthest under, or least over, their weakest target."""

        def margin(result: Result) -> float:
            margins = [t.measured / t.value for t in result.targets if t.measured is not None]
            return min(margins, default=result.metrics["vs_eager"])

        return sorted((r for r in self.results if "vs_eager" in r.metrics), key=margin)[:count]

    def to_json(self) -> str:
        data = {"format": FORMAT, **asdict(self)}
        for stored, result in zip(data["results"], self.results, strict=True):
            stored["metrics"] = result.metrics
        return json.dumps(data, indent=1, allow_nan=False)

    def save(self, path: Path) -> None:
        path.write_text(self.to_json() + "\n", encoding="utf-8")


def load_report(path: Path | str) -> Report:
    """Reads what `warpsmith bench --json` or `--out` wrote."""
    try:
        data = json.loads(Path(path).read_text(encoding="utf-8-sig"))
        if (version := data.pop("format")) != FORMAT:
            raise ValueError(f"it has format {version!r}, and this version reads format {FORMAT}")
        return decode(Report, data)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a benchmark report: {error}") from error


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return None if numerator is None or not denominator else numerator / denominator
