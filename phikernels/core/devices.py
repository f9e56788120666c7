"""Places, and the interface through which the framework touches memory on a kind of place."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from phikernels.core.dtypes import DType
from phikernels.errors import InvalidArgumentError


class Place(str):
    """Where a tensor lives: `cpu`, `gpu:0`, `opencl:0`. It equals its name."""

    __slots__ = ()

    @property
    def kind(self) -> str:
        return self.partition(":")[0]

    @property
    def device(self) -> int:
        return int(self.partition(":")[2] or 0)


CPU = Place("cpu")

# allocate(shape, dtype) returns the address of a new C-contiguous array in another library's pool, and its owner.
Allocate: TypeAlias = Callable[[tuple[int, ...], DType], tuple[int, object]]


class PlaceKind(abc.ABC):
    """A kind of device memory. Pass one to `register_place`, or return it from the `phikernels_places` hook.

    Its arrays need `shape` and a NumPy `dtype`. A subclass sets `name` and writes the four abstract methods.
    The others have defaults, mostly by way of the host, which a device can replace with faster ones.
    """

    name: str
    aliases: tuple[str, ...] = ()
    # The DLDeviceType codes that `from_dlpack` takes.
    dlpack_devices: tuple[int, ...] = ()

    @abc.abstractmethod
    def device_of(self, array: object) -> int | None:
        """Return the device that holds `array`, or None if it is not one of this kind's arrays. It must be cheap."""

    @abc.abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> Any:
        """Return a new, uninitialised array."""

    @abc.abstractmethod
    def upload(self, host: NDArray[Any], device: int) -> Any:
        """Return a device copy of a C-contiguous NumPy array."""

    @abc.abstractmethod
    def download(self, array: Any) -> NDArray[Any]:
        """Return a NumPy copy of a device array, once the work that writes it is done."""

    def device_names(self) -> Sequence[str]:
        """Describe each device, in order. If there are any, a place with a higher number is refused."""
        return ()

    def zeros(self, shape: tuple[int, ...], dtype: DType, device: int) -> Any:
        """Return a new array of zeros."""
        return self.upload(np.zeros(shape, dtype), device)

    def copy(self, array: Any, dtype: DType, axes: tuple[int, ...] | None, device: int) -> Any:
        """Return a new C-contiguous array: `array` cast to `dtype`, and transposed if there are `axes`."""
        host = self.download(array)
        return self.upload(np.array(host if axes is None else host.transpose(axes), dtype, order="C"), device)

    def assign(self, array: Any, source: Any) -> None:
        """Overwrite `array`, which may be strided, with `source`: an array of the same shape, dtype and device.

        An in-place op needs this only when its kernel worked on a copy.
        """
        if not hasattr(array, "__setitem__"):
            raise InvalidArgumentError(
                f"the result cannot be written back to place {self.name}, whose plugin does not implement `assign`; "
                "move the argument to the cpu"
            )
        array[...] = source

    def view(self, array: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
        """Return an array over part of a packed one, for PyTorch's views. `strides` and `offset` count elements.

        A kind that has this must take such arrays in `download`, `copy`, `assign`, `is_packed` and `shares_memory`.
        Without it, the values of a view reach a kernel by way of the host.
        """
        raise NotImplementedError

    def is_packed(self, array: Any) -> bool:
        """Say whether kernels can read `array` as it is: C-contiguous, and aligned to its elements."""
        return True

    def shares_memory(self, first: Any, second: Any) -> bool:
        """Say whether two arrays on one device may overlap. A kind whose arrays can be views should override this."""
        return first is second

    def extremes(self, array: Any) -> tuple[int, int]:
        """Return the least and the greatest element of a non-empty integer array, or bounds that are known to hold."""
        host = self.download(array)
        return int(host.min()), int(host.max())

    def column_extremes(self, array: Any) -> NDArray[Any]:
        """Return the least and the greatest of each column of a non-empty float matrix, as `[2, columns]` on the host.

        A NaN in a column becomes one of its extremes.
        """
        # NumPy would reduce along the first axis one short row at a time.
        columns = self.download(array).T.copy()
        with np.errstate(invalid="ignore"):
            return np.array([columns.min(1), columns.max(1)])

    def is_sorted(self, array: Any) -> bool:
        """Say whether the device finds that a vector of integers never falls. If not, a host copy is checked."""
        return False

    def frozen_sites_are_valid(self, sites: Any, grid: tuple[int, ...]) -> bool:
        """Say whether the device finds the sites distinct and within the grid. If not, a host copy is checked.

        `sites` is a frozen Tensor, on which the device can cache what it built for the check.
        """
        return False

    def offsets_are_valid(self, offsets: Any, rows: int) -> bool:
        """Say whether the device finds that integers rise from 0 to `rows`. If not, a host copy is checked."""
        return False

    def offsets_from(self, lengths: Any) -> Any:
        """Return 0 and the running sums of integers, as int64, or None to leave that to the host."""
        return None

    def table_is_valid(self, table: Any, taps: int, in_rows: int, out_rows: int) -> bool:
        """Say whether the device finds a plain rulebook in bounds, with no row twice under a tap."""
        return False

    def are_equal(self, first: Any, second: Any) -> bool:
        """Say whether the device finds two integer arrays of one shape equal. If not, host copies are compared."""
        return False

    def scatter_sites(self, values: Any, sites: Any, shape: tuple[int, ...]) -> Any:
        """Return zeros of `shape` with `values` at a frozen Tensor's unchecked sites, or None to use the host."""
        return None

    def pad_sequences(self, values: Any, offsets: Any, shape: tuple[int, ...]) -> Any:
        """Return the sequences padded with zeros to `shape`, or None to use the host."""
        return None

    def synchronize(self, device: int) -> None:
        """Wait for the work queued on a device."""
        return

    def stream(self, device: int) -> Any:
        """Return the queue that kernels find as `ctx.stream`."""
        return None

    def guard(self, array: Any) -> Callable[[], object] | None:
        """Return a function to call before each use of an array that has just been frozen, or None.

        A kind with several streams uses it to order the current stream after the one that wrote the array.
        """
        return None

    def activate(self, device: int) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which a kernel runs."""
        return contextlib.nullcontext()

    def using_stream(self, device: int, handle: int) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which another library's stream, given by its raw handle, is the current one."""
        return contextlib.nullcontext()

    def using_allocator(
        self, device: int, allocate: Callable[[int], tuple[int, object]]
    ) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which new arrays take their memory from another library's pool.

        `allocate(nbytes)` returns an address, and an object that must be kept for as long as the memory is in use.
        """
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _borrowing_each(self, device: int, stream: int | None, allocate: Allocate) -> Iterator[None]:
        with (
            contextlib.nullcontext() if stream is None else self.using_stream(device, stream),
            self.using_allocator(device, lambda nbytes: allocate((nbytes,), np.dtype(np.uint8))),
        ):
            yield

    def borrowing(self, device: int, stream: int | None, allocate: Allocate) -> contextlib.AbstractContextManager[Any]:
        """Return the context of one call from another library, such as PyTorch, on its stream and in its pool.

        `stream` is a raw handle, or None if the library has none. `allocate(shape, dtype)` returns the address of a
        new C-contiguous array, and its owner. The default enters `using_stream` and `using_allocator`. A kind may
        replace it with one cheaper context, in which `empty` passes on its own shape and dtype, so that the owner
        that `unwrap` finds is the library's finished result.
        """
        return self._borrowing_each(device, stream, allocate)

    def wrap(
        self,
        device: int,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None,
        dtype: DType,
        owner: object,
    ) -> Any:
        """Return an array over another library's memory, which keeps `owner` alive, or None to use DLPack.

        `strides` count elements, and are None for C order. No streams are ordered, so use it within `borrowing`.
        """
        return None

    def unwrap(self, array: Any) -> tuple[int, object] | None:
        """Return the address of an array's first element and the owner of its memory, or None to use DLPack.

        The owner is the one that `wrap` or an allocator gave. The array may be any view of that memory.
        """
        return None

    def from_dlpack(self, source: Any) -> Any:
        """Return one of this kind's arrays over the memory of a DLPack producer."""
        raise InvalidArgumentError(f"place {self.name} does not take DLPack")

    def to_dlpack(self, array: Any, **request: Any) -> Any:
        """Answer a `__dlpack__` request for `array`."""
        if not self.dlpack_devices:
            raise BufferError(f"place {self.name} does not export DLPack")
        return array.__dlpack__(**request)
