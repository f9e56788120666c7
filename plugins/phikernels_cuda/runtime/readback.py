"""Copies small arrays to the host without waiting for them."""

import collections
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phikernels_cuda.runtime.arrays import Array
from phikernels_cuda.runtime.devices import cupy
from phikernels_cuda.runtime.streams import is_capturing, refuse_capture


class Readback:
    """The values of a small, packed, non-empty device array, which reach the host some time later."""

    def __init__(self, array: Array) -> None:
        refuse_capture("copies a result to the host")
        # A copy to ordinary memory would wait for the stream.
        pinned = cupy.cuda.alloc_pinned_memory(array.nbytes)
        self._host = np.frombuffer(pinned, array.dtype, array.size).reshape(array.shape)
        array.get(out=self._host, blocking=False)
        self._copied = cupy.cuda.get_current_stream().record(cupy.cuda.Event(disable_timing=True))
        with _lock:
            while _in_flight and _in_flight[0].peek() is not None:
                _in_flight.popleft()
            _in_flight.append(self)

    def peek(self) -> NDArray[Any] | None:
        """Return the values if they have arrived. A capture may not ask, and so gets only what was seen before it."""
        if (copied := self._copied) is not None:
            if is_capturing() or not copied.done:
                return None
            self._copied = None
        return self._host


# Pinned memory must not return to its pool while the device may still write it.
_in_flight: collections.deque[Readback] = collections.deque()
_lock = threading.Lock()
