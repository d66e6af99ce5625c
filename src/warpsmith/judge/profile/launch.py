"""What a profiler saw of one kernel launch."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class Traffic:
    """A kernel's loads from global memory, or its stores. These move 32-byte sectors."""

    requests: float
    """One for each warp and instruction."""
    sectors: float
    bytes_used_per_sector: float

    @property
    def sectors_per_request(self) -> float:
        return self.sectors / max(self.requests, 1)

    @property
    def wasted_sectors(self) -> float:
        return self.sectors * (1 - self.bytes_used_per_sector / 32)


@dataclass(frozen=True, kw_only=True)
class Counters:
    """The hardware's counters, which only ncu reads. A share is of the unit's peak, 0 to 1."""

    dram_bytes: float = 0.0
    dram_share: float = 0.0
    l2_share: float = 0.0
    l1_share: float = 0.0
    issue_share: float = 0.0
    pipe_shares: dict[str, float] = field(default_factory=dict)
    loads: Traffic = Traffic(0, 0, 32)
    stores: Traffic = Traffic(0, 0, 32)
    shared_share: float = 0.0
    bank_conflict_share: float = 0.0
    """Of the passes over shared memory, those that bank conflicts caused."""
    local_share: float = 0.0
    """Of the instructions run, those that load or store local memory."""
    active_lanes: float = 32.0
    stalls: dict[str, float] = field(default_factory=dict)
    """For each reason, the mean number of warps that wait for it."""


@dataclass(frozen=True, kw_only=True)
class Launch:
    name: str
    time_us: float
    blocks: int
    threads: int
    """In each block."""
    registers: int
    shared_bytes: int
    occupancy: float | None = None
    """The share of an SM's warp slots that were in use, if it was measured."""
    counters: Counters | None = None


class Samples(NamedTuple):
    """How often ncu found a warp of a kernel at one line of source, running or waiting."""

    kernel: str
    file: str
    line: int
    warps: int
