"""What operators ask about PyTorch's modes."""

import contextlib

import torch
from torch import Tensor

from warpsmith.ops.core.checks import KERNEL_DTYPES


def autocast_dtype(lead: Tensor) -> torch.dtype | None:
    """The dtype in which autocast would now multiply this tensor."""
    kind = lead.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and lead.dtype in KERNEL_DTYPES:
        return torch.get_autocast_dtype(kind)
    return None


def without_autocast(lead: Tensor) -> contextlib.AbstractContextManager[object]:
    if autocast_dtype(lead):
        return torch.autocast(lead.device.type, enabled=False)
    return contextlib.nullcontext()


def has_values(tensor: Tensor) -> bool:
    """Whether the call is being run on real data, and not traced, mapped or captured."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or tensor.is_meta
        or torch._subclasses.fake_tensor.is_fake(tensor)
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )
