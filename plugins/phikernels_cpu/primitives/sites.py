"""Sorts and numbers the cells of a grid. Time and memory follow the number of cells given, never the grid's size."""

from typing import Any

import numpy as np

import phikernels as phi
from phikernels import Context, Tensor
from phikernels_cpu import loops
from phikernels_cpu.primitives import segments
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.threads import run_range


def sort_cells(ctx: Context, cells: Array, limit: int) -> Array:
    """Sort int64 `cells`, which are at most `limit`, in place. Returns the stable order, as a Segments' members."""
    count = len(cells)
    order, position_bits = segments.new_members(count), count.bit_length()
    if limit.bit_length() + position_bits > 63:
        order[:count] = np.argsort(cells, kind="stable")
        cells[:] = cells[order[:count]]
        return order
    # Sorting values that carry their own positions is several times as fast as an argsort.
    run_range(ctx, loops.sites.tag_positions.over_range(cells, position_bits), count, count)
    cells.sort()
    run_range(ctx, loops.sites.untag_positions.over_range(cells, position_bits, order), count, count)
    return order


def sites_of(ctx: Context, cells: Array, grid: tuple[int, ...], dtype: Any) -> Tensor:
    """The frozen (batch, z, y, x) of ascending cells."""
    sites = np.empty((4, len(cells)), dtype)
    run_range(ctx, loops.sites.unflatten.over_range(cells, len(cells), grid, sites), len(cells), sites.size)
    return phi.tensor(sites).freeze()
