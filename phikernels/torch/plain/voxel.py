"""From a point cloud to voxels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from phikernels.torch.memory.operands import Sparse
from phikernels.torch.plain.forms import register_plain_form
from phikernels.torch.plain.indexing import (
    after_zero_row,
    counts_of,
    distinct,
    first_equal,
    full,
    keys_of,
    numbers,
    reals,
    take,
    unsorted,
    where_true,
)
from phikernels.torch.plain.segments import reduce_rows


def _cells(
    points: Tensor, voxel_size: Sequence[float], origin: Sequence[float], grid: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows of the points that are inside the grid, their cells in the grid's order of axes, and keys."""
    size, corner = (reals(each, points).to(points.dtype) for each in (voxel_size, origin))
    cells = ((points[:, : len(grid)] - corner) / size).floor().flip(1)
    # A comparison with NaN is false. float32 cannot hold every extent, so the exact test is made on integers.
    cells = torch.where((cells >= 0) & (cells < 2.0**32), cells, -1).long()
    is_outside = (cells < 0) | (cells >= torch.cat([full(1, extent, points) for extent in grid]))
    rows = where_true(is_outside.long().sum(1) == 0)
    cells = take(cells, rows)
    return rows, cells, keys_of([cells[:, axis] for axis in range(len(grid))], grid)


@register_plain_form("voxelize")
def voxelize(
    points: Tensor, *, voxel_size: Sequence[float], origin: Sequence[float], grid: Sequence[int]
) -> tuple[Sparse, Tensor]:
    rows, cells, keys = _cells(points.double(), voxel_size, origin, grid)
    examples, voxels = distinct(keys)
    means = reduce_rows(take(points, rows).double(), voxels, examples.shape[0], "MEAN").to(points.dtype)
    point_rows = full(points.shape[0], -1, points).scatter(0, rows, voxels)
    return Sparse(after_zero_row(take(cells, examples).T).int(), means, (1, *grid, points.shape[1])), point_rows.int()


@register_plain_form("bucket_points")
def bucket_points(
    points: Tensor, *, max_voxels: int, max_points: int, **space: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows, cells, keys = _cells(points if points.dtype == torch.float64 else points.float(), **space)
    firsts, count = first_equal(keys), keys.shape[0]
    is_first = firsts == numbers(count, keys)
    voxels = take(is_first.long().cumsum(0) - 1, firsts)
    is_kept = voxels < max_voxels
    kept = where_true(is_first & is_kept)
    # Sorted by voxel and then by arrival, each voxel's points follow its first one.
    _, order = torch.sort(voxels * count + numbers(count, keys))
    starts = take(unsorted(numbers(count, keys), order), kept)
    counts = take(counts_of(voxels, count), numbers(kept.shape[0], keys)).clamp(max=max_points)
    slots = numbers(max_points, keys)
    places = (starts[:, None] + slots + 1) * (slots < counts[:, None]).long()
    held = torch.embedding(after_zero_row(take(points, take(rows, order))), places)
    point_rows = full(points.shape[0], -1, points).scatter(0, rows, torch.where(is_kept, voxels, -1))
    return held, take(cells, kept).int(), counts.int(), point_rows.int()
