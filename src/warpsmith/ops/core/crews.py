"""Launch plans for the kernel of crews.cuh."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from warpsmith.ops.core.lines import BLOCK, LARGEST_BLOCK, STATE_BYTES, Lines
from warpsmith.ops.core.staged_tile import ALONG, INNER, StagedTile, Threads, tile_room
from warpsmith.runtime.card import Card
from warpsmith.runtime.plan import Kernel, Launch, Plan, ceil_div, instance

HELD_PACKS = 20  # 80 of a thread's 128 registers, over all inputs.
POST_BYTES = 2 * STATE_BYTES
LEAST_STRIP_BYTES = 256  # The memory serves narrower strips at about half its rate.
LEAST_PANEL_BYTES = 16 << 10  # A round takes microseconds, however little it moves.
FEW_LINES = 32  # Light blocks can afford so many posts each.
MANY_LINES = 128  # A wider slab counts as wide, like any strip.
LEAST_WIDE_CREWS = 3  # With fewer, passing so many sums around costs what a second read does.
LEAST_LIGHT_CREWS = 12  # With fewer, a sum waits for too many light blocks.


class _Cut(NamedTuple):
    """How a block holds its tile: see held_tile.cuh."""

    threads: Threads
    width: int
    height: int
    period: int = 0


class _Crews(NamedTuple):
    cut: _Cut
    tile: StagedTile
    how_many: int

    @property
    def rounds(self) -> int:
        return ceil_div(self.tile.panels, self.how_many)


def plan_in_crews(card: Card, lines: Lines) -> Plan | None:
    """Reduces and applies. None unless the lines are dense, and the card can hold them whole."""
    if not (line := StagedTile.of_one_line(lines)):
        return None
    line = replace(line, stages_out=False)
    # Two light blocks on an SM take turns at the memory, but need twice as many posts.
    crews = _choose(card, line, BLOCK) if line.axes[INNER].size <= FEW_LINES else None
    if not crews or crews.how_many < LEAST_LIGHT_CREWS:
        crews = _choose(card, line, LARGEST_BLOCK)
    return _plan(crews) if crews else None


def _choose(card: Card, line: StagedTile, block: int) -> _Crews | None:
    """The fewest rounds: the cut that leaves the least of the registers empty."""
    choices = (_form(card, line, block, cut) for cut in _cuts(line, block))
    return min(filter(None, choices), key=lambda crews: crews.rounds, default=None)


def _cuts(line: StagedTile, block: int) -> Iterator[_Cut]:
    """Whole slabs first, then ever narrower strips."""
    lines, (inner, along, *_) = line.lines, line.axes
    packs, vector = HELD_PACKS // lines.inputs, lines.vector
    if inner.size > 1 and any(getattr(inner, name) != 1 for name in lines.views):
        return
    if inner.size <= block and all(getattr(along, name) == inner.size for name in lines.views):
        threads = Threads(inner.size == 1, block // inner.size, inner.size)
        whole_packs = packs * threads.members * threads.slots - 1  # One is for a ragged start.
        yield _Cut(threads, inner.size, whole_packs * vector // inner.size)
    for members in range(1, block * lines.itemsize // LEAST_STRIP_BYTES + 1):
        slots, period = block // members, members * vector
        width = (slots // vector - 1) // 2 * 2 * vector  # Likewise, and in whole sectors.
        if width < inner.size:
            yield _Cut(Threads(False, members, slots), width, packs * period, period)


def _form(card: Card, line: StagedTile, block: int, cut: _Cut) -> _Crews | None:
    """As many crews as can run at once."""
    blocks_per_sm, length = LARGEST_BLOCK // block, line.axes[ALONG].size
    strip, room = line.resized(cut.width, 1), tile_room(card, blocks_per_sm)

    def overflows(height: int) -> bool:
        return replace(strip, size=(strip.size[INNER], height, 1, 1)).bytes > room

    height = bisect_left(range(1, min(length, cut.height) + 1), True, key=overflows)
    if height < 2 or strip.size[INNER] * length * line.lines.itemsize < LEAST_PANEL_BYTES:
        return None
    blocks = blocks_per_sm * card.sms
    how_many = min(blocks // ceil_div(length, height), strip.panels)
    wide = cut.period or cut.width > MANY_LINES
    # A second input halves a tile's rows and doubles its posts: wide ones are better read twice.
    if not how_many or (wide and (how_many < LEAST_WIDE_CREWS or line.lines.inputs > 1)):
        return None
    tile = line.resized(cut.width, ceil_div(length, blocks // how_many))
    return _Crews(cut, tile, how_many) if tile.bytes <= room else None


def _plan(crews: _Crews) -> Plan:
    (threads, _, _, period), tile, how_many = crews
    lines, splits = tile.lines, tile.counts[ALONG]
    packs = HELD_PACKS // lines.inputs
    main = tile.launch("in_crews", packs, blocks=how_many * splits, threads=threads)
    # A thread awaits its posts one after another, so it should have few.
    quota = threads.slots if splits <= 2 * threads.members else ceil_div(threads.slots, splits)
    shared_bytes = int(tile.bytes) + threads.members * threads.slots * STATE_BYTES
    main = replace(
        main, shape=(main.shape, period, quota), shared_bytes=shared_bytes, together=True
    )

    workspace_bytes = 2 * how_many * (splits + 1) * threads.slots * POST_BYTES
    words = workspace_bytes // 8
    kernel = Kernel(lines.operator.source, instance("clear_posts", lines.operator.name))
    clear = Launch(kernel, ceil_div(words, BLOCK), (BLOCK, 1), (words,))
    return Plan((clear, main), workspace_bytes)
