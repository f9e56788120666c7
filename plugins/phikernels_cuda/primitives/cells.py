"""Finds a sparse tensor's rows by their cells, and checks its sites. A cell is a site's number in the grid."""

from typing import Any, NamedTuple

import numpy as np

import phikernels as phi
from phikernels import Tensor
from phikernels_cuda import runtime
from phikernels_cuda.primitives.common import INDICES, kept
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import Program

PROGRAM = Program("primitives/cells", INDICES)


class CellTable(NamedTuple):
    cells: Array | None
    entries: Array | None
    slots: int


class Grid(NamedTuple):
    extent: tuple[int, ...]


def cell_table(sites: Tensor, grid: tuple[int, ...]) -> CellTable:
    return _hashed(sites, grid)[0]


def _hashed(sites: Tensor, grid: tuple[int, ...]) -> tuple[CellTable, Array]:
    """Return the table, and on the device the number of sites that are repeated or outside the grid."""

    def build() -> tuple[CellTable, Array]:
        launch, rows = PROGRAM(sites.dtype), sites.shape[1]
        cells, faults = runtime.empty(rows, np.int64), runtime.zeros(1, np.int32)
        table = CellTable(cells, runtime.zeros(2 * rows, np.int32), 2 * rows)
        launch("flatten", rows, Grid(grid), sites.data, rows, cells)
        launch("insert_cells", rows, table, rows, faults)
        return table, faults

    return kept(sites, ("cells", grid), build)


def are_valid(sites: Tensor, grid: tuple[int, ...]) -> bool:
    """Tell whether the sites are distinct and within the grid. The host waits once for each set of sites."""
    return sites.cached((are_valid, grid), lambda: not runtime.download(_hashed(sites, grid)[1])[0])


def require_valid(sites: Tensor, grid: tuple[int, ...]) -> None:
    """Raise for bad sites that were built with `check=False`. The check on the host names the row."""
    if not are_valid(sites, grid):
        phi.sparse_coo(sites.numpy(), np.empty((sites.shape[1], 0)), (*grid, 0))


def sites_at(cells: Array, grid: tuple[int, ...], dtype: Any) -> Tensor:
    """Return the frozen sites of distinct cells. They are recorded as valid, so no later call waits to check them."""
    sites = runtime.empty((4, cells.size), dtype)
    PROGRAM(dtype)("unflatten", cells.size, Grid(grid), cells, cells.size, sites)
    frozen = phi.tensor(sites).freeze()
    frozen.cached((are_valid, grid), lambda: True)
    return frozen
