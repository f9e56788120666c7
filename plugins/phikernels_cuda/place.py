"""The place `gpu`: how the framework allocates, copies and checks arrays on an NVIDIA device."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import phikernels as phi
from phikernels_cuda.primitives import cells, structure
from phikernels_cuda.runtime import streams
from phikernels_cuda.runtime.arrays import Array, device_of, download, empty, using_allocator, zeros
from phikernels_cuda.runtime.devices import cupy, device_numbers, on_device, properties
from phikernels_cuda.runtime.probe import require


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

    def activate(self, device: int) -> Any:
        require(device)
        return on_device(device)

    def stream(self, device: int) -> Any:
        return streams.current_stream(device)

    @contextlib.contextmanager
    def using_stream(self, device: int, handle: int) -> Iterator[None]:
        """Queue work on a stream. A pool reuses a block only on the stream that allocated it, so results are safe."""
        with self.activate(device), streams.using_stream(handle):
            yield

    def using_allocator(self, device: int, allocate: Callable[[int], tuple[int, object]]) -> Any:
        require(device)
        return using_allocator(device, allocate)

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
        # The caller may overwrite pinned memory at once, and a frozen tensor's copy is kept for every stream.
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
        return bool(cupy().may_share_memory(first, second))

    def is_packed(self, array: Array) -> bool:
        return bool(array.flags.c_contiguous)

    def extremes(self, array: Array) -> tuple[int, int]:
        with self.activate(device_of(array)):
            both = empty(2, array.dtype)
            both[:1], both[1:] = array.min(), array.max()
            least, greatest = download(both).tolist()
            return least, greatest

    def sites_are_valid(self, sites: Array, grid: tuple[int, ...]) -> bool:
        return self.frozen_sites_are_valid(phi.tensor(sites), grid)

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
        with self.activate(source.__dlpack_device__()[1]):
            if streams.current_stream().ptr != streams.PER_THREAD_STREAM:
                return cupy().from_dlpack(source)
            # torch refuses to export to a per-thread stream. CUDA orders such a stream after the legacy one anyway.
            with streams.using_stream(streams.LEGACY_STREAM):
                return cupy().from_dlpack(source)

    def to_dlpack(self, array: Array, **request: Any) -> Any:
        # CuPy orders the consumer after the current stream of the current device, and copies only to the host.
        with self.activate(device_of(array)):
            if request.get("copy"):
                array, request = array.astype(array.dtype, order="C"), request | {"copy": None}
            return array.__dlpack__(**request)


def _as_index(sites: phi.Tensor) -> phi.Tensor:
    return sites if sites.dtype == np.int32 else sites.astype(np.int64)


GPU = Gpu()
