"""Makes kernels run as torch's own ops would: on its threads, on its current stream, and in its memory pool."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from phikernels.core.devices import CPU, Place, PlaceKind
from phikernels.dispatcher import settings
from phikernels.errors import InvalidArgumentError
from phikernels.registry import discovery
from phikernels.registry.places import as_place, kind_of
from phikernels.registry.tables import registry

HOST = torch.device("cpu")

# The storages that back kernels' arrays, by where they start.
_lent: weakref.WeakValueDictionary[tuple[torch.device, int], torch.UntypedStorage] = weakref.WeakValueDictionary()


def place_of(device: torch.device) -> Place:
    kind = _kind_for(device)
    return as_place(f"{kind.name}:{device.index or 0}") if kind else CPU


def _kind_for(device: torch.device) -> PlaceKind | None:
    """Return the kind of place that takes this device's tensors by DLPack. The host and `meta` have none."""
    if device.type in ("cpu", "meta"):
        return None
    discovery.plugins()
    return next((kind for kind in registry.place_kinds.values() if _dlpack_code(device) in kind.dlpack_devices), None)


@functools.cache
def _dlpack_code(device: torch.device) -> int:
    return torch.empty(0, device=device).__dlpack_device__()[0]


def device_at(place: Place) -> torch.device:
    if place is CPU:
        return HOST
    kind = kind_of(place)
    for name in (*kind.aliases, kind.name):
        with contextlib.suppress(RuntimeError):
            return torch.device(name, place.device)
    raise InvalidArgumentError(f"torch has no device for the place {place}")


def torch_options() -> settings.Settings:
    """Return the options in force, with torch's number of threads unless they name one."""
    options = settings.current()
    return options if options.threads else settings.changed(options, threads=torch.get_num_threads())


def on_device(options: settings.Settings, device: torch.device) -> settings.Settings:
    """Allow TF32 where torch allows it in its own matrix products. That flag is off by default, unlike cuDNN's."""
    allows_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return settings.changed(options, tf32=True) if allows_tf32 else options


def torch_stream(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Return the context in which work on `device` joins torch's current stream, and allocates from torch's pool."""
    kind = _kind_for(device)
    return _joined(kind, device) if kind else contextlib.nullcontext()


@contextlib.contextmanager
def _joined(kind: PlaceKind, device: torch.device) -> Iterator[None]:
    # Some of torch's devices have no handle to give, so it is asked for only on behalf of a kind that takes one.
    takes_stream = type(kind).using_stream is not PlaceKind.using_stream
    stream: Any = torch.accelerator.current_stream(device)
    with (
        # torch exports a tensor only while its device is the current one.
        torch.accelerator.device_index(device.index),
        kind.using_stream(device.index, stream.native_handle) if takes_stream else contextlib.nullcontext(),
        kind.using_allocator(device.index, functools.partial(_allocate, device)),
    ):
        yield


def _allocate(device: torch.device, size: int) -> tuple[int, object]:
    storage = torch.UntypedStorage(size, device=device)
    _lent[storage.device, storage.data_ptr()] = storage
    return storage.data_ptr(), storage


def reclaimed(tensor: torch.Tensor) -> torch.Tensor:
    """Put a result back on the storage that was lent for it. `record_stream` ignores a tensor that came by DLPack."""
    storage = _lent.get((tensor.device, tensor.data_ptr()))
    return tensor if storage is None else tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


def refuse_capture(device: torch.device) -> None:
    """Raise if a CUDA graph is being captured, during which the host cannot wait for the device."""
    if _is_capturing(device):
        raise InvalidArgumentError(
            "a call on an ordinary index tensor waits for the device, so it cannot be captured in a CUDA graph; "
            "freeze the index with phikernels.torch.freeze, and make the same call once before the capture"
        )


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Written:
    """Marks the work queued so far on a device's current stream, so that another stream can queue behind it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.accelerator.current_stream(device)
        self.event = self.stream.record_event()

    def wait(self) -> None:
        stream = torch.accelerator.current_stream(self.device)
        # A capture starts by waiting for the whole device, and may not depend on an event from before it.
        if stream != self.stream and not _is_capturing(self.device):
            stream.wait_event(self.event)
