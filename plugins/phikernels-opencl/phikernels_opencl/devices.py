"""OpenCL devices, and arrays in their memory. Each device has one context and one in-order queue."""

import functools
import sys
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

import phikernels as phi
from phikernels_opencl import strided

_opening = threading.Lock()


@functools.cache
def _open_devices() -> tuple[list[Any], str]:
    """Open a queue on each device that can build a program, and say what is wrong with the rest."""
    try:
        import pyopencl

        devices = [device for platform in pyopencl.get_platforms() for device in platform.get_devices()]
    # PyOpenCL's own errors cannot be named here, since importing it may be what failed.
    except Exception as error:
        return [], f"{type(error).__name__}: {error}"
    queues, problems = [], []
    for device in devices:
        try:
            context = pyopencl.Context([device])
            # A driver may list a device that it cannot compile for, as PoCL does with a CPU newer than itself.
            pyopencl.Program(context, "kernel void probe(global int *out) { *out = 1; }").build()
            queues.append(pyopencl.CommandQueue(context))
        except pyopencl.Error as error:
            problems.append(f"{device.name} cannot run a program: {' '.join(str(error).split())}")
    return queues, "; ".join(problems) or "there is no OpenCL device"


def _queues() -> list[Any]:
    with _opening:
        return _open_devices()[0]


def why_unavailable() -> str | None:
    return None if _queues() else _open_devices()[1]


def _queue(device: int) -> Any:
    if device >= len(_queues()):
        reason = why_unavailable() or f"the last device is opencl:{len(_queues()) - 1}"
        raise phi.BackendUnavailableError(f"opencl:{device} is unavailable: {reason}")
    return _queues()[device]


def _copy(queue: Any, destination: Any, source: Any) -> None:
    import pyopencl

    pyopencl.enqueue_copy(queue, destination, source)


def _view(memory: NDArray[np.uint8], array: Any) -> NDArray[Any]:
    return np.ndarray(array.shape, array.dtype, memory, array.offset, array.strides)


def _mirror(array: Any) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    """Copy an array's whole buffer to the host, and view the array in it. PyOpenCL does not copy strided views."""
    memory = np.empty(array.base_data.size, np.uint8)
    _copy(array.queue, memory, array.base_data)
    return memory, _view(memory, array)


class OpenCL(phi.PlaceKind):
    name = "opencl"

    def device_names(self) -> list[str]:
        return [f"{queue.device.name} ({queue.device.platform.name})" for queue in _queues()]

    def device_of(self, array: object) -> int | None:
        arrays = sys.modules.get("pyopencl.array")
        if arrays is None or not isinstance(array, arrays.Array):
            return None
        for device, queue in enumerate(_queues()):
            if array.queue == queue:
                return device
        raise phi.InvalidArgumentError("a PyOpenCL array must be on the queue of a tensor on opencl:N, its .data.queue")

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], device: int) -> Any:
        queue = _queue(device)
        import pyopencl.array

        return pyopencl.array.Array(queue, shape, dtype)

    def upload(self, host: NDArray[Any], device: int) -> Any:
        array = self.empty(host.shape, host.dtype, device)
        if host.size:
            # As bytes, because bfloat16 has no buffer format.
            _copy(array.queue, array.base_data, host.reshape(-1).view(np.uint8))
        return array

    def download(self, array: Any) -> NDArray[Any]:
        return np.asarray(_mirror(array)[1], order="C") if array.size else np.empty(array.shape, array.dtype)

    def view(self, array: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
        size = array.dtype.itemsize
        placing = {"data": array.base_data, "offset": offset * size, "strides": [each * size for each in strides]}
        return type(array)(array.queue, shape, array.dtype, **placing)

    def copy(self, array: Any, dtype: np.dtype[Any], axes: tuple[int, ...] | None, device: int) -> Any:
        source = array if axes is None else array.transpose(axes)
        out = self.empty(source.shape, dtype, device)
        return (
            strided.fill(out, "x", x=source)
            if strided.can_fill(source, out)
            else super().copy(array, dtype, axes, device)
        )

    def assign(self, array: Any, source: Any) -> None:
        if strided.can_fill(array) and array.base_data != source.base_data:
            strided.fill(array, "x", x=source)
        elif array.size:
            memory, view = _mirror(array)
            view[...] = self.download(source)
            _copy(array.queue, array.base_data, memory)

    def shares_memory(self, first: Any, second: Any) -> bool:
        if not (first.size and second.size and first.base_data == second.base_data):
            return False
        # Host views with the same offsets and strides overlap exactly when the device's do. They are never read.
        memory = np.empty(first.base_data.size, np.uint8)
        return np.shares_memory(_view(memory, first), _view(memory, second))

    def is_packed(self, array: Any) -> bool:
        """Require the array to start where its buffer does, because a kernel is given the buffer alone."""
        return bool(array.flags.c_contiguous and not array.offset)

    def synchronize(self, device: int) -> None:
        _queue(device).finish()

    def stream(self, device: int) -> Any:
        return _queue(device)
