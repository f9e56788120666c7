"""The place `gpu`: how the framework allocates, copies and checks arrays on an NVIDIA device."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import phikernels as phi
from phikernels_cuda.primitives import cells, structure
from phikernels_cuda.primitives.extremes import column_extremes
from phikernels_cuda.runtime import arrays, streams
from phikernels_cuda.runtime.arrays import Array, byte_bounds, device_of, download, empty, zeros
from phikernels_cuda.runtime.devices import cupy, device_numbers, properties
from phikernels_cuda.runtime.scopes import LEGACY_STREAM, PER_THREAD_STREAM, Scope, on_device


class Gpu(phi.PlaceKind):
    """NVIDIA device memory, as CuPy arrays. Work is queued on CuPy's current stream."""

    name = "gpu"
    aliases = ("cuda",)
    # Device memory, and managed memory.
    dlpack_devices = (2, 13)

    def device_of(self, array: object) -> int | None:
        # Another thread may be half way through importing CuPy.
        array_type = getattr(sys.modules.get("cupy"), "ndarray", ())
        return device_of(array) if isinstance(array, array_type) else None

    def device_names(self) -> list[str]:
        return [
            f"{found['name'].decode()}, {found['totalGlobalMem'] / 2**30:.0f} GiB, sm_{found['major']}{found['minor']}"
            for found in map(properties, device_numbers())
        ]

    # These are on the path of every call, so no method stands in between.
    activate = staticmethod(on_device)
    borrowing = staticmethod(Scope)
    wrap = staticmethod(arrays.wrap)

    def unwrap(self, array: Array) -> tuple[int, object] | None:
        owner = getattr(array.data.mem, "_owner", None)
        return None if owner is None else (array.data.ptr, owner)

    def stream(self, device: int) -> Any:
        return cupy.cuda.get_current_stream(device)

    def using_stream(self, device: int, handle: int) -> Scope:
        """Queue work on a stream. A pool reuses a block only on the stream that allocated it, so results are safe."""
        return Scope(device, handle)

    def using_allocator(self, device: int, allocate: Callable[[int], tuple[int, object]]) -> Scope:
        return Scope(device, None, lambda shape, dtype: allocate(math.prod(shape) * dtype.itemsize))

    def guard(self, array: Array) -> Callable[[], object] | None:
        with self.activate(device_of(array)):
            # What a graph writes has no values until it is replayed, and whoever replays it orders the streams.
            return None if streams.is_capturing() else streams.Shared(array).get

    def synchronize(self, device: int) -> None:
        with self.activate(device):
            streams.refuse_capture()
            self.stream(device).synchronize()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], device: int) -> Array:
        with self.activate(device):
            return empty(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any], device: int) -> Array:
        with self.activate(device):
            return zeros(shape, dtype)

    def upload(self, host: NDArray[Any], device: int) -> Array:
        with self.activate(device):
            streams.refuse_capture("copies an input from the host")
            array = empty(host.shape, host.dtype)
            array.set(host)
        # The caller may overwrite pinned memory at once, and use the copy on any stream.
        self.synchronize(device)
        return array

    def download(self, array: Array) -> NDArray[Any]:
        with self.activate(device_of(array)):
            return download(array)

    def copy(self, array: Array, dtype: np.dtype[Any], axes: tuple[int, ...] | None, device: int) -> Array:
        with self.activate(device):
            return (array if axes is None else array.transpose(axes)).astype(dtype, order="C")

    def assign(self, array: Array, source: Array) -> None:
        with self.activate(device_of(array)):
            array[...] = source

    def shares_memory(self, first: Array, second: Array) -> bool:
        # Not cupy.may_share_memory, which is False for two views of one array that were imported separately.
        if not first.size or not second.size:
            return False
        starts, ends = zip(byte_bounds(first), byte_bounds(second), strict=True)
        return bool(max(starts) < min(ends))

    def is_packed(self, array: Array) -> bool:
        return bool(array.flags.c_contiguous)

    def extremes(self, array: Array) -> tuple[int, int]:
        with self.activate(device_of(array)):
            both = empty(2, array.dtype)
            both[:1], both[1:] = array.min(), array.max()
            least, greatest = download(both).tolist()
            return least, greatest

    def column_extremes(self, array: Array) -> NDArray[Any]:
        with self.activate(device_of(array)):
            return download(column_extremes(array))

    def is_sorted(self, array: Array) -> bool:
        with self.activate(device_of(array)):
            return structure.is_sorted(array)

    def frozen_sites_are_valid(self, sites: phi.Tensor, grid: tuple[int, ...]) -> bool:
        """Check the sites with the hash table that their rulebooks will use."""
        with self.activate(sites.place.device):
            return len(grid) <= cells.MOST_AXES and cells.are_valid(_as_index(sites), grid)

    def offsets_are_valid(self, offsets: Array, rows: int) -> bool:
        with self.activate(device_of(offsets)):
            return structure.offsets_are_valid(offsets, rows)

    def offsets_from(self, lengths: Array) -> Array:
        with self.activate(device_of(lengths)):
            return structure.offsets_from(lengths)

    def table_is_valid(self, table: Array, taps: int, in_rows: int, out_rows: int) -> bool:
        with self.activate(device_of(table)):
            return table.shape[1] < 2**31 and structure.table_is_valid(table, taps, in_rows, out_rows)

    def are_equal(self, first: Array, second: Array) -> bool:
        with self.activate(device_of(first)):
            return structure.are_equal(first, second)

    def scatter_sites(self, values: Array, sites: phi.Tensor, shape: tuple[int, ...]) -> Array | None:
        if not self.frozen_sites_are_valid(sites, grid := shape[: sites.shape[0]]):
            return None
        with self.activate(device_of(values)):
            return structure.place_rows(values, cells.cell_table(sites, grid).cells, shape)

    def pad_sequences(self, values: Array, offsets: Array, shape: tuple[int, ...]) -> Array:
        with self.activate(device_of(values)):
            return structure.pad_sequences(values, offsets, shape)

    def from_dlpack(self, source: Any) -> Array:
        device = source.__dlpack_device__()[1]
        with self.activate(device):
            if (self.stream(device).ptr or streams.NULL_STREAM) != PER_THREAD_STREAM:
                return cupy.from_dlpack(source)
            # torch refuses to export to a per-thread stream. CUDA orders such a stream after the legacy one anyway.
            with Scope(device, LEGACY_STREAM):
                return cupy.from_dlpack(source)

    def to_dlpack(self, array: Array, **request: Any) -> Any:
        # CuPy orders the consumer after the current stream of the current device, and copies only to the host.
        with self.activate(device_of(array)):
            # DLPack allows a negative stride, but torch ends the process when it meets one.
            is_reversed = any(step < 0 for step in array.strides)
            if is_reversed and request.get("copy") is False:
                raise BufferError("a reversed view is exported only as a copy")
            if is_reversed or request.get("copy"):
                array, request = array.astype(array.dtype, order="C"), request | {"copy": None}
            return array.__dlpack__(**request)


def _as_index(sites: phi.Tensor) -> phi.Tensor:
    return sites if sites.dtype == np.int32 else sites.astype(np.int64)


GPU = Gpu()
