"""Passes the gradient of a MIN or MAX over edges to the edges that won, for graphs and max pooling.

The edges are walked by source, so a tie shows only once all have been seen. Most inputs have few. The first pass
therefore gathers whole gradients, and a second corrects the sources that met a tie. Where ties are common, as after a
ReLU, or the edges are not sorted, the first pass only finds the winners. Both ways give the same bits.
"""

from typing import Any

import numpy as np

from phikernels import Context, Tensor
from phikernels_cpu import loops
from phikernels_cpu.primitives import scatter, segments
from phikernels_cpu.primitives.elementwise import cast
from phikernels_cpu.runtime.arrays import Array, accumulator, row_width, zeros
from phikernels_cpu.runtime.weighting import Weighting, split_heads

# How many elements are looked at to guess whether ties are common.
SAMPLE = 2048


def _repeats_values(x: Array) -> bool:
    """Tell whether an element of a row in the middle of `x` equals the one in the next row."""
    width, middle = row_width(x), x[len(x) // 2 :].reshape(-1)
    later = middle[width : width + SAMPLE]
    return bool((middle[: len(later)] == later).any())


def send_back(
    ctx: Context,
    x: Array,
    out: Array,
    out_grad: Array,
    sources: Tensor,
    targets: Tensor,
    weights: Weighting | None = None,
    *,
    split: bool,
) -> tuple[Array, tuple[Array, Array] | None]:
    """Return the gradient of `x` in the dtype of `out_grad`, and if the winners `split` it, their slots and counts."""
    (heads, head_width), count, dtype = split_heads(x, weights), len(sources.data), out_grad.dtype
    strip = loops.strips.for_rows(x.dtype, head_width)
    parts = heads * -(-head_width // strip.lanes)
    offsets = starts = edges = None
    ends: Array | None
    # An `x` with no elements may still have too many rows to sort by.
    if not x.size or scatter.needs_no_sort(x, sources, len(x), targets):
        starts, ends = scatter.as_int64(sources), scatter.as_int64(targets)
        x_grad = zeros(ctx, x.shape, accumulator(dtype))
    else:
        (offsets, ends), x_grad = segments.group(ctx, sources, len(x), targets), ctx.empty(x.shape, dtype)
        edges = None if weights is None else segments.group(ctx, sources, len(x)).members
    wins = np.empty(count * parts, f"i{max(strip.lanes // 8, 1)}") if split else None

    def walk(compared: Array | None, gathered: Array | None, ties: Any = None, corrects: bool = False) -> None:
        graph = offsets, starts, ends, weights, edges, heads, head_width, parts, strip
        job = loops.ties.gather_wins.over_range(compared, out, gathered, x_grad, wins, ties, int(corrects), *graph)
        if offsets is None:
            job(0, count)
        else:
            segments.run_segments(ctx, job, offsets, 2 * heads * head_width)

    gathers_at_once, ties = not split or (offsets is not None and not _repeats_values(x)), None
    walk(x, out_grad if gathers_at_once else None)
    if wins is not None:
        seen, slots = np.zeros(len(out) * parts, wins.dtype), np.zeros(len(out) * parts, np.int64)
        # Memory for the counts is touched only as far as there are ties, and a tie takes two edges.
        ties = slots, ctx.empty((min(len(out), count // 2) * parts + 1, strip.lanes), np.int32)
        if loops.ties.count_ties(wins, ends, count, parts, seen, *ties, strip) or not gathers_at_once:
            walk(None, out_grad, ties, corrects=gathers_at_once)
    return cast(ctx, x_grad, dtype), ties


def send_forward(
    ctx: Context, x: Array, out: Array, sources: Tensor, targets: Tensor, values: Array, *, split: bool
) -> Array:
    """Give each result the sum of `values` at the rows of `x` that won it, or if they `split` it, the mean."""

    def add_up(terms: Array) -> Array:
        # An edge wins where its two ends are equal, which is the same test along the reversed edges.
        return send_back(ctx, out, x, terms, targets, sources, split=False)[0]

    totals = add_up(wide := cast(ctx, values, accumulator(x.dtype)))
    if split:
        with np.errstate(all="ignore"):
            totals /= np.maximum(add_up(np.ones_like(wide)), 1)
    return cast(ctx, totals, x.dtype)
