"""Host memory: NumPy arrays."""

import ctypes
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phikernels.core import dlpack
from phikernels.core.devices import PlaceKind
from phikernels.core.dtypes import DType

CACHE_LINE = 64
# Below this many bytes, finding the address costs more than an aligned start saves.
ALIGN_FROM = 8 * 1024
# From this many bytes, mapping new pages is quicker than clearing old ones.
MAP_FROM = 256 * 1024
# `argmax` starts sooner than `max`, but copies a read-only array first.
FEW_ELEMENTS = 16 * 1024
UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class Host(PlaceKind):
    name = "cpu"
    # Ordinary memory, and memory pinned for CUDA.
    dlpack_devices = (1, 3)

    def device_of(self, array: object) -> int | None:
        return 0 if isinstance(array, np.ndarray) else None

    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> NDArray[Any]:
        """Large arrays start on a cache line, so that a vector load of a row touches the fewest lines."""
        size = math.prod(shape) * dtype.itemsize
        if size < ALIGN_FROM:
            return np.empty(shape, dtype)
        buffer = np.empty(size + CACHE_LINE, np.uint8)
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer.data))
        return np.ndarray(shape, dtype, buffer, -address % CACHE_LINE)

    def zeros(self, shape: tuple[int, ...], dtype: DType, device: int) -> NDArray[Any]:
        return np.zeros(shape, dtype)

    def upload(self, host: NDArray[Any], device: int) -> NDArray[Any]:
        return host

    def download(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def copy(self, array: NDArray[Any], dtype: DType, axes: tuple[int, ...] | None, device: int) -> NDArray[Any]:
        return np.array(array if axes is None else array.transpose(axes), dtype, order="C")

    def is_packed(self, array: NDArray[Any]) -> bool:
        flags = array.flags
        return flags.c_contiguous and flags.aligned

    def shares_memory(self, first: NDArray[Any], second: NDArray[Any]) -> bool:
        return np.shares_memory(first, second)

    def extremes(self, array: NDArray[Any]) -> tuple[int, int]:
        # Read as unsigned, a negative number is greater than any other, so one pass usually gives both bounds.
        unsigned = array.view(UNSIGNED[array.itemsize])
        greatest = int(unsigned.item(unsigned.argmax()) if array.size <= FEW_ELEMENTS else unsigned.max())
        return (0, greatest) if greatest >> (8 * array.itemsize - 1) == 0 else super().extremes(array)

    def from_dlpack(self, source: Any) -> NDArray[Any]:
        return dlpack.to_numpy(source)

    def to_dlpack(self, array: NDArray[Any], **request: Any) -> Any:
        # DLPack allows a negative stride, but torch ends the process when it meets one.
        if any(stride < 0 for stride in array.strides):
            if request.get("copy") is False:
                raise BufferError("a reversed view is exported only as a copy")
            array = array.copy()
        return dlpack.from_numpy(array, **request)


HOST = Host()


def untouched_zeros(shape: tuple[int, ...], dtype: DType) -> NDArray[Any]:
    """Return zeros that take no memory or time until they are read. `np.zeros` clears any memory that it reuses."""
    size = math.prod(shape) * dtype.itemsize
    return np.zeros(shape, dtype) if size < MAP_FROM else np.ndarray(shape, dtype, mmap.mmap(-1, size))
