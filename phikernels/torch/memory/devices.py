"""Makes kernels run as torch's own ops would: on its current stream, and in its memory pool."""

import contextlib
from typing import Any

import torch

from phikernels.core.caches import cache
from phikernels.core.devices import CPU, Place, PlaceKind
from phikernels.core.dtypes import DType
from phikernels.dispatcher import settings
from phikernels.errors import InvalidArgumentError
from phikernels.registry import discovery
from phikernels.registry.places import as_place, kind_of
from phikernels.registry.tables import registry
from phikernels.torch import internals

HOST = torch.device("cpu")
# The memory behind the device of `use_device`, once there is one. Its tensors have no address that could be shared.
EXTRA: dict[torch.device, Any] = {}


class Lent:
    """Owns a tensor that torch allocated for a kernel. The first output that is exactly this tensor takes it."""

    __slots__ = ("is_taken", "tensor")
    tensor: torch.Tensor
    is_taken: bool


class Device:
    """One of torch's devices, and the kind of place that takes its tensors."""

    def __init__(self, device: torch.device, kind: PlaceKind) -> None:
        self.device, self.kind, self.index = device, kind, device.index or 0
        self.place = as_place(f"{kind.name}:{self.index}")
        self.is_cuda = device.type == "cuda"
        # Some of torch's devices have no handle to give, so it is asked for only on behalf of a kind that takes one.
        own = type(kind)
        self.takes_stream = own.using_stream is not PlaceKind.using_stream or own.borrowing is not PlaceKind.borrowing

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> tuple[int, Lent]:
        lent, same = Lent(), _same_dtype(dtype)
        lent.tensor = torch.empty(
            shape if same else (*shape, dtype.itemsize), dtype=same or torch.uint8, device=self.device
        )
        lent.is_taken = same is None
        return lent.tensor.data_ptr(), lent


@cache(64)
def _same_dtype(dtype: DType) -> torch.dtype | None:
    found = getattr(torch, dtype.name, None)
    # torch names integers of a few bits, but cannot hold them.
    return found if isinstance(found, torch.dtype) and (dtype.kind in "iu" or "int" not in dtype.name) else None


def torch_dtype(dtype: DType) -> torch.dtype:
    if (found := _same_dtype(dtype)) is None:
        cause = (
            f"names the dtype {dtype}, but cannot hold such values"
            if hasattr(torch, dtype.name)
            else f"has no dtype {dtype}"
        )
        raise InvalidArgumentError(f"torch {cause}")
    return found


@cache(64)
def joined(revision: int, device: torch.device) -> Device | None:
    """Find the kind of place that has this device's DLPack type. The host and `meta` have none."""
    if device.type in ("cpu", "meta") or device in EXTRA:
        return None
    discovery.plugins()
    kinds = (kind for kind in registry.place_kinds.values() if _dlpack_code(device) in kind.dlpack_devices)
    return next((Device(device, kind) for kind in kinds), None)


def _dlpack_code(device: torch.device) -> int:
    return torch.empty(0, device=device).__dlpack_device__()[0]


def extra_at(place: Place) -> Any:
    return next((memory for memory in EXTRA.values() if memory.place == place), None)


def device_at(place: Place) -> torch.device:
    if place is CPU:
        return HOST
    if extra := extra_at(place):
        return torch.device(extra.device)
    kind = kind_of(place)
    for name in (*kind.aliases, kind.name):
        with contextlib.suppress(RuntimeError):
            return torch.device(name, place.device)
    raise InvalidArgumentError(f"torch has no device for the place {place}")


def on_device(options: settings.Settings, device: torch.device) -> settings.Settings:
    """Allow TF32 where torch allows it in its own matrix products. That flag is off by default, unlike cuDNN's."""
    allows_tf32 = device.type == "cuda" and internals.matmul_precision() == "tf32"
    return settings.changed(options, tf32=True) if allows_tf32 else options


def torch_stream(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return the context in which work on `device` joins torch's current stream, and allocates from torch's pool."""
    found = joined(registry.revision, device)
    if found is None:
        return contextlib.nullcontext()
    handle = None
    if found.takes_stream:
        stream: Any = None if found.is_cuda else torch.accelerator.current_stream(device)
        handle = internals.cuda_stream(found.index) if stream is None else stream.native_handle
    return found.kind.borrowing(found.index, handle, found.allocate)


def refuse_capture(device: torch.device) -> None:
    """Raise if a CUDA graph is being captured, during which the host cannot wait for the device."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise InvalidArgumentError(
            "a call on an ordinary index tensor waits for the device, so it cannot be captured in a CUDA graph; "
            "freeze the index with phikernels.torch.freeze, and make the same call once before the capture"
        )
