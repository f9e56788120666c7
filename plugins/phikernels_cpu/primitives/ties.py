"""Passes the gradient of a MIN or MAX over edges to the edges that won, for graphs and max pooling.

The edges are walked by source, so a tie shows only once all have been seen. Splitting therefore takes two passes: one
finds and counts the winners, and one gathers their shares. Where ties look rare, one pass first gathers whole gradients
and notes the ties, and the two passes then visit only the sources that met one. Both ways give the same bits.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from phikernels import Context, Tensor
from phikernels_cpu import loops
from phikernels_cpu.primitives import scatter, segments
from phikernels_cpu.primitives.elementwise import cast
from phikernels_cpu.runtime import threads
from phikernels_cpu.runtime.arrays import Array, accumulator, row_width, zeros
from phikernels_cpu.runtime.pairs import Pairs
from phikernels_cpu.runtime.weighting import Weighting, split_heads

Job = Callable[[int, int], Any]

# Each thread has a tally, which takes a quarter of the result's memory. More than this many must be paid for by edges.
FREE_TALLIES = 4
# How many elements are looked at to guess whether ties are common.
SAMPLE = 2048
# A rulebook's pairs are grouped for this many sites at a time, which stay in the cache.
BLOCK = 2048


class Edges(NamedTuple):
    """The edges as `gather_wins` walks them. `numbers` has each one's row of the weights."""

    offsets: Array | None
    sources: Array
    targets: Array
    numbers: Array | None = None


def of_graph(ctx: Context, x: Array, sources: Tensor, targets: Tensor, *, has_weights: bool = False) -> Edges:
    # An `x` with no elements may still have too many rows to sort by.
    if not x.size or scatter.needs_no_sort(x, sources, len(x), targets):
        return Edges(None, scatter.as_int64(sources), scatter.as_int64(targets))
    offsets, ends = segments.group(ctx, sources, len(x), targets)
    assert ends is not None
    numbers = segments.group(ctx, sources, len(x)).members if has_weights else None
    return Edges(offsets, np.arange(len(x), dtype=np.int32), ends, numbers)


def against(ctx: Context, pairs: Pairs) -> Edges:
    """Return the edges from the targets of `pairs` to their sources, in coordinate order."""
    offsets, ends = np.zeros(len(pairs.order) + 1, np.int64), segments.new_members(pairs.size)

    def job(first: int, last: int) -> None:
        loops.pool.group_pairs(pairs, np.empty(2 * pairs.taps, np.int64), offsets, ends, BLOCK, first, last)

    threads.run_range(ctx, job, len(pairs.order), segments.SORT_COST * pairs.size)
    return Edges(offsets, pairs.order, ends)


def _repeats_values(x: Array) -> bool:
    """Tell whether an element of a row in the middle of `x` equals the one in the next row."""
    width, middle = row_width(x), x[len(x) // 2 :].reshape(-1)
    later = middle[width : width + SAMPLE]
    return bool((middle[: len(later)] == later).any())


def send_back(
    ctx: Context, x: Array, out: Array, out_grad: Array, edges: Edges, weights: Weighting | None = None, *, split: bool
) -> tuple[Array, tuple[Array, ...] | None]:
    """Return the gradient of `x` in the dtype of `out_grad`, and any `ties` among which it was `split`."""
    offsets, dtype = edges.offsets, out_grad.dtype
    count = len(edges.targets) if offsets is None else int(offsets[-1])
    if not x.size or not count:
        return zeros(ctx, x.shape, dtype), None
    x_grad = zeros(ctx, x.shape, accumulator(dtype)) if offsets is None else ctx.empty(x.shape, dtype)
    heads, head_width = split_heads(x, weights)
    strip = loops.strips.for_rows(x.dtype, head_width)
    parts = heads * -(-head_width // strip.lanes)
    size, tied = len(out) * parts, np.zeros(0, np.uint8)

    def walk(
        *, compares: bool, gathers: bool, seen: Any = None, tally: Any = None, wins: Any = None, ties: Any = None
    ) -> Job:
        roles = x if compares else None, out_grad if gathers else None, seen, tally, wins, ties, tied, len(tied)
        job: Job = loops.ties.gather_wins.over_range(
            *roles, out, x_grad, *edges, weights, len(out), heads, head_width, strip
        )
        return job

    def finish(job: Job) -> Array:
        if offsets is None:
            job(0, count)
        else:
            segments.run_segments(ctx, job, offsets, 2 * row_width(x))
        return cast(ctx, x_grad, dtype)

    if not split:
        return finish(walk(compares=True, gathers=True)), None
    wanted = min(threads.thread_count(ctx, 2 * count * row_width(x)), max(FREE_TALLIES, count // len(out) // 2))
    cuts = [0, count] if offsets is None else segments.cut(offsets, threads.even_cuts, wanted)
    stretches = list(zip(itertools.count(), cuts, cuts[1:], strict=False))
    if offsets is not None and not _repeats_values(x):
        seen = np.zeros((len(stretches), 2, size * strip.mask_bytes), np.uint8)

        def note_ties(at: int, first: int, last: int) -> None:
            walk(compares=True, gathers=True, seen=seen[at])(first, last)

        threads.run_jobs(ctx, len(stretches), note_ties, stretches)
        won, tied = seen[0]
        for also_won, also_tied in seen[1:]:
            won, tied = won | also_won, tied | also_tied | (won & also_won)
        if not tied.any():
            return x_grad, None
    wins = np.empty(count * parts * strip.mask_bytes, np.uint8)
    rows = size + count // loops.ties.MOST_IN_A_ROW * parts
    counts, links = ctx.empty((len(stretches), rows, strip.lanes), np.int8), np.zeros((len(stretches), rows), np.int32)

    def count_winners(at: int, first: int, last: int) -> None:
        counts[at].fill(0)
        walk(compares=True, gathers=False, tally=(counts[at], links[at]), wins=wins)(first, last)

    threads.run_jobs(ctx, len(stretches), count_winners, stretches)
    ties = counts[0], np.zeros(size, np.int32), ctx.empty((rows - size + 1, strip.lanes), np.int32)
    loops.ties.add_tallies(counts, links, len(stretches), rows, ties, size, strip)
    return finish(walk(compares=False, gathers=True, wins=wins, ties=ties)), ties


def send_forward(ctx: Context, x: Array, out: Array, reverse: Edges, values: Array, *, split: bool) -> Array:
    """Give each result the sum of `values` at the rows of `x` that won it, or if they `split` it, the mean."""

    def add_up(terms: Array) -> Array:
        # An edge wins where its two ends are equal, which is the same test along the reversed edges.
        return send_back(ctx, out, x, terms, reverse, split=False)[0]

    totals = add_up(wide := cast(ctx, values, accumulator(x.dtype)))
    if split:
        with np.errstate(all="ignore"):
            totals /= np.maximum(add_up(np.ones_like(wide)), 1)
    return cast(ctx, totals, x.dtype)
