"""Shares memory and element types between torch and phikernels."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from phikernels.core.devices import CPU
from phikernels.core.dtypes import DType, as_dtype
from phikernels.errors import InvalidArgumentError
from phikernels.tensors.base import Tensor, as_tensor, packed, wrapped
from phikernels.torch import internals
from phikernels.torch.memory.devices import reclaimed
from phikernels.torch.memory.devices import torch_stream as torch_stream

F = TypeVar("F", bound=Callable[..., Any])

# Any other class of tensor may have no memory, or may want to see each op.
ORDINARY = (torch.Tensor, torch.nn.Parameter)
# The dtypes that NumPy and torch both have.
NUMPY_DTYPES = frozenset(map(np.dtype, "?bhilqBefdFD"))
TORCH_DTYPES = frozenset(getattr(torch, dtype.name) for dtype in NUMPY_DTYPES)
REAL_DTYPES = frozenset(dtype for dtype in TORCH_DTYPES if not dtype.is_complex)


def uncompiled(function: F) -> F:
    """Keep torch.compile out of a function that touches memory or caches."""
    disabled: F = torch.compiler.disable(function)
    return disabled


def is_recorded(tensors: Iterable[Any]) -> bool:
    """Say whether a call must go through torch's dispatcher, because torch or a tensor's class has to see it."""
    if torch.compiler.is_compiling() or internals.is_in_dispatch_mode() or internals.is_jit_tracing():
        return True
    for tensor in tensors:
        if type(tensor) in ORDINARY:
            if tensor.is_meta or internals.is_batched_gradient(tensor):
                return True
        elif isinstance(tensor, torch.Tensor):
            return True
    return False


def is_traced(tensors: Iterable[Any]) -> bool:
    """Say whether the tensors' memory is out of reach: the call is recorded, or runs under `torch.func`."""
    return is_recorded(tensors) or internals.are_transforms_active()


def is_integral(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


@functools.cache
def phi_dtype(dtype: torch.dtype) -> DType:
    return as_dtype(str(dtype).removeprefix("torch."))


def torch_dtype(dtype: DType) -> torch.dtype:
    found = getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype):
        raise InvalidArgumentError(f"torch has no dtype {dtype}")
    if "int" in dtype.name and dtype.kind not in "iu":
        raise InvalidArgumentError(f"torch names the dtype {dtype}, but cannot hold such values")
    return found


class _Exported:
    """A DLPack producer for NumPy, which takes no bare capsule."""

    __slots__ = ("tensor",)
    tensor: torch.Tensor

    def __dlpack__(self, **request: Any) -> Any:
        return internals.dlpack_capsule(self.tensor)


def to_phi(tensor: torch.Tensor, name: str) -> Tensor:
    """Return a Tensor over the same memory."""
    tensor = internals.unwrap_if_dead(tensor)
    if not tensor.data_ptr():
        # Autograd has tensors of zeros that own no memory.
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    # DLPack cannot describe a view that torch negates, or a complex one that it conjugates, lazily.
    if tensor.is_cpu and tensor.dtype in REAL_DTYPES and not tensor.is_neg():
        exported = _Exported()
        exported.tensor = tensor
        shared: Tensor = wrapped(np.from_dlpack(exported))
        return shared
    return as_tensor(tensor.detach().resolve_neg().resolve_conj(), name)


def to_torch(values: Tensor) -> torch.Tensor:
    """Return a contiguous tensor that the caller may write. It is a copy if a backend may have kept the memory."""
    data = values._data
    if type(data) is np.ndarray and data.flags.carray and data.dtype in NUMPY_DTYPES and values._cache is None:
        return torch.from_numpy(data)
    torch_dtype(values.dtype)
    if values.place is CPU and not values.data.flags.writeable:
        values = values.freeze()
    # A frozen tensor exports a copy.
    return reclaimed(from_dlpack(packed(values)))


def to_view(values: Tensor, base: torch.Tensor) -> torch.Tensor:
    """Return `values` as one of torch's own views if it lies in `base`, so that autograd sees a write to either."""
    if values.frozen or any(step < 0 for step in getattr(values.data, "strides", ())):
        return to_torch(values)
    shared = from_dlpack(values)
    if shared.dtype != base.dtype or not lies_in(shared, base):
        return shared.clone(memory_format=torch.contiguous_format) if lies_in(shared, base) else shared.contiguous()
    offset = (shared.data_ptr() - base.untyped_storage().data_ptr()) // base.itemsize
    return base.as_strided(shared.shape, shared.stride(), offset)


def lies_in(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Say whether a tensor starts within the storage of another."""
    storage = other.untyped_storage()
    return tensor.device == other.device and 0 <= tensor.data_ptr() - storage.data_ptr() < storage.nbytes()
