"""The part of CuPy that the backend uses, on the host. It refuses whatever would be wrong, or is unchecked, on a GPU.

Its arrays have no arithmetic and cannot reach NumPy except by `get`, so nothing can quietly run on the host.
"""

import contextlib
import importlib.machinery
import math
import threading
import types
import weakref
from types import SimpleNamespace

import numpy as np

from cuda_shim import builds, fake_cublas, structs
from phikernels.core import dlpack

DEVICES = 2
MEMORY_BYTES = 2**31
# As a float it is huge or NaN, and as an index it is out of bounds.
POISON = 0x7F
SORT_SCRATCH_BYTES = 3
C_TYPES = {
    "float16": "float16",
    "bfloat16": "bfloat16",
    "float": "float32",
    "double": "float64",
    "unsigned char": "uint8",
    "int": "int32",
    "long long int": "int64",
}


class State(threading.local):
    def __init__(self):
        # A thread starts with no context, and CUDA then calls its device 0.
        self.device, self.has_context = 0, False
        # As in CuPy, `with` blocks keep a stack of streams, of which `use` knows nothing.
        self.stacks = [[Stream(ptr=0)] for _ in range(DEVICES)]
        self.streams = [stack[0] for stack in self.stacks]
        self.allocator = None


class Machine:
    """What tests set and observe."""

    def __init__(self):
        self.backwards = False
        self.capabilities = [(9, 0)] * DEVICES
        # Allocations that succeed before one fails.
        self.allocations_left = math.inf
        # ("launch", kernel, device, stream), ("wait",) and ("stream waits", stream, for stream).
        self.log = []
        # The devices on which something opened a context.
        self.contexts = set()
        # The streams that are recording a CUDA graph, though their launches still run at once.
        self.capturing = set()
        # If set, no event is done yet.
        self.is_busy = False
        self.bytes_held = self.most_bytes_held = 0

    def launches(self):
        return [entry[1] for entry in self.log if entry[0] == "launch"]

    def waits(self):
        return sum(entry[0] == "wait" for entry in self.log)

    def note_wait(self):
        assert not self.capturing, "a wait would spoil the capture"
        self.log.append(("wait",))

    def note_bytes(self, change):
        self.bytes_held += change
        self.most_bytes_held = max(self.most_bytes_held, self.bytes_held)


machine = Machine()
# The arrays whose addresses were taken, and so may turn up inside a struct.
addressed = weakref.WeakValueDictionary()


class OutOfMemoryError(MemoryError):
    pass


def set_device(device):
    """Since CUDA 12, this opens the device's context."""
    assert type(device) is int and 0 <= device < DEVICES
    state.device, state.has_context = device, True
    machine.contexts.add(device)


def current_context():
    return state.device + 1 if state.has_context else 0


def set_context(context):
    state.device, state.has_context = max(context - 1, 0), bool(context)


class Event:
    def __init__(self, *, disable_timing):
        self.stream = None

    @property
    def done(self):
        assert not machine.capturing, "a query would spoil the capture"
        return not machine.is_busy


class Stream:
    def __init__(self, non_blocking=False, *, ptr=None):
        self.ptr = id(self) if ptr is None else ptr

    @classmethod
    def from_external(cls, stream):
        version, ptr = stream.__cuda_stream__()
        assert version == 0 and isinstance(ptr, int)
        return cls(ptr=ptr)

    def __enter__(self):
        state.stacks[state.device].append(self)
        return self.use()

    def __exit__(self, *error):
        state.stacks[state.device].pop()
        state.stacks[state.device][-1].use()

    def use(self):
        state.streams[state.device] = self
        return self

    def is_capturing(self):
        return self.ptr in machine.capturing

    def synchronize(self):
        machine.note_wait()

    def record(self, event):
        event.stream = self.ptr
        return event

    def wait_event(self, event):
        assert not {self.ptr, event.stream} & machine.capturing, "an event across its edge would spoil the capture"
        machine.log.append(("stream waits", self.ptr, event.stream))


state = State()


def get_current_stream(device=-1):
    return state.streams[state.device if device == -1 else device]


class Pointer:
    """An array's `data`. As in CuPy, it keeps the memory alive and not the array."""

    def __init__(self, array):
        self.mem, self.device_id, self._host, self._array = (
            array._memory,
            array._device,
            array._host,
            weakref.ref(array),
        )
        self._start = array._start

    @property
    def ptr(self):
        if (array := self._array()) is not None:
            addressed[id(array)] = array
        return self._start

    def memset_async(self, value, nbytes):
        assert nbytes == self._host.nbytes and self.device_id == state.device
        self._host.reshape(-1).view(np.uint8)[...] = value


class ndarray:
    def __init__(self, shape, dtype, memptr=None, strides=None):
        size = math.prod(shape if isinstance(shape, tuple) else [shape]) * np.dtype(dtype).itemsize
        pointer = get_allocator()(size) if memptr is None else memptr
        memory = np.asarray(pointer) if size else np.empty(0, np.uint8)
        if memptr is None:
            assert pointer.mem.device_id == state.device
            memory[...] = POISON
        self._hold(np.ndarray(shape, dtype, memory, strides=strides if size else None), pointer.mem)

    @classmethod
    def _over(cls, host, memory):
        array = cls.__new__(cls)
        array._hold(host, memory)
        return array

    def _hold(self, host, memory):
        self._host, self._memory, self._device = host, memory, memory.device_id
        self.shape, self.dtype, self.size, self.ndim = host.shape, host.dtype, host.size, host.ndim
        self.nbytes, self.strides = host.nbytes, host.strides
        # CuPy has few of NumPy's flags, and no `writeable`.
        self.flags = SimpleNamespace(c_contiguous=host.flags.c_contiguous)
        # An empty CuPy array has a null pointer.
        self._start = host.ctypes.data if host.size else 0
        self._bounds = np.lib.array_utils.byte_bounds(host) if host.size else (0, 0)

    def _view(self, host):
        view = self._over(host, self._memory)
        view._base = self
        return view

    data = property(Pointer)

    def _here(self):
        assert self._device == state.device, f"an array of gpu:{self._device} is used on gpu:{state.device}"
        return self._host

    def __array__(self, *arguments, **keywords):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __bool__(self):
        raise TypeError("the truth of a device array would wait for the device")

    def __getitem__(self, index):
        # With an ellipsis, even a single element comes as a view.
        axes = np.index_exp[index]
        view = self._host[axes if ... in axes else (*axes, ...)]
        assert view.base is not None, "only views can be taken"
        return self._view(view)

    def __setitem__(self, index, values):
        self._here()[index] = values._here()

    def reshape(self, *shape):
        return self._view(self._host.reshape(*shape, copy=False))

    def transpose(self, axes):
        return self._view(self._host.transpose(axes))

    def astype(self, dtype, *, order):
        assert order == "C"
        with np.errstate(all="ignore"):
            return _holding(self._here().astype(dtype))

    def min(self):
        return _holding(self._here().min())

    def max(self):
        return _holding(self._here().max())

    def get(self, *, out=None, blocking=True):
        if blocking:
            machine.note_wait()
            return self._here().copy()
        out[...] = self._here()
        return out

    def set(self, host):
        assert isinstance(host, np.ndarray) and (host.shape, host.dtype) == (self.shape, self.dtype)
        self._here()[...] = host

    def __dlpack_device__(self):
        return 2, self._device

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if copy:
            raise BufferError("copy=True only supported for copy to CPU.")
        return dlpack.from_numpy(self._here(), max_version=max_version)


def from_dlpack(source):
    machine.log.append(("import", get_current_stream().ptr))
    host = dlpack.to_numpy(source)
    return ndarray._over(host, SimpleNamespace(device_id=source.__dlpack_device__()[1]))


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self.size, self._owner, self.device_id = ptr, size, owner, device_id


class MemoryPointer:
    """Memory from an allocator. NumPy's views of it keep it, and so its owner, alive."""

    def __init__(self, memory, offset):
        self.mem = memory
        self.__array_interface__ = {"shape": (memory.size,), "typestr": "|u1", "data": (memory.ptr + offset, False)}


def _from_own_pool(size):
    machine.allocations_left -= 1
    if size > MEMORY_BYTES or machine.allocations_left == -1:
        raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
    # CuPy's allocations start at multiples of 256 bytes.
    memory = np.empty(size + 256, np.uint8)
    machine.note_bytes(size)
    weakref.finalize(memory, machine.note_bytes, -size)
    start = memory.ctypes.data + -memory.ctypes.data % 256
    return MemoryPointer(SimpleNamespace(ptr=start, size=size, device_id=state.device, block=memory), 0)


def get_allocator():
    return state.allocator or _from_own_pool


@contextlib.contextmanager
def using_allocator(allocator):
    previous, state.allocator = state.allocator, allocator
    try:
        yield
    finally:
        state.allocator = previous


def _holding(values):
    array = ndarray(np.shape(values), values.dtype)
    array._host[...] = values
    return array


def _take_scratch_for_a_sort():
    """Thrust calls the allocator from C++, where CuPy prints and drops any exception other than a MemoryError."""
    with contextlib.suppress(Exception):
        return get_allocator()(SORT_SCRATCH_BYTES)
    raise MemoryError("std::bad_alloc")


def argsort(keys, *, kind):
    assert kind == "stable" and keys.ndim == 1 and keys.size
    _take_scratch_for_a_sort()
    return _holding(np.argsort(keys._here(), kind="stable"))


def sort(keys):
    assert keys.ndim == 1 and keys.size
    _take_scratch_for_a_sort()
    return _holding(np.sort(keys._here()))


def cumsum(counts, *, dtype):
    assert counts.ndim == 1 and counts.size
    return _holding(np.cumsum(counts._here(), dtype=dtype))


class Module:
    def load(self, binary):
        (self.path, self.source), self.device = binary.decode().split("\n", 1), state.device

    def get_function(self, name):
        return Function(builds.HostKernel(self.path, name), self.source, self.device)


class Function:
    def __init__(self, kernel, source, device):
        self.kernel, self.source, self.device = kernel, source, device

    def __call__(self, grid, block, arguments):
        (blocks,), (threads,) = grid, block
        assert 0 < blocks < 2**31 and self.device == state.device
        machine.log.append(("launch", self.kernel.name, state.device, get_current_stream(state.device).ptr))
        arrays, values = [], []
        for argument, (c_type, size) in zip(arguments, self.kernel.parameters, strict=True):
            if isinstance(argument, structs.Packed):
                structs.check(self.source, c_type, argument.given)
            values.append(_encode(argument, c_type, arrays))
            assert len(values[-1]) == size, f"{self.kernel.name} takes {size} bytes for {c_type}"
        strided = [each.given.data for each in arguments if hasattr(getattr(each, "given", None), "depth_stride")]
        for array in arrays:
            is_described = any(array._start == each._start for each in strided)
            assert array._here().flags.c_contiguous or is_described, "a kernel was given a strided array"
        self.kernel.run(blocks, threads, values, [array._bounds for array in arrays], machine.backwards)


def _encode(argument, c_type, arrays):
    """An argument's bytes, once its type is known to be the parameter's. The arrays that it points to are collected."""
    if c_type.endswith("*"):
        if argument is None:
            return bytes(8)
        assert isinstance(argument, ndarray), f"{type(argument)} was passed as {c_type}"
        assert argument.dtype == C_TYPES[c_type.removeprefix("const ")[:-1]], f"{argument.dtype} was passed as {c_type}"
        arrays.append(argument)
        return np.int64(argument._bounds[0]).tobytes()
    assert isinstance(argument, np.ndarray | np.int64) and argument.size == 1, f"{argument!r} was passed as {c_type}"
    if c_type in C_TYPES:
        assert argument.dtype == C_TYPES[c_type], f"{argument.dtype} was passed as {c_type}"
    else:
        words = set(argument.view(np.int64).tolist())
        arrays += [array for array in list(addressed.values()) if array.size and array._start in words]
    return argument.tobytes()


def properties_of(device):
    major, minor = machine.capabilities[device]
    return {"name": b"host shim", "totalGlobalMem": MEMORY_BYTES, "major": major, "minor": minor}


def compile_using_nvrtc(source, options, arch=None):
    if arch is None:
        machine.contexts.add(state.device)
        arch = "{}{}".format(*machine.capabilities[state.device])
    if int(arch) < 75:
        raise RuntimeError("nvrtc: error: invalid value for --gpu-architecture")
    return f"{builds.build_kernels(source) if source else ''}\n{source}".encode(), None


module = types.ModuleType("cupy")
module.__spec__ = importlib.machinery.ModuleSpec("cupy", None)
vars(module).update({each.__name__: each for each in (ndarray, from_dlpack, argsort, sort, cumsum)})
module.cuda = SimpleNamespace(
    Event=Event,
    MemoryPointer=MemoryPointer,
    Module=Module,
    UnownedMemory=UnownedMemory,
    alloc_pinned_memory=lambda nbytes: bytearray(nbytes),
    get_allocator=get_allocator,
    using_allocator=using_allocator,
    Stream=Stream,
    get_current_stream=get_current_stream,
    cublas=fake_cublas,
    get_cublas_handle=lambda: 0,
    compiler=SimpleNamespace(compile_using_nvrtc=compile_using_nvrtc),
    driver=SimpleNamespace(ctxGetCurrent=current_context, ctxSetCurrent=set_context),
    nvrtc=SimpleNamespace(getVersion=lambda: ("shim", 0)),
    runtime=SimpleNamespace(
        getDevice=lambda: state.device,
        setDevice=set_device,
        getDeviceCount=lambda: DEVICES,
        getDeviceProperties=properties_of,
    ),
)
