"""What the benchmark needs to know about an operator, and about one workload of it."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch

from warpsmith.bench.rivals import Rival
from warpsmith.bench.targets import Target
from warpsmith.measure.error import BASE_BOUND
from warpsmith.measure.roofline import Roofline

Tensors = tuple[torch.Tensor, ...]
Function = Callable[..., torch.Tensor | Tensors]

DTYPE_NAMES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class Cost:
    """The least work that a workload takes: bytes to move, and arithmetic on one kind of unit."""

    bytes: int
    flops: int = 0
    unit: Literal["fma", "3xtf32", "fp16", "bf16"] = "fma"

    def memory_us(self, roofline: Roofline) -> float:
        return self.bytes / roofline.copy_gbps / 1e3

    def compute_us(self, roofline: Roofline) -> float:
        tflops = {
            "fma": roofline.fma_tflops,
            "3xtf32": roofline.tf32_tflops / 3,
            "fp16": roofline.fp16_tflops,
            "bf16": roofline.bf16_tflops,
        }[self.unit]
        return self.flops / tflops / 1e6


class Case(ABC):
    """An operator at one shape and dtype. A subclass is an operator's entry in the benchmark."""

    operator: ClassVar[str]
    times_backward_alone: ClassVar[bool] = False
    """Whether `--backward` leaves the forward pass out of the time."""
    logarithms: ClassVar[frozenset[int]] = frozenset()
    """The positions of the outputs that are logarithms, whose error has its own scale."""
    constants: ClassVar[frozenset[int]] = frozenset()
    """The positions of the inputs that take no gradient."""
    compile_one_in: ClassVar[int] = 8
    """How many of the sweep's cases there are for each that is timed under torch.compile."""

    dtype: torch.dtype

    @classmethod
    @abstractmethod
    def standard(cls) -> list["Workload"]:
        """The full-size workloads, with their targets."""

    @classmethod
    @abstractmethod
    def quick(cls) -> list["Case"]:
        """Cases that take a moment, even on a CPU."""

    @classmethod
    @abstractmethod
    def sweep(cls, rng: random.Random, max_bytes: int) -> Iterator["Case"]:
        """Random cases from the operator's whole range, with inputs up to about `max_bytes`."""

    @property
    @abstractmethod
    def label(self) -> str:
        """The shape and options, in a few words."""

    @property
    @abstractmethod
    def input_bytes(self) -> int:
        """The size of the input that grows with the workload."""

    @abstractmethod
    def cost(self, backward: bool) -> Cost:
        """The work that sets the roofline."""

    @abstractmethod
    def inputs(self, generator: torch.Generator) -> Tensors:
        """Random inputs on the generator's device."""

    @abstractmethod
    def ours(self, *inputs: torch.Tensor) -> torch.Tensor | Tensors:
        """Warpsmith's operator."""

    @abstractmethod
    def plain(self, *inputs: torch.Tensor) -> torch.Tensor | Tensors:
        """What a user would write in PyTorch: the baseline, eager and under torch.compile."""

    def plain_forms(self) -> list[Function]:
        """The ways in which users write it. The fastest is the baseline."""
        return [self.plain]

    def rivals(self) -> list[Rival]:
        """The same function in other libraries."""
        return []

    def steps(self, generator: torch.Generator) -> Iterator[Tensors] | None:
        """For a program whose shapes change, the inputs of its steps. Each is timed once."""
        return None

    def cotangents(self, generator: torch.Generator, outputs: Tensors) -> Tensors:
        """Random gradients of the outputs."""
        return tuple(randn(generator, out.dtype, *out.shape) for out in outputs)

    def reference(self, inputs: Tensors, backward: bool) -> Function:
        """The function to check against. It gets `inputs` in float64, then in their own dtypes."""
        return self.plain

    def independent_axes(self) -> tuple[int, int] | None:
        """An axis of the only input and one of the only output, along which to check in slices."""
        return None

    def inputs_to_check(self, inputs: Tensors) -> list[Tensors]:
        """The timed inputs, and others that show faults which those would hide."""
        return [inputs]

    def base_bound(self, inputs: Tensors) -> float:
        return BASE_BOUND

    def sweep_targets(self) -> tuple[Target, ...]:
        """Targets in the sweep, beyond being no slower than the baselines."""
        return ()

    @property
    def name(self) -> str:
        return f"{self.operator} {self.label} {DTYPE_NAMES[self.dtype]}"


@dataclass(frozen=True)
class Workload:
    """A case, how to time it, and what it should reach."""

    case: Case
    targets: tuple[Target, ...] = ()
    backward_targets: tuple[Target, ...] = ()
    timer: Literal["device", "loop"] = "device"
    headline: bool = True
    """Headline workloads appear in the chart and are timed under torch.compile too."""


def randn(generator: torch.Generator, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=generator, device=generator.device, dtype=dtype)


def mixed_precision(lead: torch.Tensor, dtype: torch.dtype) -> torch.autocast:
    """Autocast to `dtype`, where that is narrower than the input."""
    enabled = lead.dtype == torch.float32 and dtype != torch.float32
    return torch.autocast(lead.device.type, dtype if enabled else None, enabled)


def product_unit(dtype: torch.dtype) -> Literal["3xtf32", "fp16", "bf16"]:
    return "3xtf32" if dtype == torch.float32 else "fp16" if dtype == torch.float16 else "bf16"


def log_uniform(rng: random.Random, low: int, high: int) -> int:
    return round(low * float((high / low) ** rng.random()))


def spanning(rng: random.Random, low: int, high: int, count: int) -> list[int]:
    """`count` sizes in random order: both ends of the range, and log-uniform ones between."""
    sizes = [low, high, *(log_uniform(rng, low, high) for _ in range(count - 2))]
    rng.shuffle(sizes)
    return sizes
