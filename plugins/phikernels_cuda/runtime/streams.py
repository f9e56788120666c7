"""Orders work between streams, and refuses what a CUDA graph cannot capture."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import phikernels as phi
from phikernels_cuda.runtime.devices import cupy, current_device

V = TypeVar("V")

# CUDA's handles for its two kinds of default stream. The handle 0 means either, as each library chooses.
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2


class _ForeignStream(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def current_stream(device: int = -1) -> Any:
    return cupy().cuda.get_current_stream(device)


@contextlib.contextmanager
def using_stream(handle: int) -> Iterator[None]:
    """Queue work on another library's stream. The handle 0 is taken as the legacy stream, as torch means it."""
    previous = current_stream()
    try:
        with cupy().cuda.Stream.from_external(_ForeignStream(handle or LEGACY_STREAM)):
            yield
    finally:
        # CuPy returns to the stream of the enclosing `with`, and so forgets one that was chosen by `use`.
        previous.use()


def is_capturing(device: int = -1) -> bool:
    """Tell whether the current stream is recording a CUDA graph. The legacy stream cannot."""
    stream = current_stream(device)
    return stream.ptr > LEGACY_STREAM and bool(stream.is_capturing())


def refuse_capture(what: str = "waits for the GPU") -> None:
    if is_capturing():
        raise phi.InvalidArgumentError(
            f"this call {what}, so it cannot be captured in a CUDA graph. Keep its inputs on the GPU, freeze its "
            "indices, and run it once before the capture; if it still cannot be captured, leave it outside the graph"
        )


class _Reader:
    """Keeps memory that a second stream has used, and waits for the device before it lets go.

    The memory returns to the pool of the stream that allocated it, which knows nothing of other streams' reads.
    """

    def __init__(self, value: object, device: int) -> None:
        self._value, self._device = value, device

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():
            return
        if is_capturing(self._device):
            _dropped_during_capture.append(_Reader(self._value, self._device))
        else:
            cupy().cuda.Device(self._device).synchronize()


# A wait would spoil the capture, so these are let go when device data is next cached.
_dropped_during_capture: list[_Reader] = []


class Shared(Generic[V]):
    """Device data that was just queued on the current stream, and that later calls may use on any stream."""

    _reader: _Reader | None = None
    _is_in_a_graph = False

    def __init__(self, value: V) -> None:
        self._value, self._device, stream = value, current_device(), current_stream()
        self._home = stream.ptr or LEGACY_STREAM
        self._ready = stream.record(cupy().cuda.Event(disable_timing=True))
        _dropped_during_capture.clear()

    def get(self) -> V:
        stream = current_stream(self._device)
        if (stream.ptr or LEGACY_STREAM) != self._home:
            stream.wait_event(self._ready)
            self._reader = self._reader or _Reader(self._value, self._device)
        return self._value

    def get_for_graph(self, owner: object) -> V:
        """Return the value, and keep it as long as `owner` lives, since each replay of the graph reads it.

        A capture may not wait for an event from outside it. `torch.cuda.graph` has waited for the device instead.
        """
        if not self._is_in_a_graph:
            self._is_in_a_graph = True
            self._reader = self._reader or _Reader(self._value, self._device)
            weakref.finalize(owner, lambda held: None, self)
        return self._value
