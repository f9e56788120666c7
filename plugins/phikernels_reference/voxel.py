"""From a point cloud to a sparse tensor."""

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
