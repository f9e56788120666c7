"""Collects the points of each voxel. The order of arrival decides the result, so this runs on one thread."""

import numpy as np

from phikernels import Context, Tensor
from phikernels_cpu import loops
from phikernels_cpu.primitives.elementwise import cast
from phikernels_cpu.runtime.arrays import Array, accumulator
from phikernels_cpu.runtime.registration import kernel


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
    (count, width), axes = points.shape, len(grid)
    wide = cast(ctx, points.data, accumulator(points.dtype))
    with np.errstate(over="ignore"):
        sizes, corner = np.array([voxel_size[::-1], origin[::-1]], wide.dtype)
    space = loops.buckets.Space(sizes, corner, np.array(grid, np.int64), axes)
    most = min(count, max_voxels)
    # At most a quarter of the slots are taken, so most searches end at their first slot.
    slot_bits = (4 * most + 1).bit_length()
    table = loops.buckets.Table(np.zeros(1 << slot_bits, np.int32), slot_bits, np.empty(most + 1, np.int64))
    point_rows, found_sites = ctx.empty(count, np.int32), np.empty((most + 1, axes), np.int32)
    found = loops.buckets.number_voxels(wide, count, width, space, table, most, found_sites, point_rows)

    voxels, counts = ctx.zeros((found, max_points, width), wide.dtype), ctx.zeros(found, np.int32)
    loops.buckets.fill_voxels(wide, count, width, point_rows, max_points, voxels, counts)
    return cast(ctx, voxels, points.dtype), found_sites[:found].copy(), counts, point_rows
