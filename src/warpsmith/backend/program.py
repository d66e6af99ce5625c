"""The operator that runs a region. Its arguments say everything, so a cached graph needs no state
of the process that compiled it."""

import ast
import base64
import functools
import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith.backend.ir.domain import Domain, Indexing, Size
from warpsmith.ops.reduction.heuristics import plan_reduce, plan_reduce_and_apply
from warpsmith.ops.reduction.layout import Lines, Policy, axes_of
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.loaded_plan import planned
from warpsmith.runtime.plan import Plan, View


class Program(NamedTuple):
    """A region without its sizes and strides."""

    policy: Policy
    reduced: tuple[bool, ...]
    indexings: tuple[Indexing, ...]
    """Of all operands, in the order of policy.cuh."""
    inputs: int
    outputs: int
    stored: tuple[tuple[str, tuple[int, ...]], ...]
    """For each output and result, its dtype and its dimensions from the outermost in memory."""
    segments: int | None
    """See `Region.segments`."""

    def encode(self) -> str:
        """Inductor pastes it into source code and comments, so it has no quotes or line breaks."""
        text = repr((tuple(self.policy), *self[1:]))
        return base64.b64encode(zlib.compress(text.encode())).decode()

    @staticmethod
    @functools.lru_cache(1024)
    def decode(code: str) -> "Program":
        policy, *rest = ast.literal_eval(zlib.decompress(base64.b64decode(code)).decode())
        return Program(Policy(*policy), *rest)

    @property
    def line_dims(self) -> list[list[int]]:
        """For each operand that the operator takes, the dimensions that its lines run through."""
        taken = (*self.indexings[: self.inputs], *self.indexings[self.inputs + len(self.stored) :])
        return [
            [dim for dim, axes in enumerate(indexing) if any(self.reduced[a] for a in axes)]
            for indexing in taken
        ]

    def domain(self, sizes: Sequence[Size]) -> Domain:
        return Domain(tuple(sizes[: len(self.reduced)]), self.reduced)

    def cut(self, views: Sequence[View], sizes: Sequence[int]) -> Lines:
        domain, end = self.domain(sizes), self.inputs + self.outputs
        shape = (domain.extent(domain.along), *(sizes[axis] for axis in domain.across))
        strides = map(domain.strides, self.indexings, (view.strides for view in views))
        along, *across = axes_of(shape, *strides)
        segments = []
        if (axis := self.segments) is not None:
            streamed = zip(self.indexings[:end], views, strict=False)
            gaps = (domain.gaps(indexing, view.strides).get(axis, 0) for indexing, view in streamed)
            segments = [domain.within(axis), *gaps]
        policy = self.policy._replace(scalars=(*sizes, *segments))
        lines = Lines.cut(policy, along, across, views[: self.inputs], views[self.inputs : end])
        if segments and (lines.ragged or math.gcd(*segments) % lines.vec_size):
            return replace(lines, vectorized=False)  # A vector must not span a gap.
        return lines


def plan_lines(gpu: Gpu, lines: Lines) -> Plan:
    if not lines.count:
        return Plan(())
    return (plan_reduce_and_apply if lines.maps else plan_reduce)(gpu, lines)


_prepare = planned(
    lambda gpu, *given: plan_lines(gpu, Program.decode(given[-1]).cut(given[:-2], given[-2]))
)


def _layouts(sizes: Sequence[Size], code: str) -> list[tuple[list[Size], Sequence[int], Any]]:
    """The shape, order and dtype of each output and result."""
    program = Program.decode(code)
    domain, indexings = program.domain(sizes), program.indexings[program.inputs :]
    return [
        (list(map(domain.extent, indexing)), order, getattr(torch, dtype))
        for (dtype, order), indexing in zip(program.stored, indexings, strict=False)
    ]


_known_layouts = functools.lru_cache(4096)(_layouts)


def _allocate(
    operands: list[Tensor], sizes: Sequence[Size], code: str, layouts: Any = _layouts
) -> list[Tensor]:
    device = operands[0].device
    return [
        torch.empty_permuted(shape, order, dtype=dtype, device=device)
        for shape, order, dtype in layouts(sizes, code)
    ]


def _run(operands: list[Tensor], sizes: Sequence[int], code: str) -> list[Tensor]:
    sizes, inputs = tuple(sizes), Program.decode(code).inputs
    stored = _allocate(operands, sizes, code, _known_layouts)
    tensors = (*operands[:inputs], *stored, *operands[inputs:])
    _prepare(tensors, sizes, code)(*tensors)
    return stored


_LIBRARY = torch.library.Library("warpsmith", "FRAGMENT")
_LIBRARY.define(
    "fused_region(Tensor[] operands, SymInt[] sizes, str program) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),  # strides.py says which strides it needs.
)
_LIBRARY.impl("fused_region", _run, "CUDA")
FUSED_REGION = torch.ops.warpsmith.fused_region.default
torch.library.register_fake(FUSED_REGION, _allocate, lib=_LIBRARY)
