"""The Python side of `Operand` in numbers.cuh."""

import torch

from warpsmith.runtime.plan import View

_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def operand(view: View | None) -> tuple[int, int, int]:
    """A matrix, or a vector as its row 0."""
    if view is None:
        return (0, 0, 0)
    *_, row_stride, column_stride = (0, *view.strides)
    return (_TYPES[view.dtype], row_stride, column_stride)
