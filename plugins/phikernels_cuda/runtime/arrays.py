"""Makes, reads and sorts device arrays, on the current device and stream."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from phikernels_cuda.runtime.devices import cupy
from phikernels_cuda.runtime.scopes import Scope
from phikernels_cuda.runtime.streams import refuse_capture

# A cupy.ndarray.
Array: TypeAlias = Any


def device_of(array: Array) -> int:
    return int(array.data.device_id)


def wrap(
    device: int,
    address: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    dtype: np.dtype[Any],
    owner: object,
) -> Array:
    """Return an array over memory that `owner` keeps. `strides` count elements."""
    elements = math.prod(shape)
    if strides is not None:
        elements = elements and 1 + sum([(extent - 1) * abs(step) for extent, step in zip(shape, strides, strict=True)])
        strides = tuple([step * dtype.itemsize for step in strides])
    memory = cupy.cuda.UnownedMemory(address, elements * dtype.itemsize, owner, device)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)


def empty(shape: int | tuple[int, ...], dtype: Any) -> Array:
    scope = cupy.cuda.get_allocator()
    if type(scope) is not Scope or scope.allocate is None or scope.device != cupy.cuda.runtime.getDevice():
        return cupy.ndarray(shape, dtype)
    # CuPy would ask for bytes. Given the shape and dtype, the lender can make the very array that it will return.
    shape, dtype = shape if isinstance(shape, tuple) else (shape,), np.dtype(dtype)
    start, owner = scope.allocate(shape, dtype)
    return wrap(scope.device, start, shape, None, dtype, owner)


def zeros(shape: int | tuple[int, ...], dtype: Any) -> Array:
    array = empty(shape, dtype)
    array.data.memset_async(0, array.nbytes)
    return array


def byte_bounds(array: Array) -> tuple[int, int]:
    """Return the lowest address of a non-empty array, and the address just past its highest."""
    spans = [(extent - 1) * step for extent, step in zip(array.shape, array.strides, strict=True)]
    low = address(array) + sum(span for span in spans if span < 0)
    return low, low + sum(map(abs, spans)) + array.dtype.itemsize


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
    return cast(cupy.argsort(keys, kind="stable"), np.int32) if keys.size else empty(0, np.int32)


def sorted_copy(keys: Array) -> Array:
    return cupy.sort(keys) if keys.size else keys


def cumulative(counts: Array) -> Array:
    """Return a vector's inclusive sums, as int64."""
    return cupy.cumsum(counts, dtype=np.int64) if counts.size else empty(0, np.int64)


def running_sum(counts: Array) -> tuple[Array, int]:
    """Return a vector's inclusive sums and its total, for which the host waits."""
    sums = cumulative(counts)
    return sums, int(download(sums[-1:])[0]) if counts.size else 0
