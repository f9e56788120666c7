"""From a point cloud to a sparse tensor."""

import functools
import math
from typing import Any

from phikernels.core import attributes
from phikernels.core.layouts import Layout
from phikernels.core.limits import MAX_CELLS, MAX_EXTENT, MAX_ROWS, require_within
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError
from phikernels.registration import define_op


def _normalize(points: Meta, *, voxel_size: Any, origin: Any, grid: Any) -> dict[str, Any]:
    sizes = attributes.triple("voxel_size", voxel_size, attributes.real)
    corner = attributes.triple("origin", origin, attributes.real)
    extents = attributes.triple("grid", grid, functools.partial(attributes.integer, low=1, high=MAX_EXTENT))
    if not all(0 < size < math.inf for size in sizes):
        raise InvalidArgumentError(f"voxel_size must be positive and finite, got {voxel_size!r}")
    if not all(map(math.isfinite, corner)):
        raise InvalidArgumentError(f"origin must be finite, got {origin!r}")
    require_within(f"the number of cells in grid {extents}", math.prod(extents), MAX_CELLS)
    return {"voxel_size": sizes, "origin": corner, "grid": extents}


@define_op(
    "voxelize", outputs=("out", "point_rows"), normalize=_normalize, samples="phikernels.testing.samples.voxel:voxelize"
)
def voxelize(
    points: Meta,
    *,
    voxel_size: float | tuple[float, ...],
    origin: float | tuple[float, ...] = 0.0,
    grid: int | tuple[int, ...],
) -> tuple[Meta, Meta]:
    """The mean of the points in each occupied voxel, as a sparse `[1, *grid, C]`, and each point's int32 row in it.

    `points` is `[n, C]` and starts with the columns x, y, z. `voxel_size` and `origin` are in that order too, while
    `grid` is (depth, height, width), along z, y, x. A point's cell is `floor((point - origin) / voxel_size)` in
    float64. One outside the grid, or with a NaN or infinite coordinate, is left out and has row -1.
    """
    if points.ndim != 2 or points.shape[1] < 3:
        raise InvalidArgumentError(f"points must be [n, 3 or more], starting with x, y, z; got {points}")
    assert isinstance(grid, tuple)
    require_within("the number of points", points.shape[0], MAX_ROWS)
    return Meta((1, *grid, points.shape[1]), points.dtype, Layout.SPARSE_COO), Meta(points.shape[:1], "int32")
