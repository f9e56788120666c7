"""Makes cached device data safe to use from any stream."""

import sys
from collections.abc import Callable
from typing import Generic, TypeVar

from phikernels_cuda.runtime.devices import cupy, current_device

V = TypeVar("V")


class Shared(Generic[V]):
    """Device data that was just queued on the current stream, and that later calls may use on any stream."""

    _has_travelled = False

    def __init__(self, value: V) -> None:
        self._value, self._device = value, cupy().cuda.Device(current_device())
        stream = cupy().cuda.get_current_stream(self._device.id)
        self._home, self._ready = stream.ptr, stream.record(cupy().cuda.Event(disable_timing=True))

    def get(self) -> V:
        stream = cupy().cuda.get_current_stream(self._device.id)
        if stream.ptr != self._home:
            stream.wait_event(self._ready)
            self._has_travelled = True
        return self._value

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # The memory is about to return to its own stream's pool, which knows nothing of other streams' reads.
        if self._has_travelled and not is_finalizing():
            self._device.synchronize()
