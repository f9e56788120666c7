"""Searches among points: a thread for each query, and a block for each sample's farthest points."""

import math
from typing import NamedTuple

import numpy as np

import phikernels as phi
from phikernels import Context, Tensor
from phikernels_cuda import runtime
from phikernels_cuda.primitives import trees
from phikernels_cuda.primitives.common import FLOATS, accumulator, kernel
from phikernels_cuda.primitives.extremes import column_extremes
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import Program, constant

PROGRAM = Program("neighbours", FLOATS)
MAX_PAIRS = constant("neighbours.cu", "MAX_PAIRS")
# Up to these sizes of sample, or picks, comparing with every point should cost less than the sorts that build a tree.
PLAIN_SEARCH, PLAIN_PICKING, FEW_PICKS = 512, 4096, 64


class Queries(NamedTuple):
    points: Array
    rows: int
    batch: Array | None
    order: Array | None
    reach: float
    limit: int
    loops: int


class Gaps(NamedTuple):
    own: Array
    widest: Array
    rows: Array


def _int64(index: Tensor | None) -> Array | None:
    return None if index is None else runtime.cast(index.data, np.int64)


def _pairs(
    ctx: Context,
    x: Tensor,
    y: Tensor | None,
    x_batch: Tensor | None,
    y_batch: Tensor | None,
    radius: float | None,
    limit: int,
    loops: bool,
) -> Array:
    launch, built = PROGRAM(x.dtype), trees.build(x.data, _int64(x_batch), PLAIN_SEARCH)
    rule = (math.inf if radius is None else radius * radius, limit, int(loops))
    if y is None:
        queries = Queries(x.data, x.shape[0], built.batch, built.order, *rule)
    else:
        queries = Queries(y.data, y.shape[0], _int64(y_batch), None, *rule)
    counts = runtime.empty(queries.rows, np.int32)
    launch("count_pairs", queries.rows, built, queries, runtime.zeros(1, np.int32), counts)
    ends, total = runtime.running_sum(counts)
    if total > MAX_PAIRS:
        remedy = "lower k" if radius is None else "lower radius or limit"
        raise phi.InvalidArgumentError(f"the number of pairs is past the limit of {MAX_PAIRS:,}; {remedy}")
    distances, pairs = runtime.empty(total, accumulator(x.dtype)), ctx.empty((2, total), np.int64)
    launch("list_pairs", queries.rows, built, queries, ends, int(radius is not None), distances, pairs)
    return pairs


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
    launch, built = PROGRAM(x.dtype), trees.Trees(x.data, x.shape[0], x.shape[1], _int64(batch))
    samples, wide = counts.shape[0], accumulator(x.dtype)
    kept = runtime.empty(samples, np.int64)
    launch("count_picks", samples, built, _int64(counts), samples, kept)
    ends, total = runtime.running_sum(kept)
    if total > FEW_PICKS:
        built = trees.build(x.data, built.batch, PLAIN_PICKING)
    gaps, picks = (
        Gaps(*(runtime.empty(built.rows, each) for each in (wide, wide, np.int32))),
        ctx.empty(total, np.int64),
    )
    launch("pick_farthest", samples * PROGRAM.block, built, _int64(starts), ends, gaps, picks)
    return picks


@kernel("grid_clusters")
def grid_clusters(ctx: Context, x: Tensor, size: Tensor, start: Tensor | None, end: Tensor | None) -> Array:
    (rows, axes), clusters = x.shape, ctx.empty(x.shape[0], np.int64)
    if rows:
        extremes: Array = column_extremes(x.data) if start is None or end is None else None
        first, last = (extremes[side] if given is None else given.data for side, given in enumerate((start, end)))
        PROGRAM(x.dtype)("number_cells", rows, x.data, rows, axes, size.data, first, last, clusters)
    return clusters
