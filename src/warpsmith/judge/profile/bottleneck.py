"""The likely cause of a launch's time, with its evidence and the usual hint.

Faults come before limits: a kernel that wastes its traffic can saturate the memory too.
"""

from collections.abc import Iterator
from typing import NamedTuple

from warpsmith.judge.profile.launch import Counters, Launch
from warpsmith.judge.profile.specs import Specs

_SHORT_US = 4.0  # Under this, starting and draining the grid is most of a kernel's time.
_LONG_US = 20.0  # A shorter kernel mostly waits for its first loads, however many SMs it has.
_SATURATED = 0.65
_LOW_OCCUPANCY = 0.25
_AGAINST_STALLS = {
    "global memory": "Give each thread more independent work: wider loads such as float4, and "
    "several in flight.",
    "shared memory": "Reuse its values in registers. Special functions, such as exp and sqrt, "
    "count as this wait too.",
    "barriers": "Use fewer of them, and give a block's warps equal work between them.",
    "the load queue": "Use fewer and wider loads and stores, such as float4.",
    "earlier arithmetic": "Give each thread several independent chains, such as accumulators.",
}


class Bottleneck(NamedTuple):
    kind: str
    explanation: str


def diagnose(
    launch: Launch, gpu: Specs, time_us: float, share: float | None, launches: int = 1
) -> Bottleneck:
    """`share` is of the memory's bandwidth, if that is known. `launches` are the whole call's."""
    return next(_suspects(launch, gpu, time_us, share, launches))


def _suspects(
    launch: Launch, gpu: Specs, time_us: float, share: float | None, launches: int
) -> Iterator[Bottleneck]:
    counters = launch.counters
    if time_us < _SHORT_US:
        fuse = f" Fusing some of the call's {launches} launches would save that." * (launches > 1)
        yield Bottleneck(
            "launch overhead",
            f"It is so short that its start and one wait for memory are much of its time.{fuse}",
        )
    if counters:
        yield from _waste(counters)
    if share is not None and share >= _SATURATED:
        yield Bottleneck(
            "memory bandwidth",
            f"It runs at {share:.0%} of the memory's nominal peak; about 90% is the most to be "
            "had. To gain more, move fewer bytes: fuse passes, and read each input once.",
        )
    if counters:
        yield from _saturation(counters)
    if launch.blocks < gpu.multiprocessors and time_us >= _LONG_US:
        yield Bottleneck(
            "too few blocks",
            f"Its {launch.blocks} blocks leave some of the {gpu.multiprocessors} SMs idle. "
            "Split the work over more blocks.",
        )
    if counters and counters.active_lanes < 16:
        yield Bottleneck(
            "divergence",
            f"Only {counters.active_lanes:.0f} of a warp's 32 threads are active on average. "
            "Give a warp's threads the same path, and blocks a multiple of 32 threads.",
        )
    if launch.occupancy is not None and launch.occupancy < _LOW_OCCUPANCY:
        yield Bottleneck(
            "low occupancy",
            f"{launch.occupancy:.0%} of the warp slots are in use, too few to hide latency: "
            f"{launch.blocks:,} blocks of {launch.threads} threads, with {launch.registers} "
            f"registers each and {launch.shared_bytes:,} bytes of shared memory a block.",
        )
    if counters and any(counters.stalls.values()):
        reason = max(counters.stalls, key=counters.stalls.__getitem__)
        yield Bottleneck(
            "latency",
            f"No unit is saturated, and warps mostly wait for {reason}. {_AGAINST_STALLS[reason]}",
        )
    yield Bottleneck(
        "unknown",
        "Nothing in the launch explains its time. Strided access or arithmetic may; only ncu's "
        "counters can tell them apart.",
    )


def _waste(counters: Counters) -> Iterator[Bottleneck]:
    # A broadcast also uses little of its sector, but asks for only one.
    scattered = {
        name: traffic
        for name, traffic in (("loads", counters.loads), ("stores", counters.stores))
        if traffic.sectors_per_request >= 6 and traffic.bytes_used_per_sector <= 20
    }
    wasted = sum(traffic.wasted_sectors for traffic in scattered.values())
    if wasted > 0.3 * (counters.loads.sectors + counters.stores.sectors):
        evidence = "; ".join(
            f"{name} touch {traffic.sectors_per_request:.0f} sectors a request and use "
            f"{traffic.bytes_used_per_sector:.0f} of each one's 32 bytes"
            for name, traffic in scattered.items()
        )
        yield Bottleneck(
            "uncoalesced access",
            f"A warp's addresses are strided: {evidence}. Let neighbouring threads touch "
            "neighbouring elements, or transpose through shared memory.",
        )
    if counters.local_share > 0.05:
        yield Bottleneck(
            "local memory",
            f"{counters.local_share:.0%} of its instructions use local memory: registers spill, "
            "or an array is indexed at run time. Keep less in each thread, or unroll.",
        )
    if counters.bank_conflict_share > 0.4 and counters.shared_share > 0.3:
        yield Bottleneck(
            "bank conflicts",
            f"Bank conflicts cause {counters.bank_conflict_share:.0%} of its passes over shared "
            "memory. Pad each row of the tile by one element, or swizzle it.",
        )


def _saturation(counters: Counters) -> Iterator[Bottleneck]:
    less, reuse = "Do less of it, or in a cheaper form.", "Reuse data in registers."
    units = [
        (share, "arithmetic", f"The {pipe} units are", less)
        for pipe, share in counters.pipe_shares.items()
    ]
    units += [
        (counters.issue_share, "arithmetic", "The schedulers are", "Run fewer instructions."),
        (counters.l1_share, "cache bandwidth", "L1 and shared memory are", reuse),
    ]
    if counters.l2_share > 1.5 * counters.dram_share:  # Or else the data only passes through it.
        hint = "Reuse data in shared memory."
        units.append((counters.l2_share, "cache bandwidth", "The L2 cache is", hint))
    share, kind, unit, hint = max(units)
    if share >= _SATURATED:
        yield Bottleneck(kind, f"{unit} {share:.0%} busy. {hint}")
