"""The least time that a problem can take, by the hardware's nominal peaks."""

import os
from collections import Counter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from warpsmith.judge.referee.inputs.nests import dense_leaves
from warpsmith.judge.referee.reference import SHAPE_SEED, Reference
from warpsmith.judge.verdict import Failure
from warpsmith.measure.device import (
    gpu_attribute,
    nominal_bandwidth,
    nominal_fma_rate,
    nominal_matrix_rate,
)

_L2_SPEEDUP = 4  # No GPU's L2 cache is more than this many times as fast as its memory.
# A CPU does not state its peaks. No core's are above these.
_HOST_BYTES_PER_US_AND_CORE = 200_000
_HOST_FLOPS_PER_US_AND_CORE = 400_000


def least_time_us(size: int, device: torch.device, *, cached: bool = True) -> float:
    """To move so many bytes. With `cached`, the last of them may stay in the L2 cache."""
    if device.type == "cpu":
        return size / (_HOST_BYTES_PER_US_AND_CORE * len(os.sched_getaffinity(0)))
    bytes_per_us = 1e3 * nominal_bandwidth(device)
    through_memory = size - gpu_attribute(device, "L2_CACHE_SIZE") if cached else size
    return max(through_memory, size / _L2_SPEEDUP) / bytes_per_us if bytes_per_us else 0.0


def roofline_us(reference: Reference) -> float:
    """The longer of moving the inputs, weights and outputs once, and of the matrix arithmetic."""
    traits, device = reference.traits, reference.device
    size = traits.input_bytes + traits.weight_bytes + traits.output_bytes
    twin, inputs, counter = reference.twin(), reference.draw(SHAPE_SEED), _FlopCounter()
    try:
        with counter:
            reference.call(twin, inputs, SHAPE_SEED)
    except Failure:  # Not every model runs under a dispatch mode.
        counter.flops.clear()
    arithmetic = sum(flops / _rate(device, *kind) for kind, flops in counter.flops.items())
    return max(least_time_us(size, device, cached=False), arithmetic)


class _FlopCounter(TorchDispatchMode):
    """Counts by PyTorch's formulas. Its own counter keeps no dtypes, and takes seconds to load."""

    def __init__(self) -> None:
        super().__init__()
        self.flops: Counter[tuple[int, bool]] = Counter()
        """By the size of an element, and by whether it is a convolution."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            element_size = min(tensor.element_size() for tensor in dense_leaves(args[:2]).values())
            flops = formula(*args, **(kwargs or {}), out_val=result)
            self.flops[element_size, "conv" in func.__name__] += flops
        return result


def _rate(device: torch.device, element_size: int, convolution: bool) -> float:
    """FLOPs in a µs. By default PyTorch gives float32 to the tensor cores only in convolutions."""
    if device.type == "cpu":
        return _HOST_FLOPS_PER_US_AND_CORE * len(os.sched_getaffinity(0))
    tf32 = convolution or torch.backends.cuda.matmul.allow_tf32
    if element_size < 4 or (element_size == 4 and tf32):
        return 1e6 * nominal_matrix_rate(device, element_size)
    return 1e6 * nominal_fma_rate(device)
