"""Reductions over the rows that share an id. A small call on new ids takes one pass, and any other sorts the ids."""

import numpy as np

from phikernels import Context, Layout, Tensor
from phikernels_cpu import loops
from phikernels_cpu.primitives import segments
from phikernels_cpu.primitives.means import exact_means
from phikernels_cpu.primitives.scatter import as_int64, scatter, suits_one_pass
from phikernels_cpu.runtime.arrays import Array, accumulator, row_width
from phikernels_cpu.runtime.registration import NUMBERS, kernel
from phikernels_cpu.runtime.threads import run_range

# Rows of up to this many float32 values are added in one pass at any size, and gathered by a loop of our own.
NARROW = 8
# For up to this many such rows, one pass is about as quick as an index that is sorted already.
FEW_ROWS = 1 << 18


def _ids_of(segment_ids: Tensor) -> Array:
    if segment_ids.layout is not Layout.RAGGED:
        return as_int64(segment_ids)
    lengths = np.diff(segment_ids.offsets.data)
    return np.repeat(np.arange(len(lengths), dtype=np.int64), lengths)


def _add_up(ctx: Context, pool_type: str, x: Array, ids: Tensor, count: int) -> tuple[Array, Array]:
    """Return the SUM or MEAN of each segment, and its number of rows."""
    if pool_type == "MEAN" and x.dtype == np.int64:
        return exact_means(x, lambda rows: _add_up(ctx, "SUM", rows, ids, count))
    if ids.layout is Layout.RAGGED:
        offsets = ids.offsets.data
        return segments.reduce(ctx, pool_type, x, segments.Segments(offsets)), np.diff(offsets).astype(np.int32)
    width = row_width(x) if x.dtype == np.float32 else 0
    if width == 1:
        return _add_up_scalars(pool_type, x, as_int64(ids), count)
    if 1 < width <= NARROW and count <= 2 * len(x) and (len(x) <= FEW_ROWS or not segments.is_kept(ids, count)):
        strip, out = loops.strips.for_narrow_rows(x.dtype, width), ctx.empty((count, *x.shape[1:]), x.dtype)
        sums, counts = np.zeros((2, count, strip.lanes), x.dtype), np.zeros(count, np.int32)
        reduction = loops.segments.NUMBERS[pool_type]
        loops.scalars.add_narrow_rows(reduction, x, as_int64(ids), len(x), sums, counts, out, count, width, strip)
        return out, counts
    return scatter(ctx, pool_type, x, ids, count)


def _add_up_scalars(pool_type: str, x: Array, ids: Array, count: int) -> tuple[Array, Array]:
    """Take one pass at any size, since sorting would cost more than the sum. float64 keeps a long sum precise."""
    totals, counts = np.zeros(count), np.zeros(count, np.int32)
    loops.scalars.add_by_id(x, ids, len(x), totals, counts)
    if pool_type == "MEAN":
        totals /= np.maximum(counts, 1)
    with np.errstate(over="ignore"):
        return totals.astype(x.dtype).reshape(count, *x.shape[1:]), counts


def _find_winners(
    ctx: Context, x: Array, ids: Tensor, count: int, least: bool, skip_masked: bool
) -> tuple[Array, Array]:
    shape, width = (count, *x.shape[1:]), row_width(x)
    out, winners = ctx.empty(shape, x.dtype), ctx.empty(shape, np.int32)
    rule = int(least), int(skip_masked and x.dtype.kind != "i"), len(x)
    is_ragged = ids.layout is Layout.RAGGED
    if not is_ragged and suits_one_pass(x, ids, count):
        out.fill(0)
        winners.fill(len(x))
        strip = loops.strips.for_elements(x.dtype, width)
        loops.winners.scatter_winners(*rule, x, out, winners, as_int64(ids), width, strip)
    else:
        index = segments.Segments(ids.offsets.data) if is_ragged else segments.group(ctx, ids, count)
        strip = loops.strips.for_rows(x.dtype, width)
        job = loops.winners.find_winners.over_range(*rule, x, out, winners, *index, width, strip)
        segments.run_segments(ctx, job, index.offsets, width)
    return out, winners


@kernel("segment_reduce", dtypes=NUMBERS)
def segment_reduce(
    ctx: Context, x: Tensor, segment_ids: Tensor, *, num_segments: int, pool_type: str, skip_masked: bool
) -> tuple[Array, Array | None, Array | None]:
    if pool_type in ("MIN", "MAX"):
        out, winners = _find_winners(ctx, x.data, segment_ids, num_segments, pool_type == "MIN", skip_masked)
        return out, None, winners
    out, counts = _add_up(ctx, pool_type, x.data, segment_ids, num_segments)
    return out, counts if pool_type == "MEAN" else None, None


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
    grad, ids = out_grad.data, _ids_of(segment_ids)
    x_grad: Array = ctx.empty((len(ids), *grad.shape[1:]), grad.dtype)

    def copy_rows(first: int, last: int) -> None:
        # The ids were checked, and in its default mode NumPy would copy through a buffer.
        grad.take(ids[first:last], 0, x_grad[first:last], "clip")

    job, width = copy_rows, row_width(grad)
    if pool_type == "SUM" and grad.dtype == np.float32 and 1 < width <= NARROW:
        strip = loops.strips.for_narrow_rows(grad.dtype, width)
        job = loops.scalars.take_narrow_rows.over_range(grad, ids, x_grad, width, strip)
    elif pool_type != "SUM":
        divisors = np.asarray(counts.data, np.int32) if counts is not None and pool_type == "MEAN" else None
        chosen = np.asarray(winners.data, np.int32) if winners is not None and pool_type in ("MIN", "MAX") else None
        strip = loops.strips.for_one_pass(grad.dtype, width)
        job = loops.winners.gather_shares.over_range(grad, divisors, chosen, x_grad, ids, width, strip)
    run_range(ctx, job, len(ids), x_grad.size)
    return x_grad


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
    grad = out_grad.data
    if winners is None or pool_type in ("SUM", "MEAN"):
        return _add_up(ctx, pool_type, grad, segment_ids, num_segments)[0]
    if not grad.size:
        return np.zeros(winners.shape, grad.dtype)
    named = winners.data.reshape(num_segments, row_width(grad))
    rows = named.clip(0, len(grad) - 1)
    is_own = (rows == named) & (_ids_of(segment_ids)[rows] == np.arange(num_segments)[:, None])
    taken = np.take_along_axis(grad.reshape(len(grad), -1), rows, axis=0)
    return np.where(is_own, taken, grad.dtype.type(0)).reshape(winners.shape)


def _multiply(
    ctx: Context,
    x: Array,
    ids: Tensor,
    count: int,
    *,
    out: Array | None = None,
    out_grad: Array | None = None,
    x_grad: Array | None = None,
    direction: Array | None = None,
) -> None:
    index, width, wide = segments.group(ctx, ids, count), row_width(x), accumulator(x.dtype)
    scratch = [None if user is None else np.empty(x.shape, wide) for user in (out_grad, direction)]
    # One masked strip serves every width, so that this rarely used loop has few variants to compile.
    strip = loops.strips.for_elements(x.dtype, 1)
    arrays = (x, direction, out_grad, out, x_grad, *scratch, *index)
    segments.run_segments(ctx, loops.factors.multiply_segments.over_range(*arrays, width, strip), index.offsets, width)


@kernel("segment_prod", dtypes=NUMBERS)
def segment_prod(ctx: Context, x: Tensor, segment_ids: Tensor, *, num_segments: int) -> Array:
    out: Array = ctx.empty((num_segments, *x.shape[1:]), x.dtype)
    _multiply(ctx, x.data, segment_ids, num_segments, out=out)
    return out


@kernel("segment_prod_grad")
def segment_prod_grad(ctx: Context, x: Tensor, segment_ids: Tensor, out_grad: Tensor, *, num_segments: int) -> Array:
    x_grad: Array = ctx.empty(x.shape, x.dtype)
    _multiply(ctx, x.data, segment_ids, num_segments, out_grad=out_grad.data, x_grad=x_grad)
    return x_grad


@kernel("segment_prod_double_grad")
def segment_prod_double_grad(
    ctx: Context, x: Tensor, segment_ids: Tensor, out_grad: Tensor, x_grad_grad: Tensor, *, num_segments: int
) -> tuple[Array, Array]:
    x_grad, out = ctx.empty(x.shape, x.dtype), ctx.empty(out_grad.shape, x.dtype)
    _multiply(
        ctx,
        x.data,
        segment_ids,
        num_segments,
        out=out,
        out_grad=out_grad.data,
        x_grad=x_grad,
        direction=x_grad_grad.data,
    )
    return x_grad, out
