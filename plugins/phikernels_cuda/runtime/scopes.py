"""Chooses the device, the stream and the allocator of a call, and puts back those of the caller."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from phikernels_cuda.runtime.devices import cupy
from phikernels_cuda.runtime.probe import devices_in_use, require

# CUDA's handles for its two kinds of default stream. The handle 0 means either, as each library chooses.
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
BYTE = np.dtype(np.uint8)
NO_CHANGE = contextlib.nullcontext()

# allocate(shape, dtype) returns an address, and the object that owns the memory there.
Allocate = Callable[[tuple[int, ...], np.dtype[Any]], tuple[int, object]]


class _ForeignStream(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@functools.lru_cache(maxsize=256)
def stream_at(handle: int) -> Any:
    """Return CuPy's object for another library's stream. The handle 0 is the legacy stream, as PyTorch means it."""
    return cupy.cuda.Stream.from_external(_ForeignStream(handle or LEGACY_STREAM))


class Scope:
    """A context, to be entered once, that selects a device and perhaps another library's stream and allocator.

    While it has an allocator, it is itself CuPy's allocator for this thread.
    """

    def __init__(self, device: int, stream: int | None = None, allocate: Allocate | None = None) -> None:
        require(device)
        self.device, self.allocate = device, allocate
        self._stream = None if stream is None else stream_at(stream)
        self._failures: list[Exception] = []

    def __enter__(self) -> None:
        cuda = cupy.cuda
        self._outer_device = None
        if (current := cuda.runtime.getDevice()) != self.device:
            self._outer_device = current, cuda.driver.ctxGetCurrent()
            cuda.runtime.setDevice(self.device)
        if self._stream is not None:
            self._outer_stream = cuda.get_current_stream(self.device)
            self._stream.__enter__()
        if self.allocate is not None:
            self._outer_allocator, self._allocating = cuda.get_allocator(), cuda.using_allocator(self)
            self._allocating.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.allocate is not None:
            self._allocating.__exit__(None, None, None)
            del self._allocating
        if self._stream is not None:
            self._stream.__exit__(None, None, None)
            # CuPy returns to the stream of the enclosing `with`, and so forgets one that was chosen by `use`.
            self._outer_stream.use()
        if self._outer_device is not None:
            _return_to(*self._outer_device)
        if self._failures:
            try:
                if isinstance(error, MemoryError):
                    raise self._failures[-1] from None
            finally:
                # Their tracebacks lead back here, and the cycle would hold device memory.
                self._failures.clear()

    def __call__(self, nbytes: int) -> Any:
        """Allocate for CuPy's own functions."""
        cuda = cupy.cuda
        if self.allocate is None or cuda.runtime.getDevice() != self.device:
            return self._outer_allocator(nbytes)
        try:
            start, owner = self.allocate((nbytes,), BYTE)
        except Exception as error:
            self._failures.append(error)
        else:
            return cuda.MemoryPointer(cuda.UnownedMemory(start, nbytes, owner, self.device), 0)
        # A sort calls this from C++, and prints and drops any other exception. `__exit__` raises the lender's own.
        raise MemoryError(f"{nbytes:,} bytes could not be allocated on gpu:{self.device}")


def _return_to(device: int, context: int) -> None:
    if device in devices_in_use:
        cupy.cuda.runtime.setDevice(device)
    else:
        # To select a device opens a context on it, which takes hundreds of megabytes. The thread may have had none.
        cupy.cuda.driver.ctxSetCurrent(context)


def on_device(device: int) -> contextlib.AbstractContextManager[None]:
    """Return a context in which `device` is the current one."""
    require(device)
    return NO_CHANGE if cupy.cuda.runtime.getDevice() == device else Scope(device)
