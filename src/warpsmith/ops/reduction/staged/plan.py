"""Launch plans for the staged kernel. Each is None for lines that it can't serve."""

from warpsmith.ops.reduction.layout import BLOCK, BLOCKS_PER_SM, LARGEST_BLOCK, Axis, Lines
from warpsmith.ops.reduction.merge import with_merge
from warpsmith.ops.reduction.staged.tile import ALONG, INNER, LAYERS, StagedTile, tile_room
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.plan import Launch, Plan, ceil_div, clamp, next_power_of_two

TILE_BYTES = 32 << 10
LEAST_TILE_BYTES = 8 << 10
MANY_TILES_PER_SM = 32
SMALL_BLOCK = 128
RUN_BYTES = 512  # The memory serves shorter runs more slowly.
LEAST_RUN_BYTES = 128
WHOLE_ROW_BYTES = 4 << 10
LONGEST_UNROLLED = 32
LONGEST_UNROLLED_OF_SEVERAL = 18  # Longer lines of several inputs make the kernel spill.
MOST_TILES = 16  # Bounds a thread's chain of float additions.


def plan_reduce(gpu: Gpu, lines: Lines, layers: Axis | None = None) -> Plan | None:
    """With `layers`, each line has a copy at every step of that axis."""
    if not (tile := _streaming_tile(gpu, lines, layers)):
        return None
    steps = tile.counts[ALONG]
    wanted = ceil_div(BLOCKS_PER_SM * gpu.sms, tile.panels)
    tiles = ceil_div(steps, ceil_div(steps, clamp(ceil_div(steps, wanted), 2, MOST_TILES)))
    reduce = _launch(gpu, tile, reduces=True, applies=False, tiles=tiles)
    return with_merge(lines, reduce, ceil_div(steps, tiles))


def plan_apply(gpu: Gpu, lines: Lines) -> Plan | None:
    if not (tile := _streaming_tile(gpu, lines)):
        return None
    # With no sums to keep, a tile may span many columns, and then be one run.
    inner = tile.axes[INNER].size
    row_bytes = inner * lines.itemsize
    if tile.counts[ALONG] > 1 and RUN_BYTES < row_bytes <= WHOLE_ROW_BYTES:
        whole = tile.resized(inner, TILE_BYTES // (len(tile.held_tensors) * row_bytes))
        tile = whole if whole.bytes <= tile_room(gpu, lines) else tile
    return Plan((_launch(gpu, tile, reduces=False, applies=True),))


def plan_in_a_block(gpu: Gpu, lines: Lines) -> Plan | None:
    """Reduces and applies, where a block can hold whole lines."""
    if not (tile := _streaming_tile(gpu, lines)):
        return None
    choices = [tile] if tile.counts[ALONG] == 1 else []
    for run_bytes in (2 * LEAST_RUN_BYTES, LEAST_RUN_BYTES):
        choices.append(tile.resized(run_bytes // lines.itemsize, lines.along.size))
    tile = next((tile for tile in choices if tile.bytes <= tile_room(gpu, lines)), None)
    return Plan((_launch(gpu, tile, reduces=True, applies=True),)) if tile else None


def _streaming_tile(gpu: Gpu, lines: Lines, layers: Axis | None = None) -> StagedTile | None:
    """Whole slabs if they fit, else whole lines, else as much of the lines as fits."""
    if lines.policy.segmented or not (line := StagedTile.of_one_line(lines, layers)):
        return None
    inner, length, _, depth = (axis.size for axis in line.axes)
    room = clamp(lines.bytes * depth // (4 * gpu.sms), LEAST_TILE_BYTES, TILE_BYTES)
    element_bytes = len(line.held_tensors) * lines.itemsize * depth
    # With few waves the first and the last count. Half tiles shorten them, if they fill a block.
    few_waves = lines.bytes * depth < MANY_TILES_PER_SM * gpu.sms * TILE_BYTES
    if few_waves and SMALL_BLOCK * length * element_bytes <= TILE_BYTES // 2:
        room = min(room, TILE_BYTES // 2)
    elements = room // element_bytes
    fitting = elements // length
    # As many lines as give every thread of the block the same number.
    count = fitting // SMALL_BLOCK * SMALL_BLOCK or next_power_of_two(fitting * 3 // 4)
    if fitting and count >= inner:
        tile = line.resized(inner, length, count // inner)
    elif count * lines.itemsize >= RUN_BYTES // 2:
        tile = line.resized(count, length)
    else:
        width = RUN_BYTES // lines.itemsize
        tile = line.resized(width, elements // line.resized(width, 1).size[INNER])
    return tile if tile.bytes <= tile_room(gpu, lines) else None


def _launch(gpu: Gpu, tile: StagedTile, reduces: bool, applies: bool, tiles: int = 1) -> Launch:
    whole_lines = tile.counts[ALONG] == 1
    # A small block spreads a thread's set-up over more elements, but takes longer over its tile.
    many_waves = tile.panels > BLOCKS_PER_SM * gpu.sms
    a_line_each = tile.held_lines == SMALL_BLOCK  # A larger block would have to add up its halves.
    small = whole_lines and (many_waves or a_line_each) and tile.bytes <= 1.25 * TILE_BYTES
    block = SMALL_BLOCK if small else BLOCK if tile.bytes <= 2 * TILE_BYTES else LARGEST_BLOCK
    threads = tile.threads(block)
    longest = LONGEST_UNROLLED if tile.lines.inputs == 1 else LONGEST_UNROLLED_OF_SEVERAL
    unrolled = whole_lines and threads.line_threads == 1 and tile.size[ALONG] <= longest
    options = (tile.size[ALONG] * unrolled, tile.size[LAYERS] > 1, reduces, applies)
    blocks = tile.panels * ceil_div(tile.counts[ALONG], tiles)
    return tile.launch("staged", *options, blocks=blocks, threads=threads, tiles=tiles)
