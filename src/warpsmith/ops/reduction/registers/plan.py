"""Launch plans for the kernels that hold their elements in registers."""

from dataclasses import replace
from typing import NamedTuple

from warpsmith.ops.reduction.layout import BLOCK, BLOCKS_PER_SM, LARGEST_BLOCK, Lines
from warpsmith.ops.reduction.merge import with_merge
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.plan import WARP, Launch, Plan, ceil_div, clamp, next_power_of_two, round_up

LARGEST_CLUSTER = 8
STREAMING_VECS = 4  # 64 bytes in flight for each thread keep the memory system full.
RESIDENT_VECS = 16  # 64 registers of data, over all inputs.
# A block's tiles are bounded to shorten the last wave, and a thread's chain of float additions.
MOST_ROW_TILES = 8
MOST_COLUMN_TILES = 64  # Each split of a column leaves a state for every line of the block.
FLOAT_COLUMN_BLOCKS_PER_SM = 20  # Whole waves, whether an SM holds four blocks or five.
HEAVY_BLOCKS_PER_SM = 3  # With so many rows, merging split ones costs more than it gains.
ELEMENT_COLUMNS = 128  # In a block, so that few of its sectors are shared with a neighbour.


class Tiling(NamedTuple):
    vecs: int
    line_threads: int
    """Threads of a block that share a line."""
    block_lines: int
    """Lines in a block, or vectors of them."""
    splits: int = 1
    tiles: int = 1


def plan_reduce(gpu: Gpu, lines: Lines) -> Plan:
    tiling = streaming_tiling(lines)
    tiles, splits = tiling.splits, 1
    if tiles > 4:  # A second launch costs about what a few tiles do.
        per_sm = HEAVY_BLOCKS_PER_SM if _is_long_and_heavy(lines) else BLOCKS_PER_SM
        if not lines.rows and lines.itemsize == 4:
            per_sm = FLOAT_COLUMN_BLOCKS_PER_SM
        wanted = ceil_div(per_sm * gpu.sms, ceil_div(lines.groups, tiling.block_lines))
        most = MOST_ROW_TILES if lines.rows else MOST_COLUMN_TILES
        splits = ceil_div(tiles, clamp(ceil_div(tiles, wanted), 2, most))
    tiling = Tiling(*tiling[:3], splits, ceil_div(tiles, splits))
    return with_merge(lines, _launch(lines, "reduce", tiling), splits)


def plan_apply(lines: Lines) -> Plan:
    if not (_are_long_and_dense(lines) and (lines.vectorized or _can_shift(lines))):
        return Plan((_launch(lines, "apply", streaming_tiling(lines)),))
    steps = "Vectors" if lines.vectorized else "Shifted"
    lines = replace(lines, vectorized=True)
    if steps == "Shifted":
        tiling = _tiling(lines, STREAMING_VECS, BLOCK)
    elif lines.policy.heavy:
        tiling = _tiling(lines, STREAMING_VECS if lines.itemsize == 2 else 2, BLOCK)
    else:  # Light threads keep the stores close behind the loads.
        tiling = _tiling(lines, 1, LARGEST_BLOCK)
    return Plan((_launch(lines, "apply", tiling, steps=steps),))


def plan_resident(lines: Lines, tiling: Tiling, steps: str = "") -> Plan:
    splits = tiling.splits
    return Plan((_launch(lines, "resident", tiling, splits > 1, cluster=splits, steps=steps),))


def plan_shifted(gpu: Gpu, lines: Lines) -> Plan | None:
    """The resident kernel, for rows whose inputs and output differ in their misalignment."""
    if lines.vectorized or not (_are_long_and_dense(lines) and _can_shift(lines)):
        return None
    lines = replace(lines, vectorized=True)
    tiling = resident_tiling(gpu, lines)
    return tiling and plan_resident(lines, tiling, "Shifted")


def streaming_tiling(lines: Lines) -> Tiling:
    if lines.rows:  # As many threads as leave the last tile about as full as the others.
        vecs, block = STREAMING_VECS, LARGEST_BLOCK
        if _is_long_and_heavy(lines):  # With more axes to locate, registers are short already.
            vecs, block = (2 * vecs, BLOCK) if len(lines.across) == 1 else (vecs, BLOCK // 2)
        tiles = ceil_div(lines.vecs, vecs * block)
        return _tiling(lines, vecs, ceil_div(lines.vecs, vecs * tiles))
    width = min(next_power_of_two(lines.groups), WARP if lines.vectorized else ELEMENT_COLUMNS)
    # A block that spans several slabs takes short runs from each. Long columns can fill it alone.
    in_a_slab = next_power_of_two(lines.across[0].size // lines.lines_per_thread)
    filling = min(BLOCK // in_a_slab, next_power_of_two(lines.along.size // 32))
    return _tiling(lines, STREAMING_VECS, max(BLOCK // width, filling))


def resident_tiling(gpu: Gpu, lines: Lines) -> Tiling | None:
    """The lightest blocks that hold a whole line: many small ones overlap loads with stores."""
    most_vecs = RESIDENT_VECS // next_power_of_two(lines.inputs)
    choices = [(min(vecs, most_vecs), BLOCK) for vecs in (STREAMING_VECS, 8, most_vecs)]
    choices.append((most_vecs, LARGEST_BLOCK))
    if lines.rows:
        for vecs, block in choices:
            may_cluster = gpu.hopper and vecs == most_vecs
            splits = ceil_div(lines.vecs, vecs * block)
            if splits <= (LARGEST_CLUSTER if may_cluster else 1):
                return _tiling(lines, vecs, ceil_div(lines.vecs, vecs * next_power_of_two(splits)))
        return None
    # A block's columns span a whole cache line if they can, and half of one if they must.
    widest = min(next_power_of_two(lines.groups), 8 if lines.vectorized else WARP)
    for width in (widest, max(widest // 2, 1)):
        for vecs, block in choices:
            if lines.vecs <= vecs * block // width:
                return _tiling(lines, vecs, block // width, block)
    return None


def _are_long_and_dense(lines: Lines) -> bool:
    long = lines.rows and lines.along.size >= LARGEST_BLOCK * lines.vec_size
    return long and set(lines.along.strides[: len(lines.views)]) == {1}


def _can_shift(lines: Lines) -> bool:
    return lines.uniform and not lines.policy.segmented  # A shifted vector could span a gap.


def _is_long_and_heavy(lines: Lines) -> bool:
    """Such a row gets a smaller block, since a block idles while one thread concludes it."""
    long = lines.rows and lines.vectorized and lines.vecs > STREAMING_VECS * LARGEST_BLOCK
    return long and lines.policy.heavy and not lines.maps


def _tiling(lines: Lines, vecs: int, most_threads: int, block: int = BLOCK) -> Tiling:
    """A block for each tile of up to `most_threads` threads with up to `vecs` vectors each."""
    line_threads = clamp(ceil_div(lines.vecs, vecs), 1, most_threads)
    if lines.rows:
        # A row's threads read neighbouring addresses: let them cover whole sectors.
        least = 2 * lines.vec_size if lines.vectorized and lines.ragged else min(lines.vecs, 4)
        line_threads = max(line_threads, least)
    if lines.rows and line_threads > WARP:
        line_threads, block_lines = round_up(line_threads, WARP), 1
    else:
        line_threads = next_power_of_two(line_threads)
        fewest, most = ceil_div(WARP, line_threads), block // line_threads
        block_lines = clamp(next_power_of_two(lines.groups), fewest, most)
    vecs = min(vecs, next_power_of_two(ceil_div(lines.vecs, line_threads)))
    return Tiling(vecs, line_threads, block_lines, ceil_div(lines.vecs, line_threads * vecs))


def _launch(
    lines: Lines, kernel: str, tiling: Tiling, *extra: bool, cluster: int = 1, steps: str = ""
) -> Launch:
    steps = steps or ("Vectors" if lines.vectorized else "Elements")
    walk = f"k{'Row' if lines.rows else 'Column'}{steps}"
    across = lines.ranked
    length, breadth = tiling.line_threads, tiling.block_lines
    warps = length * breadth // WARP
    states = warps if lines.rows else warps * min(breadth, WARP) * lines.lines_per_thread
    return Launch(
        lines.policy.kernel(kernel, walk, tiling.vecs, len(across), *extra),
        blocks=ceil_div(lines.groups, tiling.block_lines) * tiling.splits,
        threads=(length, breadth) if lines.rows else (breadth, length),
        shape=(
            (lines.along, across, lines.count),
            tiling.splits,
            tiling.tiles,
            lines.policy.scalars,
        ),
        shared_bytes=states * lines.policy.state_bytes * (kernel != "apply" and length > 1),
        cluster=cluster,
    )
