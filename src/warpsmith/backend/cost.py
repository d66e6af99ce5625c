"""Whether a region's kernel beats what Inductor makes of the same nodes.

Both are priced in bytes of memory traffic. The model knows only what was measured of Inductor on an
H100, on dense rows, and doubts count against our kernel.
"""

import math
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from torch import Tensor
from torch._inductor import config
from torch.fx import Node

from warpsmith.backend.finding.lowering import Operand
from warpsmith.backend.finding.nodes import (
    arguments_of,
    base_of,
    example,
    is_movable,
    is_opaque,
    is_stored,
    is_tensor,
    name_of,
    readers,
)
from warpsmith.backend.finding.regions import Region
from warpsmith.backend.ir.domain import hint
from warpsmith.backend.ir.values import ONE, POINTWISE, REDUCTIONS, Value, per_element
from warpsmith.backend.program import Program, plan_lines
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.nvrtc import compile_kernel
from warpsmith.runtime.plan import VECTOR_BYTES, Launch, View, round_up

PERSISTENT_LENGTH = 1024  # Inductor keeps a row of up to so many elements in registers.
UNCACHED_ROW_BYTES = 64 << 10  # It finds a shorter one in the caches when it reads it again.
BROADCAST_SHARE = 0.5  # Of the price of memory, for an operand that the caches serve.
INSTRUCTIONS_PER_BYTE = 8  # What a GPU executes while its memory moves one byte.
LEAST_SPEEDUP = 1.2
LEAST_SAVED_BYTES = 32 << 20  # Our launch takes the host longer than one of Inductor's does.
LOOKUP_INSTRUCTIONS = 10  # For each element, mostly to find its address.
SETUP_INSTRUCTIONS = 6  # An element's share of a thread's set-up and shuffles.
LEAST_SEGMENT_BYTES = 256
SOFTMAX_INSTRUCTIONS = 17  # What Inductor's running maximum costs an element more than ours.
EXPOSED_SHARE = 2 / 3  # Of its arithmetic, where a block has an SM to itself.
REGISTERS_PER_SM = 64 << 10
MOST_STACK_BYTES = 64

_STACK_SIZE, _REGISTERS = b"\x12", b"\x2f"  # EIATTR_MIN_STACK_SIZE and EIATTR_REGCOUNT


class Estimate(NamedTuple):
    kernels: tuple[str, ...]
    bytes_moved: int
    inductor_bytes: int
    objection: str | None
    """Why the region is better left to Inductor."""


def estimate(region: Region, program: Program, gpu: Gpu) -> Estimate:
    tensors = (example(operand.node) for operand in region.operands)
    views = [
        View(tuple(map(hint, t.shape)), tuple(map(hint, t.stride())), t.dtype, t.device, _phase(t))
        for t in tensors
    ]
    lines = program.cut(views, list(map(hint, region.sizes)))
    launches = plan_lines(gpu, lines).launches
    kernels = tuple(launch.kernel.name.partition("<")[0] for launch in launches)
    traffic = _Traffic(region, lines.count, lines.along.size)
    ours = traffic.ours(rereads=len(launches) > 1 and "cooperative" not in kernels)
    theirs = traffic.inductors()
    arithmetic = traffic.arithmetic()
    price = max(ours, arithmetic)

    objection = None
    if not (lines.rows and lines.vectorized):
        objection = "its lines are not dense rows that 16-byte vectors can move"
    elif _segment_bytes(region) < LEAST_SEGMENT_BYTES:
        objection = "its lines come in short segments"
    elif _may_turn_channels_last(region):
        objection = "Inductor may lay its tensors out with channels last, for a convolution"
    elif theirs < LEAST_SPEEDUP * ours:
        objection = "Inductor moves about as few bytes, or fewer"
        if outside := _fused_by_inductor(region):
            objection += f": it also fuses {', '.join(outside)}, which the region does not hold"
    elif theirs < LEAST_SPEEDUP * price:
        objection = "arithmetic sets its pace, and not memory"
    elif not region.whole and traffic.next_pass() > ours:
        objection = "Inductor's next pass computes so much that it hides this one"
    elif theirs - price < LEAST_SAVED_BYTES:
        objection = "it saves too little to pay for its launch"
    else:
        objection = _fault_of_kernels(launches, gpu, theirs < ours + EXPOSED_SHARE * arithmetic)
    return Estimate(kernels, ours, theirs, objection)


def _fused_by_inductor(region: Region) -> list[str]:
    """The operations that make the region store a tensor which Inductor would not."""
    before = [base_of(node) for node, _ in region.inputs if not is_stored(node)]
    after = [user for node, _ in region.outputs if not is_stored(node) for user in readers(node)]
    return sorted({name_of(node) for node in (*before, *after) if node not in region.nodes})


def _segment_bytes(region: Region) -> float:
    if region.segments is None:
        return math.inf
    return int(region.domain.within(region.segments) * example(region.inputs[0].node).itemsize)


def _may_turn_channels_last(region: Region) -> bool:
    """It decides that after our pass, and would have to transpose our operands both ways."""

    def is_image(node: Node) -> bool:
        return getattr(example(base_of(node)), "ndim", 0) == 4

    if not (config.layout_optimization and any(is_image(node) for node, _ in region.inputs)):
        return False
    convolutions = (n for n in region.seed.graph.nodes if name_of(n).startswith("convolution"))
    return any(example(node.all_input_nodes[0]).ndim == 4 for node in convolutions)


def _fault_of_kernels(launches: Sequence[Launch], gpu: Gpu, needs_overlap: bool) -> str | None:
    """The first call would compile them anyway, and now finds them in the cache."""
    with ThreadPoolExecutor() as pool:
        built = pool.map(lambda launch: compile_kernel(launch.kernel, gpu.arch), launches)
    for launch, (_, cubin) in zip(launches, built, strict=True):
        if _attribute(cubin, _STACK_SIZE) > MOST_STACK_BYTES:
            return "its kernel spills registers"
        registers = round_up(_attribute(cubin, _REGISTERS), 8) * math.prod(launch.threads)
        if needs_overlap and launch.cluster > 1 and 2 * registers > REGISTERS_PER_SM:
            return "an SM holds only one of its blocks, so its arithmetic hides no loads"
    return None


def _attribute(cubin: bytes, tag: bytes) -> int:
    """An entry of .nv.info has a format, a tag, a length, a symbol and the number."""
    found = re.findall(b"\x04" + re.escape(tag) + b"\x08\x00.{4}(.{4})", cubin, re.DOTALL)
    return max((int.from_bytes(number, "little") for number in found), default=0)


def _phase(tensor: Tensor) -> int:
    return hint(tensor.storage_offset()) * tensor.itemsize % VECTOR_BYTES


class _Traffic:
    def __init__(self, region: Region, lines: int, length: int) -> None:
        self._region, self._lines, self._length = region, lines, length
        self._reductions = [value for value in region.values if value.op in REDUCTIONS]
        self._reducing = per_element(term for r in self._reductions for term in r.args)
        self._mapping = per_element(region.outputs.values())
        self._first, self._second = self._reads(self._reducing), self._reads(self._mapping)
        self._once = self._reads([*self._reducing, *self._mapping])
        self._written = sum(map(self._bytes, region.stored))

    def ours(self, rereads: bool) -> int:
        region = self._region
        total = (self._first + self._second if rereads else self._once) + self._written
        # Inductor's pass after ours would have read rows this long from memory anyway.
        shares = region.whole or self._is_cached()
        for operand in (*region.inputs, *region.outputs, *region.lookups):
            if not is_stored(operand.node):  # Inductor would have fused right through it.
                total += 2 * self._bytes(operand)
            elif shares and any(map(self._reads_elsewhere, readers(operand.node))):
                total += self._bytes(operand)  # It might have shared the read with another node.
        return total

    def inductors(self) -> int:
        read, exponentials = self._once, [r for r in self._reductions if r.op.startswith("exp_")]
        if self._length > PERSISTENT_LENGTH:
            if not self._is_cached():
                waits = any(r.op == "exp_moment" or r.args[1] is not ONE for r in exponentials)
                read = self._first * (1 + waits) + self._second
            if exponentials:  # Its running maximum takes about as long as a second read would.
                read = max(read, 2 * self._first)
        # It stores the tensor that it scatters into, and reads that back.
        scatters = [n for n in self._region.nodes if name_of(n).startswith("scatter")]
        copied = sum(example(n).itemsize for n in scatters if "src" in arguments_of(n))
        moved = read + self._written + 2 * copied * self._lines * self._length
        if exponentials and self._length > PERSISTENT_LENGTH:
            return max(moved, self.arithmetic(SOFTMAX_INSTRUCTIONS))
        return moved

    def arithmetic(self, extra: int = 0) -> int:
        """The bytes that memory could move while the region computes."""
        instructions = extra + SETUP_INSTRUCTIONS + 3 * len(self._reductions)
        for value in (value for value in (*self._reducing, *self._mapping) if value.varies):
            if value.op == "load":
                instructions += 1 if value.data in self._region.inputs else LOOKUP_INSTRUCTIONS
            elif value.op in POINTWISE:
                instructions += POINTWISE[value.op].instructions
        return instructions * self._lines * self._length // INSTRUCTIONS_PER_BYTE

    def next_pass(self) -> int:
        """The arithmetic on full tensors that Inductor would fuse with the region's, in bytes."""
        elements, waiting = self._lines * self._length, [self._region.seed.all_input_nodes[0]]
        seen = set(waiting)
        while waiting:
            node = waiting.pop()
            for other in {*node.users, *node.all_input_nodes} - seen:
                if (
                    is_tensor(other)
                    and is_movable(other)
                    and hint(example(other).numel()) == elements
                ):
                    seen.add(other)
                    waiting.append(other)
        names = (name_of(node) for node in seen.difference(self._region.nodes))
        instructions = sum(POINTWISE[name].instructions for name in names if name in POINTWISE)
        return instructions * elements // INSTRUCTIONS_PER_BYTE

    def _is_cached(self) -> bool:
        return self._first < UNCACHED_ROW_BYTES * self._lines

    def _reads_elsewhere(self, node: Node) -> bool:
        """Whether this reader has a kernel of Inductor's go through all of an operand."""
        if node in self._region.nodes or is_opaque(node) or name_of(node) in ("gather", "index"):
            return False
        inlined = name_of(node) == "convert_element_type" and not is_stored(node)
        return not inlined or any(map(self._reads_elsewhere, readers(node)))

    def _bytes(self, operand: Operand) -> int:
        return int(self._region.elements(operand) * example(operand.node).itemsize)

    def _reads(self, values: Iterable[Value]) -> int:
        total = 0.0
        for operand in {value.data for value in values if value.op == "load" and value.varies}:
            spread = self._lines * self._length * example(operand.node).itemsize
            total += max(self._bytes(operand), BROADCAST_SHARE * spread)
        return int(total)
