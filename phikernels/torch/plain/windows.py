"""Builds rulebooks inside a graph, once for each set of sites and geometry, and in memory that ignores the grid's size.

A rulebook is a list of `Pairs`, or a table of readings: for each tap and output, 1 + the input's row, or else 0.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phikernels.core.geometry import Geometry
from phikernels.torch.memory.per_trace import per_trace
from phikernels.torch.plain.indexing import (
    checked,
    count_below,
    distinct,
    full,
    keys_of,
    numbers,
    positions_of,
    starts_of_runs,
    take,
    unsorted,
)


class Pairs(NamedTuple):
    taps: Tensor
    inputs: Tensor
    outputs: Tensor

    def table(self) -> Tensor:
        return torch.stack(self).int()

    def reversed(self) -> "Pairs":
        return Pairs(self.taps, self.outputs, self.inputs)

    def readings(self, volume: int, size: Any) -> Tensor:
        """Return the `[volume, size]` table of readings."""
        cells = self.inputs.new_zeros(volume * size).scatter(0, self.taps * size + self.outputs, self.inputs + 1)
        return cells.view(volume, -1)


def geometry_of(grid: Sequence[Any], kernel_sizes: Sequence[Any], **window: Any) -> Geometry:
    """The windows are constants of the graph, while the grid may be symbolic."""
    paddings, dilations, strides = (tuple(map(int, window.pop(name))) for name in ("paddings", "dilations", "strides"))
    return Geometry(tuple(grid), tuple(map(int, kernel_sizes)), paddings, dilations, strides, **window)


def inside(sites: Tensor, grid: Sequence[Any]) -> Tensor:
    """Return the sites as int64, or fail if one is outside the grid."""
    sites = sites.long()
    is_wrong = (sites < 0) | (sites >= torch.cat([full(1, extent, sites) for extent in grid])[:, None])
    return checked(sites, is_wrong, "a site is outside the grid")


@per_trace
def _checked_sites(sites: Tensor, grid: Sequence[Any]) -> tuple[Sequence[Tensor], Tensor]:
    """Return the coordinates of distinct sites in the grid, and the order that sorts them."""
    sites = inside(sites, grid)
    ordered, order = torch.sort(keys_of(_rows(sites), grid))
    return _rows(checked(sites, ~starts_of_runs(ordered), "a site is repeated")), order


def _rows(matrix: Tensor) -> list[Tensor]:
    return [matrix[row] for row in range(int(matrix.shape[0]))]


@per_trace
def slide(sites: Tensor, geometry: Geometry) -> tuple[Tensor, Pairs]:
    """Return the output's sites, and the pairs in the order of their taps and then their inputs."""
    if geometry.subm:
        # A centred window is symmetric: what an output reads through a tap, it writes through the opposite one.
        writes = submanifold_readings(sites, geometry).flip(0)
        taps, inputs = _rows(positions_of(writes > 0).T)
        return sites, Pairs(taps, inputs, take(writes.flatten(), taps * sites.shape[1] + inputs) - 1)
    (samples, *coordinates), _ = _checked_sites(sites, geometry.grid)
    reached, lands = [], torch.ones_like(samples, dtype=torch.bool)
    for axis, coordinate in enumerate(coordinates):
        cells, is_valid = _reach(coordinate, geometry, axis)
        reached.append(cells.flatten())
        lands = lands.unsqueeze(-2) & is_valid
    *steps, inputs = _rows(positions_of(lands).T)
    found = [take(cells, step * sites.shape[1] + inputs) for cells, step in zip(reached, steps, strict=True)]
    found.insert(0, take(samples, inputs))
    examples, outputs = distinct(keys_of(found, geometry.out_grid))
    out_sites = torch.stack([take(each, examples) for each in found])
    pairs = Pairs(keys_of(steps, geometry.kernel_sizes), inputs, outputs)
    return out_sites.int() if sites.dtype == torch.int32 else out_sites, pairs


def _reach(coordinate: Tensor, geometry: Geometry, axis: int) -> tuple[Tensor, Tensor]:
    """On one axis, return the output that each tap takes each site to, and whether there is such an output."""
    stride, extent = geometry.strides[axis], geometry.out_grid[axis + 1]
    shifts = numbers(geometry.kernel_sizes[axis], coordinate)[:, None] * geometry.dilations[axis]
    if geometry.transposed_shape is not None:
        cells = coordinate * stride + (shifts - geometry.paddings[axis])
        return cells, (cells >= 0) & (cells < extent)
    start = coordinate + (geometry.paddings[axis] - shifts)
    cells = start.abs() // stride
    return cells, (start >= 0) & (cells * stride == start) & (cells < extent)


@per_trace
def submanifold_readings(sites: Tensor, geometry: Geometry) -> Tensor:
    """Adjacent taps on the last axis read consecutive keys, so one search serves a whole line of them."""
    coordinates, order = _checked_sites(sites, geometry.grid)
    paddings, count = (0, *geometry.paddings), sites.shape[1]
    # In the padded grid no window reaches round into another line. A site's key is that of its window's corner.
    extents = [extent + 2 * padding for extent, padding in zip(geometry.grid, paddings, strict=True)]
    corners = take(keys_of(coordinates, extents), order)
    keys = corners + keys_of(paddings, extents)  # type: ignore[arg-type]
    *sizes, last = geometry.kernel_sizes
    width = last if geometry.dilations[-1] == 1 else 1
    shifts = full(1, 0, sites)
    for size, gap, extent in zip((*sizes, last // width), geometry.dilations, extents[1:], strict=True):
        shifts = (shifts[:, None] * extent + numbers(size, sites) * gap).flatten()
    wanted = (shifts[:, None] + corners).flatten()
    at, found = count_below(keys, wanted), []
    keys, rows = torch.cat([keys, full(1, -1, sites)]), torch.cat([order + 1, full(1, 0, sites)])
    for step in range(width):
        is_there = (take(keys, at) == wanted + step).long()
        found.append((take(rows, at) * is_there).view(geometry.volume // width, -1))
        at = at + is_there
    by_key = torch.stack(found, 1).view(geometry.volume, -1)
    return by_key.index_select(1, unsorted(numbers(count, sites), order))
