"""What the judge is asked to do, as plain data."""

import functools
import math
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Self

from warpsmith import problems
from warpsmith.common.diagnostics import CompileError
from warpsmith.common.overrides import apply_override, split_override
from warpsmith.common.report import UsageError
from warpsmith.common.source import Source, read_source
from warpsmith.judge.verdict import Failure, Status

SourceLike = Source | Path | str
"""Code in hand, a file's path, or the name of a bundled problem."""


class Protocol(StrEnum):
    STRICT = "strict"
    KERNELBENCH = "kernelbench"


class Precision(StrEnum):
    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"


class FurtherCheck(StrEnum):
    """A kind of check that is made only on request."""

    SHAPES = "shapes"
    LAYOUTS = "layouts"
    INTEGERS = "integers"
    BUFFERS = "buffers"
    GRADIENTS = "gradients"
    SANITIZER = "sanitizer"


class Stage(StrEnum):
    """How far a job goes. Each stage includes those before it."""

    BUILD = "build"
    CHECK = "check"
    EVAL = "eval"


@dataclass(frozen=True, kw_only=True)
class Options:
    protocol: Protocol = Protocol.STRICT
    precision: Precision = Precision.FP32
    device: str | None = None
    """`cpu`, `cuda` or `cuda:N`; by default a GPU if there is one."""
    seed: int | None = None
    """By default fresh for each job, and 42 under KernelBench's protocol."""
    tolerance: float | None = None
    tf32: bool = False
    timeout: float = 120.0
    """Seconds for the solution in all, apart from builds and from waiting for the GPU."""
    build_timeout: float = 900.0
    memory_limit: float | None = None
    """Bytes of host memory for a worker with its children; by default half of what there is."""
    require_kernel: bool = False
    against_compile: bool = False
    """Also time the reference under `torch.compile`."""
    stock_build: bool = False
    also: Iterable[str] = ()
    """Further checks to make, as names of `FurtherCheck` or as one string with commas."""
    thorough: bool = False
    """Make every further check that the solution and this machine allow."""
    backward: bool = False
    """Check the gradients, and also time the forward and the backward pass together."""
    env: Iterable[str] = ()
    """The names of further environment variables that the problem and the solution may see."""
    overrides: Iterable[str] = ()
    """New values for constants of the problem, each as `NAME=VALUE`."""

    def __post_init__(self) -> None:
        for name, kind in (("protocol", Protocol), ("precision", Precision)):
            value = getattr(self, name)
            if value not in list(kind):
                raise UsageError(f"{value!r} is not a {name}: use {' or '.join(kind)}")
            object.__setattr__(self, name, kind(value))
        if self.device is not None and not re.fullmatch(r"cpu|cuda(:[0-9]+)?", self.device):
            raise UsageError(f"{self.device!r} is not a device: use cpu, cuda or cuda:N")
        if self.seed is not None and not 0 <= self.seed < 2**63:
            raise UsageError(f"the seed must be from 0 to 2**63 - 1, not {self.seed}")
        for name in ("tolerance", "timeout", "build_timeout", "memory_limit"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise UsageError(f"the {name.replace('_', ' ')} must be a finite number above 0")
        also, kinds = _names(self.also), tuple(FurtherCheck)
        if unknown := [name for name in also if name not in kinds]:
            raise UsageError(f"{unknown[0]!r} is not a further check: use {', '.join(kinds)}")
        object.__setattr__(self, "also", tuple(kind for kind in kinds if kind in also))
        object.__setattr__(self, "env", _names(self.env))
        if not all(map(str.isidentifier, self.env)):
            raise UsageError("--env takes a variable's name alone: export it, then give --env NAME")
        given = [self.overrides] if isinstance(self.overrides, str) else self.overrides
        object.__setattr__(self, "overrides", tuple("=".join(split_override(o)) for o in given))
        if not self.strict and (self.also or self.thorough or self.backward):
            raise UsageError("--also, --thorough and --backward need --protocol strict")

    def requires(self, kind: FurtherCheck) -> bool:
        """Whether it was asked for by name, so that a job which can't make it does not pass."""
        return kind in self.also or (self.backward and kind is FurtherCheck.GRADIENTS)

    def asks_for(self, kind: FurtherCheck) -> bool:
        return self.thorough or self.requires(kind)

    @property
    def strict(self) -> bool:
        return self.protocol is Protocol.STRICT

    def applied_to(self, problem: Source) -> Source:
        """The problem with its constants overridden. Raises `UsageError` for an unknown one."""
        return functools.reduce(apply_override, self.overrides, problem)

    def seeded(self) -> Self:
        fresh = secrets.randbits(32) if self.strict else 42
        return replace(self, seed=fresh if self.seed is None else self.seed)


def _names(given: Iterable[str] | None) -> tuple[str, ...]:
    text = given if isinstance(given, str) else ",".join(given or ())
    return tuple(filter(None, map(str.strip, text.split(","))))


@dataclass(frozen=True)
class Job:
    problem: Source
    solution: Source
    stage: Stage = Stage.EVAL
    options: Options = Options()

    def __post_init__(self) -> None:
        object.__setattr__(self, "problem", self.options.applied_to(self.problem))


def load_problem(problem: SourceLike) -> Source:
    """Raises `UsageError` if there is no such problem, and `Failure` if it is too long."""
    if is_bundled(problem):
        problem = problems.problem_path(str(problem))
    hint = f"give a file, or one of {', '.join(problems.NAMES)}"
    return _load(problem, "problem", hint, Status.BAD_PROBLEM)


def load_solution(solution: SourceLike | None, problem: SourceLike) -> Source:
    """With no solution, the one that comes with a bundled problem."""
    if solution is None:
        if not is_bundled(problem):
            load_problem(problem)
            raise UsageError("give a solution file: only the bundled problems bring their own")
        solution = problems.solution_path(str(problem))
    return _load(solution, "solution", "give a file that defines ModelNew", Status.COMPILE_ERROR)


def is_bundled(problem: SourceLike) -> bool:
    return isinstance(problem, str) and problem in problems.NAMES and not Path(problem).is_file()


def _load(program: SourceLike, role: str, hint: str, too_long: Status) -> Source:
    if isinstance(program, Source):
        return program
    try:
        return read_source(program)
    except CompileError as error:
        message = f"The {role} is refused. {error.diagnostics[0].message}"
        raise Failure(too_long, message, error.diagnostics) from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"can't read the {role} {str(program)[:200]}: {cause}; {hint}") from None
