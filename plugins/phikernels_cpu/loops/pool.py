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
def list_pairs(pairs: Pairs, targets: Array, sources: Array) -> None:
    """Write each pair's two rows, tap by tap."""
    at = 0
    for tap in range(pairs.taps):
        for pair in range(pairs.counts[tap]):
            targets[at] = pairs.order[pairs.ranks[pairs.target_starts[tap] + pair]]
            sources[at] = pairs.rows[pairs.source_starts[tap] + pair]
            at += 1
