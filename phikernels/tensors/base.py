"""The Tensor: a place's own array, with the structure that makes it dense, sparse or ragged."""

import contextlib
import functools
import math
import operator
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray

from phikernels.core import caches
from phikernels.core.devices import CPU, Place
from phikernels.core.dtypes import DType, as_dtype, mend_dtypes
from phikernels.core.layouts import SPARSE, STRUCTURED, Layout, can_label, permutation
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError, NoSuchDeviceError
from phikernels.registry.places import as_place, kind_of, locate
from phikernels.tensors import densify, printing
from phikernels.tensors.forms import Form, form_of, form_of_array
from phikernels.tensors.sites import expand_rows

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

PICKLE_FORMAT = 1
# The key under which a frozen tensor on a device keeps what `PlaceKind.guard` returned.
GUARD = object()
# `repr` leaves out the values of a larger tensor on a device, since all of it would be copied to the host.
MAX_FETCHED_FOR_REPR = 1 << 20


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[["Tensor", object], Any]:
    def method(self: "Tensor", other: object) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return compare(self.numpy(), other.numpy() if isinstance(other, Tensor) else other)

    return method


class _Member(Protocol[T_co]):
    def __get__(self, tensor: "Tensor", owner: type | None = None, /) -> T_co: ...


def _of_form(path: str, doc: str) -> Any:
    """Make a property that runs no Python code. Kernels read these many times in each call."""
    return property(operator.attrgetter(f"_form.{path}"), doc=doc)


class Tensor:
    """Values on a place. Build one with `tensor`, `sparse_coo`, `sparse_csr` or `ragged`.

    A dense Tensor has the truth value of its only element, and compares element by element, to a NumPy array of bools.
    Both are errors for a sparse or ragged one. A Tensor hashes by identity, so it can be a key.
    """

    __slots__ = ("__weakref__", "_cache", "_data", "_form", "_structure")

    _data: Any
    _form: Form
    # Frozen: a COO tensor's sites, a CSR tensor's crows and cols, or a ragged tensor's levels.
    _structure: tuple["Tensor", ...]
    # None unless the tensor is frozen.
    _cache: dict[Hashable, Any] | None

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        raise InvalidArgumentError("build a Tensor with phikernels.tensor, sparse_coo, sparse_csr or ragged")

    @property
    def data(self) -> Any:
        """The place's own array (NumPy, CuPy, ...) that holds the values."""
        if self._cache and GUARD in self._cache:
            self._cache[GUARD]()
        return self._data

    meta: _Member[Meta] = _of_form("meta", "All that is known of it without its data.")
    place: _Member[Place] = _of_form("place", "Where its values are.")
    dtype: _Member[DType] = _of_form("meta.dtype", "The NumPy dtype of its values.")
    layout: _Member[Layout] = _of_form("meta.layout", "How its values are arranged.")
    shape: _Member[tuple[int, ...]] = _of_form("meta.shape", "Its extents. A ragged tensor has those of its values.")
    ndim: _Member[int] = _of_form("meta.ndim", "The number of its axes.")

    @property
    def frozen(self) -> bool:
        """Whether it is immutable."""
        return self._cache is not None

    @property
    def values(self) -> "Tensor":
        """The stored values, as a dense Tensor over the same memory."""
        if not self._structure:
            return self
        values = assemble(self.data, self.place)
        if self._cache is not None:
            values._cache = {GUARD: self._cache[GUARD]} if GUARD in self._cache else {}
        return values

    @property
    def indices(self) -> "Tensor":
        """A sparse tensor's sites, `[sparse dims, nnz]`."""
        return self._structure_of(Layout.SPARSE_COO, "indices")[0]

    @property
    def crows(self) -> "Tensor":
        """A CSR tensor's row pointers: row `i` has the entries `crows[i]:crows[i + 1]`."""
        return self._structure_of(Layout.SPARSE_CSR, "crows")[0]

    @property
    def cols(self) -> "Tensor":
        """The column of each entry of a CSR tensor."""
        return self._structure_of(Layout.SPARSE_CSR, "cols")[1]

    @property
    def offsets(self) -> "Tensor":
        """A ragged tensor's last level: sequence `i` is the rows `offsets[i]:offsets[i + 1]`."""
        return self._structure_of(Layout.RAGGED, "offsets")[-1]

    @property
    def levels(self) -> tuple["Tensor", ...]:
        """All the offsets of a ragged tensor, outermost first."""
        return self._structure_of(Layout.RAGGED, "levels")

    def _structure_of(self, layout: Layout, member: str) -> tuple["Tensor", ...]:
        if self._form.meta.layout is not layout:
            raise _NoSuchMember(f"only a {layout} tensor has {member}, and this one is {self.layout}")
        return self._structure

    def to(self, place: Any) -> "Tensor":
        """Return this tensor on `place`. A frozen tensor is copied to each place only once."""
        target = place if place is self.place else as_place(place)
        if target == self.place:
            return self
        if self._cache is None:
            return self._moved(target)
        # A round trip ends on the original, where its rulebooks are. The way back is weak, so as to make no cycle.
        way_back = self._cache.get((weakref.ref, target))
        original: Tensor | None = way_back() if way_back else None
        if original is not None:
            return original
        moved = self.cached((Tensor.to, target), lambda: self._moved(target))
        moved.cached((weakref.ref, self.place), lambda: weakref.ref(self))
        return moved

    def _moved(self, target: Place) -> "Tensor":
        host = np.asarray(kind_of(self.place).download(self.data), order="C")
        data = kind_of(target).upload(host, target.device)
        if target.device and kind_of(target).device_of(data) not in (None, target.device):
            raise NoSuchDeviceError(f"place {target} does not exist: its plugin put the array on another device")
        moved = assemble(data, target, self.layout, tuple(part.to(target) for part in self._structure), self.shape)
        return sealed(moved) if self.frozen else moved

    def astype(self, dtype: Any) -> "Tensor":
        """Return this tensor with its values cast. A frozen tensor is cast to each dtype only once."""
        target = as_dtype(dtype)
        if target == self.dtype:
            return self
        if not self.frozen:
            return self._copied(target)
        return self.cached((Tensor.astype, target), lambda: sealed(self._copied(target)))

    def _copied(self, dtype: DType) -> "Tensor":
        place, meta = self._form.place, self._form.meta
        data = kind_of(place).copy(self.data, dtype, None, 0 if place is CPU else place.device)
        return assemble(data, place, meta.layout, self._structure, meta.shape)

    def with_values(self, values: Any) -> "Tensor":
        """Put other values, of any width and dtype, in the same structure. What is cached on it is shared."""
        new = as_dense(values, "with_values: values")
        if new.place is CPU:
            new = new.to(self.place)
        if not self._structure:
            return assemble(new.data, new.place, self.layout if can_label(self.layout, new.ndim) else Layout.DENSE)
        if new.shape[:1] != self.data.shape[:1]:
            raise InvalidArgumentError(f"with_values: values must have {self.data.shape[0]} rows, got {new.meta}")
        structure = self._structure
        if new.place != self.place:
            structure = tuple(part.to(new.place) for part in structure)
        return assemble(new.data, new.place, self.layout, structure, self.shape)

    def to_dense(self) -> "Tensor":
        """Fill with zeros where a sparse tensor has no site, or pad ragged sequences with zeros to the longest."""
        if not self._structure:
            return self
        if self.place is not CPU and (dense := self._dense_on_device()) is not None:
            return assemble(dense, self.place)
        values, structure = self.values.numpy(), [part.numpy() for part in self._structure]
        if self.layout is Layout.RAGGED:
            return assemble(densify.pad_sequences(values, structure), CPU).to(self.place)
        sites = structure[0] if self.layout is Layout.SPARSE_COO else expand_rows(*structure)
        return assemble(densify.scatter_sites(values, sites, self.shape), CPU).to(self.place)

    def _dense_on_device(self) -> Any:
        """Return the dense array, or None if the place cannot make it."""
        kind, values = kind_of(self.place), packed(self).data
        if self.layout is Layout.SPARSE_COO:
            return kind.scatter_sites(values, self.indices, densify.within_limit(self.shape))
        if self.layout is not Layout.RAGGED:
            return None
        for level in reversed(self.levels):
            # The result's shape depends on the longest sequence, so the offsets are copied to the host, once.
            shape = densify.within_limit(densify.padded_shape(values, level.to(CPU).data))
            if (values := kind.pad_sequences(values, level.data, shape)) is None:
                break
        return values

    def freeze(self) -> "Tensor":
        """Return an immutable copy. Kernels keep what they derive from it, such as a sorted index, for reuse."""
        return self if self.frozen else sealed(self._copied(self.dtype))

    def cached(self, key: Hashable, build: Callable[[], T], *, evictable: bool = False) -> T:
        """Return `build()`, and keep it under `key` for as long as this tensor lives, but only if it is frozen.

        An `evictable` value is dropped, least recently used first, when such values outgrow a multiple of the
        tensor's own size. What is kept should not refer to the tensor, or both would wait for the cycle collector.
        """
        if self._cache is None:
            return build()
        if evictable:
            return caches.derived(self._cache, key, build, self._data)
        if key not in self._cache:
            self._cache.setdefault(key, build())
        kept: T = self._cache[key]
        return kept

    def numpy(self) -> NDArray[Any]:
        """Return a dense tensor's values on the host: its own memory if it is there already."""
        return kind_of(self.place).download(self._dense_data())

    def _dense_data(self) -> Any:
        if self._structure:
            raise InvalidArgumentError(f"a {self.layout} tensor is not an array; take its .values or .to_dense()")
        return self.data

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False and self.place is not CPU:
            raise InvalidArgumentError(f"a tensor on {self.place} cannot reach NumPy without a copy")
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **request: Any) -> Any:
        data = self._dense_data()
        if self.frozen:
            # Consumers may ignore the read-only flag, and a write would leave what is cached on it out of date.
            if request.get("copy") is False:
                raise BufferError("a frozen tensor is exported only as a copy")
            data = self._copied(self.dtype).data
        return kind_of(self.place).to_dlpack(data, **request)

    def __dlpack_device__(self) -> tuple[int, int]:
        codes = kind_of(self.place).dlpack_devices
        if not codes:
            raise BufferError(f"place {self.place} does not export DLPack")
        return codes[0], self.place.device

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": PICKLE_FORMAT,
            "values": kind_of(self.place).download(self.data),
            "place": str(self.place),
            "layout": str(self.layout),
            "shape": self.shape,
            "structure": self._structure,
            "frozen": self.frozen,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        mend_dtypes()
        if state["format"] > PICKLE_FORMAT:
            raise InvalidArgumentError(f"this tensor was pickled in format {state['format']}; upgrade phikernels")
        values = as_tensor(state["values"], "values").to(state["place"])
        whole = assemble(values.data, values.place, Layout(state["layout"]), state["structure"], state["shape"])
        if state["frozen"]:
            whole = whole.freeze()
        self._data, self._form, self._structure, self._cache = whole._data, whole._form, whole._structure, whole._cache

    def __repr__(self) -> str:
        opening, values = f"{type(self).__name__}(", "..."
        # A Rulebook has no data until its table is built. A debugger may ask after a device has failed.
        with contextlib.suppress(Exception):
            if math.prod(self._data.shape) <= MAX_FETCHED_FOR_REPR or self.place is CPU:
                values = printing.excerpt(kind_of(self.place).download(self.data), opening)
        return f"{opening}{values}, {self.meta}, place={self.place}{', frozen' if self.frozen else ''})"

    def __bool__(self) -> bool:
        if self._structure or math.prod(self.shape) != 1:
            raise InvalidArgumentError(
                f"only a dense tensor of one element has a truth value, and this is {self.meta}; "
                "to ask whether a tensor was given, write `is not None`"
            )
        return bool(self.numpy())

    __eq__ = _comparison(operator.eq)
    __ne__ = _comparison(operator.ne)
    __lt__ = _comparison(operator.lt)
    __le__ = _comparison(operator.le)
    __gt__ = _comparison(operator.gt)
    __ge__ = _comparison(operator.ge)
    __hash__ = object.__hash__


class _NoSuchMember(InvalidArgumentError, AttributeError):
    """Also an AttributeError, so that `hasattr` and debuggers can ask."""


def as_tensor(value: Any, name: str) -> Tensor:
    return value if isinstance(value, Tensor) else assemble(*locate(value, name))


def wrapped(value: Any) -> Any:
    """Make a Tensor of a NumPy array that needs no conversion, quickly. Return anything else as it is."""
    if type(value) is not ndarray:
        return value
    flags = value.flags
    form = form_of_array(value.shape, value.dtype, flags.c_contiguous and flags.aligned)
    return value if form is None else in_form(value, form)


def as_dense(value: Any, name: str) -> Tensor:
    dense = as_tensor(value, name)
    if dense.layout in STRUCTURED:
        raise InvalidArgumentError(f"{name} must be dense, got {dense.meta}")
    return dense


def assemble(
    data: Any,
    place: Place,
    layout: Layout = Layout.DENSE,
    structure: tuple[Tensor, ...] = (),
    sparse_shape: tuple[int, ...] = (),
) -> Tensor:
    """A Tensor from parts that are known to agree. Only the sparse axes of `sparse_shape` are read."""
    packed, shape = kind_of(place).is_packed(data), data.shape
    if layout in SPARSE:
        sparse_dims, nnz = structure[0]._form.meta.shape if layout is Layout.SPARSE_COO else (2, shape[0])
        form = form_of(sparse_shape[:sparse_dims] + shape[1:], data.dtype, layout, place, packed, nnz, sparse_dims)
    elif layout is Layout.RAGGED:
        sequences = tuple(level.shape[0] - 1 for level in structure)
        form = form_of(shape, data.dtype, layout, place, packed, None, 0, sequences)
    else:
        form = form_of(shape, data.dtype, layout, place, packed)
    return in_form(data, form, structure)


_blank_tensor = functools.partial(object.__new__, Tensor)


def in_form(data: Any, form: Form, structure: tuple[Tensor, ...] = ()) -> Tensor:
    new: Tensor = _blank_tensor()
    new._data = data
    new._form = form
    new._structure = structure
    new._cache = None
    return new


def as_expected(value: Any, form: Form) -> Tensor | None:
    """Wrap a value if it is a host array in exactly this form, which must be packed."""
    meta = form.meta
    if type(value) is ndarray and value.shape == meta.shape and value.dtype is meta.dtype and value.flags.carray:
        # This is `in_form`, without the cost of calling it.
        new: Tensor = _blank_tensor()
        new._data = value
        new._form = form
        new._structure = ()
        new._cache = None
        return new
    return None


def sealed(owned: Tensor) -> Tensor:
    """Freeze, in place, a tensor whose memory nobody else can write."""
    if owned.place is CPU:
        owned._data.flags.writeable = False
        # The flag can be set again on the array that owns the memory, but not on a view of it.
        owned._data = owned._data.view()
    owned._cache = {}
    if owned.place is not CPU and (guard := kind_of(owned.place).guard(owned._data)):
        owned._cache[GUARD] = guard
    return owned


def packed(value: Tensor) -> Tensor:
    return value if value._form.packed else value._copied(value.dtype)


def in_layout(value: Tensor, layout: Layout) -> Tensor:
    """A dense tensor transposed to `layout`, or just labelled if either side does not name its axes."""
    if value.layout is layout:
        return value
    data = value.data
    if axes := permutation(value.layout, layout):
        data = kind_of(value.place).copy(data, value.dtype, axes, value.place.device)
    return assemble(data, value.place, layout)


def same_content(first: Tensor, second: Tensor) -> bool:
    """Whether two frozen index tensors hold the same numbers. Their host copies are made once."""
    if first is second:
        return True
    if first.shape != second.shape:
        return False
    if first.place == second.place != CPU:
        # Only the last match is remembered, so that a repeated call does not wait for the device.
        matched: list[weakref.ref[Tensor]] = first.cached(same_content, list)
        if any(each() is second for each in matched) or kind_of(first.place).are_equal(first.data, second.data):
            matched[:] = [weakref.ref(second)]
            return True
    first, second = first.to(CPU), second.to(CPU)
    return first is second or bool(np.array_equal(first.data, second.data))
