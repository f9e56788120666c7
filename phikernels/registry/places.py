"""From names and arrays to places, and from places to the plugins that manage their memory."""

from typing import Any

import numpy as np

from phikernels.core import foreign
from phikernels.core.caches import cache
from phikernels.core.devices import CPU, Place, PlaceKind
from phikernels.core.dtypes import as_dtype
from phikernels.core.host import HOST
from phikernels.errors import BackendUnavailableError, InvalidArgumentError, NoSuchDeviceError, PhiError, suggest
from phikernels.registry import discovery
from phikernels.registry.tables import registry


def kind_named(name: str) -> PlaceKind:
    if name == "cpu":
        return HOST
    if name not in registry.place_kinds:
        discovery.plugins()
    if kind := registry.place_kinds.get(name):
        return kind
    if plugin := discovery.failed_backends().get(name):
        raise BackendUnavailableError(f"the plugin for place {name} did not load: {plugin.failure}")
    advice = discovery.missing_entry_points() or suggest(name, ["cpu", *registry.place_kinds])
    raise InvalidArgumentError(f"unknown place {name!r}; {advice}")


def kind_of(place: Place) -> PlaceKind:
    return HOST if place is CPU else registry.place_kinds.get(place.partition(":")[0]) or kind_named(place.kind)


def as_place(value: Any) -> Place:
    """The canonical place for a name such as `cpu`, `gpu`, `GPU:1` or `cuda:0`."""
    name, colon, device = str(value).lower().partition(":")
    if colon and not device.isdecimal():
        raise InvalidArgumentError(f"place must look like cpu or gpu:0, got {value!r}")
    kind = kind_named(name)
    if kind is HOST and int(device or 0):
        raise InvalidArgumentError(f"place {value!r} does not exist: there is one host, named cpu")
    if int(device or 0) and int(device) >= (count := _device_count(kind)) > 0:
        raise NoSuchDeviceError(f"place {value!r} does not exist: the last one is {kind.name}:{count - 1}")
    return _place(kind, int(device or 0))


def _device_count(kind: PlaceKind) -> int:
    """Return 0 for a kind that does not list its devices, or cannot here. The first use of the place then says why."""
    try:
        return _counted(registry.revision, kind.name)
    except Exception:
        return 0


@cache(64)
def _counted(revision: int, kind: str) -> int:
    return len(kind_named(kind).device_names())


def _place(kind: PlaceKind, device: int) -> Place:
    return CPU if kind is HOST else Place(f"{kind.name}:{device}")


def locate(data: Any, name: str) -> tuple[Any, Place]:
    """`data` as some place's own array, without a copy where that is possible, and that place."""
    if isinstance(data, np.ndarray | np.generic | list | tuple | int | float):
        return _host_array(data, name), CPU
    discovery.plugins()
    kinds = [*registry.place_kinds.values(), HOST]
    for kind in kinds:
        if (device := kind.device_of(data)) is not None:
            return data, _place(kind, device)
    if not hasattr(data, "__dlpack_device__"):
        return _host_array(data, name), CPU
    data = foreign.exportable(data)
    try:
        device_type, device = data.__dlpack_device__()
        for kind in kinds:
            if device_type in kind.dlpack_devices:
                return foreign.borrowed(kind.from_dlpack(data), data), _place(kind, device)
    except PhiError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{name} cannot be shared by DLPack: {error}") from error
    raise InvalidArgumentError(f"{name} is on DLPack device type {int(device_type)}, which no plugin manages")


def _host_array(data: Any, name: str) -> Any:
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        raise InvalidArgumentError(f"{name} has masked elements, which kernels would read; fill them first")
    try:
        array = np.asarray(data)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{name} is not an array: {error}") from error
    return array.astype(as_dtype(array.dtype, name), copy=False)
