"""Sparse convolution as gather, multiply and scatter in one loop, with no buffer of gathered rows."""

from typing import NamedTuple

from phikernels_cpu.common import Array
from phikernels_cpu.loops.windows import seek
from phikernels_cpu.pairs import Pairs
from phikernels_cpu.simd.compiler import Loop
from phikernels_cpu.simd.kinds import Strip
from phikernels_cpu.simd.tiles import accumulate, add_outer, listed_offsets, row_offsets, rows_of, zero_tile
from phikernels_cpu.simd.vectors import filled, lanes_of, leading, load, store

# The weight gradient sweeps this many pairs for each tile of weights, so their rows stay in the first-level cache.
RUN = 64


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
    for start in range(first, last, block):
        stop = min(start + block, last)
        for tap in range(pairs.taps):
            begin, end = seek(pairs, tap, start), seek(pairs, tap, stop)
            sources, targets = pairs.source_starts[tap], pairs.target_starts[tap]
            for column in range(0, sums_width, lanes):
                panel, group_start = (tap * sums_width + column) * inputs, column // padded * inputs
                for pair in range(begin, end, rows_of(strip)):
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
    channels: Channels,
    block: int,
    strip: Strip,
    first_tap: int,
    last_tap: int,
    first: int,
    last: int,
) -> None:
    """Add `outer(x[source], out_grad[target])` to `sums[tap]`, which is `[inputs, groups, padded]`."""
    groups, inputs, outputs, padded = channels
    in_width, out_width, sums_width = groups * inputs, groups * outputs, groups * padded
    for start in range(first, last, block):
        for tap in range(first_tap, last_tap):
            begin, end = seek(pairs, tap, start), seek(pairs, tap, min(start + block, last))
            sources, targets = pairs.source_starts[tap], pairs.target_starts[tap]
            for run in range(begin, end, RUN):
                for column in range(0, sums_width, lanes_of(strip)):
                    group, within = divmod(column, padded)
                    columns = leading(strip, outputs - within)
                    for channel in range(0, inputs, rows_of(strip)):
                        picked, tile = row_offsets(strip, channel, inputs, 1), zero_tile(strip)
                        for pair in range(run, min(run + RUN, end)):
                            target = pairs.order[pairs.ranks[targets + pair]]
                            grads = load(out_grad, target * out_width + group * outputs + within, columns)
                            source = pairs.rows[sources + pair] * in_width + group * inputs
                            tile = add_outer(tile, x, picked, source, grads)
                        rows = row_offsets(strip, channel, inputs, sums_width)
                        accumulate(sums, rows, tap * inputs * sums_width + column, tile)


@Loop
def sum_products(
    x: Array,
    out_grad: Array,
    sums: Array,
    pairs: Pairs,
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
    for start in range(first, last, block):
        for tap in range(first_tap, last_tap):
            begin, end = seek(pairs, tap, start), seek(pairs, tap, min(start + block, last))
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
