"""Finds a sparse tensor's rows by their cells, and checks its sites. A cell is a site's number in the grid."""

from typing import Any, NamedTuple

import numpy as np

import phikernels as phi
from phikernels import Tensor
from phikernels_cuda import runtime
from phikernels_cuda.primitives.common import INDICES, kept
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import Program, constant

PROGRAM = Program("primitives/cells", INDICES)
MOST_AXES = constant("primitives/cells.cuh", "MOST_AXES")


class CellTable(NamedTuple):
    cells: Array | None
    entries: Array | None
    slots: int


class Grid(NamedTuple):
    axes: int
    extent: tuple[int, ...]

    @classmethod
    def of(cls, extents: tuple[int, ...]) -> "Grid":
        return cls(len(extents), extents + (1,) * (MOST_AXES - len(extents)))


def cell_table(sites: Tensor, grid: tuple[int, ...]) -> CellTable:
    return _hashed(sites, grid)[0]


def hash_sites(sites: Array, pitch: int, grid: tuple[int, ...], faults: Array) -> CellTable:
    """Hash sites whose axes are `pitch` elements apart. Those that are repeated or outside the grid add to `faults`."""
    launch, rows = PROGRAM(sites.dtype), sites.shape[1]
    table = CellTable(runtime.empty(rows, np.int64), runtime.zeros(2 * rows, np.int32), 2 * rows)
    launch("flatten", rows, Grid.of(grid), sites, pitch, rows, table.cells)
    launch("insert_cells", rows, table, rows, faults)
    return table


def _hashed(sites: Tensor, grid: tuple[int, ...]) -> tuple[CellTable, Array]:
    def build() -> tuple[CellTable, Array]:
        faults = runtime.zeros(1, np.int32)
        return hash_sites(sites.data, sites.shape[1], grid, faults), faults

    return kept(sites, ("cells", grid), build)


def _last_valid_grid(sites: Tensor) -> list[tuple[int, ...]]:
    """Return a list of at most one grid. It is never evicted, since to learn it again would cost a wait."""
    return sites.cached(_last_valid_grid, list)


def are_valid(sites: Tensor, grid: tuple[int, ...]) -> bool:
    """Tell whether the sites are distinct and within the grid. The host waits once for each set of sites."""
    if grid not in _last_valid_grid(sites):
        if runtime.download(_hashed(sites, grid)[1])[0]:
            return False
        _last_valid_grid(sites)[:] = [grid]
    return True


def require_valid(sites: Tensor, grid: tuple[int, ...]) -> None:
    """Raise for bad sites that were built with `check=False`. The check on the host names the row."""
    if not are_valid(sites, grid):
        phi.sparse_coo(sites.numpy(), np.empty((sites.shape[1], 0)), (*grid, 0))


def sites_at(cells: Array, grid: tuple[int, ...], dtype: Any) -> Tensor:
    """Return the frozen sites of distinct cells. They are recorded as valid, so no later call waits to check them."""
    sites = runtime.empty((len(grid), cells.size), dtype)
    PROGRAM(dtype)("unflatten", cells.size, Grid.of(grid), cells, cells.size, sites)
    frozen = phi.tensor(sites).freeze()
    _last_valid_grid(frozen).append(grid)
    return frozen
