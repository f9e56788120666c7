"""From a point cloud to voxels."""

import numpy as np

import phikernels as phi
from phikernels import Context, Tensor
from phikernels_reference.common import Array, kernel, reduce_rows, wide


@kernel("voxelize")
def voxelize(
    ctx: Context, points: Tensor, *, voxel_size: tuple[float, ...], origin: tuple[float, ...], grid: tuple[int, ...]
) -> tuple[Tensor, Array]:
    features = wide(points)
    zyx = np.floor((features[:, :3] - origin) / voxel_size)[:, ::-1]
    # A NaN fails both comparisons.
    inside = ((zyx >= 0) & (zyx < grid)).all(axis=1)
    point_cells = np.ravel_multi_index(tuple(zyx[inside].astype(np.int64).T), grid)
    cells, rows, counts = np.unique(point_cells, return_inverse=True, return_counts=True)

    means = reduce_rows(np.add, features[inside], rows, len(cells)) / counts[:, None]
    sites = np.array(np.unravel_index(cells, (1, *grid)), np.int32)
    point_rows = np.full(len(features), -1, np.int32)
    point_rows[inside] = rows
    return phi.sparse_coo(sites, means.astype(points.dtype), (1, *grid, points.shape[1]), check=False), point_rows


@kernel("voxelize_grad")
def voxelize_grad(ctx: Context, out_grad: Tensor, point_rows: Tensor) -> Array:
    inside = point_rows.data >= 0
    rows, points_grad = point_rows.data[inside], np.zeros((len(inside), out_grad.shape[1]))
    points_grad[inside] = wide(out_grad, rows) / np.bincount(rows)[rows, None]
    return points_grad.astype(out_grad.dtype)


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
    dtype = np.float64 if points.dtype == np.float64 else np.float32
    features = points.data.astype(dtype)
    zyx = np.floor((features[:, : len(grid)] - np.array(origin, dtype)) / np.array(voxel_size, dtype))[:, ::-1]
    inside = np.flatnonzero(((zyx >= 0) & (zyx < np.array(grid))).all(axis=1))
    sites, firsts, groups = np.unique(zyx[inside].astype(np.int32), axis=0, return_index=True, return_inverse=True)
    by_arrival = np.argsort(firsts)
    rows = np.argsort(by_arrival)[groups]
    sites, inside, rows = sites[by_arrival[:max_voxels]], inside[rows < max_voxels], rows[rows < max_voxels]

    order = np.argsort(rows, kind="stable")
    slots = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    held, slots = order[slots < max_points], slots[slots < max_points]
    voxels = np.zeros((len(sites), max_points, features.shape[1]), points.dtype)
    voxels[rows[held], slots] = points.data[inside[held]]
    point_rows = np.full(len(features), -1, np.int32)
    point_rows[inside] = rows
    return voxels, sites, np.bincount(rows[held], minlength=len(sites)).astype(np.int32), point_rows
