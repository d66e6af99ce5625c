"""Guard zones around the tensors that a model allocates, to catch a write just outside one."""

import weakref
from collections.abc import Collection

import torch

from warpsmith.judge.model.ipc import GUARD_BYTES, broken_zone, window
from warpsmith.judge.verdict import Failure, Status
from warpsmith.measure.timing import synchronize

# Not NaN, which a kernel that also reads past its input would write. As a float this is tiny, so
# that adding to it shows too.
_FILL = 0xA5


class Guards:
    """Guards the allocations that have an output's size in bytes, and leaves PyTorch the rest."""

    def __init__(self, sizes: Collection[int]) -> None:
        self._sizes = set(sizes) - {0}
        self._blocks: list[tuple[torch.UntypedStorage, weakref.ref[torch.UntypedStorage]]] = []
        self._fault: str | None = None

    def surround(self, tensor: torch.Tensor) -> None:
        """Moves a tensor that was just allocated, and holds nothing yet."""
        size, shape, stride = tensor.untyped_storage().nbytes(), tensor.shape, tensor.stride()
        if size not in self._sizes or torch._C._are_functorch_transforms_active():
            return
        self._drop(everything=False)
        tensor.untyped_storage().resize_(0)
        block = torch.UntypedStorage(size + 2 * GUARD_BYTES, device=tensor.device)
        block[:GUARD_BYTES].fill_(_FILL)
        block[GUARD_BYTES + size :].fill_(_FILL)
        tensor.set_(block[GUARD_BYTES : GUARD_BYTES + size], 0, shape, stride)
        self._blocks.append((block, weakref.ref(tensor.untyped_storage())))

    def release(self, tensor: torch.Tensor, elements: int) -> None:
        """Moves a tensor that must grow back into ordinary memory, since ours can't."""
        storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
        grows = (offset + elements) * tensor.element_size() > storage.nbytes()
        if grows and any(inner() is storage for _, inner in self._blocks):
            tensor.set_(storage.clone(), offset, tensor.shape, tensor.stride())

    def inspect(self) -> None:
        self._drop(everything=True)
        if self._fault:
            message = f"The solution writes {self._fault}. Check the bounds of its last block."
            raise Failure(Status.REJECTED, message)

    def _drop(self, *, everything: bool) -> None:
        """Looks at the zones of the blocks that are no longer in use, and frees those."""
        done = [block for block, inner in self._blocks if everything or inner() is None]
        self._blocks = [
            pair for pair in self._blocks if not any(pair[0] is block for block in done)
        ]
        for block in done:
            synchronize(block.device)
            memory = window(block, torch.uint8, (block.nbytes(),))
            if side := broken_zone([memory[:GUARD_BYTES], memory[-GUARD_BYTES:]], _FILL):
                size = block.nbytes() - 2 * GUARD_BYTES
                self._fault = f"just {side} of a tensor of {size:,} bytes that it allocated"
