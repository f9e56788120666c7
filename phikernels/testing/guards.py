"""Memory that shows what a kernel did to it: poisoned before the call, and fenced by guard bytes."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from phikernels.core.devices import CPU, Place, PlaceKind
from phikernels.core.dtypes import DType
from phikernels.core.host import HOST
from phikernels.dispatcher.context import Context
from phikernels.errors import InvalidArgumentError
from phikernels.registry.places import kind_of
from phikernels.tensors.base import Tensor, assemble
from phikernels.tensors.comparison import as_bytes, host_copy

# A multiple of any alignment that a kernel may count on.
GUARD_BYTES = 4096
# More freed blocks of one size than NumPy and the C library keep at hand for reuse.
RECYCLED_BLOCKS = 16
# A larger block goes back to the operating system when it is freed.
LARGEST_RECYCLED = 2**22


class Striding(NamedTuple):
    """A way to lay out an argument as a view: the shape of the array behind it, and how to take the view."""

    description: str
    base_shape: Callable[[tuple[int, ...]], tuple[int, ...]]
    view: Callable[[Any], Any]


STEPPED = Striding("every other element of an array", lambda shape: (*shape[:-1], 2 * shape[-1]), lambda x: x[..., ::2])
TRANSPOSED = Striding("a transposed and reversed view", lambda shape: shape[::-1], lambda x: x.T[::-1])


class _Fenced(NamedTuple):
    name: str
    buffer: Any
    # Where the array starts and ends in the buffer, and the positions in the buffer that may be written.
    span: slice
    inside: slice | NDArray[Any]


class Arena:
    """The memory of one run of a kernel. Every byte that nobody has written holds `poison`.

    Any check that the place's arrays rule out is described in `omitted`.
    """

    def __init__(self, place: Place, poison: int, omitted: set[str]) -> None:
        self.place, self.poison, self.omitted = place, poison, omitted
        self._kind = kind_of(place)
        self._fenced: list[_Fenced] = []

    def allocate(self, name: str, shape: tuple[int, ...], dtype: DType, content: Any = None, shift: int = 0) -> Any:
        """Return an array with guards on both sides, or on as many as the place allows.

        It starts `shift` elements after an aligned address.
        """
        size, margin = math.prod(shape), GUARD_BYTES // dtype.itemsize
        for start in dict.fromkeys((margin + shift, margin, 0)):
            span = slice(start, start + size)
            buffer = self._upload((start + size + margin,), dtype, span, content)
            if not _can_slice(buffer):
                break
            array = buffer[span].reshape(shape)
            if self._kind.is_packed(array):
                self._fenced.append(_Fenced(name, buffer, span, span))
                if not start:
                    self._omit("guard bytes before an array, and unaligned inputs", "cannot start at an offset")
                return array
        self._omit(
            "guard bytes, which catch a write out of bounds, and unaligned inputs", "cannot be sliced and reshaped"
        )
        return self._upload(shape, dtype, slice(None), content)

    def _omit(self, check: str, cause: str) -> None:
        self.omitted.add(f"{check}: the arrays of place {self.place.kind} {cause}")

    def _upload(self, shape: tuple[int, ...], dtype: DType, inside: slice | NDArray[Any], content: Any) -> Any:
        host = HOST.empty(shape, dtype, 0)
        as_bytes(host).fill(self.poison)
        if content is not None:
            host.reshape(-1)[inside] = np.ravel(content)
        return self._kind.upload(host, self.place.device)

    def admit(self, name: str, value: Tensor, striding: Striding | None = None, shift: int = 0) -> Tensor:
        """Return a fenced copy of an input, so that a read past its end meets poison."""
        content = host_copy(value)
        data = self._as_view(name, content, striding) if striding and content.ndim else None
        if data is None:
            data = self.allocate(name, content.shape, value.dtype, content, shift)
        structure = tuple(part.to(self.place) for part in value._structure)
        return assemble(data, self.place, value.layout, structure, value.shape)

    def _as_view(self, name: str, content: NDArray[Any], striding: Striding) -> Any:
        shape, margin = striding.base_shape(content.shape), GUARD_BYTES // content.itemsize
        span = slice(margin, margin + math.prod(shape))
        inside = np.ravel(striding.view(np.arange(span.start, span.stop).reshape(shape)))
        buffer = self._upload((span.stop + margin,), content.dtype, inside, content)
        if not _can_slice(buffer):
            self._omit("strided arguments", "cannot be sliced and reshaped")
            return None
        self._fenced.append(_Fenced(name, buffer, span, inside))
        return striding.view(buffer[span].reshape(shape))

    def poison_heap(self, sizes: Iterable[int]) -> None:
        """Free poisoned blocks of these sizes, which a kernel that calls `np.empty` itself is likely to be given."""
        if self.place is CPU:
            blocks = [np.full(size, self.poison, np.uint8) for size in sizes if size <= LARGEST_RECYCLED]
            blocks += [block.copy() for block in blocks * (RECYCLED_BLOCKS - 1)]
            blocks.clear()

    def trespass(self) -> str | None:
        """Describe a write to any guard."""
        for name, buffer, span, inside in self._fenced:
            touched = as_bytes(self._kind.download(buffer)) != self.poison
            touched[inside] = False
            if touched.any():
                position = int(touched.argmax()) // touched.shape[1] - span.start
                return f"it wrote outside {name}, at element {position} of {span.stop - span.start}"
        return None

    def shares_memory(self, output: Tensor, other: Tensor) -> bool:
        """Say whether two tensors overlap. On a device, the output is overwritten to see what else changes."""
        if output.place != other.place or 0 in output.data.shape:
            return False
        kind, device = kind_of(output.place), output.place.device
        if output.place is CPU or output.data is other.data:
            return kind.shares_memory(output.data, other.data)
        original, before = host_copy(output), host_copy(other)
        inverted = (~as_bytes(original)).view(original.dtype).reshape(original.shape)
        try:
            kind.assign(output.data, kind.upload(inverted, device))
        except InvalidArgumentError:
            if type(kind).shares_memory is PlaceKind.shares_memory:
                self._omit("outputs that are views of other arrays, and updates in place", "cannot be assigned to")
            return kind.shares_memory(output.data, other.data)
        changed = host_copy(other).tobytes() != before.tobytes()
        kind.assign(output.data, kind.upload(original, device))
        return changed

    def context(self, place: Place, threads: int | None) -> Context:
        return _GuardedContext(self, threads)


def _can_slice(array: Any) -> bool:
    return hasattr(array, "__getitem__") and hasattr(array, "reshape")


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
