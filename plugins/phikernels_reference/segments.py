"""Reductions over the rows that share an id."""

from collections.abc import Iterator

import numpy as np

from phikernels import Context, Layout, Tensor
from phikernels_reference.common import (
    NUMBERS,
    REDUCTIONS,
    Array,
    divide_rows,
    kernel,
    mean_rows,
    reduce_rows,
    rows_of,
    wide,
)


def _shaped_like(x: Tensor, rows: Array) -> Array:
    return rows.astype(x.dtype).reshape(len(rows), *x.shape[1:])


def _ids_of(segment_ids: Tensor) -> Array:
    if segment_ids.layout is not Layout.RAGGED:
        return np.asarray(segment_ids.data)
    lengths = np.diff(segment_ids.offsets.data)
    return np.repeat(np.arange(len(lengths)), lengths)


def _is_winner(winners: Tensor, ids: Array) -> Array:
    found: Array = rows_of(winners.data)[ids] == np.arange(len(ids))[:, None]
    return found


def _find_winners(rows: Array, ids: Array, count: int, pool_type: str, skip_masked: bool) -> tuple[Array, Array]:
    takes_part = np.ones(rows.shape, bool)
    if skip_masked and rows.dtype.kind == "f":
        worst = np.inf if pool_type == "MIN" else -np.inf
        rows = np.where(np.isnan(rows), worst, rows)
        takes_part = rows != worst
    is_best = (rows == reduce_rows(REDUCTIONS[pool_type], rows, ids, count)[ids]) | (rows != rows)
    winners = np.full((count, rows.shape[1]), len(rows))
    np.minimum.at(winners, ids, np.where(is_best & takes_part, np.arange(len(rows))[:, None], len(rows)))
    # The added row of zeros is the value of a segment that has no winner.
    return np.take_along_axis(np.pad(rows, ((0, 1), (0, 0))), winners, axis=0), winners


@kernel("segment_reduce", dtypes=NUMBERS)
def segment_reduce(
    ctx: Context, x: Tensor, segment_ids: Tensor, *, num_segments: int, pool_type: str, skip_masked: bool
) -> tuple[Array, Array | None, Array | None]:
    rows, ids = rows_of(wide(x)), _ids_of(segment_ids)
    if pool_type in ("MIN", "MAX"):
        out, winners = _find_winners(rows, ids, num_segments, pool_type, skip_masked)
        return _shaped_like(x, out), None, winners.astype(np.int32).reshape(num_segments, *x.shape[1:])
    if pool_type == "SUM":
        return _shaped_like(x, reduce_rows(np.add, rows, ids, num_segments)), None, None
    counts = np.bincount(ids, minlength=num_segments).astype(np.int32)
    return _shaped_like(x, mean_rows(rows, ids, num_segments)), counts, None


@kernel("segment_reduce_grad", dtypes=NUMBERS)
@kernel("segment_reduce_triple_grad", dtypes=NUMBERS)
def segment_reduce_grad(
    ctx: Context,
    out_grad: Tensor,
    segment_ids: Tensor,
    counts: Tensor | None,
    winners: Tensor | None,
    *,
    num_segments: int,
    pool_type: str,
) -> Array:
    ids = _ids_of(segment_ids)
    grad = rows_of(wide(out_grad))[ids]
    if counts is not None and pool_type == "MEAN":
        grad = divide_rows(grad, counts.data[ids])
    if winners is not None and pool_type in ("MIN", "MAX"):
        # Selected, not multiplied by the mask, so that an infinite gradient leaves the losers at 0.
        grad = np.where(_is_winner(winners, ids), grad, 0)
    return _shaped_like(out_grad, grad)


@kernel("segment_reduce_double_grad", dtypes=NUMBERS)
def segment_reduce_double_grad(
    ctx: Context,
    out_grad: Tensor,
    segment_ids: Tensor,
    counts: Tensor | None,
    winners: Tensor | None,
    *,
    num_segments: int,
    pool_type: str,
) -> Array:
    grad, ids = rows_of(wide(out_grad)), _ids_of(segment_ids)
    if winners is not None and pool_type in ("MIN", "MAX"):
        grad = np.where(_is_winner(winners, ids), grad, 0)
    if pool_type == "MEAN":
        return _shaped_like(out_grad, mean_rows(grad, ids, num_segments))
    return _shaped_like(out_grad, reduce_rows(np.add, grad, ids, num_segments))


@kernel("segment_prod", dtypes=NUMBERS)
def segment_prod(ctx: Context, x: Tensor, segment_ids: Tensor, *, num_segments: int) -> Array:
    out = reduce_rows(np.multiply, rows_of(wide(x)), segment_ids.data, num_segments)
    out[np.bincount(segment_ids.data, minlength=num_segments) == 0] = 1
    return _shaped_like(x, out)


def _by_rank(ids: Array) -> Iterator[Array]:
    """Yield the first row of every segment, then the second of each that has one, and so on."""
    order = np.argsort(ids, kind="stable")
    ranks = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    yield from np.split(order[np.argsort(ranks, kind="stable")], np.cumsum(np.bincount(ranks)))


def _earlier_products(x: Array, direction: Array, ids: Array, count: int) -> tuple[Array, Array, Array]:
    """Return the product of the earlier rows in each row's segment, and two derivatives along `direction`.

    They are that product's, and that of each whole segment's product.
    """
    product, slope = np.ones((count, x.shape[1])), np.zeros((count, x.shape[1]))
    products, slopes = np.empty(x.shape), np.empty(x.shape)
    for rows in _by_rank(ids):
        segments = ids[rows]
        products[rows], slopes[rows] = product[segments], slope[segments]
        product[segments] = products[rows] * x[rows]
        slope[segments] = slopes[rows] * x[rows] + products[rows] * direction[rows]
    return products, slopes, slope


def _other_products(x: Array, direction: Array, ids: Array, count: int) -> tuple[Array, Array, Array]:
    """Return what `_earlier_products` does, for all the other rows in each row's segment."""
    earlier, earlier_slopes, whole_slopes = _earlier_products(x, direction, ids, count)
    later, later_slopes, _ = (each[::-1] for each in _earlier_products(x[::-1], direction[::-1], ids[::-1], count))
    return earlier * later, earlier_slopes * later + earlier * later_slopes, whole_slopes


@kernel("segment_prod_grad")
def segment_prod_grad(ctx: Context, x: Tensor, segment_ids: Tensor, out_grad: Tensor, *, num_segments: int) -> Array:
    rows, ids = rows_of(wide(x)), segment_ids.data
    others, _, _ = _other_products(rows, np.zeros_like(rows), ids, num_segments)
    return _shaped_like(x, others * rows_of(wide(out_grad))[ids])


@kernel("segment_prod_double_grad")
def segment_prod_double_grad(
    ctx: Context, x: Tensor, segment_ids: Tensor, out_grad: Tensor, x_grad_grad: Tensor, *, num_segments: int
) -> tuple[Array, Array]:
    ids = segment_ids.data
    _, slopes, whole_slopes = _other_products(rows_of(wide(x)), rows_of(wide(x_grad_grad)), ids, num_segments)
    return _shaped_like(x, slopes * rows_of(wide(out_grad))[ids]), _shaped_like(x, whole_slopes)
