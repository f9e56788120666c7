"""Between coordinates and flat cell numbers, and from sorted cells to their ranks."""

import math

from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.simd.compiler import Loop


@Loop
def flatten(
    sites: Array, count: int, grid: tuple[int, ...], padded: tuple[int, ...], cells: Array, first: int, last: int
) -> tuple[bool, bool]:
    """Number the sites in the `padded` grid. Return whether all are inside `grid`, and whether they ascend."""
    inside, ascending = True, True
    for row in range(first, last):
        cell = 0
        for axis in range(4):
            coordinate = sites[axis * count + row]
            inside &= (coordinate >= 0) & (coordinate < grid[axis])
            cell = cell * padded[axis] + coordinate
        cells[row] = cell
    for row in range(first + 1, last):
        ascending &= cells[row] > cells[row - 1]
    return inside, ascending


@Loop
def unflatten(cells: Array, count: int, grid: tuple[int, ...], sites: Array, first: int, last: int) -> None:
    line_start, line = 0, (0, 0, 0)
    for row in range(first, last):
        # The cells ascend, so most are on the same line as the one before, and need no division.
        if cells[row] - line_start >= grid[3]:
            lines = cells[row] // grid[3]
            planes, y = divmod(lines, grid[2])
            line_start, line = lines * grid[3], (planes // grid[1], planes % grid[1], y)
        sites[row], sites[count + row], sites[2 * count + row] = line
        sites[3 * count + row] = cells[row] - line_start


@Loop
def tag_positions(cells: Array, position_bits: int, first: int, last: int) -> None:
    for position in range(first, last):
        cells[position] = cells[position] << position_bits | position


@Loop
def untag_positions(cells: Array, position_bits: int, order: Array, first: int, last: int) -> None:
    for at in range(first, last):
        order[at] = cells[at] & ((1 << position_bits) - 1)
        cells[at] >>= position_bits


@Loop
def rank_cells(
    cells: Array, order: Array, ranks: Array, distinct: Array, ends: Array, before: int, first: int, last: int
) -> None:
    """Give `ranks[order[i]]` the rank of the sorted `cells[i]`, and note each rank's cell and where it ends.

    A new cell starts at `first`, and `before` distinct ones precede it.
    """
    rank, previous = before - 1, -1
    for at in range(first, last):
        cell = cells[at]
        rank += cell != previous
        ranks[order[at]], distinct[rank], ends[rank], previous = rank, cell, at + 1, cell


@Loop
def locate_points(
    points: Array,
    width: int,
    origin: tuple[float, ...],
    voxel_size: tuple[float, ...],
    grid: tuple[int, ...],
    cells: Array,
    first: int,
    last: int,
) -> None:
    """Find each point's cell. One that is outside the grid gets the number after the last cell."""
    for point in range(first, last):
        cell, inside = 0, True
        for axis in range(3):
            position = (points[point * width + 2 - axis] - origin[2 - axis]) / voxel_size[2 - axis]
            # A NaN fails both comparisons.
            inside &= (position >= 0) & (position < grid[axis])
            cell = cell * grid[axis] + (math.floor(position) if inside else 0)
        cells[point] = cell if inside else grid[0] * grid[1] * grid[2]
