"""The least time that a problem can take, by the hardware's nominal peaks."""

import functools
import os
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from warpsmith.judge.model.calls import Observer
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
    twin, inputs, counter = reference.twin(), reference.draw(SHAPE_SEED), _FlopCounter(device)
    try:
        with counter:
            reference.call(twin, inputs, SHAPE_SEED)
    except Failure:  # Not every model runs under a dispatch mode.
        counter.time_us = 0.0
    return max(least_time_us(size, device, cached=False), counter.time_us)


def arithmetic_us(func: Any, args: Any, kwargs: Any, result: Any, device: torch.device) -> float:
    """An operator's matrix arithmetic at the peak rate, by PyTorch's formulas."""
    if not (formula := flop_registry.get(func.overloadpacket)):
        return 0.0
    element_size = min(tensor.element_size() for tensor in dense_leaves(args[:2]).values())
    flops = float(formula(*args, **kwargs, out_val=result))
    return flops / _rate(device, element_size, "conv" in func.__name__)


class _FlopCounter(Observer):
    """PyTorch's own counter keeps no dtypes."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.time_us = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.time_us += arithmetic_us(func, args, kwargs or {}, result, self._device)
        return result


@functools.cache
def _rate(device: torch.device, element_size: int, convolution: bool) -> float:
    """FLOPs in a µs. By default PyTorch gives float32 to the tensor cores only in convolutions."""
    if device.type == "cpu":
        return _HOST_FLOPS_PER_US_AND_CORE * len(os.sched_getaffinity(0))
    tf32 = convolution or torch.backends.cuda.matmul.allow_tf32
    if element_size < 4 or (element_size == 4 and tf32):
        return 1e6 * nominal_matrix_rate(device, element_size)
    return 1e6 * nominal_fma_rate(device)
