"""Arranges an array of any usual shape as one row for each point."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from phikernels.datasets.scans.raw import WIDTHS, apparent_width, flags

COORDINATES = ("x", "y", "z")
# An array with more columns than this, and fewer rows than columns, is more likely transposed than not.
USUAL_WIDTH = 8


def as_rows(array: NDArray[Any], columns: int | None) -> tuple[NDArray[Any], str | None]:
    """Return the points, and a reason to doubt them if there is one."""
    if array.dtype.names:
        array = _from_records(array)
    if array.dtype.kind not in "iuf":
        raise ValueError(f"it must hold real numbers, got dtype {array.dtype}")
    if not array.size:
        raise ValueError("it holds no points")
    shape = list(array.shape)
    if array.ndim > 2:
        array = np.atleast_2d(array.squeeze())
    if array.ndim == 1 or (columns and array.size in array.shape):
        return _from_flat(array.ravel(), columns), None
    if array.ndim and _has_columns_first(array.shape, columns):
        array = np.moveaxis(array, 0, -1)
    if not array.ndim or array.shape[-1] < 3 or (array.ndim > 2 and array.shape[-1] not in (*WIDTHS, columns)):
        raise ValueError(f"its first or last axis must hold x, y, z and any other values of a point; got {shape}")
    rows = array.reshape(-1, array.shape[-1])
    count, width = rows.shape
    if columns not in (None, width):
        raise ValueError(f"neither end of its shape {shape} is the {columns} that --columns gives")
    if columns is None and width > max(count, USUAL_WIDTH):
        return rows, f"its shape {shape} was taken to have {width} values for each point; --columns N says how many"
    return rows, None


def _has_columns_first(shape: tuple[int, ...], columns: int | None) -> bool:
    if columns:
        return shape[0] == columns != shape[-1]
    return shape[0] in WIDTHS and shape[-1] > WIDTHS[-1]


def _from_flat(values: NDArray[Any], columns: int | None) -> NDArray[Any]:
    if columns is None or len(values) % columns:
        width = apparent_width(values)
        advice = f"they look like rows of {width}, so try {flags(width)}" if width else "--columns N gives a row's size"
        raise ValueError(f"it is a flat array of {len(values):,} values; {advice}")
    return values.reshape(-1, columns)


def _from_records(records: NDArray[Any]) -> NDArray[Any]:
    """Put the fields x, y and z first, as ROS and PLY readers name them, and then the other fields that are numbers."""
    fields = {name.lower(): records[name].ravel() for name in records.dtype.names or () if not records.dtype[name].ndim}
    numbers = {name: field for name, field in fields.items() if field.dtype.kind in "iuf"}
    if not numbers.keys() >= set(COORDINATES):
        raise ValueError(f"its records must have numbers named x, y and z, got the fields {records.dtype.names}")
    coordinates = [numbers.pop(name) for name in COORDINATES]
    return np.stack([*coordinates, *numbers.values()], axis=1)
