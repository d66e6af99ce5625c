"""Which route a call takes when it has no fast path: straight to the kernels, through PyTorch's
dispatcher to the same kernels, or to the plain PyTorch definition."""

import math

import torch
from torch import Tensor
from torch.autograd import forward_ad

from warpsmith.ops.core.checks import KERNEL_DTYPES
from warpsmith.runtime.gpu import runs_kernels

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_direct(*tensors: Tensor) -> bool:
    """Whether a call may go straight to the kernels, with no autograd."""
    return is_plain(*tensors) and not records_gradient(*tensors)


def records_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def is_differentiated(tensor: Tensor) -> bool:
    """Whether a derivative may be taken, now or from a trace of the call."""
    return (
        records_gradient(tensor)
        or torch.compiler.is_compiling()
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def is_plain(lead: Tensor, *others: Tensor) -> bool:
    """Whether the kernels apply and nothing but autograd needs to see the call. It can then skip
    the dispatcher, which costs more than a small kernel does."""
    if (
        torch.compiler.is_compiling()
        or type(lead) not in _PLAIN_TYPES
        or not lead.is_cuda
        or lead.dtype not in KERNEL_DTYPES
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or torch._C._is_tracing()
        or not runs_kernels(lead.get_device())
    ):
        return False
    # Some gradients, such as batched ones, have no memory to point at.
    for tensor in (lead, *others):
        if (
            type(tensor) not in _PLAIN_TYPES
            or tensor.is_neg()
            or tensor._is_zerotensor()
            or not torch._C._has_storage(tensor)
        ):
            return False
    return True


def can_be_fused() -> bool:
    """Whether torch.compile is tracing the call, and would fuse a definition with its neighbours.
    An exported program may never be compiled. In 2.11 Dynamo takes `is_exporting()` for true."""
    return torch.compiler.is_compiling() and not torch.compiler._is_exporting_flag


def inside_func_grad() -> bool:
    if not torch._C._are_functorch_transforms_active():
        return False
    transforms = torch._C._functorch.get_interpreter_stack()
    return any(
        transform.key() == torch._C._functorch.TransformType.Grad for transform in transforms
    )


def has_kernels(lead: Tensor) -> bool:
    """Whether kernels can serve a call at all."""
    return (
        lead.is_cuda
        and lead.dtype in KERNEL_DTYPES
        and takes_operators(lead)
        and runs_kernels(lead.device.index)
    )


def takes_operators(lead: Tensor) -> bool:
    """Whether our registered operators can. They have no forward-mode derivatives, and
    torch.compile can't trace their autograd functions inside a torch.func transform. A DTensor
    knows how to shard PyTorch's operators alone."""
    return (
        forward_ad._current_level < 0
        and not (torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active())
        and not hasattr(type(lead), "device_mesh")
    )


def can_read_values(tensor: Tensor) -> bool:
    """Whether Python may branch on its values, with no wait for a GPU and no trace to break."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) in _PLAIN_TYPES
        and tensor.is_cpu
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        and not torch._C._is_tracing()
    )


def are_within(tensor: Tensor, low: float, high: float) -> bool:
    """Whether there are values, all can be read, and all lie strictly between the two.

    On a CPU a definition first tries the short formula. It asks this of a small result, and takes
    the formula that covers every corner only if the answer is no.
    """
    if not (can_read_values(tensor) and tensor.numel()):
        return False
    least, most = tensor.detach().aminmax()
    return low < least.item() and most.item() < high


def are_finite(tensor: Tensor) -> bool:
    return are_within(tensor, -math.inf, math.inf)


def widens_under_autocast(x: Tensor) -> bool:
    """Whether PyTorch's softmax and logsumexp would now give float32 for this 16-bit tensor."""
    return x.dtype.itemsize == 2 and x.is_cuda and torch.is_autocast_enabled("cuda")
