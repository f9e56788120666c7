"""Searches among points, by comparing each with every other. These round as the ops prescribe, and not in float64."""

from collections.abc import Callable

import numpy as np

from phikernels import Context, Tensor
from phikernels_reference.common import Array, kernel


def _columns(points: Tensor) -> Array:
    return np.array(points.data.T, np.float64 if points.dtype == np.float64 else np.float32, order="C")


def _squared_distances(columns: Array, point: Array) -> Array:
    total = np.zeros(columns.shape[1], columns.dtype)
    for squares in np.square(columns - point[:, None]):
        total += squares
    return total


def _ids(points: Tensor, batch: Tensor | None) -> Array:
    return np.zeros(points.shape[0], np.int64) if batch is None else batch.data


def _nearest(distances: Array, count: int) -> Array:
    """Return the positions of the `count` least, in order."""
    # Only what may be kept is sorted.
    farthest = np.partition(distances, count)[count] if count < len(distances) else np.inf
    near = np.flatnonzero(distances <= farthest)
    return near[np.argsort(distances[near], kind="stable")[:count]]


def _pairs(
    x: Tensor,
    y: Tensor | None,
    x_batch: Tensor | None,
    y_batch: Tensor | None,
    loops: bool,
    choose: Callable[[Array], Array],
) -> Array:
    """Pair each point of `y` with those that `choose` picks by their squared distances."""
    if y is None:
        y, y_batch = x, x_batch
    columns, x_ids, y_ids = _columns(x), _ids(x, x_batch), _ids(y, y_batch)
    firsts, lasts = np.searchsorted(x_ids, y_ids, "left"), np.searchsorted(x_ids, y_ids, "right")
    found = [np.empty((2, 0), np.int64)]
    for query, (point, first, last) in enumerate(zip(_columns(y).T, firsts, lasts, strict=True)):
        rows, distances = np.arange(first, last), _squared_distances(columns[:, first:last], point)
        if not loops:
            rows, distances = rows[rows != query], distances[rows != query]
        chosen = rows[choose(distances)]
        found.append(np.array([np.full_like(chosen, query), chosen]))
    return np.concatenate(found, axis=1)


@kernel("radius_pairs")
def radius_pairs(
    ctx: Context,
    x: Tensor,
    y: Tensor | None,
    x_batch: Tensor | None,
    y_batch: Tensor | None,
    *,
    radius: float,
    limit: int | None,
    loops: bool,
) -> Array:
    def choose(distances: Array) -> Array:
        bound = distances.dtype.type(radius * radius)
        within = np.flatnonzero((distances < bound) | np.isinf(bound))
        return within if limit is None else np.sort(within[_nearest(distances[within], limit)])

    return _pairs(x, y, x_batch, y_batch, loops, choose)


@kernel("nearest_pairs")
def nearest_pairs(
    ctx: Context, x: Tensor, y: Tensor | None, x_batch: Tensor | None, y_batch: Tensor | None, *, k: int, loops: bool
) -> Array:
    return _pairs(x, y, x_batch, y_batch, loops, lambda distances: _nearest(distances, k))


@kernel("farthest_points")
def farthest_points(ctx: Context, x: Tensor, counts: Tensor, batch: Tensor | None, starts: Tensor | None) -> Array:
    columns, rows = _columns(x), []
    for sample, first, size in zip(*np.unique(_ids(x, batch), return_index=True, return_counts=True), strict=True):
        own, distances = columns[:, first : first + size], np.full(size, np.inf, columns.dtype)
        pick = 0 if starts is None else starts.data[sample] % size
        for _ in range(counts.data[sample]):
            rows.append(first + pick)
            distances = np.minimum(distances, _squared_distances(own, own[:, pick]))
            distances[pick] = -1
            pick = distances.argmax()
    return np.array(rows, np.int64)


@kernel("grid_clusters")
def grid_clusters(ctx: Context, x: Tensor, size: Tensor, start: Tensor | None, end: Tensor | None) -> Array:
    if not x.shape[0]:
        return np.empty(0, np.int64)
    points, sizes = _columns(x).T, _columns(size)
    first = points.min(0) if start is None else _columns(start)
    last = points.max(0) if end is None else _columns(end)
    extents = ((last - first) / sizes).astype(np.int64) + 1
    clusters: Array = ((points - first) / sizes).astype(np.int64) @ np.cumprod([1, *extents[:-1]])
    return clusters
