"""Chooses among the kernels of lines.cuh, staged.cuh, short_lines.cuh and crews.cuh."""

from dataclasses import replace

from warpsmith.ops.core import staged
from warpsmith.ops.core.crews import plan_in_crews
from warpsmith.ops.core.lines import (
    BLOCK,
    BLOCKS_PER_SM,
    LARGEST_BLOCK,
    RESULT_BYTES,
    Lines,
    Tiling,
)
from warpsmith.ops.core.short_lines import plan_short_lines
from warpsmith.runtime.card import Card
from warpsmith.runtime.plan import WARP, Plan, ceil_div, clamp, next_power_of_two

LARGEST_CLUSTER = 8
STREAMING_PACKS = 4  # 64 bytes in flight for each thread keep the memory system full.
RESIDENT_PACKS = 16  # 64 registers of data, over all inputs.
# A block's tiles are bounded to shorten the last wave, and a thread's chain of float additions.
MOST_ROW_TILES = 8
MOST_COLUMN_TILES = 64  # Each split of a column leaves a state for every line of the block.
ELEMENT_COLUMNS = 128  # In a block, so that few of its sectors are shared with a neighbour.
# Staging and crews take microseconds to get going, so registers are done sooner with small inputs.
# The rules below give the size at which they catch up as a multiple of this.
SMALL_BYTES_PER_SM = 8 << 10
LONG_LINE_BYTES = 256
LONG_RAGGED_PACKS = 192  # A shorter row leaves many of its threads' registers empty.
LONG_COLUMN = 256
TALL_TILE = 430  # A block that stages longer columns has room for only 128 bytes of each row.
FAR_ROW_BYTES = 8 << 10  # Between rows so far apart, the memory serves short runs slowly.


def plan_reduce(card: Card, lines: Lines) -> Plan:
    """Leaves each line's result."""
    if plan := plan_short_lines(card, lines, reduces=True, applies=False):
        return plan
    if not _suits_registers(card, lines) and (plan := staged.plan_reduce(card, lines)):
        return plan
    tiling = _streaming_tiling(lines)
    tiles = tiling.splits
    wanted = ceil_div(BLOCKS_PER_SM * card.sms, ceil_div(lines.slots, tiling.slots))
    # A second launch costs about what a few tiles do.
    most = MOST_ROW_TILES if lines.rows else MOST_COLUMN_TILES
    each = clamp(ceil_div(tiles, wanted), 2, most) if tiles > 4 else tiles
    splits = ceil_div(tiles, each)
    tiling = tiling._replace(splits=splits, tiles=ceil_div(tiles, splits))
    return lines.merged(lines.launch("reduce", tiling), splits)


def plan_apply(card: Card, lines: Lines) -> Plan:
    """Maps each element, given its line's factor."""
    if plan := plan_short_lines(card, lines, reduces=False, applies=True):
        return plan
    return _apply_in_tiles(card, lines)


def plan_reduce_and_apply(card: Card, lines: Lines) -> Plan:
    """Reads the inputs once if a line fits on chip, and some or all of them twice if not."""
    if plan := plan_short_lines(card, lines, reduces=True, applies=True):
        return plan
    tiling = _resident_tiling(card, lines)
    in_registers = tiling and (_suits_registers(card, lines) or _clashes_in_staging(lines))
    in_a_block = None if in_registers else staged.plan_in_a_block(card, lines)
    if _suits_crews(card, lines, tiling, in_a_block) and (plan := plan_in_crews(card, lines)):
        return plan
    if in_a_block:
        return in_a_block
    if tiling:
        return Plan((lines.launch("resident", tiling, tiling.splits > 1, cluster=tiling.splits),))
    return _two_passes(card, lines.numbered())


def _two_passes(card: Card, lines: Lines) -> Plan:
    reduce = plan_reduce(card, lines)
    workspace_bytes = max(reduce.workspace_bytes, lines.count * RESULT_BYTES)
    (apply,) = _apply_in_tiles(card, lines).launches
    return Plan((*reduce.launches, replace(apply, follows=True)), workspace_bytes)


def _apply_in_tiles(card: Card, lines: Lines) -> Plan:
    """Unlike `short_lines`, these kernels wait for a launch that they follow."""
    if not _suits_registers(card, lines) and (plan := staged.plan_apply(card, lines)):
        return plan
    # Light threads keep the stores close behind the loads, where a row fills their block.
    light = lines.rows and lines.packed and lines.packs >= LARGEST_BLOCK
    tiling = lines.tiling(1, LARGEST_BLOCK) if light else _streaming_tiling(lines)
    return Plan((lines.launch("apply", tiling),))


def _is_small(card: Card, lines: Lines, reach: float) -> bool:
    return lines.bytes < reach * card.sms * SMALL_BYTES_PER_SM


def _suits_registers(card: Card, lines: Lines) -> bool:
    """Registers win where whole packs fill them, or where all is over in a moment anyway."""
    return (_rows_suit_registers if lines.rows else _columns_suit_registers)(card, lines)


def _rows_suit_registers(card: Card, lines: Lines) -> bool:
    if not lines.packed:
        maps_floats = lines.maps and lines.itemsize == 4 and len(lines.across) == 1
        fair = maps_floats or lines.along.size * lines.itemsize >= LONG_LINE_BYTES
        return _is_small(card, lines, 12 if fair else 2)
    if lines.maps:
        return not lines.ragged or lines.packs >= LONG_RAGGED_PACKS or _is_small(card, lines, 40)
    # With no stores to wait for, arithmetic sets the pace, and empty registers cost their share.
    tiling, float32 = _streaming_tiling(lines), lines.itemsize == 4
    least_fill = 0.85 if float32 or tiling.members > BLOCK // 2 else 0.93
    full = lines.packs >= least_fill * tiling.packs * tiling.members
    busy = tiling.packs == STREAMING_PACKS or not lines.ragged
    suits = full and busy and (float32 or tiling.members <= BLOCK)
    reach = 64 if tiling.members >= WARP else 20
    return suits or tiling.splits > 1 or _is_small(card, lines, reach)


def _columns_suit_registers(card: Card, lines: Lines) -> bool:
    length, narrow = lines.along.size, lines.across[0].size < 4 * lines.vector
    scatters = narrow and lines.maps and len(lines.across) > 1
    if _is_small(card, lines, 1.5 if scatters else 20 if lines.packed else 12):
        return True
    if not lines.packed:
        return False
    if narrow:
        return lines.maps and length > LONG_COLUMN
    return not _splits_sectors(lines) and not STREAMING_PACKS < length <= LONG_COLUMN


def _splits_sectors(lines: Lines) -> bool:
    """Whether blocks that take neighbouring columns would write halves of the same sectors."""
    return lines.along.out % (2 * lines.vector) != 0


def _clashes_in_staging(lines: Lines) -> bool:
    """Staging pads rows that would all start in a few banks, which costs short ones much."""
    short = lines.rows and lines.along.size < 24 and lines.itemsize == 4 and lines.inputs == 1
    return short and lines.across[0].x % (2 * lines.vector) == 0


def _suits_crews(card: Card, lines: Lines, tiling: Tiling | None, in_a_block: Plan | None) -> bool:
    """Whether they beat the staged plan, or else the one in registers, or else two passes."""
    far = not lines.rows and lines.across[0].size * lines.itemsize >= FAR_ROW_BYTES
    if in_a_block:
        return far and lines.along.size > TALL_TILE and not _is_small(card, lines, 128)
    if not tiling:
        return not _is_small(card, lines, (14 if lines.rows else 6) / lines.inputs)
    if lines.rows:  # Element by element, large clusters fall behind.
        light = tiling.splits <= 2 or (lines.itemsize == 4 and tiling.members <= BLOCK)
        return not (lines.packed or light or _is_small(card, lines, 32))
    if not lines.packed:
        return not _is_small(card, lines, 32)
    halves_of_cache_lines = tiling.slots < 8 and far
    awkward = halves_of_cache_lines or (_splits_sectors(lines) and lines.along.size > TALL_TILE)
    return awkward and not _is_small(card, lines, 128)


def _streaming_tiling(lines: Lines) -> Tiling:
    if lines.rows:  # As many members as leave the last tile about as full as the others.
        tiles = ceil_div(lines.packs, STREAMING_PACKS * LARGEST_BLOCK)
        return lines.tiling(STREAMING_PACKS, ceil_div(lines.packs, STREAMING_PACKS * tiles))
    slots = min(next_power_of_two(lines.slots), WARP if lines.packed else ELEMENT_COLUMNS)
    # A block that spans several slabs takes short runs from each. Long columns can fill it alone.
    in_a_slab = next_power_of_two(lines.across[0].size // lines.lines_in_slot)
    filling = min(BLOCK // in_a_slab, next_power_of_two(lines.along.size // 32))
    return lines.tiling(STREAMING_PACKS, max(BLOCK // slots, filling))


def _resident_tiling(card: Card, lines: Lines) -> Tiling | None:
    """The lightest blocks that hold a whole line: many small ones overlap loads with stores."""
    most_packs = RESIDENT_PACKS // lines.inputs
    choices = [(packs, BLOCK) for packs in (STREAMING_PACKS, 8, most_packs)]
    choices.append((most_packs, LARGEST_BLOCK))
    if lines.rows:
        for packs, block in choices:
            may_cluster = card.hopper and packs == most_packs
            splits = ceil_div(lines.packs, packs * block)
            if may_cluster and packs == RESIDENT_PACKS and lines.itemsize == 2:
                splits = max(splits, 2)  # Without a cluster, this kernel unpacks early and spills.
            if splits <= (LARGEST_CLUSTER if may_cluster else 1):
                return lines.tiling(packs, ceil_div(lines.packs, packs * next_power_of_two(splits)))
        return None
    # A block's columns span a whole cache line if they can, and half of one if they must.
    widest = min(next_power_of_two(lines.slots), 8 if lines.packed else WARP)
    for width in (widest, max(widest // 2, 1)):
        for packs, block in choices:
            if lines.packs <= packs * block // width:
                return lines.tiling(packs, block // width, block)
    return None
