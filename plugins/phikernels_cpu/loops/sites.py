"""Between coordinates and flat cell numbers, and from cells to their ranks."""

import math

from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.simd.bits import count_ones
from phikernels_cpu.simd.compiler import Loop


@Loop
def flatten(sites: Array, axes: int, count: int, grids: Array, cells: Array) -> tuple[bool, bool]:
    """Number the sites in the second of two grids. Return whether all are inside the first, and whether they ascend."""
    inside, ascending = True, True
    for row in range(count):
        cells[row] = 0
    for axis in range(axes):
        extent, padded = grids[axis], grids[axes + axis]
        for row in range(count):
            coordinate = sites[axis * count + row]
            inside &= (coordinate >= 0) & (coordinate < extent)
            cells[row] = cells[row] * padded + coordinate
    for row in range(1, count):
        ascending &= cells[row] > cells[row - 1]
    return inside, ascending


@Loop
def unflatten(cells: Array, count: int, grid: Array, axes: int, sites: Array, first: int, last: int) -> None:
    width, row = grid[axes - 1], first
    # The cells ascend, so most are on the same line as the one before, and need no division.
    while row < last:
        line, start = cells[row] // width, row
        while row < last and cells[row] - line * width < width:
            sites[(axes - 1) * count + row] = cells[row] - line * width
            row += 1
        for axis in range(axes - 2, -1, -1):
            line, coordinate = divmod(line, grid[axis])
            for each in range(start, row):
                sites[axis * count + each] = coordinate


@Loop
def mark_cells(cells: Array, count: int, words: Array, word_count: int, before: Array) -> int:
    """Set each cell's bit in `words`, and count the bits that are set `before` each word. Return their total."""
    for at in range(count):
        words[cells[at] >> 6] |= 1 << (cells[at] & 63)
    total = 0
    for word in range(word_count):
        before[word] = total
        total += count_ones(words[word])
    return total


@Loop
def rank_marked(
    cells: Array, words: Array, before: Array, ranks: Array, distinct: Array, first: int, last: int
) -> None:
    for at in range(first, last):
        cell = cells[at]
        rank = ranks[at] = before[cell >> 6] + count_ones(words[cell >> 6] & ~(-1 << (cell & 63)))
        # Other threads may write this element too, and they write the same value.
        distinct[rank] = cell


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
