"""Orders work between streams, and refuses what a CUDA graph cannot capture."""

import os
import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, Generic, TypeVar

import phikernels as phi
from phikernels_cuda.runtime.devices import cupy
from phikernels_cuda.runtime.scopes import LEGACY_STREAM, PER_THREAD_STREAM, on_device, stream_at

V = TypeVar("V")

# What CuPy means by the handle 0.
NULL_STREAM = PER_THREAD_STREAM if os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0") != "0" else LEGACY_STREAM
# A program may make a stream for each request, so an index settles with its oldest reader past this many.
MOST_STREAMS = 256


def is_capturing() -> bool:
    """Tell whether the current stream is recording a CUDA graph. The legacy stream cannot."""
    stream = cupy.cuda.get_current_stream()
    return (stream.ptr or NULL_STREAM) != LEGACY_STREAM and bool(stream.is_capturing())


def refuse_capture(what: str = "waits for the GPU") -> None:
    if is_capturing():
        raise phi.InvalidArgumentError(
            f"this call {what}, so it cannot be captured in a CUDA graph. Keep its inputs on the GPU, freeze its "
            "indices, and run it once before the capture; if it still cannot be captured, leave it outside the graph"
        )


class Shared(Generic[V]):
    """Arrays, alone or in tuples, that were just queued on the current stream and may later be read on any stream.

    The host never waits. A new reader waits for the writer, and when an array is freed, the writer waits for the
    readers, because a pool hands a block out again to the stream that allocated it.
    """

    _is_in_a_graph = False

    def __init__(self, value: V) -> None:
        self._value, self._device = value, cupy.cuda.runtime.getDevice()
        stream = cupy.cuda.get_current_stream(self._device)
        self._ready = stream.record(cupy.cuda.Event(disable_timing=True))
        # The writer comes first.
        self._streams: dict[Hashable, Any] = dict([_entry_for(stream)])
        _free_postponed()

    def get(self) -> V:
        """Return the value, for use on the current stream."""
        stream = cupy.cuda.get_current_stream(self._device)
        if (stream.ptr or NULL_STREAM) not in self._streams:
            self._admit(stream)
        return self._value

    def _admit(self, stream: Any) -> None:
        key, reachable = _entry_for(stream)
        if key in self._streams:
            return
        with on_device(self._device):
            # A capture may not wait for an event from outside it. It began with a wait for the device instead.
            if is_capturing():
                return
            stream.wait_event(self._ready)
        if len(self._streams) == 1:
            for array in _arrays_in(self._value):
                weakref.finalize(array, _free, array.data, self._device, self._streams).atexit = False
        self._streams[key] = reachable
        if len(self._streams) > MOST_STREAMS:
            writer, oldest, *_ = self._streams.copy().items()
            _free(self._value, self._device, dict([writer, oldest]))
            self._streams.pop(oldest[0], None)

    def get_for_graph(self, owner: object) -> V:
        """Return the value, and keep it as long as `owner` lives, since each replay of the graph reads it."""
        if not self._is_in_a_graph:
            self._is_in_a_graph = True
            weakref.finalize(owner, lambda held: None, self)
        return self._value


def _entry_for(stream: Any) -> tuple[Hashable, Any]:
    """Return what tells a stream from all others, and a stream through which any thread can order work with it."""
    handle = stream.ptr or NULL_STREAM
    if handle == PER_THREAD_STREAM:
        # The handle names another stream in each thread. CUDA orders them all with the legacy stream, both ways.
        return threading.current_thread(), stream_at(LEGACY_STREAM)
    return handle, stream


def _arrays_in(value: object) -> Iterator[Any]:
    if isinstance(value, tuple):
        for member in value:
            yield from _arrays_in(member)
    elif isinstance(value, cupy.ndarray):
        yield value


# The arguments of each `_free` that met a capture.
_postponed: list[tuple[object, int, dict[Hashable, Any]]] = []


def _free(memory: object, device: int, streams: dict[Hashable, Any]) -> None:
    """Queue the writer behind the readers, before `memory` returns to its pool."""
    writer, *readers = streams.values()
    with on_device(device):
        if any(map(_would_spoil_a_capture, (writer, *readers))):
            _postponed.append((memory, device, streams))
            return
        for reader in readers:
            writer.wait_event(reader.record(cupy.cuda.Event(disable_timing=True)))


def _would_spoil_a_capture(stream: Any) -> bool:
    try:
        return bool(stream.is_capturing())
    except RuntimeError:
        # CUDA's answer for the legacy stream, while a stream that is ordered with it is being captured.
        return True


def _free_postponed() -> None:
    for _ in range(len(_postponed)):
        try:
            waiting = _postponed.pop(0)
        except IndexError:
            # Another thread took it.
            return
        _free(*waiting)
