"""Sparse convolution as gather, multiply and scatter in one loop, with no buffer of gathered rows."""

from typing import NamedTuple

from phikernels_cpu.loops.pairs import source_ahead, start_walk, take_block
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.pairs import Pairs
from phikernels_cpu.simd.compiler import Loop, inlined
from phikernels_cpu.simd.kinds import Strip
from phikernels_cpu.simd.matrices import SIDE, add_product, claim_matrix_unit, release_matrix_unit, take_square
from phikernels_cpu.simd.tiles import (
    accumulate,
    add_outer,
    listed_offsets,
    prefetch_rows,
    rows_of,
    terms_at_once,
    zero_tile,
)
from phikernels_cpu.simd.vectors import (
    filled,
    lanes_of,
    leading,
    load,
    load_indices,
    load_spaced,
    prefetch_line,
    store,
    where,
)

# How many tiles ahead the product asks for its rows.
TILES_AHEAD = 2
# A cache line holds this many float32 values.
LINE = 16


class Channels(NamedTuple):
    """The channels of one group, in and out. The outputs are padded to a whole number of strips."""

    groups: int
    inputs: int
    outputs: int
    padded: int


class Epilogue(NamedTuple):
    """What happens to a row once its sum is complete. An array is read only if its flag is set."""

    bias: Array
    residual: Array
    has_bias: int
    has_residual: int
    relu: int


class Offsets(NamedTuple):
    """Room to list where the two rows of each pair start, for one tap and one block. Every strip then reads that."""

    sources: Array
    targets: Array


class Staging(NamedTuple):
    """For the matrix unit: its panels, and room for `SIDE` rows of `depth` inputs and for their products."""

    panels: Array
    rows: Array
    depth: int
    products: Array


@Loop
def fill_panels(
    weights: Array,
    steps: Array,
    panels: Array,
    channels: Channels,
    depth: int,
    panel_lanes: int,
    strip: Strip,
    first: int,
    last: int,
) -> None:
    """Copy `[taps, groups, inputs, outputs]`, which has these strides, to `[taps, groups, strips, depth, lanes]`."""
    groups, inputs, outputs, padded = channels
    tap_step, group_step, input_step, output_step = steps[0], steps[1], steps[2], steps[3]
    lanes, whole = lanes_of(strip), leading(strip, lanes_of(strip))
    for matrix in range(first * groups, last * groups):
        start = matrix // groups * tap_step + matrix % groups * group_step
        for column in range(0, padded, lanes):
            within = column % panel_lanes
            panel = (matrix * padded + column - within) * depth + within
            for channel in range(depth):
                at = start + channel * input_step + column * output_step
                columns = leading(strip, max(outputs - column, 0) * (channel < inputs))
                vector = (
                    load(weights, at, columns) if output_step == 1 else load_spaced(weights, at, output_step, columns)
                )
                store(panels, panel + channel * panel_lanes, vector, whole)


@inlined
def _add_by_vectors(
    x: Array,
    panels: Array,
    pairs: Pairs,
    offsets: Offsets,
    channels: Channels,
    sums: Array,
    strip: Strip,
    share: tuple[int, ...],
) -> None:
    """Add the products of a tap's pairs from `begin` to `end`, to the sums of the block whose first rank is `start`."""
    (groups, inputs, _, padded), (tap, begin, end, start) = channels, share
    lanes, whole = lanes_of(strip), leading(strip, lanes_of(strip))
    in_width, sums_width, count = groups * inputs, groups * padded, end - begin
    depth = inputs // terms_at_once(x)
    sources, targets = pairs.source_starts[tap], pairs.target_starts[tap]
    # The last pair is repeated, to fill the last tile and those that are prefetched after it.
    for at in range(count + (TILES_AHEAD + 1) * rows_of(strip) if count else 0):
        pair = min(begin + at, end - 1)
        offsets.sources[at] = pairs.rows[sources + pair] * in_width
        offsets.targets[at] = (pairs.ranks[targets + pair] - start) * sums_width
    for column in range(0, sums_width, lanes):
        panel, group_start = (tap * sums_width + column) * depth, column // padded * inputs
        starts_group = column % padded == 0
        for at in range(0, count, rows_of(strip)):
            if starts_group:
                coming = listed_offsets(strip, offsets.sources, at + TILES_AHEAD * rows_of(strip))
                for channel in range(0, inputs, LINE * terms_at_once(x)):
                    prefetch_rows(x, coming, group_start + channel)
            prefetch_rows(sums, listed_offsets(strip, offsets.targets, at), column)
            rows, tile = listed_offsets(strip, offsets.sources, at), zero_tile(strip)
            for step in range(depth):
                factors = load(panels, panel + step * lanes, whole)
                tile = add_outer(tile, x, rows, group_start + step * terms_at_once(x), factors)
            accumulate(sums, listed_offsets(strip, offsets.targets, at), column, tile)


@inlined
def _add_by_matrices(
    x: Array, staging: Staging, pairs: Pairs, channels: Channels, sums: Array, strip: Strip, share: tuple[int, ...]
) -> None:
    """Do as `_add_by_vectors`. The matrix unit reads and writes only evenly spaced rows, so they are staged."""
    (groups, inputs, _, padded), (tap, begin, end, start) = channels, share
    (panels, rows, depth, products), whole = staging, leading(strip, SIDE)
    sources, targets = pairs.source_starts[tap], pairs.target_starts[tap]
    for group in range(groups):
        for pair in range(begin, end, SIDE):
            count = min(SIDE, end - pair)
            for row in range(count):
                source = (pairs.rows[sources + pair + row] * groups + group) * inputs
                coming = (source_ahead(pairs, tap, pair + row + SIDE) * groups + group) * inputs
                for channel in range(0, depth, SIDE):
                    prefetch_line(x, coming + channel)
                    bits = load_indices(x, source + channel, leading(strip, inputs - channel))
                    store(rows, row * depth + channel, bits, whole)
            for column in range(0, padded, SIDE):
                panel = ((tap * groups + group) * padded + column) * depth // 2
                for channel in range(0, depth, SIDE):
                    add_product(rows, channel, depth, panels, panel + channel * SIDE // 2)
                take_square(products, column, padded)
            for row in range(count):
                target = ((pairs.ranks[targets + pair + row] - start) * groups + group) * padded
                for column in range(0, padded, SIDE):
                    total = load(sums, target + column, whole) + load(products, row * padded + column, whole)
                    store(sums, target + column, total, whole)


@Loop
def convolve(
    x: Array,
    panels: Array | None,
    staging: Staging | None,
    epilogue: Epilogue,
    out: Array,
    pairs: Pairs,
    cursors: Array,
    offsets: Offsets,
    channels: Channels,
    sums: Array,
    block: int,
    strip: Strip,
    first: int,
    last: int,
) -> None:
    """`out[target] = epilogue(sum(x[source] @ weights[tap]))`, a `block` of targets at a time.

    The weights are in `panels` or in `staging`. `sums` has a padded row of zeros for each target in a block, and
    stays in the second-level cache while all the taps visit it.
    """
    groups, _, outputs, padded = channels
    whole = leading(strip, lanes_of(strip))
    zero = filled(0, whole)
    if staging is not None:
        claim_matrix_unit()
    start_walk(pairs, cursors, first)
    for start in range(first, last, block):
        stop = min(start + block, last)
        for tap in range(pairs.taps):
            begin, end = take_block(pairs, cursors, tap, start, stop)
            if panels is not None:
                _add_by_vectors(x, panels, pairs, offsets, channels, sums, strip, (tap, begin, end, start))
            if staging is not None:
                _add_by_matrices(x, staging, pairs, channels, sums, strip, (tap, begin, end, start))

        for rank in range(start, stop):
            for group in range(groups):
                done = ((rank - start) * groups + group) * padded
                row = (pairs.order[rank] * groups + group) * outputs
                for column in range(0, outputs, lanes_of(strip)):
                    total, columns = load(sums, done + column, whole), leading(strip, outputs - column)
                    if epilogue.has_bias:
                        total += load(epilogue.bias, group * outputs + column, columns)
                    if epilogue.has_residual:
                        total += load(epilogue.residual, row + column, columns)
                    if epilogue.relu:
                        total = where(total < zero, zero, total)
                    store(out, row + column, total, columns)
                    store(sums, done + column, zero, whole)
    if staging is not None:
        release_matrix_unit()
