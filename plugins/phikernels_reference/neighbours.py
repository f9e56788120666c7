"""Searches among points, by comparing each with every other. These round as the ops prescribe, and not in float64."""

import numpy as np

from phikernels import Context, Tensor
from phikernels_reference.common import Array, kernel

QUERIES_AT_ONCE = 32


def _columns(points: Tensor) -> Array:
    return np.array(points.data.T, np.float64 if points.dtype == np.float64 else np.float32, order="C")


def _squared_distances(queries: Array, points: Array) -> Array:
    """Return `[queries, points]`. Both arguments have a row for each axis."""
    total = np.zeros((queries.shape[1], points.shape[1]), points.dtype)
    for own, others in zip(queries, points, strict=True):
        total += np.square(others - own[:, None])
    return total


def _ids(points: Tensor, batch: Tensor | None) -> Array:
    return np.zeros(points.shape[0], np.int64) if batch is None else batch.data


def _pairs(
    x: Tensor,
    y: Tensor | None,
    x_batch: Tensor | None,
    y_batch: Tensor | None,
    radius: float,
    limit: int | None,
    loops: bool,
) -> Array:
    """Pair each point of `y` with its neighbours, from the nearest to the farthest."""
    if y is None:
        y, y_batch = x, x_batch
    points, queries, x_ids, y_ids = _columns(x), _columns(y), _ids(x, x_batch), _ids(y, y_batch)
    bound, found = points.dtype.type(radius * radius), [np.empty((2, 0), np.int64)]
    for start in range(0, len(y_ids), QUERIES_AT_ONCE):
        asked = np.arange(start, min(start + QUERIES_AT_ONCE, len(y_ids)))
        rows = np.arange(x_ids.searchsorted(y_ids[start]), x_ids.searchsorted(y_ids[asked[-1]], "right"))
        distances = _squared_distances(queries[:, asked], points[:, rows])
        passes = (y_ids[asked, None] == x_ids[rows]) & ((distances < bound) | np.isinf(bound))
        passes &= loops | (asked[:, None] != rows)
        if limit is not None and limit < len(rows):
            # Only what may be kept is sorted.
            passes &= distances <= np.partition(np.where(passes, distances, np.inf), limit)[:, limit, None]
        query, row = passes.nonzero()
        pairs = np.array([asked[query], rows[row]])[:, np.lexsort((row, distances[query, row], query))]
        ranks = np.arange(len(query)) - query.searchsorted(query)
        found.append(pairs if limit is None else pairs[:, ranks < limit])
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
    pairs = _pairs(x, y, x_batch, y_batch, radius, limit, loops)
    return pairs.take(np.lexsort(pairs[::-1]), axis=1)


@kernel("nearest_pairs")
def nearest_pairs(
    ctx: Context, x: Tensor, y: Tensor | None, x_batch: Tensor | None, y_batch: Tensor | None, *, k: int, loops: bool
) -> Array:
    return _pairs(x, y, x_batch, y_batch, np.inf, k, loops)


@kernel("farthest_points")
def farthest_points(ctx: Context, x: Tensor, counts: Tensor, batch: Tensor | None, starts: Tensor | None) -> Array:
    columns, rows = _columns(x), []
    for sample, first, size in zip(*np.unique(_ids(x, batch), return_index=True, return_counts=True), strict=True):
        own, distances = columns[:, first : first + size], np.full(size, np.inf, columns.dtype)
        pick = 0 if starts is None else starts.data[sample] % size
        for _ in range(counts.data[sample]):
            rows.append(first + pick)
            distances = np.minimum(distances, _squared_distances(own[:, pick, None], own)[0])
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
