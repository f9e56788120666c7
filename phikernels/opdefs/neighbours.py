"""Searches among batched points of any dimension: neighbours, farthest points and grid clusters."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phikernels.core import attributes
from phikernels.core.devices import CPU
from phikernels.core.limits import MAX_CELLS, MAX_ROWS, require_within
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError, OutOfRangeError
from phikernels.opdefs.checks import require_index, require_shape, require_values
from phikernels.registration import define_op
from phikernels.registry.places import kind_of
from phikernels.tensors.base import Tensor

SAMPLES = "phikernels.testing.samples.neighbours"
PAIRS = Meta((2, None), "int64")
NATURAL = range(2**63)


def _require_points(name: str, points: Meta, batch_name: str = "", batch: Meta | None = None) -> None:
    require_shape(name, points, (None, None))
    if points.shape[1] == 0:
        raise InvalidArgumentError(f"{name} must have at least one coordinate for each point, got {points}")
    require_within(f"the number of points in {name}", points.shape[0], MAX_ROWS)
    if batch is not None:
        require_index(batch_name, batch, points.shape[:1])


def _finite(name: str, tensor: Tensor) -> NDArray[Any]:
    """Return the values on the host."""
    if not (finite := np.isfinite(values := tensor.numpy())).all():
        at = np.argwhere(~finite)[0].tolist()
        raise InvalidArgumentError(f"{name} must be finite, but {name}{at} is {values[tuple(at)]}")
    return values


def _checked_extremes(name: str, points: Tensor) -> NDArray[Any]:
    """Points on a device reach the host only to name a fault."""
    extremes = kind_of(points.place).column_extremes(points.data)
    if not np.isfinite(extremes).all():
        _finite(name, points)
    return extremes


def _validate_points(name: str, points: Tensor | None) -> None:
    if points is not None and points.shape[0]:
        (_finite if points.place == CPU else _checked_extremes)(name, points)


def _require_sorted(name: str, batch: Tensor | None) -> None:
    if batch is None or kind_of(batch.place).is_sorted(batch.data):
        return
    if (falls := (ids := batch.numpy())[1:] < ids[:-1]).any():
        at = int(falls.argmax()) + 1
        raise InvalidArgumentError(
            f"{name} must be sorted, so that each sample's points are adjacent, but {name}[{at}] is {ids[at]} after "
            f"{ids[at - 1]}"
        )


def _check_search(x: Meta, y: Meta | None, x_batch: Meta | None, y_batch: Meta | None) -> Meta:
    _require_points("x", x, "x_batch", x_batch)
    if y is not None:
        require_values("y", y, (None, x.shape[1]), x)
        _require_points("y", y, "y_batch", y_batch)
        if (x_batch is None) != (y_batch is None):
            raise InvalidArgumentError("x_batch and y_batch must both be given, or neither")
    elif y_batch is not None:
        raise InvalidArgumentError("y_batch is given without y; to search x among itself, pass only x_batch")
    return PAIRS


def _batch_ranges(x: Meta, y: Meta | None, x_batch: Meta | None, y_batch: Meta | None, **_: Any) -> dict[str, range]:
    return {name: NATURAL for name, batch in (("x_batch", x_batch), ("y_batch", y_batch)) if batch is not None}


def _validate_search(x: Tensor, y: Tensor | None, x_batch: Tensor | None, y_batch: Tensor | None, **_: Any) -> None:
    _validate_points("x", x)
    _validate_points("y", y)
    _require_sorted("x_batch", x_batch)
    _require_sorted("y_batch", y_batch)


def _most(name: str, value: Any) -> int:
    """Programs write "no limit" as any large number, and no sample has more points than this."""
    return min(attributes.integer(name, value, 0, 2**63 - 1), MAX_ROWS)


def _normalize_radius(*metas: Meta | None, radius: Any, limit: Any, loops: Any) -> dict[str, Any]:
    if not (radius := attributes.real("radius", radius)) >= 0:
        raise InvalidArgumentError(f"radius must be at least 0, got {radius}")
    limit = None if limit is None else _most("limit", limit)
    return {"radius": radius, "limit": limit, "loops": attributes.flag("loops", loops)}


@define_op(
    "radius_pairs",
    outputs=("pairs",),
    normalize=_normalize_radius,
    bounds=_batch_ranges,
    validate=_validate_search,
    samples=f"{SAMPLES}:radius_pairs",
    workloads=f"{SAMPLES}:radius_pairs_workloads",
    known_as=("radius", "radius_graph", "ball_query"),
)
def radius_pairs(
    x: Meta,
    y: Meta | None = None,
    x_batch: Meta | None = None,
    y_batch: Meta | None = None,
    *,
    radius: float,
    limit: int | None = None,
    loops: bool = True,
) -> Meta:
    """Find, for each point of `y`, the points of `x` in the same sample that are nearer than `radius`.

    `x` is `[n, D]` and `y` is `[m, D]`, with finite coordinates. Without `y`, the points of `x` are searched among
    themselves. `x_batch` and `y_batch` give each point's sample, and must be sorted. Without `loops`, row `i` of `y`
    is never paired with row `i` of `x`. `limit` keeps that many of the nearest, and the lowest rows on a tie.

    `pairs` is the int64 `[2, pairs]` of (row of `y`, row of `x`), sorted by the first and then by the second. There
    may be 2**31 - 1 pairs.

    Every backend gives the same pairs, because a squared distance is rounded in one way. The squares of the
    differences are added from the first axis to the last, in float32, or in float64 for points of that dtype, and each
    difference, square and sum is rounded. It must be less than `radius * radius`, rounded to the same dtype. If that
    is infinite, every point passes.
    """
    return _check_search(x, y, x_batch, y_batch)


def _normalize_nearest(*metas: Meta | None, k: Any, loops: Any) -> dict[str, Any]:
    return {"k": _most("k", k), "loops": attributes.flag("loops", loops)}


@define_op(
    "nearest_pairs",
    outputs=("pairs",),
    normalize=_normalize_nearest,
    bounds=_batch_ranges,
    validate=_validate_search,
    samples=f"{SAMPLES}:nearest_pairs",
    workloads=f"{SAMPLES}:nearest_pairs_workloads",
    known_as=("knn", "knn_graph"),
)
def nearest_pairs(
    x: Meta,
    y: Meta | None = None,
    x_batch: Meta | None = None,
    y_batch: Meta | None = None,
    *,
    k: int,
    loops: bool = True,
) -> Meta:
    """Find, for each point of `y`, the `k` nearest points of `x` in the same sample, or all if there are fewer.

    The arguments, the distances and `pairs` are as for `radius_pairs`, except that each point's neighbours are ordered
    from the nearest to the farthest. Of two at the same distance, the lower row comes first.
    """
    return _check_search(x, y, x_batch, y_batch)


def _sampling_ranges(x: Meta, counts: Meta, batch: Meta | None, starts: Meta | None) -> dict[str, range]:
    ranges = {"counts": NATURAL}
    if batch is not None:
        ranges["batch"] = range(counts.shape[0])
    return ranges if starts is None else ranges | {"starts": NATURAL}


def _validate_sampling(x: Tensor, counts: Tensor, batch: Tensor | None, starts: Tensor | None) -> None:
    _validate_points("x", x)
    _require_sorted("batch", batch)
    require_within("the sum of counts", sum(counts.numpy().tolist()), MAX_ROWS)


@define_op(
    "farthest_points",
    outputs=("rows",),
    bounds=_sampling_ranges,
    validate=_validate_sampling,
    samples=f"{SAMPLES}:farthest_points",
    workloads=f"{SAMPLES}:farthest_points_workloads",
    known_as=("fps", "furthest_point_sample"),
)
def farthest_points(x: Meta, counts: Meta, batch: Meta | None = None, starts: Meta | None = None) -> Meta:
    """Pick `counts[s]` points of each sample `s`, each as far as can be from those that were picked before it.

    `x` is `[n, D]`. `batch` gives each point's sample, and must be sorted. Without it there is one sample. A sample's
    first pick is its first point, or its point number `starts[s] % size`. Distances are as for `radius_pairs`, and the
    lowest row wins a tie. No row is picked twice until all have been, and then the sample's first row is repeated.

    `rows` has the int64 rows of `x`, sample by sample, in the order of picking. An empty sample gives none.
    """
    _require_points("x", x, "batch", batch)
    require_index("counts", counts, (1 if batch is None else None,))
    if starts is not None:
        require_index("starts", starts, counts.shape)
    return Meta((None,), "int64")


def _validate_grid(x: Tensor, size: Tensor, start: Tensor | None, end: Tensor | None) -> None:
    dtype: Any = np.float64 if x.dtype == np.float64 else np.float32
    if not ((sizes := _finite("size", size).astype(dtype)) > 0).all():
        raise InvalidArgumentError(f"size must be positive, got {sizes.tolist()}")
    if not x.shape[0]:
        return
    low, high = _checked_extremes("x", x).astype(dtype)
    first = low if start is None else _finite("start", start).astype(dtype)
    last = high if end is None else _finite("end", end).astype(dtype)
    with np.errstate(over="ignore"):
        lowest, highest, final = (np.trunc((each - first) / sizes) for each in (low, high, last))
    if (outside := (lowest < 0) | (highest > final)).any():
        axis = int(outside.argmax())
        raise OutOfRangeError(
            f"x spans {low[axis]} to {high[axis]} on axis {axis}, outside the grid from start {first[axis]} to end "
            f"{last[axis]}; widen the grid, or leave start and end out"
        )
    if (cells := math.prod(extent + 1 for extent in final.tolist())) > MAX_CELLS:
        raise InvalidArgumentError(
            f"a grid of size {sizes.tolist()} from {first.tolist()} to {last.tolist()} has {cells:.3g} cells, past the "
            f"limit of {MAX_CELLS:,}"
        )


@define_op(
    "grid_clusters",
    outputs=("clusters",),
    validate=_validate_grid,
    samples=f"{SAMPLES}:grid_clusters",
    workloads=f"{SAMPLES}:grid_clusters_workloads",
    known_as=("grid_cluster", "voxel_grid"),
)
def grid_clusters(x: Meta, size: Meta, start: Meta | None = None, end: Meta | None = None) -> Meta:
    """Give each point of `x` `[n, D]` the int64 number of its cell in a grid. The first axis counts fastest.

    `size`, `start` and `end` are `[D]`, in the dtype of `x`. By default the grid runs from the least coordinates to
    the greatest. On each axis a point's cell is `trunc((x - start) / size)`, in float32, or in float64 for points of
    that dtype, and the last cell is that of `end`. A point in no cell is an error. To keep the samples of a batch
    apart, add their ids as a last axis of size 1.
    """
    _require_points("x", x)
    for name, meta in (("size", size), ("start", start), ("end", end)):
        if meta is not None:
            require_values(name, meta, x.shape[1:], x)
    return Meta(x.shape[:1], "int64")
