"""Builds sparse and ragged tensors. Their structure is checked here, once, and frozen."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phikernels.core import attributes
from phikernels.core.devices import CPU, Place
from phikernels.core.dtypes import INDEX_DTYPES, can_index
from phikernels.core.layouts import Layout
from phikernels.core.limits import MAX_CELLS, MAX_EXTENT, MAX_ROWS, require_within
from phikernels.errors import InvalidArgumentError
from phikernels.registry.places import kind_of
from phikernels.tensors.base import Tensor, as_dense, assemble, sealed
from phikernels.tensors.sites import expand_rows, find_repeat, merge_repeats


def sparse_coo(
    indices: Any, values: Any, shape: Sequence[int], *, duplicates: str = "error", check: bool = True
) -> Tensor:
    """Build a sparse tensor with `values[i]` at the site `indices[:, i]`. Rows keep their order.

    A repeated site is an error, or with `duplicates="sum"` is merged into its first row.
    `check=False` is for kernels that made the sites themselves. Frozen `indices` are shared, with their rulebooks.
    """
    merge = attributes.choice("duplicates", duplicates, ("error", "sum")) == "sum"
    sites, stored = _integers(indices, "indices"), as_dense(values, "values")
    shape = _sparse_shape(shape, sites, stored)
    grid, place = shape[: sites.shape[0]], _common_place(stored, [sites], "indices")
    sites = sites.freeze()
    if attributes.flag("check", check) or merge:
        repeat = sites.cached((sparse_coo, grid), lambda: _find_repeat(sites, grid), evictable=True)
        if repeat and not merge:
            raise InvalidArgumentError(f"indices: {repeat}; pass duplicates='sum' to merge them")
        if repeat:
            unique, totals = merge_repeats(sites.numpy(), stored.numpy(), grid)
            sites, stored = assemble(unique, CPU).freeze(), assemble(totals, CPU)
    if sites.dtype not in INDEX_DTYPES:
        sites = sites.astype(np.int64)
    return assemble(stored.to(place).data, place, Layout.SPARSE_COO, (sites.to(place),), shape)


def sparse_csr(crows: Any, cols: Any, values: Any, shape: Sequence[int], *, duplicates: str = "error") -> Tensor:
    """Build a sparse matrix whose row `i` has `values[k]` in column `cols[k]`, for `k` in `crows[i]:crows[i + 1]`.

    Entries keep their order, and a row's columns need not be sorted. `duplicates` is as for `sparse_coo`.
    """
    merge = attributes.choice("duplicates", duplicates, ("error", "sum")) == "sum"
    pointers, columns, stored = _integers(crows, "crows"), _integers(cols, "cols"), as_dense(values, "values")
    shape, place = _extents(shape), _common_place(stored, [pointers, columns], "crows or cols")
    if len(shape) < 2 or pointers.shape != (shape[0] + 1,) or columns.ndim != 1:
        raise InvalidArgumentError(
            f"a CSR matrix needs a shape of at least two axes, crows of [rows + 1] and cols of [nnz]; got shape "
            f"{shape}, crows {pointers.meta} and cols {columns.meta}"
        )
    if stored.shape != (wanted := (*columns.shape, *shape[2:])):
        raise InvalidArgumentError(f"values must have shape {wanted} to go with cols and shape, got {stored.shape}")
    require_within(f"the number of cells in shape {shape}", shape[0] * shape[1], MAX_CELLS)
    require_within("the number of entries in cols", wanted[0], MAX_ROWS)
    pointers, columns = _level(pointers, "crows", wanted[0]), columns.freeze()

    def sites() -> NDArray[Any]:
        return expand_rows(pointers.numpy(), columns.numpy())

    key = sparse_csr, pointers, shape[1]
    if repeat := columns.cached(key, lambda: find_repeat(sites(), shape[:2], "cols"), evictable=True):
        if not merge:
            raise InvalidArgumentError(f"cols: {repeat}; pass duplicates='sum' to merge them")
        (rows, unique), totals = merge_repeats(sites(), stored.numpy(), shape[:2])
        return sparse_csr(np.searchsorted(rows, np.arange(shape[0] + 1)), unique, totals, shape).to(place)
    if columns.dtype not in INDEX_DTYPES:
        columns = columns.astype(np.int64)
    return assemble(stored.to(place).data, place, Layout.SPARSE_CSR, (pointers.to(place), columns.to(place)), shape)


def _find_repeat(sites: Tensor, grid: tuple[int, ...]) -> str | None:
    return None if kind_of(sites.place).frozen_sites_are_valid(sites, grid) else find_repeat(sites.numpy(), grid)


def _integers(value: Any, name: str) -> Tensor:
    integers = as_dense(value, name)
    if not can_index(integers.dtype, integers.shape):
        raise InvalidArgumentError(f"{name} must be integers, got {integers.dtype}")
    return integers


def _common_place(values: Tensor, structure: Sequence[Tensor], name: str) -> Place:
    devices = {part.place for part in (values, *structure)} - {CPU}
    if len(devices) > 1:
        raise InvalidArgumentError(f"values and {name} are on different devices: {', '.join(sorted(devices))}")
    return devices.pop() if devices else CPU


def _extents(given: Any) -> tuple[int, ...]:
    if not np.iterable(given):
        raise InvalidArgumentError(f"shape must be a sequence of integers, got {given!r}")
    extents = []
    for extent in given:
        is_right = type(extent) is int and 0 <= extent <= MAX_EXTENT
        extents.append(extent if is_right else attributes.integer("an extent of shape", extent, 0, MAX_EXTENT))
    return tuple(extents)


def _sparse_shape(given: Any, sites: Tensor, values: Tensor) -> tuple[int, ...]:
    shape = _extents(given)
    if sites.ndim != 2 or not 1 <= sites.shape[0] <= len(shape):
        raise InvalidArgumentError(f"indices must be [sparse dims, nnz] for shape {shape}, got {sites.meta}")
    sparse_dims, nnz = sites.shape
    if values.shape != (wanted := (nnz, *shape[sparse_dims:])):
        raise InvalidArgumentError(
            f"values must have shape {wanted} to go with indices {sites.shape} and shape {shape}, got {values.shape}"
        )
    require_within("the number of sites in indices", nnz, MAX_ROWS)
    require_within(f"the number of cells in shape {shape}", math.prod(shape[:sparse_dims]), MAX_CELLS)
    return shape


def ragged(values: Any, *, offsets: Any = None, lengths: Any = None) -> Tensor:
    """Build sequences of rows of `values`, given by their `offsets` or by their `lengths`.

    Either is one level, or a list of levels, outermost first, each of which groups the sequences of the next.
    """
    if (offsets is None) == (lengths is None):
        raise InvalidArgumentError("ragged: give exactly one of offsets and lengths")
    name, given = ("lengths", lengths) if offsets is None else ("offsets", offsets)
    stored = as_dense(values, "values")
    if not stored.ndim:
        raise InvalidArgumentError("values must have at least one axis, got a scalar")
    require_within("the number of rows in values", stored.shape[0], MAX_ROWS)
    is_nested = isinstance(given, list | tuple) and len(given) > 0 and _is_level(given[0])
    parts = [_integers(level, name) for level in (given if is_nested else [given])]
    place = _common_place(stored, parts, name)
    levels: list[Tensor] = []
    for part in reversed(parts):
        rows = levels[0].shape[0] - 1 if levels else stored.shape[0]
        levels.insert(0, _level(part, name, rows).to(place))
    return assemble(stored.to(place).data, place, Layout.RAGGED, tuple(levels))


def _is_level(item: Any) -> bool:
    return isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0


def _level(given: Tensor, name: str, rows: int) -> Tensor:
    """One level as frozen int64 offsets, which cover `rows` rows or inner sequences."""
    if given.ndim != 1:
        raise InvalidArgumentError(f"each level of {name} must have one axis, got {given.meta}")
    require_within(f"the size of {name}", given.shape[0], MAX_ROWS)
    kind = kind_of(given.place)
    if name == "lengths":
        sums = kind.offsets_from(given.data)
        if sums is not None and kind.offsets_are_valid(sums, rows):
            return sealed(assemble(sums, given.place))
        given = _offsets_from(given.numpy(), rows)
    level = given.freeze()

    def check() -> None:
        if not kind_of(level.place).offsets_are_valid(level.data, rows):
            _check_offsets(name, level.numpy(), rows)

    level.cached((ragged, rows), check)
    return level.astype(np.int64)


def _offsets_from(lengths: NDArray[Any], rows: int) -> Tensor:
    # Each length is bounded first, so that their sum cannot wrap round to the right total.
    if (wrong := np.flatnonzero((lengths < 0) | (lengths > rows))).size:
        raise InvalidArgumentError(f"lengths[{wrong[0]}] is {lengths[wrong[0]]}, but must be from 0 to {rows}")
    offsets = np.concatenate([[0], np.cumsum(lengths.astype(np.int64))])
    if offsets[-1] != rows:
        raise InvalidArgumentError(f"lengths must add up to {rows}, got {offsets[-1]}")
    return assemble(offsets, CPU)


def _check_offsets(name: str, offsets: NDArray[Any], rows: int) -> None:
    if not offsets.size or offsets[0] != 0:
        raise InvalidArgumentError(f"{name} must start at 0, got {offsets[0] if offsets.size else 'none'}")
    if (drops := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
        at = drops[0] + 1
        raise InvalidArgumentError(f"{name} must not decrease: {name}[{at}] is {offsets[at]}, after {offsets[at - 1]}")
    if offsets[-1] != rows:
        raise InvalidArgumentError(f"{name} must end at {rows}, got {offsets[-1]}")
