"""From a point cloud to a sparse tensor."""

import math

import numpy as np

import phikernels as phi
from phikernels import Context, Tensor
from phikernels_cpu import loops
from phikernels_cpu.primitives import segments, sites
from phikernels_cpu.primitives.elementwise import cast
from phikernels_cpu.runtime.arrays import Array, accumulator
from phikernels_cpu.runtime.registration import kernel
from phikernels_cpu.runtime.threads import run_range

# Three float64 divisions take about as long as streaming this many elements.
LOCATE_COST = 16


@kernel("voxelize")
def voxelize(
    ctx: Context, points: Tensor, *, voxel_size: tuple[float, ...], origin: tuple[float, ...], grid: tuple[int, ...]
) -> tuple[Tensor, Array]:
    (count, width), outside = points.shape, math.prod(grid)
    cells, wide = np.empty(count, np.int64), cast(ctx, points.data, accumulator(points.dtype))
    job = loops.sites.locate_points.over_range(wide, width, origin, voxel_size, grid, cells)
    run_range(ctx, job, count, LOCATE_COST * count)
    order = sites.sort_cells(ctx, cells, outside)
    kept = int(np.searchsorted(cells, outside))

    point_rows = ctx.empty(count, np.int32)
    point_rows[order[kept:count]] = -1
    voxels, offsets = sites.rank_cells(ctx, cells[:kept], order, point_rows)
    means = segments.reduce(ctx, "MEAN", points.data, segments.Segments(offsets, order))
    indices = sites.sites_of(ctx, voxels, (1, *grid), np.int32)
    return phi.sparse_coo(indices, means, (1, *grid, width), check=False), point_rows


@kernel("voxelize_grad")
def voxelize_grad(ctx: Context, out_grad: Tensor, point_rows: Tensor) -> Array:
    # Row 0 is for the points outside the grid.
    rows, (voxels, width) = point_rows.data.astype(np.intp) + 1, out_grad.shape
    shares = np.zeros((voxels + 1, width), accumulator(out_grad.dtype))
    counts = np.maximum(np.bincount(rows, minlength=voxels + 1), 1).astype(shares.dtype)
    with np.errstate(all="ignore"):
        np.divide(cast(ctx, out_grad.data, shares.dtype), counts[1:, None], out=shares[1:])
    points_grad: Array = cast(ctx, shares, out_grad.dtype).take(rows, 0)
    return points_grad
