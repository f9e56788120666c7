"""Checks and merges the sites of a sparse tensor, as a NumPy array `[sparse dims, nnz]`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from phikernels.core.dtypes import is_floating
from phikernels.errors import OutOfRangeError


def _flatten(sites: NDArray[Any], grid: tuple[int, ...]) -> NDArray[np.int64]:
    cells: NDArray[np.int64] = sites[0].astype(np.int64)
    for coordinates, extent in zip(sites[1:], grid[1:], strict=True):
        cells *= extent
        np.add(cells, coordinates, out=cells, dtype=np.int64, casting="unsafe")
    return cells


def expand_rows(crows: NDArray[Any], cols: NDArray[Any]) -> NDArray[Any]:
    """Return the sites of a CSR matrix."""
    return np.stack([np.repeat(np.arange(len(crows) - 1), np.diff(crows)), cols], dtype=np.int64, casting="unsafe")


def find_repeat(sites: NDArray[Any], grid: tuple[int, ...], name: str = "indices") -> str | None:
    """Describe a site that occurs twice, if any does. A site outside the grid is an error."""
    if not sites.size:
        return None
    if sites.min() < 0 or any(int(top) >= extent for top, extent in zip(sites.max(axis=1), grid, strict=True)):
        row = int(((sites < 0) | (sites >= np.array(grid)[:, None])).any(axis=0).argmax())
        raise OutOfRangeError(f"{name}: row {row} has the site {sites[:, row].tolist()}, outside the grid {grid}")
    cells = _flatten(sites, grid)
    if (cells[1:] > cells[:-1]).all():
        return None
    ordered = np.sort(cells)
    repeats = ordered[1:][ordered[1:] == ordered[:-1]]
    if not repeats.size:
        return None
    first, second = np.flatnonzero(cells == repeats[0])[:2]
    return f"rows {first} and {second} are duplicates of the site {sites[:, first].tolist()}"


def merge_repeats(
    sites: NDArray[Any], values: NDArray[Any], grid: tuple[int, ...]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each site once, in the order of its first row, with the sum of its values."""
    _, first_rows, groups = np.unique(_flatten(sites, grid), return_index=True, return_inverse=True)
    totals = np.zeros((len(first_rows), *values.shape[1:]), np.float64 if is_floating(values.dtype) else values.dtype)
    order = np.argsort(first_rows)
    with np.errstate(all="ignore"):
        np.add.at(totals, groups, values.astype(totals.dtype))
        return sites[:, first_rows[order]], totals[order].astype(values.dtype)
