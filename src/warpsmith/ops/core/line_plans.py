"""Chooses among the kernels of lines.cuh, staged.cuh and crews.cuh."""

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
from warpsmith.runtime.card import Card
from warpsmith.runtime.plan import WARP, Plan, ceil_div, clamp, next_power_of_two

LARGEST_CLUSTER = 8
STREAMING_PACKS = 4  # 64 bytes in flight for each thread keep the memory system full.
RESIDENT_PACKS = 16  # 64 registers of data, over all inputs.
# A block's tiles are bounded to shorten the last wave, and a thread's chain of float additions.
MOST_ROW_TILES = 8
MOST_COLUMN_TILES = 64  # Each split of a column leaves a state for every line of the block.
ELEMENT_COLUMNS = 128  # In a block, so that few of its sectors are shared with a neighbour.
# Staging takes a few microseconds to get going, so registers are done sooner with small inputs.
SMALL_BYTES_PER_SM = 8 << 10
LONG_LINE_BYTES = 256
LONG_RAGGED_PACKS = 192  # A shorter row leaves many of its threads' registers empty.
LONG_COLUMN = 256
CREW_ROUNDS = 4  # With fewer, crews lose more in starting than a second read from L2 costs.


def plan_reduce(card: Card, lines: Lines) -> Plan:
    """Leaves each line's result."""
    if not _suits_registers(card, lines) and (plan := staged.plan_reduce(card, lines)):
        return plan
    tiling = lines.tiling(STREAMING_PACKS, _streaming_members(lines))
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
    if not _suits_registers(card, lines) and (plan := staged.plan_apply(card, lines)):
        return plan
    # Light threads keep the stores close behind the loads, where a row fills their block.
    packs = 1 if lines.rows and lines.packed and lines.packs >= LARGEST_BLOCK else STREAMING_PACKS
    tiling = lines.tiling(packs, _streaming_members(lines))
    return Plan((lines.launch("apply", tiling),))


def plan_reduce_and_apply(card: Card, lines: Lines) -> Plan:
    """Reads the inputs once if a line fits on chip, and twice if not."""
    if not _suits_registers(card, lines) and (plan := staged.plan_in_a_block(card, lines)):
        return plan
    tiling = _resident_tiling(card, lines)
    # Element by element, registers keep up only on rows that need no large cluster.
    keeps_up = tiling and (lines.packed or (lines.rows and tiling.splits <= 2))
    large = lines.bytes > CREW_ROUNDS * card.sms * card.shared_bytes
    if large and not keeps_up and (plan := plan_in_crews(card, lines)):
        return plan
    if tiling:
        return Plan((lines.launch("resident", tiling, tiling.splits > 1, cluster=tiling.splits),))
    reduce = plan_reduce(card, lines)
    workspace_bytes = max(reduce.workspace_bytes, lines.count * RESULT_BYTES)
    return Plan(reduce.launches + plan_apply(card, lines).launches, workspace_bytes)


def _suits_registers(card: Card, lines: Lines) -> bool:
    """Registers win where whole packs fill them, or where all is over in a moment anyway."""
    length, vector = lines.along.size, lines.vector
    # The better registers serve the lines, the longer they keep their head start.
    maps_words = "out" in lines.views and lines.itemsize == 4 and len(lines.across) == 1
    fair = maps_words or length * lines.itemsize >= LONG_LINE_BYTES
    reach = 40 if lines.rows and lines.packed else 12 if fair else 1
    if lines.bytes < reach * card.sms * SMALL_BYTES_PER_SM:
        return True
    if not lines.packed:
        return False
    if lines.rows:
        return lines.packs >= (LONG_RAGGED_PACKS if lines.ragged else 4)
    if lines.across[0].size < 4 * vector:
        return length > LONG_COLUMN
    splits_sectors = lines.along.out % (2 * vector) != 0
    return not splits_sectors and not STREAMING_PACKS < length <= LONG_COLUMN


def _streaming_members(lines: Lines) -> int:
    if lines.rows:
        return LARGEST_BLOCK
    return BLOCK // min(next_power_of_two(lines.slots), WARP if lines.packed else ELEMENT_COLUMNS)


def _resident_tiling(card: Card, lines: Lines) -> Tiling | None:
    """The lightest blocks that hold a whole line: many small ones overlap loads with stores."""
    most_packs = RESIDENT_PACKS // lines.inputs
    choices = [(packs, BLOCK) for packs in (STREAMING_PACKS, 8, most_packs)]
    choices.append((most_packs, LARGEST_BLOCK))
    if lines.rows:
        for packs, block in choices:
            may_cluster = card.hopper and packs == most_packs
            splits = ceil_div(lines.packs, packs * block)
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
