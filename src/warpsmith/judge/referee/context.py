"""What the stages of one job share: where it runs, and the verdict as far as it is known."""

import hashlib
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn

import torch

from warpsmith.judge.job import Job
from warpsmith.judge.referee.proxies import Caller, WorkerProxy
from warpsmith.judge.referee.reference import Reference
from warpsmith.judge.verdict import Failure, Status
from warpsmith.measure.device import DeviceError, choose_device, software_versions, why_no_gpu

VERSIONS = software_versions()


class Retry(BaseException):
    """The job must start again in fresh processes, with these changes. It is no error."""

    def __init__(self, **changes: Any) -> None:
        self.changes = changes


@dataclass(frozen=True)
class Attempt:
    """What earlier tries of the job have shown."""

    alone: bool = False
    """Whether the job has the GPU to itself, after it ran out of memory beside others."""
    skip: Sequence[str] = ()
    """The trials that the reference did not survive."""
    constants: Sequence[Sequence[float]] | None = None
    """The sizes and values of the constant weights that may be varied, if not all may."""
    kept: Sequence[str] = ()
    """The names of the others, if any may."""
    cuts_last: bool = False
    """Whether other shapes left the reference in a state in which its own no longer run."""
    retimed: bool = False
    """Whether the worker's clock and ours disagreed, which a busy host can cause too."""


@dataclass
class Findings:
    """Each stage adds to them as it goes, so that a failure still reports what came before it."""

    fields: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass
class Context:
    caller: Caller
    job: Job
    attempt: Attempt
    findings: Findings = field(default_factory=Findings)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    in_process: ClassVar[bool] = False

    def choose_device(self) -> None:
        wanted = self.job.options.device
        try:
            self.device = choose_device(wanted and wanted.split(":")[0])
        except DeviceError:
            message = f"Can't use {wanted}: {why_no_gpu()}. Use --device cpu."
            raise Failure(Status.UNAVAILABLE, message) from None
        name, label = f"{platform.machine()} CPU", "cpu"
        if self.device.type == "cuda":
            gpu = torch.cuda.get_device_properties(self.device)
            name, label = gpu.name, wanted or "cuda"
            self.caller.gpu = str(gpu.uuid)
        self.findings.fields |= {"device": label, "device_name": name}

    def start_reference(self, seed: int) -> Reference:
        return Reference(self.job, self.device, seed)

    def start_worker(self, contestant: str, seconds: float) -> WorkerProxy:
        return WorkerProxy(self.caller, self.job, contestant, self.device, seconds)

    def retry_alone(self) -> None:
        """Returns only if no other job can have been in the way."""
        if self.device.type == "cuda" and not self.attempt.alone:
            raise Retry(alone=True)

    def retry_without(self, name: str) -> NoReturn:
        raise Retry(skip=[*self.attempt.skip, name])

    def seed_for(self, *purpose: object) -> int:
        """Hashed, so that the seeds which a worker is told say nothing of the inputs to come."""
        words = repr((self.job.options.seed, *purpose)).encode()
        return int.from_bytes(hashlib.sha256(words).digest()[:7])
