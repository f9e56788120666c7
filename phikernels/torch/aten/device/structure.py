"""The device's allocations, views and copies, for which a plugin writes no kernel. torch builds the rest from these."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from phikernels.errors import InvalidArgumentError
from phikernels.tensors.base import assemble
from phikernels.torch import internals
from phikernels.torch.aten import keys, operands, schemas
from phikernels.torch.aten.device import blocks, decompositions
from phikernels.torch.aten.device.blocks import DeviceMemory
from phikernels.torch.aten.inference import Spec, spec_of
from phikernels.torch.memory import crossing

# The CPU's kernels for these read no memory.
AS_ON_THE_CPU = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to")


def kernels(memory: DeviceMemory) -> dict[str, Callable[..., Any]]:
    """Return the kernels by the names of their operators."""
    own: dict[str, Callable[..., Any]] = {
        "empty.memory_format": lambda memory, size, **options: _allocate(memory, torch.empty, size, **options),
        "empty_strided": lambda memory, *sizes, **options: _allocate(memory, torch.empty_strided, *sizes, **options),
        "resize_": _resize,
        "set_": lambda memory, tensor: _set(memory, tensor, memory.storage(0), 0, (0,)),
        "set_.source_Storage": lambda memory, t, source: _set(memory, t, source, 0, (source.nbytes() // t.itemsize,)),
        "set_.source_Storage_storage_offset": _set,
        "set_.source_Tensor": lambda m, t, x: _set(m, t, x.untyped_storage(), x.storage_offset(), x.shape, x.stride()),
        "copy_": copy,
        "_to_copy": _to_copy,
        "_local_scalar_dense": lambda memory, tensor: _download(memory, tensor).item(),
    }
    found = {name: internals.kernel_of(schemas.overloads()[f"aten.{name}"], "CPU") for name in AS_ON_THE_CPU}
    return found | {name: functools.partial(_plainly, function, memory) for name, function in own.items()}


@internals.never_compiled
def _plainly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with keys.plainly():
        return function(*args, **kwargs)


def check_device(memory: DeviceMemory, device: torch.device | None) -> None:
    if device is not None and device.type == memory.device.type and device.index:
        raise InvalidArgumentError(
            f"torch has only {memory.device}, not {device}; choose which device that is with use_device('{device}')"
        )


def _allocate(memory: DeviceMemory, make: Callable[..., torch.Tensor], *sizes: Any, **options: Any) -> torch.Tensor:
    check_device(memory, options.get("device"))
    return memory.empty(spec_of(make(*sizes, **options | {"device": "meta"})))


def _resize(memory: DeviceMemory, tensor: torch.Tensor, size: list[int], *, memory_format: Any = None) -> torch.Tensor:
    if list(tensor.shape) == size and memory_format is None:
        return tensor
    strides = torch.empty(size, device="meta", memory_format=memory_format).stride()
    _set(memory, tensor, tensor.untyped_storage(), int(tensor.storage_offset()), size, strides)
    return tensor


def _set(memory: DeviceMemory, tensor: torch.Tensor, storage: Any, offset: int, size: Any, strides: Any = ()) -> Any:
    spec = Spec(tuple(size), tuple(strides) or None, tensor.dtype)
    storage = storage.untyped() if isinstance(storage, torch.TypedStorage) else storage
    if storage.device == memory.device:
        memory.grow(storage, blocks.bytes_needed(spec, offset))
    return blocks.point(tensor, storage, offset, spec)


def _to_copy(memory: DeviceMemory, tensor: torch.Tensor, **options: Any) -> Any:
    """A copy that does not block would ask for pinned memory, which the device does not have."""
    composite = internals.kernel_of(schemas.overloads()["aten._to_copy"], "CompositeExplicitAutograd")
    return composite(tensor, **options | {"non_blocking": False})


def copy(memory: DeviceMemory, target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    """Serve `target.copy_(source)`, where either is on the device."""
    is_inside = isinstance(source, torch.Tensor) and source.device == memory.device
    if target.device != memory.device:
        return target.copy_(_download(memory, source))
    if decompositions.is_rehearsal():
        return target
    is_plain = target.dtype in operands.DTYPES and (target.is_contiguous() or 0 not in target.stride())
    if is_plain and not is_inside:
        staged = torch.empty(target.shape, dtype=target.dtype, device="cpu").copy_(source)
        memory.write(target, crossing.to_phi(staged, "the source"))
    elif is_plain and _stays_on_device(memory, target, source):
        values = memory.read(source.expand(target.shape)).data
        values = memory.kind.copy(values, crossing.phi_dtype(target.dtype), None, memory.place.device)
        memory.write(target, assemble(values, memory.place))
    else:
        memory.twin(target).copy_(memory.twin(source) if is_inside else source)
        memory.wrote_twin(target)
    return target


def _stays_on_device(memory: DeviceMemory, target: torch.Tensor, source: torch.Tensor) -> bool:
    """A place casts as NumPy does, which agrees with torch unless a float or a complex number loses its kind."""
    is_alike = source.dtype == target.dtype or (target.itemsize > 1 and target.is_floating_point())
    is_alike = is_alike or not source.is_floating_point()
    is_alike = is_alike and source.dtype in operands.DTYPES and (target.is_complex() or not source.is_complex())
    fits = source.dim() <= target.dim() and target.numel() > 0
    return is_alike and fits and memory.has_copies and memory.block(source).array is not None


def _download(memory: DeviceMemory, tensor: torch.Tensor) -> torch.Tensor:
    """Return the values on the host. Those that are only on the device are not kept here too."""
    decompositions.refuse_rehearsal()
    block = memory.block(tensor)
    is_only_there = block.host is None and block.array is not None and tensor.dtype in operands.DTYPES
    if is_only_there and tensor.numel() and (array := memory.view(tensor)) is not None:
        return crossing.to_torch(assemble(array, memory.place).to("cpu"))
    return memory.twin(tensor)
