"""Groups rows into segments by an index, and reduces the segments."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from phikernels import Context, Tensor
from phikernels_cpu import loops
from phikernels_cpu.runtime import threads
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.weighting import Weighting, split_heads

# A counting sort moves one scattered index in about the time that a stream moves this many elements.
SORT_COST = 8
# A sorted index is kept on frozen keys if it has at most this many segments for each key, for this many payloads.
SEGMENTS_PER_KEY = 8
PAYLOADS = 4


class Segments(NamedTuple):
    """Segment `s` has the members `offsets[s]:offsets[s + 1]`. If `members` is None, they are those rows."""

    offsets: Array
    members: Array | None = None


class Weights(NamedTuple):
    """Member `p` of a Segments has the weights of the edge `edges[p]`. `edges` is padded as members are."""

    values: Weighting
    edges: Array | None


def new_members(count: int) -> Array:
    members = np.empty(count + loops.segments.LOOKAHEAD, np.int32)
    members[count:] = 0
    return members


class _Identity:
    """Stands for a frozen Tensor as a weak key, and ends with it. Tensors themselves compare by value."""


def is_kept(keys: Tensor, count: int, payload: Tensor | None = None) -> bool:
    """Tell whether `group` keeps its sorted index. One whose offsets would dwarf the keys is sorted again instead."""
    return keys.frozen and (payload is None or payload.frozen) and count <= SEGMENTS_PER_KEY * len(keys.data)


def group(ctx: Context, keys: Tensor, count: int, payload: Tensor | None = None) -> Segments:
    """Make a segment for each of `count` keys, listing in order the positions that have it, or `payload` at them."""

    def sort() -> Segments:
        return _counting_sort(ctx, keys.data, count, None if payload is None else payload.data)

    if not is_kept(keys, count, payload):
        return sort()
    if payload is None:
        return keys.cached((group, count), sort, evictable=True)
    by_payload: weakref.WeakKeyDictionary[_Identity, Segments]
    by_payload = keys.cached((group, count, "by payload"), weakref.WeakKeyDictionary, evictable=True)
    identity = payload.cached(_Identity, _Identity)
    if (index := by_payload.get(identity)) is None:
        if len(by_payload) >= PAYLOADS:
            by_payload.clear()
        index = by_payload[identity] = sort()
    return index


def _counting_sort(ctx: Context, keys: Array, count: int, payload: Array | None) -> Segments:
    """Sort stably: each thread counts and then places its own stretch of the keys."""
    # A thread's counts cost as much as `count` keys do.
    parts = max(min(threads.thread_count(ctx, SORT_COST * len(keys)), len(keys) // max(count, 1) // 2), 1)
    cursors, offsets = np.zeros((parts, count), np.int32), np.empty(count + 1, np.int64)
    members = new_members(len(keys))
    cuts = threads.even_cuts(len(keys), parts)
    stretches = list(zip(cursors, cuts[:-1], cuts[1:], strict=True))

    def place(own: Array, first: int, last: int) -> None:
        loops.segments.place_members(keys, payload, own, members, first, last)

    threads.run_jobs(ctx, parts, lambda *stretch: loops.segments.count_keys(keys, *stretch), stretches)
    _start_cursors(ctx, cursors, offsets)
    offsets[count] = len(keys)
    threads.run_jobs(ctx, parts, place, stretches)
    return Segments(offsets, members)


def _start_cursors(ctx: Context, cursors: Array, offsets: Array) -> None:
    thread_count = threads.thread_count(ctx, SORT_COST * cursors.size)
    cuts = threads.even_cuts(cursors.shape[1], thread_count)
    places = threads.running_totals(ctx, thread_count, lambda first, last: cursors[:, first:last].sum(), cuts[:-1])
    job = functools.partial(loops.segments.start_cursors, cursors, *cursors.shape, offsets)
    threads.run_jobs(ctx, thread_count, job, zip(places, cuts[:-1], cuts[1:], strict=True))


def run_segments(ctx: Context, job: Callable[[int, int], Any], offsets: Array, width: int) -> None:
    """Run `job(first, last)` over the segments, cut by length so that skewed lengths do not idle a thread."""
    count = len(offsets) - 1
    cost = int(offsets[-1]) + count
    thread_count = threads.thread_count(ctx, cost * max(width, SORT_COST))
    if thread_count == 1:
        job(0, count)
        return
    cuts = cut(offsets, threads.tapering_cuts, threads.job_count(thread_count))
    threads.run_jobs(ctx, thread_count, job, itertools.pairwise(cuts))


def cut(offsets: Array, rule: Callable[[int, int], list[int]], parts: int) -> list[int]:
    """Cut the segments into stretches whose costs are as `rule` cuts the whole cost."""
    count = len(offsets) - 1
    cuts = np.array(rule(int(offsets[-1]) + count, parts), np.int64)
    loops.segments.balance(offsets, count, cuts, len(cuts) - 1)
    return list(cuts.tolist())


def reduce(
    ctx: Context,
    reduction: str,
    x: Array,
    segments: Segments,
    weights: Weights | None = None,
    divisors: Array | None = None,
) -> Array:
    """Take the SUM, MEAN, SQRT, MIN or MAX of each segment's rows of `x`, each divided first by its own divisor."""
    out: Array = ctx.empty((len(segments.offsets) - 1, *x.shape[1:]), x.dtype)
    values, edges = weights or (None, None)
    heads, head_width = split_heads(x, values)
    strip = loops.strips.for_segments(x.dtype, head_width)
    number = loops.segments.NUMBERS[reduction]
    kind = (None, number) if reduction in ("MIN", "MAX") else (number, None)
    job = loops.segments.reduce_segments.over_range(
        *kind, x, out, *segments, divisors, values, edges, heads, head_width, strip
    )
    run_segments(ctx, job, segments.offsets, heads * head_width)
    return out
