"""From a point cloud to voxels."""

import functools
import math
from typing import Any

from phikernels.core import attributes
from phikernels.core.layouts import Layout
from phikernels.core.limits import MAX_CELLS, MAX_EXTENT, MAX_OUTPUT_ELEMENTS, MAX_ROWS, require_within
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError
from phikernels.opdefs.checks import require_dense, require_index, require_shape
from phikernels.registration import define_op

MAX_AXES = 4


def _normalize(points: Meta, *, voxel_size: Any, origin: Any, grid: Any) -> dict[str, Any]:
    sizes = attributes.triple("voxel_size", voxel_size, attributes.real)
    corner = attributes.triple("origin", origin, attributes.real)
    extents = attributes.triple("grid", grid, functools.partial(attributes.integer, low=1, high=MAX_EXTENT))
    return _checked_grid(sizes, corner, extents)


def _checked_grid(sizes: tuple[float, ...], corner: tuple[float, ...], extents: tuple[int, ...]) -> dict[str, Any]:
    if not all(0 < size < math.inf for size in sizes):
        raise InvalidArgumentError(f"voxel_size must be positive and finite, got {sizes}")
    if not all(map(math.isfinite, corner)):
        raise InvalidArgumentError(f"origin must be finite, got {corner}")
    require_within(f"the number of cells in grid {extents}", math.prod(extents), MAX_CELLS)
    return {"voxel_size": sizes, "origin": corner, "grid": extents}


@define_op(
    "voxelize",
    outputs=("out", "point_rows"),
    grad="voxelize_grad",
    normalize=_normalize,
    samples="phikernels.testing.samples.voxel:voxelize",
    workloads="phikernels.testing.samples.voxel:voxelize_workloads",
)
def voxelize(
    points: Meta,
    *,
    voxel_size: float | tuple[float, ...],
    origin: float | tuple[float, ...] = 0.0,
    grid: int | tuple[int, ...],
) -> tuple[Meta, Meta]:
    """Average the points in each occupied voxel. Return a sparse `[1, *grid, C]`, and each point's int32 row in it.

    `points` is `[n, C]` and starts with the columns x, y, z. `voxel_size` and `origin` are in that order too, while
    `grid` is (depth, height, width), along z, y, x. A point's cell is `floor((point - origin) / voxel_size)` in
    float64. One outside the grid, or with a NaN or infinite coordinate, is left out and has row -1.
    """
    if points.ndim != 2 or points.shape[1] < 3:
        raise InvalidArgumentError(f"points must be [n, 3 or more], starting with x, y, z; got {points}")
    assert isinstance(grid, tuple)
    require_within("the number of points", points.shape[0], MAX_ROWS)
    return Meta((1, *grid, points.shape[1]), points.dtype, Layout.SPARSE_COO), Meta(points.shape[:1], "int32")


@define_op(
    "voxelize_grad",
    outputs=("points_grad",),
    bounds=lambda out_grad, point_rows: {"point_rows": range(-1, out_grad.shape[0])},
)
def voxelize_grad(out_grad: Meta, point_rows: Meta) -> Meta:
    """Share each voxel's gradient equally among its points. A point whose row is -1 gets zeros."""
    require_index("point_rows", point_rows, (None,))
    require_shape("out_grad", out_grad, (None, None))
    require_within("the number of points", point_rows.shape[0], MAX_ROWS)
    require_within("the number of voxels", out_grad.shape[0], MAX_ROWS)
    return Meta((point_rows.shape[0], out_grad.shape[1]), out_grad.dtype)


def _normalize_buckets(
    points: Meta, *, voxel_size: Any, origin: Any, grid: Any, max_voxels: Any, max_points: Any
) -> dict[str, Any]:
    sizes = tuple(attributes.real("voxel_size", each) for each in attributes.sequence(voxel_size))
    corner = tuple(attributes.real("origin", each) for each in attributes.sequence(origin))
    extents = tuple(attributes.integer("grid", each, 1, MAX_EXTENT) for each in attributes.sequence(grid))
    if not 1 <= len(sizes) == len(corner) == len(extents) <= MAX_AXES:
        raise InvalidArgumentError(
            f"voxel_size, origin and grid must each have one number for each of 1 to {MAX_AXES} axes, "
            f"got {sizes}, {corner} and {extents}"
        )
    return _checked_grid(sizes, corner, extents) | {
        "max_voxels": attributes.integer("max_voxels", max_voxels, 0, MAX_ROWS),
        "max_points": attributes.integer("max_points", max_points, 0, MAX_ROWS),
    }


@define_op(
    "bucket_points",
    outputs=("voxels", "sites", "counts", "point_rows"),
    normalize=_normalize_buckets,
    autocast="float32",
    samples="phikernels.testing.samples.voxel:bucket_points",
    workloads="phikernels.testing.samples.voxel:bucket_points_workloads",
)
def bucket_points(
    points: Meta,
    *,
    voxel_size: tuple[float, ...],
    origin: tuple[float, ...],
    grid: tuple[int, ...],
    max_voxels: int,
    max_points: int,
) -> tuple[Meta, Meta, Meta, Meta]:
    """Collect the points of each occupied voxel, as spconv's `PointToVoxel` does.

    `points` is `[n, C]` and starts with 1 to 4 coordinates x, y, ..., in the order of `voxel_size` and `origin`. `grid`
    and the rows of `sites` are in the opposite order. A point's cell is `floor((point - origin) / voxel_size)`, in
    float32, or in float64 for points of that dtype. Voxels are numbered in the order of their first points, and only
    the first `max_voxels` are kept.

    `voxels` is `[voxels, max_points, C]`: the first points of each, then zeros. `counts` says how many points it holds.
    `point_rows` is each point's voxel, even if that was full, or -1 if it has none.
    """
    require_dense("points", points)
    if points.ndim != 2 or points.shape[1] < len(grid):
        raise InvalidArgumentError(f"points must be [n, {len(grid)} or more], starting with coordinates; got {points}")
    count, width = points.shape
    require_within("the number of points", count, MAX_ROWS)
    if type(count) is int:
        most = min(count, max_voxels, math.prod(grid)) * max_points * width
        require_within(f"the size that voxels may reach with max_points={max_points}", most, MAX_OUTPUT_ELEMENTS)
    voxels = Meta((None, max_points, width), points.dtype)
    return voxels, Meta((None, len(grid)), "int32"), Meta((None,), "int32"), Meta((count,), "int32")
