"""Every use of CuPy. It is imported only once a GPU is asked for.

Functions that take no device work on the current device and stream, which the dispatcher sets for a kernel.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib
import importlib.util
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

import phikernels as phi

# A cupy.ndarray.
Array: TypeAlias = Any
V = TypeVar("V")

DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
INSTALL = "pip install 'phikernels[cuda12]', or [cuda13] for a CUDA 13 driver"
LEAST_CAPABILITY = 75
COMPILE_OPTIONS = ("--std=c++17",)


def _cupy() -> Any:
    return sys.modules.get("cupy") or importlib.import_module("cupy")


@functools.cache
def problem() -> str | None:
    """Why no GPU can be used, and the cure. The cheap checks come first, as importing CuPy takes seconds."""
    if importlib.util.find_spec("cupy") is None:
        return f"CuPy is not installed; {INSTALL}"
    try:
        ctypes.CDLL(DRIVER)
    except OSError:
        return f"there is no NVIDIA driver ({DRIVER} cannot be loaded); install one on a machine with an NVIDIA GPU"
    steps: list[tuple[Callable[[], object], str, str]] = [
        (lambda: importlib.import_module("cupy"), "CuPy cannot be imported", INSTALL),
        (_require_a_device, "no GPU can be used", "check nvidia-smi, the driver's version and CUDA_VISIBLE_DEVICES"),
        (lambda: _compile(""), "NVRTC cannot compile", INSTALL),
    ]
    for step, what, cure in steps:
        try:
            step()
        except Exception as error:
            return f"{what} ({type(error).__name__}: {' '.join(str(error).split())}); {cure}"
    return None


def _devices() -> range:
    return range(_cupy().cuda.runtime.getDeviceCount())


@functools.cache
def _properties(device: int) -> Any:
    # Not Device.compute_capability, which selects the device and so takes memory on GPUs that are never used.
    return _cupy().cuda.runtime.getDeviceProperties(device)


def _capability(device: int) -> int:
    return int(10 * _properties(device)["major"] + _properties(device)["minor"])


def _require_a_device() -> None:
    if max(map(_capability, _devices()), default=0) < LEAST_CAPABILITY:
        raise RuntimeError(f"none has compute capability {LEAST_CAPABILITY / 10} or later")


@functools.cache
def _require(device: int) -> None:
    reason = problem()
    if not reason and device not in _devices():
        reason = f"the last GPU is gpu:{_devices()[-1]}"
    if not reason and (capability := _capability(device)) < LEAST_CAPABILITY:
        reason = f"its compute capability is {capability / 10}, and {LEAST_CAPABILITY / 10} is the least that works"
    if reason:
        raise phi.BackendUnavailableError(f"gpu:{device} cannot be used: {reason}")


class _ForeignStream(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class Gpu(phi.PlaceKind):
    """NVIDIA device memory, as CuPy arrays. Work is queued on CuPy's current stream."""

    name = "gpu"
    aliases = ("cuda",)
    # Device memory, and managed memory.
    dlpack_devices = (2, 13)

    def device_of(self, array: object) -> int | None:
        # Another thread may be half way through importing CuPy.
        array_type = getattr(sys.modules.get("cupy"), "ndarray", ())
        return _device_of(array) if isinstance(array, array_type) else None

    def device_names(self) -> list[str]:
        return [
            f"{found['name'].decode()}, {found['totalGlobalMem'] / 2**30:.0f} GiB, sm_{found['major']}{found['minor']}"
            for found in map(_properties, _devices())
        ]

    def activate(self, device: int) -> Any:
        _require(device)
        return _cupy().cuda.Device(device)

    def stream(self, device: int) -> Any:
        return _cupy().cuda.get_current_stream(device)

    @contextlib.contextmanager
    def using_stream(self, device: int, handle: int) -> Iterator[None]:
        """CuPy's pool reuses a block only on the stream that allocated it, so results are safe on this one."""
        with self.activate(device), _cupy().cuda.Stream.from_external(_ForeignStream(handle)):
            yield

    def synchronize(self, device: int) -> None:
        with self.activate(device):
            self.stream(device).synchronize()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], device: int) -> Array:
        with self.activate(device):
            return empty(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any], device: int) -> Array:
        with self.activate(device):
            return zeros(shape, dtype)

    def upload(self, host: NDArray[Any], device: int) -> Array:
        with self.activate(device):
            array = empty(host.shape, host.dtype)
            array.set(host)
        # The caller may overwrite pinned memory at once, and a frozen tensor's copy is kept for every stream.
        self.synchronize(device)
        return array

    def download(self, array: Array) -> NDArray[Any]:
        with self.activate(_device_of(array)):
            return download(array)

    def copy(self, array: Array, dtype: np.dtype[Any], axes: tuple[int, ...] | None, device: int) -> Array:
        with self.activate(device):
            return (array if axes is None else array.transpose(axes)).astype(dtype, order="C")

    def is_packed(self, array: Array) -> bool:
        return bool(array.flags.c_contiguous)

    def extremes(self, array: Array) -> tuple[int, int]:
        if known := _known_bounds.get(id(array)):
            return known
        with self.activate(_device_of(array)):
            least, greatest = array.min(), array.max()
            return int(download(least)), int(download(greatest))

    def sites_are_valid(self, sites: Array, grid: tuple[int, ...]) -> bool:
        # Not at the top, since kernels are built on this module.
        from phikernels_cuda.windows import hash_sites

        with self.activate(_device_of(sites)):
            return len(grid) == 4 and sites.dtype in (np.int32, np.int64) and hash_sites(sites, grid) is not None

    def from_dlpack(self, source: Any) -> Array:
        with self.activate(source.__dlpack_device__()[1]):
            return _cupy().from_dlpack(source)

    def to_dlpack(self, array: Array, **request: Any) -> Any:
        # CuPy orders the consumer after the current stream of the current device, and copies only to the host.
        with self.activate(_device_of(array)):
            if request.get("copy"):
                array, request = array.astype(array.dtype, order="C"), request | {"copy": None}
            return array.__dlpack__(**request)


GPU = Gpu()
# By the id of a living frozen tensor's array.
_known_bounds: dict[int, tuple[int, int]] = {}


def bounded(indices: Array, least: int, greatest: int) -> phi.Tensor:
    """Indices that a kernel made, frozen, so that its gradient can take them with no wait for a bounds check."""
    frozen = phi.tensor(indices).freeze()
    _known_bounds[id(frozen.data)] = least, greatest
    weakref.finalize(frozen, _known_bounds.pop, id(frozen.data))
    return frozen


def _device_of(array: Array) -> int:
    return int(array.data.device_id)


def current_device() -> int:
    return int(_cupy().cuda.runtime.getDevice())


def empty(shape: int | tuple[int, ...], dtype: Any) -> Array:
    return _cupy().empty(shape, dtype)


def zeros(shape: int | tuple[int, ...], dtype: Any) -> Array:
    return _cupy().zeros(shape, dtype)


def download(array: Array) -> NDArray[Any]:
    """Waits for the current stream."""
    host: NDArray[Any] = array.get()
    return host


def address(array: Array) -> int:
    return int(array.data.ptr)


def cast(array: Array, dtype: Any) -> Array:
    """`array` itself if it has this dtype."""
    return array if array.dtype == dtype else array.astype(dtype, order="C")


def stable_order(keys: Array) -> Array:
    """The int32 positions of a vector's elements, by rising value and then position."""
    return cast(_cupy().argsort(keys, kind="stable"), np.int32) if keys.size else empty(0, np.int32)


def running_sum(counts: Array) -> tuple[Array, int]:
    """A vector's int64 inclusive sums, and its total, for which the host waits."""
    if not counts.size:
        return empty(0, np.int64), 0
    sums = _cupy().cumsum(counts, dtype=np.int64)
    return sums, int(download(sums[-1:])[0])


class Shared(Generic[V]):
    """Device data that was just queued on the current stream, and that later calls may use on any stream."""

    _has_travelled = False

    def __init__(self, value: V) -> None:
        self._value, self._device = value, _cupy().cuda.Device(current_device())
        stream = GPU.stream(self._device.id)
        self._home, self._ready = stream.ptr, stream.record(_cupy().cuda.Event(disable_timing=True))

    def get(self) -> V:
        stream = GPU.stream(self._device.id)
        if stream.ptr != self._home:
            stream.wait_event(self._ready)
            self._has_travelled = True
        return self._value

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # The memory is about to return to its own stream's pool, which knows nothing of other streams' reads.
        if self._has_travelled and not is_finalizing():
            self._device.synchronize()


def _compile(source: str) -> bytes:
    # Not cupy.RawModule, which always adds -ftz=true and so would treat subnormal float32 values as zeros.
    binary: bytes = _cupy().cuda.compiler.compile_using_nvrtc(source, COMPILE_OPTIONS)[0]
    return binary


def _cache_folder() -> Path:
    return Path(os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache"))


def load(source: str) -> Callable[[str], Callable[[tuple[int], tuple[int], tuple[Any, ...]], None]]:
    """Compile `source` for the current device, unless CuPy's cache folder has it. Returns its kernels by name."""
    cuda = _cupy().cuda
    build = (source, COMPILE_OPTIONS, cuda.nvrtc.getVersion(), _capability(current_device()))
    path = _cache_folder() / f"phikernels-{hashlib.sha256(repr(build).encode()).hexdigest()}.cubin"
    try:
        binary = path.read_bytes()
    except OSError:
        binary = _compile(source)
        # A folder that cannot be written costs only time. The rename keeps half a file from other processes.
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, path.name).write_bytes(binary)
            Path(scratch, path.name).replace(path)
    module = cuda.Module()
    module.load(binary)
    return functools.cache(module.get_function)
