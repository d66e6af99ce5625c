"""Chooses the family of kernels that serves a layout best."""

from collections.abc import Sequence
from dataclasses import replace

from warpsmith.ops.reduction.cooperative.plan import plan_cooperative
from warpsmith.ops.reduction.layout import BLOCK, Lines, Policy, axes_of
from warpsmith.ops.reduction.per_thread.plan import plan_per_thread
from warpsmith.ops.reduction.registers import plan as registers
from warpsmith.ops.reduction.registers.plan import STREAMING_VECS, Tiling
from warpsmith.ops.reduction.staged import plan as staged
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.plan import WARP, Plan, View

# The staged and cooperative kernels take microseconds to get going, so registers are done sooner
# with small inputs. The rules below give the size at which they catch up as a multiple of this.
SMALL_BYTES_PER_SM = 8 << 10
LONG_LINE_BYTES = 256
LONG_RAGGED_VECS = 192  # A shorter row leaves many of its threads' registers empty.
LONG_COLUMN = 256
TALL_TILE = 430  # A block that stages longer columns has room for only 128 bytes of each row.
FAR_ROW_BYTES = 8 << 10  # Between rows so far apart, the memory serves short runs slowly.


def plan_reduce(gpu: Gpu, lines: Lines) -> Plan:
    """Leaves each line's result."""
    if plan := plan_per_thread(gpu, lines, reduces=True, applies=False):
        return plan
    if not _suits_registers(gpu, lines) and (plan := staged.plan_reduce(gpu, lines)):
        return plan
    return registers.plan_reduce(gpu, lines)


def plan_apply(gpu: Gpu, lines: Lines) -> Plan:
    """Maps each element, given its line's factor."""
    if plan := plan_per_thread(gpu, lines, reduces=False, applies=True):
        return plan
    return _apply_in_tiles(gpu, lines)


def plan_reduce_and_apply(gpu: Gpu, lines: Lines) -> Plan:
    """Reads the inputs once if a line fits on chip, and some or all of them twice if not."""
    if plan := plan_per_thread(gpu, lines, reduces=True, applies=True):
        return plan
    tiling = registers.resident_tiling(gpu, lines)
    in_registers = tiling and (_suits_registers(gpu, lines) or _clashes_in_staging(lines))
    in_a_block = None if in_registers else staged.plan_in_a_block(gpu, lines)
    if not (in_registers or in_a_block) and (plan := registers.plan_shifted(gpu, lines)):
        return plan
    if in_a_block:
        other = in_a_block
    elif tiling:
        other = registers.plan_resident(lines, tiling)
    else:
        other = _two_passes(gpu, lines)
    if _suits_groups(gpu, lines, tiling, in_a_block) and (plan := plan_cooperative(gpu, lines)):
        return replace(plan, fallback=other)
    return other


def plan_along(gpu: Gpu, policy: Policy, dim: int, inputs: Sequence[View], out: View) -> Plan:
    """`plan_reduce_and_apply` along one dimension, for a policy with no other operands."""
    if 0 in out.shape:
        return Plan(())
    axes = axes_of(out.shape, *(view.strides for view in (*inputs, out)))
    along = axes.pop(dim)
    return plan_reduce_and_apply(gpu, Lines.cut(policy, along, axes, inputs, [out]))


def _two_passes(gpu: Gpu, lines: Lines) -> Plan:
    reduce = plan_reduce(gpu, lines)
    workspace_bytes = max(reduce.workspace_bytes, lines.factors_bytes)
    (apply,) = _apply_in_tiles(gpu, lines).launches
    return Plan((*reduce.launches, replace(apply, dependent=True)), workspace_bytes)


def _apply_in_tiles(gpu: Gpu, lines: Lines) -> Plan:
    """Unlike `per_thread`, these kernels wait for the prior grid of a dependent launch."""
    if not _suits_registers(gpu, lines) and (plan := staged.plan_apply(gpu, lines)):
        return plan
    return registers.plan_apply(lines)


def _is_small(gpu: Gpu, lines: Lines, reach: float) -> bool:
    return lines.bytes < reach * gpu.sms * SMALL_BYTES_PER_SM


def _suits_registers(gpu: Gpu, lines: Lines) -> bool:
    """Registers win where whole vectors fill them, or where all is over in a moment anyway."""
    return (_rows_suit_registers if lines.rows else _columns_suit_registers)(gpu, lines)


def _rows_suit_registers(gpu: Gpu, lines: Lines) -> bool:
    if not lines.vectorized:
        maps_floats = lines.maps and lines.itemsize == 4 and len(lines.across) == 1
        fair = maps_floats or lines.along.size * lines.itemsize >= LONG_LINE_BYTES
        return _is_small(gpu, lines, 12 if fair else 2)
    if lines.maps:
        return not lines.ragged or lines.vecs >= LONG_RAGGED_VECS or _is_small(gpu, lines, 40)
    if _is_small(gpu, lines, 20):
        return True
    # With no stores to wait for, arithmetic sets the pace, and empty registers cost their share.
    tiling, float32 = registers.streaming_tiling(lines), lines.itemsize == 4
    least_fill = 0.85 if float32 or tiling.line_threads > BLOCK // 2 else 0.93
    full = lines.vecs >= least_fill * tiling.vecs * tiling.line_threads
    busy = tiling.vecs >= STREAMING_VECS or not lines.ragged
    suits = full and busy and (float32 or tiling.line_threads <= BLOCK)
    small = tiling.line_threads >= WARP and _is_small(gpu, lines, 64)
    return suits or tiling.splits > 1 or small


def _columns_suit_registers(gpu: Gpu, lines: Lines) -> bool:
    length, narrow = lines.along.size, lines.across[0].size < 4 * lines.vec_size
    scatters = narrow and lines.maps and len(lines.across) > 1
    if _is_small(gpu, lines, 1.5 if scatters else 20 if lines.vectorized else 12):
        return True
    if not lines.vectorized:
        return False
    if narrow:
        return lines.maps and length > LONG_COLUMN
    return not _splits_sectors(lines) and not STREAMING_VECS < length <= LONG_COLUMN


def _splits_sectors(lines: Lines) -> bool:
    """Whether blocks that take neighbouring columns would write halves of the same sectors."""
    return lines.out(lines.along) % (2 * lines.vec_size) != 0


def _clashes_in_staging(lines: Lines) -> bool:
    """Staging pads rows that would all start in a few banks, which costs short ones much."""
    short = lines.rows and lines.along.size < 24 and lines.itemsize == 4 and lines.inputs == 1
    return short and lines.across[0].x % (2 * lines.vec_size) == 0


def _suits_groups(gpu: Gpu, lines: Lines, tiling: Tiling | None, in_a_block: Plan | None) -> bool:
    """Whether cooperative block groups beat the staged plan, else registers, else two passes."""
    far = not lines.rows and lines.across[0].size * lines.itemsize >= FAR_ROW_BYTES
    if in_a_block:
        return far and lines.along.size > TALL_TILE and not _is_small(gpu, lines, 128)
    if not tiling:
        return not _is_small(gpu, lines, (14 if lines.rows else 6) / lines.inputs)
    if lines.rows:  # Element by element, large clusters fall behind.
        light = tiling.splits <= 2 or (lines.itemsize == 4 and tiling.line_threads <= BLOCK)
        return not (lines.vectorized or light or _is_small(gpu, lines, 32))
    if not lines.vectorized:
        return not _is_small(gpu, lines, 32)
    halves_of_cache_lines = tiling.block_lines < 8 and far
    awkward = halves_of_cache_lines or (_splits_sectors(lines) and lines.along.size > TALL_TILE)
    return awkward and not _is_small(gpu, lines, 128)
