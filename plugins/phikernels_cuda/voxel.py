"""From a point cloud to a sparse tensor: the points are sorted by cell, and each cell takes their mean."""

from typing import NamedTuple

import numpy as np

import phikernels as phi
from phikernels import Context, Tensor
from phikernels_cuda import runtime
from phikernels_cuda.primitives.cells import sites_at
from phikernels_cuda.primitives.common import FLOATS, kernel
from phikernels_cuda.primitives.grouping import group_distinct, rows_named_by
from phikernels_cuda.primitives.messages import Messages, receive
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import Program

PROGRAM = Program("voxel", FLOATS)


class Voxels(NamedTuple):
    size: tuple[float, ...]
    origin: tuple[float, ...]
    extent: tuple[int, ...]


@kernel("voxelize")
def voxelize(
    ctx: Context, points: Tensor, *, voxel_size: tuple[float, ...], origin: tuple[float, ...], grid: tuple[int, ...]
) -> tuple[Tensor, Array]:
    count, width = points.shape
    cells, point_rows = runtime.empty(count, np.int64), ctx.empty(count, np.int32)
    voxels = Voxels(tuple(map(float, voxel_size)), tuple(map(float, origin)), grid[::-1])
    PROGRAM(points.dtype)("find_cells", count, voxels, points.data, count, width, cells)
    occupied, by_cell = group_distinct(cells, point_rows)
    means = receive(ctx, Messages.of(points.data), by_cell, None, "MEAN")
    return phi.sparse_coo(sites_at(occupied, (1, *grid), np.int32), means, (1, *grid, width), check=False), point_rows


@kernel("voxelize_grad")
def voxelize_grad(ctx: Context, out_grad: Tensor, point_rows: Tensor) -> Array:
    launch, rows, (voxels, width) = PROGRAM(out_grad.dtype), rows_named_by(point_rows), out_grad.shape
    counts, points_grad = runtime.zeros(voxels, np.int32), ctx.empty((rows.size, width), out_grad.dtype)
    launch("count_points", rows.size, rows, rows.size, counts)
    launch("share_among_points", points_grad.size, out_grad.data, rows, counts, points_grad.size, width, points_grad)
    return points_grad
