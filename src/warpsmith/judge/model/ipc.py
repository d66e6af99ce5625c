"""Memory that the referee owns and a worker maps: shared pages on a CPU, CUDA IPC on a GPU.

A worker exports nothing. It reads its inputs here, and copies its outputs here slice by slice.
"""

import copy
import ctypes
import functools
import math
import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from warpsmith.judge.verdict import Failure, Status
from warpsmith.measure.device import cuda_check

SLICE_ELEMENTS = 1 << 23
_HOST_BYTES = 8 << 20
_ALIGNMENT = 512  # As PyTorch's CUDA allocator gives.
_IPC_BLOCK_BYTES = 2 << 20  # A smaller allocation would share its block and handle with others.
_IPC_HANDLE_BYTES = 64

NAN_BYTE = 0xFF  # NaN in every float dtype, and -1 in the signed integers.
GUARD_BYTES = 4096


@dataclass(frozen=True)
class Handle:
    """Names a region. One on the CPU has no `ipc`, and travels with a file descriptor."""

    size: int
    ipc: bytes | None


class Region:
    """Shared bytes. Those on a GPU live until their owner exits, as a worker may still map them."""

    def __init__(self, size: int, device: torch.device, *, private: bool = False) -> None:
        """A `private` one is ordinary memory, for a worker in the same process."""
        size = _aligned(size, _IPC_BLOCK_BYTES)
        self.fds: list[int] = []
        if private:
            self.handle, self.storage = (
                Handle(size, None),
                torch.UntypedStorage(size, device=device),
            )
        elif device.type == "cuda":
            pointer, ipc = _cuda_allocate(size)
            self.handle, self.storage = Handle(size, ipc), _cuda_storage(pointer, size)
        else:
            self.fds = [os.memfd_create("warpsmith")]
            os.ftruncate(self.fds[0], size)
            self.handle, self.storage = Handle(size, None), _host_storage(self.fds[0], size)

    def __del__(self) -> None:
        for fd in self.fds:
            os.close(fd)


def attach(handle: Handle, fds: Sequence[int]) -> torch.UntypedStorage:
    """Maps another process's region."""
    if handle.ipc is not None:
        return _cuda_storage(_cuda_open(handle.ipc), handle.size)
    try:
        return _host_storage(fds[0], handle.size)
    finally:
        os.close(fds[0])


@dataclass(frozen=True)
class Placed:
    """A tensor whose storage is bytes `start` to `stop` of a region."""

    start: int
    stop: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    requires_grad: bool = False

    def view(self, storage: torch.UntypedStorage) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage[self.start : self.stop], self.offset, self.shape, self.stride)
        return tensor.requires_grad_(self.requires_grad)


def views(layout: Any, storage: torch.UntypedStorage) -> Any:
    """Fresh tensors in place of each `Placed`."""
    return tree_map(lambda leaf: leaf.view(storage) if isinstance(leaf, Placed) else leaf, layout)


def window(storage: torch.UntypedStorage, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """The start of a region as a contiguous tensor."""
    empty = torch.empty(0, dtype=dtype, device=storage.device)
    return empty.set_(storage, 0, (math.prod(shape),), (1,)).view(tuple(shape))


def at_hand(tensor: torch.Tensor) -> torch.Tensor:
    """A small tensor's copy on the host, and a large one as it is.

    A fresh process pays tens of milliseconds for each kind of kernel that it first launches, so the
    judge's own arithmetic is worth doing on the GPU only for large tensors.
    """
    return tensor.cpu() if tensor.untyped_storage().nbytes() <= _HOST_BYTES else tensor


def is_dense(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided and not leaf.is_nested


class SharedTensors:
    """Holds one nest of tensors at a time, with their strides and their aliasing."""

    def __init__(self, device: torch.device, *, private: bool = False) -> None:
        self.allocate = functools.partial(Region, device=device, private=private)
        self._nans = torch.full((GUARD_BYTES + _ALIGNMENT,), NAN_BYTE, dtype=torch.uint8)
        self._zones: dict[int, list[slice]] = {}
        self.region = self.allocate(1)
        self.layout: Any = None
        self._weights: dict[tuple[torch.device, int], torch.Tensor] = {}

    def put(self, nest: Any, *, guarded: bool = False) -> None:
        """If `guarded`, each storage lies between two zones of NaN."""
        margin = GUARD_BYTES if guarded else 0
        slots: dict[int, tuple[int, int, torch.UntypedStorage]] = {}
        size = 0
        for tensor in filter(is_dense, tree_leaves(nest)):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in slots:
                start = size + margin
                stop = start + _aligned(storage.nbytes())
                slots[storage.data_ptr()], size = (start, stop, storage), stop + margin
        if size > self.region.handle.size:
            # Shapes that change with the seed must not take a new region for every call.
            self.region = self.allocate(size if self.layout is None else 2 * size)
        memory, self._zones = self._bytes(), {}
        for start, stop, storage in slots.values():
            end = start + storage.nbytes()
            memory[start:end] = window(storage, torch.uint8, (storage.nbytes(),))
            if margin:
                self._zones[start] = [
                    slice(start - margin, start),
                    slice(end, stop + margin),
                ]
                for zone in self._zones[start]:
                    memory[zone] = self._nans[: zone.stop - zone.start]

        def describe(leaf: Any) -> Any:
            if not is_dense(leaf):  # The reference may change an array or a generator in its call.
                return leaf if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf)
            start, stop, _ = slots[leaf.untyped_storage().data_ptr()]
            form = (leaf.storage_offset(), tuple(leaf.shape), leaf.stride())
            return Placed(start, stop, leaf.dtype, *form, leaf.requires_grad)

        self.layout = tree_map(describe, nest)

    def overrun(self, place: Placed) -> str | None:
        """Which of a tensor's guard zones has been written to, if one has."""
        zones = [self._bytes()[zone] for zone in self._zones.get(place.start, ())]
        return broken_zone(zones, NAN_BYTE)

    def fingerprints(self) -> dict[int, list[int]]:
        """A hash of each tensor's storage, by its place among the leaves: no copy need be kept.

        It sums each slice's words times random weights, modulo 2⁶⁴. A change goes unseen with a
        chance of 2⁻³² at most.
        """
        leaves = enumerate(tree_leaves(self.layout))
        return {i: self._fingerprint(leaf) for i, leaf in leaves if isinstance(leaf, Placed)}

    def _bytes(self) -> torch.Tensor:
        return window(self.region.storage, torch.uint8, (self.region.handle.size,))

    def _fingerprint(self, place: Placed) -> list[int]:
        count = (place.stop - place.start) // 4
        layout = Placed(place.start, place.stop, torch.int32, 0, (count,), (1,))
        words = at_hand(layout.view(self.region.storage))
        length = min(1 << count.bit_length(), SLICE_ELEMENTS)
        if (words.device, length) not in self._weights:
            generator = torch.Generator(words.device).manual_seed(int.from_bytes(os.urandom(7)))
            fresh = words.new_empty(length, dtype=torch.int64).random_(generator=generator)
            self._weights[words.device, length] = fresh
        weights = self._weights[words.device, length]
        return torch.stack([(p * weights[: len(p)]).sum() for p in words.split(length)]).tolist()


def broken_zone(zones: Sequence[torch.Tensor], fill: int) -> str | None:
    """Takes the bytes before a tensor and those after it, and says where they have changed."""
    sides = zip(("before the start", "past the end"), zones, strict=False)
    return next((side for side, zone in sides if bool((zone.cpu() != fill).any())), None)


def _aligned(size: int, unit: int = _ALIGNMENT) -> int:
    return max(1, -(-size // unit)) * unit


def _host_storage(fd: int, size: int) -> torch.UntypedStorage:
    return torch.frombuffer(mmap.mmap(fd, size), dtype=torch.uint8).untyped_storage()


def _cuda_storage(pointer: int, size: int) -> torch.UntypedStorage:
    interface = {"shape": (size,), "typestr": "|u1", "data": (pointer, False), "version": 2}
    array = SimpleNamespace(__cuda_array_interface__=interface)
    return torch.as_tensor(array, device="cuda").untyped_storage()


def _cuda_allocate(size: int) -> tuple[int, bytes]:
    """Takes memory past PyTorch's allocator, whose blocks could also hold the expected values."""
    from cuda.bindings import driver

    torch.cuda.synchronize()  # Makes the context current.
    pointer = cuda_check(driver.cuMemAlloc(size))
    handle = _ipc_check(driver.cuIpcGetMemHandle(pointer))
    return int(pointer), ctypes.string_at(handle.getPtr(), _IPC_HANDLE_BYTES)


def _cuda_open(ipc: bytes) -> int:
    from cuda.bindings import driver

    torch.cuda.synchronize()
    handle = driver.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), ipc, _IPC_HANDLE_BYTES)
    lazy_peer_access = 1
    return int(_ipc_check(driver.cuIpcOpenMemHandle(handle, lazy_peer_access)))


def _ipc_check(result: tuple[Any, ...]) -> Any:
    try:
        return cuda_check(result)
    except OSError as error:
        message = f"The judge shares tensors by CUDA IPC, which fails on this machine: {error}."
        raise Failure(Status.UNAVAILABLE, message) from None
