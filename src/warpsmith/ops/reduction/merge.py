"""The launch of merge.cuh, the second stage of a split reduction."""

from warpsmith.ops.reduction.layout import BLOCK, Lines
from warpsmith.runtime.plan import WARP, Launch, Plan, ceil_div, clamp, next_power_of_two


def with_merge(lines: Lines, reduce: Launch, splits: int) -> Plan:
    """`reduce`, and what turns the states of split lines into results."""
    if splits == 1:
        return Plan((reduce,), lines.factors_bytes)
    count, wanted_height = next_power_of_two(lines.count), next_power_of_two(ceil_div(splits, 4))
    # Neighbouring lines share sectors, unless that would leave a few blocks with long loops.
    width = min(count, max(BLOCK // wanted_height, clamp(count // 128, 1, 8)))
    height = clamp(wanted_height, ceil_div(WARP, width), BLOCK // width)
    merge = Launch(
        lines.policy.kernel("merge", len(lines.ranked)),
        blocks=ceil_div(lines.count, width),
        threads=(width, height),
        shape=(lines.along, lines.ranked, lines.count, splits, lines.policy.scalars),
        shared_bytes=width * height * 2 * lines.policy.state_bytes,
        dependent=True,
    )
    return Plan(
        (reduce, merge), lines.factors_bytes + lines.count * splits * lines.policy.state_bytes
    )
