"""Collects the points of each voxel: they are sorted by cell, and the cells are ranked by their first points."""

from typing import NamedTuple

import numpy as np

from phikernels import Context, Tensor
from phikernels_cuda import runtime
from phikernels_cuda.primitives.common import FLOATS, kernel
from phikernels_cuda.primitives.grouping import group_distinct
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import Program, constant

PROGRAM = Program("buckets", FLOATS)
MAX_AXES = constant("buckets.cu", "MAX_AXES")


class Space(NamedTuple):
    size: tuple[float, ...]
    origin: tuple[float, ...]
    extent: tuple[int, ...]
    axes: int


class Sorted(NamedTuple):
    cells: Array
    offsets: Array
    order: Array
    arrivals: Array


@kernel("bucket_points")
def bucket_points(
    ctx: Context,
    points: Tensor,
    *,
    voxel_size: tuple[float, ...],
    origin: tuple[float, ...],
    grid: tuple[int, ...],
    max_voxels: int,
    max_points: int,
) -> tuple[Array, Array, Array, Array]:
    launch, (count, width), spare = PROGRAM(points.dtype), points.shape, MAX_AXES - len(grid)
    space = Space(voxel_size + (1.0,) * spare, origin + (0.0,) * spare, grid[::-1] + (1,) * spare, len(grid))
    cells, point_rows = runtime.empty(count, np.int64), ctx.empty(count, np.int32)
    launch("locate_points", count, space, points.data, count, width, cells)
    occupied, (segments, order) = group_distinct(cells, point_rows)
    is_first = runtime.zeros(count, np.int32)
    launch("mark_first_points", occupied.size, segments.offsets, order, occupied.size, is_first)
    by_cell = Sorted(occupied, segments.offsets, order, runtime.cumulative(is_first))

    kept = min(occupied.size, max_voxels)
    voxels = ctx.zeros((kept, max_points, width), points.dtype)
    sites, counts = ctx.empty((kept, len(grid)), np.int32), ctx.empty(kept, np.int32)
    launch(
        "fill_voxels",
        count,
        space,
        by_cell,
        points.data,
        count,
        width,
        kept,
        max_points,
        voxels,
        sites,
        counts,
        point_rows,
    )
    return voxels, sites, counts, point_rows
