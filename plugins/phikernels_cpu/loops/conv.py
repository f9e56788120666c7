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
    row_offsets,
    rows_of,
    zero_tile,
)
from phikernels_cpu.simd.vectors import (
    filled,
    keep_rolled,
    lanes_of,
    leading,
    load,
    load_indices,
    load_spaced,
    prefetch,
    prefetch_line,
    store,
    where,
)

# The weight gradient sweeps this many pairs for each tile of weights, so their rows stay in the first-level cache.
RUN = 48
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


class Staging(NamedTuple):
    """For the matrix unit: its panels, and room for `SIDE` rows of `depth` inputs and for their products."""

    panels: Array
    rows: Array
    depth: int
    products: Array


@Loop
def fill_panels(
    weights: Array,
    steps: tuple[int, int, int, int],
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
    tap_step, group_step, input_step, output_step = steps
    lanes, whole = lanes_of(strip), leading(strip, lanes_of(strip))
    for matrix in range(first * groups, last * groups):
        start = matrix // groups * tap_step + matrix % groups * group_step
        for column in range(0, padded, lanes):
            within = column % panel_lanes
            panel = (matrix * padded + column - within) * depth + within
            for channel in range(depth):
                keep_rolled()
                at = start + channel * input_step + column * output_step
                columns = leading(strip, max(outputs - column, 0) * (channel < inputs))
                vector = (
                    load(weights, at, columns) if output_step == 1 else load_spaced(weights, at, output_step, columns)
                )
                store(panels, panel + channel * panel_lanes, vector, whole)


@inlined
def _add_by_vectors(
    x: Array, panels: Array, pairs: Pairs, channels: Channels, sums: Array, strip: Strip, share: tuple[int, ...]
) -> None:
    """Add the products of a tap's pairs from `begin` to `end`, to the sums of the block whose first rank is `start`."""
    (groups, inputs, _, padded), (tap, begin, end, start) = channels, share
    lanes, whole = lanes_of(strip), leading(strip, lanes_of(strip))
    in_width, sums_width = groups * inputs, groups * padded
    sources, targets = pairs.source_starts[tap], pairs.target_starts[tap]
    for column in range(0, sums_width, lanes):
        panel, group_start = (tap * sums_width + column) * inputs, column // padded * inputs
        starts_group = column % padded == 0
        for pair in range(begin, end, rows_of(strip)):
            if starts_group:
                ahead = sources + pair + TILES_AHEAD * rows_of(strip)
                coming = listed_offsets(strip, pairs.rows, ahead, sources + pairs.counts[tap], in_width)
                for channel in range(0, inputs, LINE):
                    keep_rolled()
                    prefetch_rows(x, coming, group_start + channel)
            rows = listed_offsets(strip, pairs.rows, sources + pair, sources + end, in_width)
            tile = zero_tile(strip)
            for channel in range(inputs):
                factors = load(panels, panel + channel * lanes, whole)
                tile = add_outer(tile, x, rows, group_start + channel, factors)
            ranks = listed_offsets(strip, pairs.ranks, targets + pair, targets + end, sums_width)
            accumulate(sums, ranks, column - start * sums_width, tile)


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
                    keep_rolled()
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
                    keep_rolled()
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
                _add_by_vectors(x, panels, pairs, channels, sums, strip, (tap, begin, end, start))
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
