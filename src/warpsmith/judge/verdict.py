"""What the judge answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from warpsmith.common.decoding import decode
from warpsmith.common.diagnostics import Diagnostic
from warpsmith.common.report import FORMAT, Report
from warpsmith.common.report import Status as Status

JUDGE_VERSION = 17
"""Raised whenever the same job could get another verdict or time, so stored results go stale."""


@dataclass(frozen=True)
class Kernel:
    """A kernel's launches in one call. On a CPU, an operator or an extension's function."""

    name: str
    launches: int
    time_us: float
    own: bool
    """False for PyTorch's kernels, for those of NVIDIA's libraries, and for copies."""


@dataclass(frozen=True)
class Measurement:
    """One model's timing. A spread is the interquartile range as a share of the median."""

    time_us: float
    """What a call costs in a running program: the longer of its host time and its GPU time."""
    spread: float
    wall_time_us: float
    wall_spread: float
    calls: int
    peak_memory_bytes: int
    kernels: tuple[Kernel, ...]
    overhead_us: float
    """How much longer than the worker's wall time a call took as the referee saw it, at least."""
    host_time_us: float | None = None
    gpu_time_us: float | None = None
    """Neither is given on a CPU, or under KernelBench's protocol."""
    limit_us: float | None = None
    """The problem's roofline time, which is worked out and stored with the reference's timing."""
    burst_mean_us: float | None = None
    """The host's mean time for the calls of all bursts, with stalls but not cold starts."""

    @property
    def bound_by(self) -> str | None:
        """`host` or `gpu`, whichever time is the longer."""
        if self.host_time_us is None or self.gpu_time_us is None:
            return None
        return "host" if self.host_time_us > self.gpu_time_us else "gpu"

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return decode(cls, data)


@dataclass(frozen=True)
class Mismatch:
    """Where an output is wrong. The values are text, since JSON has no NaN."""

    inputs: str
    output: str
    index: tuple[int, ...]
    expected: str
    got: str
    wrong: int
    total: int
    pattern: str | None
    input_shapes: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class LargestError:
    size: float
    """In the units of the tolerance, over the elements that count."""
    inputs: str


@dataclass(frozen=True, kw_only=True)
class Verdict(Report):
    """Fields that the job did not get as far as are None or empty."""

    judge_version: int = JUDGE_VERSION
    seed: int | None = None
    precision: str = "fp32"
    overrides: tuple[str, ...] = ()
    device: str | None = None
    device_name: str | None = None
    versions: Mapping[str, str | None] = field(default_factory=dict)
    built: bool = False
    """Whether the solution imported, with its builds, and gave a `ModelNew`."""
    builds: tuple[Mapping[str, Any], ...] = ()
    checked: tuple[str, ...] = ()
    """The inputs on which the solution was right."""
    untested: tuple[str, ...] = ()
    """For a pass, the further checks that apply and were not made, and perhaps `distributed`."""
    degenerate: bool = False
    """Whether the problem's output was the same for every input, so that a speedup says nothing."""
    input_bytes: int | None = None
    output_bytes: int | None = None
    tolerance: float | None = None
    max_error: float | None = None
    """The largest error on the problem's own inputs, in the units of `tolerance`."""
    largest_error: LargestError | None = None
    """That on any input that passed."""
    mismatch: Mismatch | None = None
    notes: tuple[str, ...] = ()
    """How the check was made, where that differs from the usual."""
    kernels: tuple[Kernel, ...] = ()
    time_us: float | None = None
    wall_time_us: float | None = None
    reference_time_us: float | None = None
    speedup: float | None = None
    gpu_time_us: float | None = None
    reference_gpu_time_us: float | None = None
    bound_by: str | None = None
    reference_bound_by: str | None = None
    """`host` or `gpu`: which of a model's two times is the longer, and so is its time."""
    limit_us: float | None = None
    """The roofline time: what the problem's bytes and matrix arithmetic take at the peak rates."""
    limit_share: float | None = None
    """`limit_us` over `time_us`."""
    backward_time_us: float | None = None
    reference_backward_time_us: float | None = None
    backward_speedup: float | None = None
    """These three are of the forward and the backward pass together."""
    compile_time_us: float | None = None
    speedup_over_compile: float | None = None
    peak_memory_bytes: int | None = None
    measurements: Mapping[str, Measurement] = field(default_factory=dict)
    """In full, for `solution`, `eager`, `compiled`, `solution+backward` and `eager+backward`."""
    output: str = ""
    """The end of what the solution printed."""
    seconds: float = 0.0

    def to_json(self) -> dict[str, Any]:
        """Leaves out the fields that are None."""
        return {key: value for key, value in super().to_json().items() if value is not None}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """Inverts `to_json`, and ignores fields that it does not know."""
        if data.get("format") != FORMAT:
            raise ValueError(f"the verdict has format {data.get('format')}, not {FORMAT}")
        return decode(cls, data)


@dataclass(eq=False)
class Failure(Exception):
    """Ends a job with a status other than `pass`."""

    status: Status
    message: str
    diagnostics: Sequence[Diagnostic] = ()
    mismatch: Mismatch | None = None

    def __str__(self) -> str:
        return self.message

    def verdict(self, **known: Any) -> Verdict:
        fields: dict[str, Any] = vars(self) | {"diagnostics": tuple(self.diagnostics)}
        return Verdict(**fields, **known)
