"""OpenCL devices, and arrays in their memory. Each device has one context and one in-order queue."""

import functools
import sys
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

import phikernels as phi

_opening = threading.Lock()


@functools.cache
def _open_devices() -> tuple[list[Any], str]:
    """A queue on each device that can build a program, and what is wrong with the rest."""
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
            import pyopencl

            # As bytes, because bfloat16 has no buffer format.
            pyopencl.enqueue_copy(array.queue, array.base_data, host.reshape(-1).view(np.uint8))
        return array

    def download(self, array: Any) -> NDArray[Any]:
        """By way of the whole buffer, because PyOpenCL does not copy strided views."""
        if not array.size:
            return np.empty(array.shape, array.dtype)
        import pyopencl

        memory = np.empty(array.base_data.size, np.uint8)
        pyopencl.enqueue_copy(array.queue, memory, array.base_data)
        return np.asarray(np.ndarray(array.shape, array.dtype, memory, array.offset, array.strides), order="C")

    def is_packed(self, array: Any) -> bool:
        """A kernel is given the buffer alone, so the array must start where the buffer does."""
        return bool(array.flags.c_contiguous and not array.offset)

    def synchronize(self, device: int) -> None:
        _queue(device).finish()

    def stream(self, device: int) -> Any:
        return _queue(device)
