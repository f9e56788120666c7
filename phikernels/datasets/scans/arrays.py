"""Arranges an array of any usual shape, or named fields, as one row for each point."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phikernels.datasets.scans.raw import WIDTHS, advice

COORDINATES = ("x", "y", "z")
# An axis of such a length could hold a point's values wherever it stands.
USUAL_WIDTHS = range(3, 9)


def as_rows(array: NDArray[Any], columns: int | None) -> NDArray[Any]:
    if array.dtype.names:
        return from_fields(fields_of(array), columns)
    if array.dtype.kind not in "iuf":
        raise ValueError(f"it must hold real numbers, got dtype {array.dtype}")
    if not array.size:
        raise ValueError("it holds no points")
    shape = list(array.shape)
    if array.ndim > 2:
        array = np.atleast_2d(array.squeeze())
    if array.ndim == 1 or (columns and array.size in array.shape):
        if columns is None or array.size % columns:
            raise ValueError(f"it is a flat array of {array.size:,} values; {advice(array.tobytes(), array.dtype)}")
        return array.reshape(-1, columns)
    axis = _stated_axis(array.shape, columns, shape) if columns else _evident_axis(array.shape, shape)
    return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])


def _stated_axis(shape: tuple[int, ...], columns: int, stored: list[int]) -> int:
    if columns not in shape:
        raise ValueError(f"no axis of its shape {stored} is the {columns} that --columns gives")
    return -1 if shape[-1] == columns else shape.index(columns)


def _evident_axis(shape: tuple[int, ...], stored: list[int]) -> int:
    """Find the axis that holds a point's values: the last, unless only the first is short enough."""
    if len(shape) == 2 and shape[1] in (WIDTHS if shape[1] <= shape[0] else USUAL_WIDTHS if shape[0] < 3 else ()):
        return -1
    if len(shape) > 2 and shape[-1] in WIDTHS and (shape[-1] in USUAL_WIDTHS or shape[0] not in USUAL_WIDTHS):
        return -1
    # A range image may have 16 beams.
    if shape and shape[0] in WIDTHS and shape[-1] > WIDTHS[-1] and not set(shape[1:]) & set(WIDTHS[:-1]):
        return 0
    raise ValueError(
        f"it is not clear which axis holds x, y, z and any other values of a point; got {stored}. "
        "Give that axis's length with --columns (in Python, columns=)"
    )


def fields_of(records: NDArray[Any]) -> dict[str, NDArray[Any]]:
    return {name: records[name].ravel() for name in records.dtype.names or () if not records.dtype[name].ndim}


def from_fields(fields: Mapping[str, NDArray[Any]], columns: int | None) -> NDArray[Any]:
    """Put the fields x, y and z first, and then the other fields that are numbers, in their order."""
    numbers = {name.lower(): field for name, field in fields.items() if field.dtype.kind in "iuf"}
    if not numbers.keys() >= set(COORDINATES):
        raise ValueError(f"its records must have numbers named x, y and z, got the fields {list(fields)}")
    coordinates = [numbers.pop(name) for name in COORDINATES]
    points = np.stack([*coordinates, *numbers.values()], axis=1)
    if not len(points):
        raise ValueError("it holds no points")
    if columns not in (None, points.shape[1]):
        raise ValueError(f"it states that a point has {points.shape[1]} values, not the {columns} that --columns gives")
    return points
