"""Walks a rulebook channel by channel: max pooling and depthwise convolution."""

import enum

import numpy as np

from phikernels_cpu.loops.pairs import source_ahead, start_walk, take_block
from phikernels_cpu.loops.segments import LOOKAHEAD, propagating_max
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.pairs import Pairs
from phikernels_cpu.simd.compiler import Loop
from phikernels_cpu.simd.kinds import Strip
from phikernels_cpu.simd.vectors import filled, lanes_of, leading, load, prefetch, store


class Fold(enum.IntEnum):
    """What a target gathers from its sources."""

    # The greatest `x[source]`.
    MAX = enum.auto()
    # The sum of `x[source] * by_tap[tap]`.
    WEIGHTED = enum.auto()


@Loop
def fold_pairs(
    fold: Fold,
    x: Array,
    by_tap: Array,
    out: Array,
    pairs: Pairs,
    cursors: Array,
    width: int,
    padded: int,
    partial: Array,
    block: int,
    strip: Strip,
    first: int,
    last: int,
) -> None:
    """`partial` holds a `padded` row for each target in a block, in the cache, while all the taps visit it."""
    lanes, whole = lanes_of(strip), leading(strip, lanes_of(strip))
    zero = filled(0, whole)
    start_walk(pairs, cursors, first)
    for start in range(first, last, block):
        stop = min(start + block, last)
        for at in range(0, (stop - start) * padded, lanes):
            store(partial, at, filled(-np.inf, whole) if fold == Fold.MAX else zero, whole)
        for tap in range(pairs.taps):
            begin, end = take_block(pairs, cursors, tap, start, stop)
            sources, targets = pairs.source_starts[tap], pairs.target_starts[tap]
            for pair in range(begin, end):
                source, rank = pairs.rows[sources + pair] * width, pairs.ranks[targets + pair]
                coming = source_ahead(pairs, tap, pair + LOOKAHEAD) * width
                for column in range(0, width, lanes):
                    columns, at = leading(strip, width - column), (rank - start) * padded + column
                    prefetch(x, coming + column, columns)
                    result, value = load(partial, at, whole), load(x, source + column, columns)
                    if fold == Fold.MAX:
                        result = propagating_max(result, value)
                    else:
                        result += value * load(by_tap, tap * width + column, columns)
                    store(partial, at, result, whole)
        for rank in range(start, stop):
            for column in range(0, width, lanes):
                result = load(partial, (rank - start) * padded + column, whole)
                store(out, pairs.order[rank] * width + column, result, leading(strip, width - column))


@Loop
def group_pairs(
    pairs: Pairs, cursors: Array, offsets: Array, sources: Array, block: int, first: int, last: int
) -> None:
    """List the sources of each rank of a range, tap by tap, as a segment.

    `offsets` starts as zeros, and `cursors` has two for each tap.
    """
    start_walk(pairs, cursors, first)
    place = 0
    for tap in range(pairs.taps):
        place += cursors[tap]
    for start in range(first, last, block):
        stop = min(start + block, last)
        for tap in range(pairs.taps):
            cursors[pairs.taps + tap], end = take_block(pairs, cursors, tap, start, stop)
            for pair in range(cursors[pairs.taps + tap], end):
                offsets[pairs.ranks[pairs.target_starts[tap] + pair] + 1] += 1
        # Each segment's end holds its start for now, and moves on as the segment fills.
        for rank in range(start, stop):
            offsets[rank + 1], place = place, place + offsets[rank + 1]
        for tap in range(pairs.taps):
            for pair in range(cursors[pairs.taps + tap], cursors[tap]):
                at = pairs.ranks[pairs.target_starts[tap] + pair] + 1
                sources[offsets[at]] = pairs.rows[pairs.source_starts[tap] + pair]
                offsets[at] += 1
