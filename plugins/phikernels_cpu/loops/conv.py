"""Sparse convolution as gather, multiply and scatter in one loop, with no buffer of gathered rows."""

from typing import NamedTuple

from phikernels_cpu.loops.pairs import source_ahead, start_walk, take_block
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.pairs import Pairs
from phikernels_cpu.simd.compiler import Loop
from phikernels_cpu.simd.kinds import Strip
from phikernels_cpu.simd.tiles import accumulate, add_outer, listed_offsets, row_offsets, rows_of, zero_tile
from phikernels_cpu.simd.vectors import filled, keep_rolled, lanes_of, leading, load, prefetch, store

# The weight gradient sweeps this many pairs for each tile of weights, so their rows stay in the first-level cache.
RUN = 48
# How many tiles ahead the product asks for its rows.
TILES_AHEAD = 2


class Channels(NamedTuple):
    """The channels of one group, in and out. The outputs are padded to a whole number of strips."""

    groups: int
    inputs: int
    outputs: int
    padded: int


@Loop
def convolve(
    x: Array,
    weights: Array,
    out: Array,
    pairs: Pairs,
    cursors: Array,
    channels: Channels,
    sums: Array,
    block: int,
    strip: Strip,
    first: int,
    last: int,
) -> None:
    """`out[target] = sum(x[source] @ weights[tap])`, a `block` of targets at a time.

    `weights` is `[taps, groups, strips, inputs, lanes]`. `sums` has a padded row of zeros for each target in a block,
    and stays in the second-level cache while all the taps visit it.
    """
    groups, inputs, outputs, padded = channels
    lanes, whole = lanes_of(strip), leading(strip, lanes_of(strip))
    in_width, sums_width = groups * inputs, groups * padded
    start_walk(pairs, cursors, first)
    for start in range(first, last, block):
        stop = min(start + block, last)
        for tap in range(pairs.taps):
            begin, end = take_block(pairs, cursors, tap, start, stop)
            sources, targets = pairs.source_starts[tap], pairs.target_starts[tap]
            for column in range(0, sums_width, lanes):
                panel, group_start = (tap * sums_width + column) * inputs, column // padded * inputs
                starts_group = column % padded == 0
                for pair in range(begin, end, rows_of(strip)):
                    for each in range(pair, pair + rows_of(strip) * starts_group):
                        coming = source_ahead(pairs, tap, each + TILES_AHEAD * rows_of(strip)) * in_width
                        for channel in range(0, inputs, lanes):
                            keep_rolled()
                            prefetch(x, coming + group_start + channel, whole)
                    rows = listed_offsets(strip, pairs.rows, sources + pair, sources + end, in_width)
                    tile = zero_tile(strip)
                    for channel in range(inputs):
                        factors = load(weights, panel + channel * lanes, whole)
                        tile = add_outer(tile, x, rows, group_start + channel, factors)
                    ranks = listed_offsets(strip, pairs.ranks, targets + pair, targets + end, sums_width)
                    accumulate(sums, ranks, column - start * sums_width, tile)

        for rank in range(start, stop):
            for group in range(groups):
                done = ((rank - start) * groups + group) * padded
                row = (pairs.order[rank] * groups + group) * outputs
                for column in range(0, outputs, lanes):
                    store(out, row + column, load(sums, done + column, whole), leading(strip, outputs - column))
                    store(sums, done + column, filled(0, whole), whole)


@Loop
def sum_outer_products(
    x: Array,
    out_grad: Array,
    sums: Array,
    pairs: Pairs,
    cursors: Array,
    channels: Channels,
    block: int,
    strip: Strip,
    run_sources: Array,
    run_grads: Array,
    first_tap: int,
    last_tap: int,
    first: int,
    last: int,
) -> None:
    """Add `outer(x[source], out_grad[target])` to `sums[tap]`, which is `[inputs, groups, padded]`.

    For each run of pairs, `run_sources` gets their offsets in `x` and `run_grads` a strip of their gradients, so
    that the sweeps read aligned vectors and follow no index.
    """
    groups, inputs, outputs, padded = channels
    lanes, whole = lanes_of(strip), leading(strip, lanes_of(strip))
    in_width, out_width, sums_width = groups * inputs, groups * outputs, groups * padded
    start_walk(pairs, cursors, first)
    for start in range(first, last, block):
        for tap in range(first_tap, last_tap):
            begin, end = take_block(pairs, cursors, tap, start, min(start + block, last))
            sources, targets = pairs.source_starts[tap], pairs.target_starts[tap]
            for run in range(begin, end, RUN):
                length = min(RUN, end - run)
                for column in range(0, sums_width, lanes):
                    group, within = divmod(column, padded)
                    columns = leading(strip, outputs - within)
                    for at in range(length):
                        target = pairs.order[pairs.ranks[targets + run + at]] * out_width + group * outputs
                        store(run_grads, at * lanes, load(out_grad, target + within, columns), whole)
                        run_sources[at] = pairs.rows[sources + run + at] * in_width + group * inputs
                        prefetch(x, run_sources[at] + within, whole)
                    for channel in range(0, inputs, rows_of(strip)):
                        picked, tile = row_offsets(strip, channel, inputs, 1), zero_tile(strip)
                        for at in range(length):
                            tile = add_outer(tile, x, picked, run_sources[at], load(run_grads, at * lanes, whole))
                        rows = row_offsets(strip, channel, inputs, sums_width)
                        accumulate(sums, rows, tap * inputs * sums_width + column, tile)


@Loop
def sum_products(
    x: Array,
    out_grad: Array,
    sums: Array,
    pairs: Pairs,
    cursors: Array,
    channels: Channels,
    block: int,
    strip: Strip,
    first_tap: int,
    last_tap: int,
    first: int,
    last: int,
) -> None:
    """For a depthwise kernel: add `x[source] * out_grad[target]` to `sums[tap]`."""
    width = channels.groups
    start_walk(pairs, cursors, first)
    for start in range(first, last, block):
        for tap in range(first_tap, last_tap):
            begin, end = take_block(pairs, cursors, tap, start, min(start + block, last))
            sources, targets = pairs.source_starts[tap], pairs.target_starts[tap]
            for column in range(0, width, lanes_of(strip)):
                columns, at = leading(strip, width - column), tap * width + column
                total = filled(0, columns)
                for pair in range(begin, end):
                    source, target = pairs.rows[sources + pair], pairs.order[pairs.ranks[targets + pair]]
                    total += load(x, source * width + column, columns) * load(
                        out_grad, target * width + column, columns
                    )
                store(sums, at, load(sums, at, columns) + total, columns)
