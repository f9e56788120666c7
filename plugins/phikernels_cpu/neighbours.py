"""Searches among points: neighbours, farthest points and grid clusters."""

import math

import numpy as np

import phikernels as phi
from phikernels import Context, Tensor
from phikernels_cpu import loops
from phikernels_cpu.primitives import forests
from phikernels_cpu.primitives.elementwise import cast
from phikernels_cpu.runtime.arrays import Array, accumulator, rounded
from phikernels_cpu.runtime.forests import LANES, MAX_DEPTH, NO_ROW, Forest, Queries, Scratch
from phikernels_cpu.runtime.registration import kernel
from phikernels_cpu.runtime.threads import run_range

MAX_PAIRS = 2**31 - 1
# A division, or writing a pair, takes about as long as streaming this many elements.
STEP_COST = 8


def _wide(ctx: Context, points: Tensor) -> Array:
    return cast(ctx, points.data, accumulator(points.dtype))


def _run_search(ctx: Context, task: int, forest: Forest, queries: Queries, offsets: Array, work: int) -> Array:
    is_counting, dtype = task == loops.searches.COUNT, queries.points.dtype
    total = MAX_PAIRS if is_counting else int(offsets[-1])
    pairs = np.empty(0, np.int64) if is_counting else ctx.empty((2, total), np.int64)
    room = 2 * (LANES + int((offsets[1:] - offsets[:-1]).max(initial=0)))
    # Later jobs get only what is left of the limit, so a result that is too large is refused early.
    counted: list[int] = []

    def job(first: int, last: int) -> None:
        candidates = np.empty(2 * room, dtype), np.empty(2 * room, np.int32), room, np.empty(LANES, np.int32)
        path = np.empty(MAX_DEPTH, np.int64), np.empty(MAX_DEPTH, np.int64), np.empty(MAX_DEPTH * LANES, dtype)
        scratch, strip = Scratch(*candidates, *path), loops.forests.strip_for(dtype)
        left = total - sum(counted)
        counted.append(loops.searches.search(task, forest, queries, offsets, pairs, left, scratch, strip, first, last))

    run_range(ctx, job, len(queries.points), work + STEP_COST * pairs.shape[-1])
    return pairs


def _pairs(
    ctx: Context,
    x: Tensor,
    y: Tensor | None,
    x_batch: Tensor | None,
    y_batch: Tensor | None,
    radius: float | None,
    limit: int,
    with_loops: bool,
) -> Array:
    """Count each query's pairs, and then list them in place, so that no memory is needed but the result's."""
    points, samples = _wide(ctx, x), forests.samples_of(x.shape[0], None if x_batch is None else x_batch.data)
    forest, order = forests.build(ctx, points, samples)
    if y is None:
        # In the order of the leaves, one query finds in the cache what the one before it read.
        owners, order = np.arange(len(samples.sizes)).repeat(samples.sizes), order[: len(points)]
    else:
        points, order = _wide(ctx, y), np.arange(y.shape[0], dtype=np.int32)
        ids = np.zeros(len(points), np.int64) if y_batch is None else y_batch.data
        owners = samples.ids.searchsorted(ids)
        owners[owners == samples.ids.searchsorted(ids, "right")] = len(samples.ids)
    reach = math.inf if radius is None else float(rounded(np.array(radius * radius), points.dtype))
    queries = Queries(points, order, owners, reach, limit, int(with_loops))

    work = points.size * min(int(samples.sizes.max()), forests.TREE_POINTS)
    offsets = np.zeros(len(points) + 1, np.int64)
    if reach < math.inf:
        _run_search(ctx, loops.searches.COUNT, forest, queries, offsets, work)
    else:
        rows, sizes = np.arange(len(points)), samples.sizes[owners]
        if not with_loops:
            sizes -= (samples.offsets[owners] <= rows) & (rows < samples.offsets[owners + 1])
        np.minimum(sizes, limit, out=offsets[1:])
    if offsets.cumsum(out=offsets)[-1] > MAX_PAIRS:
        remedy = "lower k" if radius is None else "lower radius or limit"
        raise phi.InvalidArgumentError(f"the number of pairs is past the limit of {MAX_PAIRS:,}; {remedy}")
    task = loops.searches.LIST_BY_DISTANCE if radius is None else loops.searches.LIST_BY_ROW
    return _run_search(ctx, task, forest, queries, offsets, work)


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
    return _pairs(ctx, x, y, x_batch, y_batch, radius, MAX_PAIRS if limit is None else limit, loops)


@kernel("nearest_pairs")
def nearest_pairs(
    ctx: Context, x: Tensor, y: Tensor | None, x_batch: Tensor | None, y_batch: Tensor | None, *, k: int, loops: bool
) -> Array:
    return _pairs(ctx, x, y, x_batch, y_batch, None, k, loops)


@kernel("farthest_points")
def farthest_points(ctx: Context, x: Tensor, counts: Tensor, batch: Tensor | None, starts: Tensor | None) -> Array:
    points, samples = _wide(ctx, x), forests.samples_of(x.shape[0], None if batch is None else batch.data)
    forest, _ = forests.build(ctx, points, samples)
    firsts = samples.offsets[:-2] + (0 if starts is None else starts.data[samples.ids] % samples.sizes[:-1])
    offsets = np.concatenate(([0], counts.data[samples.ids].cumsum(dtype=np.int64)))
    picks: Array = ctx.empty(int(offsets[-1]), np.int64)
    gaps = np.where(forest.rows == NO_ROW, *np.array([loops.sampling.UNUSED, math.inf], points.dtype))

    def job(first: int, last: int) -> None:
        path, strip = np.empty((2, MAX_DEPTH), np.int64), loops.forests.strip_for(points.dtype)
        loops.sampling.pick_farthest(points, forest, gaps, firsts, offsets, picks, *path, strip, first, last)

    run_range(ctx, job, len(firsts), len(picks) * x.shape[1] * min(int(samples.sizes.max()), forests.TREE_POINTS))
    return picks


@kernel("grid_clusters")
def grid_clusters(ctx: Context, x: Tensor, size: Tensor, start: Tensor | None, end: Tensor | None) -> Array:
    points, (count, axes) = _wide(ctx, x), x.shape
    clusters: Array = ctx.empty(count, np.int64)
    if count:
        # NumPy reduces along the first axis one short row at a time, which is many times slower.
        columns = points.T.copy() if start is None or end is None else points.T
        first = columns.min(1) if start is None else _wide(ctx, start)
        last = columns.max(1) if end is None else _wide(ctx, end)
        job = loops.sampling.number_cells.over_range(points, axes, _wide(ctx, size), first, last, clusters)
        run_range(ctx, job, count, STEP_COST * points.size)
    return clusters
