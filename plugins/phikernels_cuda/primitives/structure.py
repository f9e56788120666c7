"""Checks offsets and rulebook tables, and makes tensors dense, with no copy to the host. A check waits once."""

from typing import NamedTuple

import numpy as np

from phikernels_cuda import runtime
from phikernels_cuda.primitives import cells
from phikernels_cuda.primitives.common import width_of
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import Program, divide_up

PROGRAM = Program("primitives/structure")


class RowCopy(NamedTuple):
    source: Array
    target: Array
    rows: int
    row_bytes: int


def _as_int64(integers: Array) -> Array:
    return (
        integers if integers.dtype == np.int64 and integers.flags.c_contiguous else integers.astype(np.int64, order="C")
    )


def _passes(check: str, threads: int, *arguments: Array | int) -> bool:
    faults = runtime.zeros(1, np.int32)
    PROGRAM()(check, threads, *arguments, faults)
    return not runtime.download(faults)[0]


def offsets_are_valid(offsets: Array, rows: int) -> bool:
    return offsets.size > 0 and _passes("check_offsets", offsets.size, _as_int64(offsets), offsets.size, rows)


def is_sorted(integers: Array) -> bool:
    return _passes("check_sorted", integers.size, _as_int64(integers), integers.size)


def offsets_from(lengths: Array) -> Array:
    offsets = runtime.zeros(lengths.size + 1, np.int64)
    offsets[1:] = runtime.cumulative(_as_int64(lengths))
    return offsets


def are_equal(first: Array, second: Array) -> bool:
    return _passes("check_equal", first.size, _as_int64(first), _as_int64(second), first.size)


def table_is_valid(table: Array, taps: int, in_rows: int, out_rows: int) -> bool:
    """Check each side's (tap, row) as if it were a site: within its grid, and not repeated."""
    wide, pairs, faults = _as_int64(table), table.shape[1], runtime.zeros(1, np.int32)
    for side, rows in enumerate((in_rows, out_rows), 1):
        cells.hash_sites(wide, side * pairs, (taps, rows), faults)
    return not runtime.download(faults)[0]


def place_rows(values: Array, places: Array, shape: tuple[int, ...]) -> Array:
    """Return zeros of `shape`, with each row of `values` at its own place, which counts in rows."""
    copy = RowCopy(values, runtime.zeros(shape, values.dtype), places.size, width_of(values) * values.dtype.itemsize)
    PROGRAM()("place_rows", copy.rows * divide_up(copy.row_bytes, 16), copy, places)
    return copy.target


def pad_sequences(values: Array, offsets: Array, shape: tuple[int, ...]) -> Array:
    places = runtime.empty(values.shape[0], np.int64)
    PROGRAM()("find_padded_rows", places.size, offsets, shape[0], places.size, shape[1], places)
    return place_rows(values, places, shape)
