"""Makes kernels run as torch's own ops would: on its threads, on its current stream, and in its memory pool."""

import contextlib
import functools
from collections.abc import Iterator

import torch

from phikernels.core.devices import CPU, Place
from phikernels.dispatcher import settings
from phikernels.errors import InvalidArgumentError
from phikernels.registry.places import as_place, kind_of

HOST = torch.device("cpu")


def place_of(device: torch.device) -> Place:
    """Return the place whose kind has torch's type of device as its name or as an alias."""
    return as_place(device)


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
    return contextlib.nullcontext() if device.type == "cpu" else _joined(device)


@contextlib.contextmanager
def _joined(device: torch.device) -> Iterator[None]:
    kind, handle = kind_of(place_of(device)), torch.accelerator.current_stream(device).native_handle
    with (
        # torch exports a tensor only while its device is the current one.
        torch.accelerator.device_index(device.index),
        kind.using_stream(device.index, handle),
        kind.using_allocator(device.index, functools.partial(_allocate, device)),
    ):
        yield


def _allocate(device: torch.device, size: int) -> tuple[int, object]:
    storage = torch.UntypedStorage(size, device=device)
    return storage.data_ptr(), storage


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
