"""The memory behind the device's tensors.

They are ordinary tensors, so torch itself keeps their shapes, strides, views and versions. A storage owns no memory.
Its address is a made-up number that names a Block, whose bytes are in one of the place's arrays, on the host, or both.
They move when the other side needs them, so neither a run of kernels nor a run of fallbacks copies anything.
"""

import itertools
import math
import weakref
from typing import Any

import numpy as np
import torch

from phikernels.core.devices import Place, PlaceKind
from phikernels.core.dtypes import DType
from phikernels.registry.places import kind_of
from phikernels.tensors.base import Tensor, assemble, packed
from phikernels.torch import internals
from phikernels.torch.aten import keys
from phikernels.torch.aten.inference import Spec
from phikernels.torch.memory import crossing

# Libraries tell tied weights by their addresses, so no two blocks have the same. No process can map these.
FIRST_ADDRESS, ADDRESS_STEP, ADDRESSES = 2**62, 2**36, 2**26
CPU_SET = internals.kernel_of(torch.ops.aten.set_.source_Storage_storage_offset, "CPU")


class Block:
    """The bytes of one storage. Both copies are None until something is written, and one that is not is up to date."""

    __slots__ = ("__weakref__", "array", "gathered", "host", "nbytes")

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        # A packed array of any shape and dtype.
        self.array: Any = None
        self.host: torch.UntypedStorage | None = None
        # The last view that the place could not make, such as a transposed weight, and the array that was made of it.
        self.gathered: tuple[Any, Any] | None = None

    def hold(self, array: Any, host: torch.UntypedStorage | None) -> None:
        self.array, self.host, self.gathered = array, host, None


class DeviceMemory:
    """All the blocks of one device. Call its methods, but for `lend` and `over`, within `keys.plainly`."""

    def __init__(self, device: torch.device, place: Place) -> None:
        self.device, self.place, self.kind = device, place, kind_of(place)
        self.has_views = type(self.kind).view is not PlaceKind.view
        self.has_copies = type(self.kind).copy is not PlaceKind.copy
        self._blocks: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()
        self._count = itertools.count()

    def storage(self, nbytes: int) -> torch.UntypedStorage:
        addresses = (FIRST_ADDRESS + each % ADDRESSES * ADDRESS_STEP for each in self._count)
        address = next(each for each in addresses if each not in self._blocks)
        storage = internals.storage_at(address, self.device, nbytes)
        # torch keeps a storage's Python object for as long as any tensor uses the storage.
        self._blocks[address] = vars(storage)["block"] = Block(nbytes)
        return storage

    def block(self, tensor: torch.Tensor) -> Block:
        """Go by the address, since `torch.save` makes a storage of its own over it."""
        return self._blocks[tensor.untyped_storage().data_ptr()]

    def empty(self, spec: Spec) -> torch.Tensor:
        storage = self.storage(bytes_needed(spec, 0))
        return point(internals.blank_device_tensor(spec.dtype), storage, 0, spec)

    def like(self, twin: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
        """Return a tensor that views a storage of the device as `twin` views its own."""
        spec = Spec(tuple(twin.shape), twin.stride(), twin.dtype)
        tensor = point(internals.blank_device_tensor(twin.dtype), storage, int(twin.storage_offset()), spec)
        return internals.with_lazy_flags(tensor, twin)

    def grow(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        if nbytes > storage.nbytes():
            block = self._blocks[storage.data_ptr()]
            if block.array is not None or block.host is not None:
                host = self._on_host(block)
                block.hold(None, host if host.nbytes() >= nbytes else host.resize_(nbytes))
            block.nbytes = nbytes
            internals.set_storage_size(storage, nbytes)

    def twin(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the same view of the host's copy. After writing to it, call `wrote_twin`."""
        twin = torch.empty(0, dtype=tensor.dtype, device="cpu")
        twin.set_(self._on_host(self.block(tensor)), tensor.storage_offset(), tensor.shape, tensor.stride())
        return internals.with_lazy_flags(twin, tensor)

    def wrote_twin(self, tensor: torch.Tensor) -> None:
        block = self.block(tensor)
        block.hold(None, block.host)

    def _on_host(self, block: Block) -> torch.UntypedStorage:
        if (host := block.host) is None:
            host = torch.empty(block.nbytes, dtype=torch.uint8, device="cpu").untyped_storage()
            if block.array is not None:
                _as_array(host)[:] = np.ascontiguousarray(self.kind.download(block.array)).reshape(-1).view(np.uint8)
            block.host = host
        return host

    def read(self, tensor: torch.Tensor) -> Tensor:
        if tensor.is_cpu:
            return crossing.to_phi(tensor, "an argument").to(self.place)
        block, shape, dtype = self.block(tensor), tuple(tensor.shape), crossing.phi_dtype(tensor.dtype)
        if not tensor.numel():
            return assemble(self.kind.empty(shape, dtype, self.place.device), self.place)
        if (array := self.view(tensor)) is None:
            geometry = shape, tensor.stride(), tensor.storage_offset(), dtype, tensor.is_conj(), tensor.is_neg()
            if (gathered := block.gathered) is None or gathered[0] != geometry:
                values = packed(crossing.to_phi(self.twin(tensor), "an argument")).data
                gathered = block.gathered = geometry, self.kind.upload(values, self.place.device)
            array = gathered[1]
        return assemble(array, self.place)

    def lend(self, tensor: torch.Tensor) -> Tensor:
        """Do as `read`, for the bridge's own ops."""
        with keys.plainly():
            return self.read(tensor)

    def over(self, values: Tensor) -> torch.Tensor:
        """Return a new tensor that keeps the array of packed values, for the bridge's own ops."""
        tensor = self.empty(Spec(values.data.shape, None, crossing.torch_dtype(values.dtype)))
        self.block(tensor).hold(values.data if tensor.numel() else None, None)
        return tensor

    def view(self, tensor: torch.Tensor) -> Any:
        """Return an array over a tensor's own memory on the device, or None if the place cannot make one."""
        block, shape, dtype = self.block(tensor), tuple(tensor.shape), crossing.phi_dtype(tensor.dtype)
        is_whole = tensor.is_contiguous() and tensor.nbytes == block.nbytes
        if tensor.is_conj() or tensor.is_neg() or block.nbytes % dtype.itemsize or not (is_whole or self.has_views):
            return None
        array = self._on_device(block, shape if is_whole else (block.nbytes // dtype.itemsize,), dtype)
        if array.dtype != dtype:
            return None
        if is_whole and array.shape == shape:
            return array
        if self.has_views:
            return self.kind.view(array, shape, tensor.stride(), int(tensor.storage_offset()))
        return array.reshape(shape) if hasattr(array, "reshape") else None

    def _on_device(self, block: Block, shape: tuple[int, ...], dtype: DType) -> Any:
        if block.array is None and block.host is None:
            block.array = self.kind.empty(shape, dtype, self.place.device)
        elif block.array is None and block.host is not None:
            block.array = self.kind.upload(_as_array(block.host).view(dtype).reshape(shape), self.place.device)
        return block.array

    def write(self, tensor: torch.Tensor, values: Tensor) -> None:
        if not tensor.numel():
            return
        block, is_lazy = self.block(tensor), tensor.is_conj() or tensor.is_neg()
        axes = tuple(sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True))
        is_whole = tensor.nbytes == block.nbytes and not is_lazy
        if is_whole and tensor.is_contiguous():
            block.hold(packed(values.to(self.place)).data, None)
        elif is_whole and self.has_copies and tensor.permute(axes).is_contiguous():
            block.hold(self.kind.copy(values.to(self.place).data, values.dtype, axes, self.place.device), None)
        elif self.has_views and (view := self.view(tensor)) is not None:
            with self.kind.activate(self.place.device):
                self.kind.assign(view, packed(values.to(self.place)).data)
            block.hold(block.array, None)
        else:
            self.twin(tensor).copy_(crossing.to_torch(values.to("cpu")))
            self.wrote_twin(tensor)


def _as_array(host: torch.UntypedStorage) -> Any:
    return crossing.to_phi(torch.empty(0, dtype=torch.uint8, device="cpu").set_(host), "a storage").data


def point(tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int, spec: Spec) -> torch.Tensor:
    """Make a tensor a view of a storage that is large enough. The CPU's kernel then touches no memory."""
    CPU_SET(tensor, storage, offset, spec.shape, spec.strides or ())
    return tensor


def bytes_needed(spec: Spec, offset: int) -> int:
    if 0 in spec.shape:
        return 0
    steps = zip(spec.shape, spec.strides or (), strict=False)
    count = 1 + sum((extent - 1) * stride for extent, stride in steps) if spec.strides else math.prod(spec.shape)
    return int((offset + count) * spec.dtype.itemsize)
