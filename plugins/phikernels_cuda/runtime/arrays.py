"""Makes, reads and sorts device arrays, on the current device and stream."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from phikernels_cuda.runtime.devices import cupy, current_device
from phikernels_cuda.runtime.streams import refuse_capture

# A cupy.ndarray.
Array: TypeAlias = Any


def device_of(array: Array) -> int:
    return int(array.data.device_id)


def empty(shape: int | tuple[int, ...], dtype: Any) -> Array:
    return cupy().empty(shape, dtype)


def zeros(shape: int | tuple[int, ...], dtype: Any) -> Array:
    return cupy().zeros(shape, dtype)


def download(array: Array) -> NDArray[Any]:
    """Copy an array to the host, which waits for the current stream."""
    refuse_capture()
    host: NDArray[Any] = array.get()
    return host


def address(array: Array) -> int:
    return int(array.data.ptr)


def cast(array: Array, dtype: Any) -> Array:
    """Return `array` in `dtype`, with no copy if it has that already."""
    return array if array.dtype == dtype else array.astype(dtype, order="C")


def copy(array: Array) -> Array:
    return array.astype(array.dtype, order="C")


def stable_order(keys: Array) -> Array:
    """Return the int32 positions of a vector's elements, by rising value and then position."""
    return cast(cupy().argsort(keys, kind="stable"), np.int32) if keys.size else empty(0, np.int32)


def sorted_copy(keys: Array) -> Array:
    return cupy().sort(keys) if keys.size else keys


def cumulative(counts: Array) -> Array:
    """Return a vector's inclusive sums, as int64."""
    return cupy().cumsum(counts, dtype=np.int64) if counts.size else empty(0, np.int64)


def running_sum(counts: Array) -> tuple[Array, int]:
    """Return a vector's inclusive sums and its total, for which the host waits."""
    sums = cumulative(counts)
    return sums, int(download(sums[-1:])[0]) if counts.size else 0


def using_allocator(device: int, allocate: Callable[[int], tuple[int, object]]) -> Any:
    """Return a context in which this thread's new arrays on `device` take their memory from `allocate`."""
    cuda = cupy().cuda
    usual = cuda.get_allocator()

    def allocator(nbytes: int) -> Any:
        if current_device() != device:
            return usual(nbytes)
        start, owner = allocate(nbytes)
        return cuda.MemoryPointer(cuda.UnownedMemory(start, nbytes, owner, device), 0)

    return cuda.using_allocator(allocator)
