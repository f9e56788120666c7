"""The gradient of a sparse convolution's weights."""

from phikernels_cpu.loops.conv import LINE, Channels, Offsets
from phikernels_cpu.loops.pairs import start_walk, take_block
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.pairs import Pairs
from phikernels_cpu.simd.compiler import Loop, inlined
from phikernels_cpu.simd.kinds import Strip
from phikernels_cpu.simd.tiles import accumulate, add_outer, row_offsets, rows_of, zero_tile
from phikernels_cpu.simd.vectors import filled, lanes_of, leading, load, prefetch_line, store

# Each tile of weights sweeps this many pairs, so their rows stay in the first-level cache from one tile to the next.
RUN = 48
# With no more tiles than this, a run is too short to hide the fetching of the next one's rows.
FEW_TILES = 4


@inlined
def _prefetch_row(array: Array, start: int, width: int) -> None:
    for at in range(start, start + width, LINE):
        prefetch_line(array, at)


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
    offsets: Offsets,
    run_grads: Array,
    first_tap: int,
    last_tap: int,
    first: int,
    last: int,
) -> None:
    """Add `outer(x[source], out_grad[target])` to `sums[tap]`, which is `[inputs, groups, padded]`.

    For each run of pairs, `run_grads` gets a strip of their gradients, so that the sweeps read aligned vectors.
    """
    groups, inputs, outputs, padded = channels
    lanes, whole = lanes_of(strip), leading(strip, lanes_of(strip))
    in_width, out_width, sums_width = groups * inputs, groups * outputs, groups * padded
    # Before each tile, the rows of a few pairs of the next run are asked for. All at once, they would stall it.
    tiles = sums_width // lanes * (inputs // rows_of(strip))
    ahead = RUN // tiles + 1 if tiles > FEW_TILES else 0
    start_walk(pairs, cursors, first)
    for start in range(first, last, block):
        for tap in range(first_tap, last_tap):
            begin, end = take_block(pairs, cursors, tap, start, min(start + block, last))
            sources, targets, count = pairs.source_starts[tap] + begin, pairs.target_starts[tap] + begin, end - begin
            for at in range(count):
                offsets.sources[at] = pairs.rows[sources + at] * in_width
                offsets.targets[at] = pairs.order[pairs.ranks[targets + at]] * out_width
            for run in range(0, count, RUN):
                length, coming = min(RUN, count - run), run + RUN
                for column in range(0, sums_width, lanes):
                    group, within = divmod(column, padded)
                    columns = leading(strip, outputs - within)
                    for at in range(length):
                        grads = load(out_grad, offsets.targets[run + at] + group * outputs + within, columns)
                        store(run_grads, at * lanes, grads, whole)
                        if not ahead:
                            prefetch_line(x, offsets.sources[run + at])
                    for channel in range(0, inputs, rows_of(strip)):
                        for at in range(coming, min(coming + ahead, run + 2 * RUN, count)):
                            _prefetch_row(x, offsets.sources[at], in_width)
                            _prefetch_row(out_grad, offsets.targets[at], out_width)
                        coming += ahead
                        picked = row_offsets(strip, group * inputs + channel, (group + 1) * inputs, 1)
                        tile = zero_tile(strip)
                        for at in range(length):
                            grads = load(run_grads, at * lanes, whole)
                            tile = add_outer(tile, x, picked, offsets.sources[run + at], grads)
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
