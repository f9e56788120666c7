"""Memory that shows what a kernel did to it: poisoned before the call, and fenced by guard bytes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from phikernels.core.devices import CPU, Place
from phikernels.core.dtypes import DType
from phikernels.core.host import HOST
from phikernels.dispatcher.context import Context
from phikernels.registry.places import kind_of
from phikernels.tensors.base import Tensor, assemble
from phikernels.testing.calls import host_copy

# A multiple of any alignment that a kernel may count on.
GUARD_BYTES = 4096
# More freed blocks of one size than NumPy and the C library keep at hand for reuse.
RECYCLED_BLOCKS = 16


def as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """One row of bytes for each element."""
    return array.reshape(-1).view(np.uint8).reshape(array.size, array.itemsize)


class _Fenced(NamedTuple):
    name: str
    buffer: Any
    inside: slice


class Arena:
    """The memory of one run of a kernel. Every byte that nobody has written holds `poison`."""

    def __init__(self, place: Place, poison: int) -> None:
        self.place, self.poison = place, poison
        self._kind = kind_of(place)
        self._fenced: list[_Fenced] = []

    def allocate(self, name: str, shape: tuple[int, ...], dtype: DType, content: Any = None) -> Any:
        """An array with guards on both sides; or behind it, if the device's kernels cannot take an offset array."""
        size, margin = math.prod(shape), GUARD_BYTES // dtype.itemsize
        for start in (margin, 0):
            inside = slice(start, start + size)
            buffer = self._upload(start + size + margin, dtype, inside, content)
            if not hasattr(buffer, "__getitem__"):
                break
            array = buffer[inside].reshape(shape)
            if self._kind.is_packed(array):
                self._fenced.append(_Fenced(name, buffer, inside))
                return array
        return self._upload(shape, dtype, slice(None), content)

    def _upload(self, shape: int | tuple[int, ...], dtype: DType, inside: slice, content: Any) -> Any:
        host = HOST.empty(shape if isinstance(shape, tuple) else (shape,), dtype, 0)
        as_bytes(host).fill(self.poison)
        if content is not None:
            host.reshape(-1)[inside] = np.ravel(content)
        return self._kind.upload(host, self.place.device)

    def admit(self, name: str, value: Tensor) -> Tensor:
        """A fenced copy of an input, so that a read past its end meets poison."""
        data = self.allocate(name, value.data.shape, value.dtype, host_copy(value))
        structure = tuple(part.to(self.place) for part in value._structure)
        return assemble(data, self.place, value.layout, structure, value.shape)

    def poison_heap(self, sizes: Iterable[int]) -> None:
        """Free poisoned blocks of these sizes, which a kernel that calls `np.empty` itself is likely to be given."""
        if self.place is CPU:
            blocks = [np.full(size, self.poison, np.uint8) for size in sizes for _ in range(RECYCLED_BLOCKS)]
            blocks.clear()

    def trespass(self) -> str | None:
        """Describe a write to any guard."""
        for name, buffer, inside in self._fenced:
            touched = (as_bytes(self._kind.download(buffer)) != self.poison).any(axis=1)
            touched[inside] = False
            if touched.any():
                position = int(touched.argmax()) - inside.start
                return f"it wrote outside {name}, at element {position} of {inside.stop - inside.start}"
        return None

    def context(self, place: Place, threads: int | None) -> Context:
        return _GuardedContext(self, threads)


class _GuardedContext(Context):
    def __init__(self, arena: Arena, threads: int | None) -> None:
        super().__init__(arena.place, threads)
        self._arena = arena

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Any:
        return self._allocate("empty", shape, np.dtype(dtype), None)

    def zeros(self, shape: int | Sequence[int], dtype: Any) -> Any:
        return self._allocate("zeros", shape, np.dtype(dtype), np.zeros((), dtype))

    def _allocate(self, method: str, shape: Any, dtype: DType, content: Any) -> Any:
        extents = tuple(map(int, shape)) if np.iterable(shape) else (int(shape),)
        return self._arena.allocate(f"the {dtype}{list(extents)} from ctx.{method}", extents, dtype, content)


def shares_memory(output: Tensor, other: Tensor) -> bool:
    """Devices have no common way to give an address, so there the output is overwritten to see what else changes."""
    if output.place != other.place or 0 in output.data.shape:
        return False
    if output.place is CPU:
        return bool(np.shares_memory(output.data, other.data))
    if output.data is other.data or not hasattr(output.data, "__setitem__"):
        return output.data is other.data
    kind, device = kind_of(output.place), output.place.device
    original, before = host_copy(output), host_copy(other)
    output.data[...] = kind.upload((~as_bytes(original)).view(original.dtype).reshape(original.shape), device)
    changed = host_copy(other).tobytes() != before.tobytes()
    output.data[...] = kind.upload(original, device)
    return changed
