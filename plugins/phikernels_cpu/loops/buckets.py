"""Numbers voxels in the order in which points reach them, with a hash table, so that memory follows the points."""

from typing import NamedTuple

import numpy as np

from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.simd.compiler import Loop, inlined

# 2**64 divided by the golden ratio.
SPREAD = np.uint64(0x9E3779B97F4A7C15)


class Space(NamedTuple):
    """A grid, with its slowest axis first. `sizes` and `origin` have the points' dtype, in which cells are computed."""

    sizes: Array
    origin: Array
    extents: Array
    axes: int


class Table(NamedTuple):
    """Each of the `2**slot_bits` slots holds a voxel's number plus one, or 0. `cells` has each voxel's cell."""

    slots: Array
    slot_bits: int
    cells: Array


@inlined
def _slot_of(table: Table, cell: int) -> int:
    """Find the slot that holds `cell`, or else the empty one where it belongs."""
    # After one multiplication alone, some evenly spaced cells would still fill one run of slots.
    mixed = np.uint64(cell) * SPREAD
    slot = int(np.int64((mixed ^ mixed >> np.uint64(32)) * SPREAD >> np.uint64(64 - table.slot_bits)))
    while table.slots[slot] and table.cells[table.slots[slot] - 1] != cell:
        slot = (slot + 1) & ((1 << table.slot_bits) - 1)
    return slot


@Loop
def number_voxels(
    points: Array, count: int, width: int, space: Space, table: Table, most: int, sites: Array, rows: Array
) -> int:
    """Give each point its voxel or -1, and return the number of voxels. `sites` needs a spare row."""
    found = 0
    for point in range(count):
        cell, inside = 0, True
        for axis in range(space.axes):
            along = (points[point * width + space.axes - 1 - axis] - space.origin[axis]) / space.sizes[axis]
            # A NaN fails both comparisons.
            inside &= (along >= 0) & (along < space.extents[axis])
            coordinate = int(along) if inside else 0
            cell = cell * space.extents[axis] + coordinate
            sites[found * space.axes + axis] = coordinate
        rows[point] = -1
        if inside:
            slot = _slot_of(table, cell)
            if not table.slots[slot] and found < most:
                table.cells[found] = cell
                found += 1
                table.slots[slot] = found
            rows[point] = table.slots[slot] - 1
    return found


@Loop
def fill_voxels(
    points: Array, count: int, width: int, rows: Array, max_points: int, voxels: Array, counts: Array
) -> None:
    for point in range(count):
        voxel = rows[point]
        if voxel >= 0 and counts[voxel] < max_points:
            start = (voxel * max_points + counts[voxel]) * width
            counts[voxel] += 1
            for column in range(width):
                voxels[start + column] = points[point * width + column]
