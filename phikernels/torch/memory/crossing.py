"""Shares memory and element types between torch and phikernels."""

from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from phikernels.core.caches import cache
from phikernels.core.devices import CPU
from phikernels.core.dtypes import DType, as_dtype
from phikernels.core.layouts import Layout
from phikernels.errors import InvalidArgumentError
from phikernels.registry.places import kind_of
from phikernels.registry.tables import registry
from phikernels.tensors.base import Tensor, as_tensor, in_form
from phikernels.tensors.forms import form_of
from phikernels.torch import internals
from phikernels.torch.memory.devices import EXTRA, Lent, extra_at, joined
from phikernels.torch.memory.devices import torch_dtype as torch_dtype

DENSE = Layout.DENSE
# The dtypes that NumPy and torch both have.
NUMPY_DTYPES = frozenset(map(np.dtype, "?bhilqBefdFD"))
TORCH_DTYPES = frozenset(getattr(torch, dtype.name) for dtype in NUMPY_DTYPES)


def is_integral(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


@cache(64)
def phi_dtype(dtype: torch.dtype) -> DType:
    return as_dtype(str(dtype).removeprefix("torch."))


class _Exported:
    """A DLPack producer for NumPy, which takes no bare capsule."""

    __slots__ = ("tensor",)
    tensor: torch.Tensor

    def __dlpack__(self, stream: Any = None, dl_device: Any = None, copy: Any = None, max_version: Any = None) -> Any:
        return internals.dlpack_capsule(self.tensor)


class _Memory:
    """Exports a Tensor's own memory, where a frozen one would export a copy."""

    def __init__(self, values: Tensor) -> None:
        self.values, self.__dlpack_device__ = values, values.__dlpack_device__

    def __dlpack__(self, **request: Any) -> Any:
        return kind_of(self.values.place).to_dlpack(self.values.data, **request)


def to_phi(tensor: torch.Tensor, name: str) -> Tensor:
    """Return a Tensor over the same memory. On a device, call it within `torch_stream`."""
    tensor = internals.unwrap_if_dead(tensor)
    if not tensor.data_ptr():
        # Autograd has tensors of zeros that own no memory.
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    # Neither DLPack nor a pointer can describe a view that torch negates, or a complex one that it conjugates, lazily.
    if tensor.is_neg() or tensor.is_conj():
        tensor = tensor.detach().resolve_neg().resolve_conj()
    if not tensor.is_cpu:
        return _on_device(tensor, name)
    if tensor.dtype not in TORCH_DTYPES:
        return as_tensor(tensor.detach(), name)
    exported = _Exported()
    exported.tensor = tensor
    array = np.from_dlpack(exported)
    flags = array.flags
    return in_form(array, form_of(array.shape, array.dtype, DENSE, CPU, flags.c_contiguous and flags.aligned))


def _on_device(tensor: torch.Tensor, name: str) -> Tensor:
    if extra := EXTRA.get(tensor.device):
        values: Tensor = extra.lend(tensor)
        return values
    if device := joined(registry.revision, tensor.device):
        try:
            shape, dtype = tuple(tensor.shape), phi_dtype(tensor.dtype)
        except InvalidArgumentError:
            raise InvalidArgumentError(f"{name} cannot be shared: NumPy has no dtype like {tensor.dtype}") from None
        strides = None if tensor.is_contiguous() else tensor.stride()
        if (array := device.kind.wrap(device.index, tensor.data_ptr(), shape, strides, dtype, tensor)) is not None:
            return in_form(array, form_of(shape, dtype, DENSE, device.place, device.kind.is_packed(array)))
    # torch exports a tensor only while its device is the current one.
    with torch.accelerator.device_index(tensor.device.index):
        return as_tensor(tensor.detach(), name)


def to_torch(values: Tensor) -> torch.Tensor:
    """Return the values as a contiguous tensor that the caller may write. A frozen tensor's are copied."""
    data = values._data
    if type(data) is np.ndarray and data.flags.carray and data.dtype in NUMPY_DTYPES and values._cache is None:
        return torch.from_numpy(data)
    is_kept = values._cache is not None or (type(data) is np.ndarray and not data.flags.writeable)
    return shared(values._copied(values.dtype) if is_kept or not values._form.packed else values)


def shared(values: Tensor) -> torch.Tensor:
    """Return a tensor over the memory of packed values, frozen or not."""
    data, form = values.data, values._form
    dtype = torch_dtype(form.meta.dtype)
    if EXTRA and (extra := extra_at(form.place)):
        tensor: torch.Tensor = extra.over(values)
        return tensor
    address, owner = (form.place is not CPU and kind_of(form.place).unwrap(data)) or (0, None)
    if type(owner) is Lent:
        lent, owner = owner, owner.tensor
        if not lent.is_taken and (owner.data_ptr(), owner.shape, owner.dtype) == (address, data.shape, dtype):
            lent.is_taken = True
            if values._cache is None:
                return owner
    if type(data) is np.ndarray and data.dtype in NUMPY_DTYPES:
        return from_dlpack(data.__dlpack__(max_version=(1, 0)))
    if not isinstance(owner, torch.Tensor) or not address:
        return from_dlpack(_Memory(values))
    # `record_stream` would ignore a tensor that came by DLPack.
    storage = owner.untyped_storage()
    start = (address - storage.data_ptr()) // dtype.itemsize
    strides = torch.empty(data.shape, device="meta").stride()
    return torch.empty(0, dtype=dtype, device=owner.device).set_(storage, start, data.shape, strides)


def to_view(values: Tensor, base: torch.Tensor) -> torch.Tensor:
    """Return `values` as one of torch's own views if it lies in `base`, so that autograd sees a write to either."""
    if base.device in EXTRA:
        return to_torch(values._copied(values.dtype))
    if values.frozen or any(step < 0 for step in getattr(values.data, "strides", ())):
        return to_torch(values)
    view = from_dlpack(values)
    if view.dtype != base.dtype or not lies_in(view, base):
        return view.clone(memory_format=torch.contiguous_format) if lies_in(view, base) else view.contiguous()
    offset = (view.data_ptr() - base.untyped_storage().data_ptr()) // base.itemsize
    return base.as_strided(view.shape, view.stride(), offset)


def lies_in(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Say whether a tensor starts within the storage of another."""
    storage = other.untyped_storage()
    return tensor.device == other.device and 0 <= tensor.data_ptr() - storage.data_ptr() < storage.nbytes()
