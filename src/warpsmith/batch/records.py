"""A line of results.jsonl, and when it still holds."""

import dataclasses
import errno
import hashlib
import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from warpsmith.batch.pairs import Pair
from warpsmith.common.decoding import decode
from warpsmith.executors.devices import Device
from warpsmith.judge import JUDGE_VERSION, Options, Status, Verdict

_LIMITS = ("timeout", "build_timeout", "memory_limit")
_STOPPED_BY_A_LIMIT = (Status.TIMEOUT, Status.OUT_OF_MEMORY, Status.BAD_PROBLEM)


@dataclass(frozen=True, kw_only=True)
class Record:
    """A verdict, with what it is a verdict of."""

    problem: str
    solution: str | None
    level: int | None
    problem_id: int | None
    sample_id: int
    problem_sha256: str | None
    solution_sha256: str | None
    key: str
    """A hash of the two names, the files' contents, the settings and the judge's version."""
    limits: Mapping[str, float | None]
    host: str
    finished: str
    verdict: Verdict

    @classmethod
    def of(cls, pair: Pair, options: Options, verdict: Verdict, device: Device) -> Self:
        """`device` speaks for a verdict that was reached before the job came to one."""
        return cls(
            problem=pair.problem.name,
            solution=pair.solution.name if pair.solution else None,
            level=pair.level,
            problem_id=pair.problem_id,
            sample_id=pair.sample_id,
            problem_sha256=pair.problem.sha256,
            solution_sha256=pair.solution.sha256 if pair.solution else None,
            key=key_of(pair, options),
            limits=_limits(options),
            host=device.host,
            finished=datetime.now(UTC).isoformat(timespec="seconds"),
            verdict=dataclasses.replace(
                verdict,
                protocol=options.protocol.value,
                precision=options.precision.value,
                device=device.torch_name,
                device_name=device.name,
                versions=device.versions,
            ),
        )

    def holds(self, options: Options, devices: Collection[Device]) -> bool:
        """Whether a run with this record's key may keep it."""
        verdict = self.verdict
        if verdict.status is Status.UNAVAILABLE or os.strerror(errno.ENOSPC) in verdict.message:
            return False
        if self.limits != _limits(options):
            lowered = options.timeout < min(verdict.seconds, self.limits.get("timeout") or 0)
            if lowered or verdict.status in _STOPPED_BY_A_LIMIT:
                return False
        machine = (verdict.device_name, verdict.versions.get("torch"))
        return any(machine == (device.name, device.versions["torch"]) for device in devices)

    def to_json(self) -> dict[str, Any]:
        """Flat: the verdict's fields stand beside the others."""
        return {name: getattr(self, name) for name in _OWN_FIELDS} | self.verdict.to_json()

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return decode(cls, {**data, "verdict": data})


_OWN_FIELDS = [field.name for field in dataclasses.fields(Record) if field.name != "verdict"]


def key_of(pair: Pair, options: Options) -> str:
    settings = dataclasses.asdict(options)
    for name in ("device", *_LIMITS):  # `Record.holds` looks at these.
        del settings[name]
    programs = [(p.name, p.digest) for p in (pair.problem, pair.solution) if p]
    facts = [JUDGE_VERSION, settings, programs, pair.level, pair.sample_id]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def _limits(options: Options) -> dict[str, float | None]:
    return {name: getattr(options, name) for name in _LIMITS}
