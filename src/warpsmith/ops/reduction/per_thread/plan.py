"""Launch plans for the kernel that gives each line a thread."""

import math

from warpsmith.ops.reduction.layout import Lines
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.plan import WARP, Fields, Launch, Plan, ceil_div

THREADS = 256
LONGEST = 32
LINES_IN_A_THREAD = (1, 2, 4)
LEAST_BLOCKS_PER_SM = 3
# Each length has its own kernel. With less data the host is the slower, and that would not pay.
LEAST_BYTES_PER_SM = 4 << 10
# With more, the steadier flow of staging makes up for its slow start.
MOST_MAPPED_BYTES_PER_SM = 240 << 10
MOST_REDUCED_BYTES_PER_SM = 720 << 10


def plan_per_thread(gpu: Gpu, lines: Lines, *, reduces: bool, applies: bool) -> Plan | None:
    """None where another kernel is faster."""
    if lines.along.size * lines.itemsize > 4 * LONGEST:
        return None
    width = _piece_width(lines)
    if not (_fits_a_thread(lines, width) and _suits_the_size(gpu, lines, width, reduces)):
        return None
    if lines.policy.segmented:
        return None
    # Enough lines to have a vector in flight, or two where no store follows.
    wanted = lines.vec_size * (1 if lines.maps else 2) // lines.along.size
    available = lines.count // (LEAST_BLOCKS_PER_SM * gpu.sms * THREADS)
    each = max(count for count in LINES_IN_A_THREAD if count <= max(min(wanted, available), 1))
    options = (lines.along.size // width, width, each, len(lines.across), reduces, applies)
    kernel = lines.policy.kernel("per_thread", *options)
    shape: Fields = (lines.along, *lines.across, lines.count, lines.policy.scalars)
    return Plan((Launch(kernel, ceil_div(lines.count, each * THREADS), (THREADS, 1), shape),))


def _piece_width(lines: Lines) -> int:
    """How many neighbouring elements of a line one instruction can move, in every tensor."""
    width = math.gcd(lines.along.size, lines.vec_size)
    for k, view in enumerate(lines.views):
        if lines.along.strides[k] != 1:
            return 1
        strides = (axis.strides[k] for axis in lines.across)
        width = math.gcd(width, view.offset, *strides)
    return width


def _fits_a_thread(lines: Lines, width: int) -> bool:
    length, line_bytes = lines.along.size, lines.along.size * lines.itemsize
    if length == 0 or lines.count >= 2**31:
        return False
    if not lines.rows and lines.across[0].size >= WARP:
        return length <= LONGEST
    # A warp's accesses are scattered. L1 gathers loads, but each store goes to L2 on its own.
    if not lines.maps:
        clashes = width == 1 and length > 8 and lines.across[0].x % (2 * lines.vec_size) == 0
        return line_bytes < 128 if width == lines.vec_size else line_bytes <= 64 and not clashes
    return length // width <= lines.itemsize + 1 and line_bytes <= 24


def _suits_the_size(gpu: Gpu, lines: Lines, width: int, reduces: bool) -> bool:
    length, float32 = lines.along.size, lines.itemsize == 4
    if lines.bytes < gpu.sms * LEAST_BYTES_PER_SM:
        return False
    if lines.vectorized and not lines.rows and length <= 4 and not float32:
        return False  # A vector takes 8 columns.
    # These keep up at any size.
    if width > 1 or (length <= 4 and (float32 or not reduces)):
        return True
    if float32 and not lines.maps and length <= 16 and len(lines.across) == 1:
        return True
    most = MOST_MAPPED_BYTES_PER_SM if lines.maps else MOST_REDUCED_BYTES_PER_SM
    return lines.bytes <= gpu.sms * most
