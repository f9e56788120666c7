"""Reduces rows by an index: in one pass if the call is small, and else through a sorted index."""

import numpy as np

from phikernels import Context, Tensor
from phikernels_cpu import loops
from phikernels_cpu.primitives import segments
from phikernels_cpu.primitives.elementwise import cast
from phikernels_cpu.runtime.arrays import Array, accumulator, row_width
from phikernels_cpu.runtime.threads import run_range
from phikernels_cpu.runtime.weighting import Weighting, split_heads

# Up to this many elements read and written, the results stay near the core and a second thread would gain little.
SMALL_CALL = 1 << 20
# A row costs at least as much as this many elements.
ROW_COST = 16


def is_small(rows: int, width: int) -> bool:
    return rows * max(width, ROW_COST) <= SMALL_CALL


def suits_one_pass(x: Array, keys: Tensor, count: int, rows: Tensor | None = None) -> bool:
    """Tell whether one pass is quicker than a sorted index, and unlikely to meet a long sum."""
    messages = len(keys.data)
    if messages > loops.sums.RUN * max(count // 2, 1) or segments.is_kept(keys, count, rows):
        return False
    return is_small(messages + count, row_width(x))


def needs_no_sort(x: Array, keys: Tensor, count: int, rows: Tensor | None = None) -> bool:
    """Tell whether one pass is the better way to add, and gives the same bits. It cannot take a long sum in runs."""
    return suits_one_pass(x, keys, count, rows) and np.bincount(keys.data).max(initial=0) <= loops.sums.RUN


def scatter(
    ctx: Context,
    reduction: str,
    x: Array,
    keys: Tensor,
    count: int,
    rows: Tensor | None = None,
    weights: Weighting | None = None,
    divisors: Array | None = None,
) -> tuple[Array, Array]:
    """Reduce each message into row `keys[p]` of `count` rows. Return those rows, and how many messages each got.

    Message `p` is `x[rows[p]] / divisors[rows[p]]` with the weights of edge `p`, less whichever parts are None.
    """
    if not row_width(x):
        # There is nothing to reduce, and a sorted index would take memory for every empty segment.
        counts, (present, lengths) = ctx.zeros(count, np.int32), np.unique(keys.data, return_counts=True)
        counts[present] = lengths
        return ctx.empty((count, *x.shape[1:]), x.dtype), counts
    # This pass counts the keys anyway, and starting again is so rare that it costs less than counting first.
    if suits_one_pass(x, keys, count, rows):
        out, counts = ctx.empty((count, *x.shape[1:]), accumulator(x.dtype)), ctx.empty((count,), np.int32)
        heads, head_width = split_heads(x, weights)
        arrays = (x, out, as_int64(keys), counts, None if rows is None else as_int64(rows), divisors, weights)
        sizes = (len(keys.data), count, heads, head_width, loops.strips.for_one_pass(x.dtype, head_width))
        if loops.scatter.scatter_rows(loops.segments.NUMBERS[reduction], *arrays, *sizes) <= loops.sums.RUN:
            return cast(ctx, out, x.dtype), counts
    index, counts = segments.group(ctx, keys, count, rows), ctx.empty(count, np.int32)
    loops.segments.measure(index.offsets, count, counts)
    return segments.reduce(ctx, reduction, x, index, sorted_weights(ctx, weights, keys, count), divisors), counts


def weight_gradient(
    ctx: Context,
    x: Array,
    weights: Weighting,
    out_grad: Array,
    src_index: Tensor,
    dst_index: Tensor,
    extremes: Array | None = None,
    ties: tuple[Array, ...] | None = None,
    divisors: Array | None = None,
) -> Array:
    """Compute the gradient of each edge's weights. `extremes` is the result of a MIN or MAX, with its `ties`."""
    weight_grad: Array = ctx.empty(weights.values.shape, x.dtype)
    (heads, head_width), edges = split_heads(x, weights), len(weight_grad)
    is_long = extremes is not None or weights.by_column
    strip = (loops.strips.for_rows if is_long else loops.strips.for_elements)(x.dtype, head_width)
    loop = loops.graph.column_gradients if weights.by_column else loops.graph.head_gradients
    saved = (x, weights, out_grad, src_index.data, dst_index.data)
    job = loop.over_range(saved, extremes, ties, divisors, weight_grad, heads, head_width, strip)
    work = 0 if is_small(edges * heads, head_width) else 2 * edges * heads * max(head_width, strip.lanes)
    run_range(ctx, job, edges, work)
    return weight_grad


def sorted_weights(ctx: Context, weights: Weighting | None, keys: Tensor, count: int) -> segments.Weights | None:
    return None if weights is None else segments.Weights(weights, segments.group(ctx, keys, count).members)


def as_int64(index: Tensor) -> Array:
    """Widen a small index, which costs less than compiling a loop for each type of index."""
    return np.asarray(index.data, np.int64)
