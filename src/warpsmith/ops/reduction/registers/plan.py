"""Launch plans for the kernels that hold their elements in registers."""

from typing import NamedTuple

from warpsmith.ops.reduction.layout import (
    BLOCK,
    BLOCKS_PER_SM,
    LARGEST_BLOCK,
    STATE_BYTES,
    Axis,
    Lines,
)
from warpsmith.ops.reduction.merge import with_merge
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.plan import WARP, Launch, Plan, ceil_div, clamp, next_power_of_two, round_up

LARGEST_CLUSTER = 8
STREAMING_PACKS = 4  # 64 bytes in flight for each thread keep the memory system full.
RESIDENT_PACKS = 16  # 64 registers of data, over all inputs.
# A block's tiles are bounded to shorten the last wave, and a thread's chain of float additions.
MOST_ROW_TILES = 8
MOST_COLUMN_TILES = 64  # Each split of a column leaves a state for every line of the block.
ELEMENT_COLUMNS = 128  # In a block, so that few of its sectors are shared with a neighbour.


class Tiling(NamedTuple):
    packs: int
    members: int
    """Threads of a block that share a line."""
    slots: int
    """Lines in a block, or packs of them."""
    splits: int = 1
    tiles: int = 1


def plan_reduce(gpu: Gpu, lines: Lines) -> Plan:
    tiling = streaming_tiling(lines)
    tiles = tiling.splits
    wanted = ceil_div(BLOCKS_PER_SM * gpu.sms, ceil_div(lines.slots, tiling.slots))
    # A second launch costs about what a few tiles do.
    most = MOST_ROW_TILES if lines.rows else MOST_COLUMN_TILES
    each = clamp(ceil_div(tiles, wanted), 2, most) if tiles > 4 else tiles
    splits = ceil_div(tiles, each)
    tiling = tiling._replace(splits=splits, tiles=ceil_div(tiles, splits))
    return with_merge(lines, _launch(lines, "reduce", tiling), splits)


def plan_apply(lines: Lines) -> Plan:
    # Light threads keep the stores close behind the loads, where a row fills their block.
    light = lines.rows and lines.packed and lines.packs >= LARGEST_BLOCK
    tiling = _tiling(lines, 1, LARGEST_BLOCK) if light else streaming_tiling(lines)
    return Plan((_launch(lines, "apply", tiling),))


def plan_resident(lines: Lines, tiling: Tiling) -> Plan:
    return Plan((_launch(lines, "resident", tiling, tiling.splits > 1, cluster=tiling.splits),))


def streaming_tiling(lines: Lines) -> Tiling:
    if lines.rows:  # As many members as leave the last tile about as full as the others.
        tiles = ceil_div(lines.packs, STREAMING_PACKS * LARGEST_BLOCK)
        return _tiling(lines, STREAMING_PACKS, ceil_div(lines.packs, STREAMING_PACKS * tiles))
    slots = min(next_power_of_two(lines.slots), WARP if lines.packed else ELEMENT_COLUMNS)
    # A block that spans several slabs takes short runs from each. Long columns can fill it alone.
    in_a_slab = next_power_of_two(lines.across[0].size // lines.lines_in_slot)
    filling = min(BLOCK // in_a_slab, next_power_of_two(lines.along.size // 32))
    return _tiling(lines, STREAMING_PACKS, max(BLOCK // slots, filling))


def resident_tiling(gpu: Gpu, lines: Lines) -> Tiling | None:
    """The lightest blocks that hold a whole line: many small ones overlap loads with stores."""
    most_packs = RESIDENT_PACKS // lines.inputs
    choices = [(packs, BLOCK) for packs in (STREAMING_PACKS, 8, most_packs)]
    choices.append((most_packs, LARGEST_BLOCK))
    if lines.rows:
        for packs, block in choices:
            may_cluster = gpu.hopper and packs == most_packs
            splits = ceil_div(lines.packs, packs * block)
            if may_cluster and packs == RESIDENT_PACKS and lines.itemsize == 2:
                splits = max(splits, 2)  # Without a cluster, this kernel unpacks early and spills.
            if splits <= (LARGEST_CLUSTER if may_cluster else 1):
                return _tiling(
                    lines, packs, ceil_div(lines.packs, packs * next_power_of_two(splits))
                )
        return None
    # A block's columns span a whole cache line if they can, and half of one if they must.
    widest = min(next_power_of_two(lines.slots), 8 if lines.packed else WARP)
    for width in (widest, max(widest // 2, 1)):
        for packs, block in choices:
            if lines.packs <= packs * block // width:
                return _tiling(lines, packs, block // width, block)
    return None


def _tiling(lines: Lines, packs: int, most_members: int, block: int = BLOCK) -> Tiling:
    """A block for each tile of up to `most_members` threads with up to `packs` packs each."""
    members = clamp(ceil_div(lines.packs, packs), 1, most_members)
    if lines.rows:
        # A row's members read neighbouring addresses: let them cover whole sectors.
        least = 2 * lines.vector if lines.packed and lines.ragged else min(lines.packs, 4)
        members = max(members, least)
    if lines.rows and members > WARP:
        members, slots = round_up(members, WARP), 1
    else:
        members = next_power_of_two(members)
        slots = clamp(next_power_of_two(lines.slots), ceil_div(WARP, members), block // members)
    packs = min(packs, next_power_of_two(ceil_div(lines.packs, members)))
    return Tiling(packs, members, slots, ceil_div(lines.packs, members * packs))


def _launch(lines: Lines, kernel: str, tiling: Tiling, *extra: bool, cluster: int = 1) -> Launch:
    walk = f"k{'Row' if lines.rows else 'Column'}{'Packs' if lines.packed else 'Elements'}"
    rank = next_power_of_two(len(lines.across))
    across = [*lines.across, *[Axis(1)] * (rank - len(lines.across))]
    geometry = (lines.along, tuple(across), lines.count)
    threads = (tiling.members, tiling.slots) if lines.rows else (tiling.slots, tiling.members)
    warps = tiling.members * tiling.slots // WARP
    states = warps if lines.rows else warps * min(tiling.slots, WARP) * lines.lines_in_slot
    return Launch(
        lines.policy.kernel(kernel, walk, tiling.packs, rank, *extra),
        blocks=ceil_div(lines.slots, tiling.slots) * tiling.splits,
        threads=threads,
        shape=(geometry, tiling.splits, tiling.tiles, lines.policy.scalars),
        shared_bytes=states * STATE_BYTES * (kernel != "apply" and tiling.members > 1),
        cluster=cluster,
    )
