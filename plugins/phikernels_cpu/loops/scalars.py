"""Adds up and gathers rows of a few numbers in one pass, since sorting their ids would cost more than the sum."""

from typing import Any

from phikernels_cpu.loops.segments import LOOKAHEAD, scaled
from phikernels_cpu.loops.sums import RUN, add_run
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.simd.compiler import Loop, inlined
from phikernels_cpu.simd.kinds import Strip
from phikernels_cpu.simd.vectors import lanes_of, leading, load, prefetch_line, store


@Loop
def add_by_id(x: Array, ids: Array, rows: int, totals: Array, counts: Array) -> None:
    for row in range(rows):
        totals[ids[row]] += x[row]
        counts[ids[row]] += 1


@inlined
def _store_row(out: Array, row: int, last: int, width: int, values: Any, strip: Strip) -> None:
    """Store one of the rows before `last`, which are written in order, so that a whole strip may reach into the next.

    With AVX2 on AMD's processors, a masked store takes several times as long.
    """
    if row * width + lanes_of(strip) <= last * width:
        store(out, row * width, values, leading(strip, lanes_of(strip)))
    else:
        store(out, row * width, values, leading(strip, width))


@Loop
def add_narrow_rows(
    reduction: int,
    x: Array,
    ids: Array,
    rows: int,
    sums: Array,
    counts: Array,
    out: Array,
    segments: int,
    width: int,
    strip: Strip,
) -> None:
    """Compute the SUM or MEAN that `reduce_segments` does, with the same bits, for rows that fit in the strip.

    `sums` and `counts` start as zeros. `sums` has a whole strip for each segment's subtotal, since a load waits long
    for a masked store, and then one for each segment's total, which only a sum of several runs touches.
    """
    lanes = lanes_of(strip)
    columns, whole, totals = leading(strip, width), leading(strip, lanes), segments * lanes
    for row in range(rows):
        prefetch_line(sums, ids[min(row + LOOKAHEAD, rows - 1)] * lanes)
        prefetch_line(x, (row + 4 * LOOKAHEAD) * width)
        at, earlier = ids[row] * lanes, counts[ids[row]]
        counts[ids[row]], subtotal = earlier + 1, load(sums, at, whole)
        if earlier >= RUN and earlier % RUN == 0:
            total, subtotal = add_run(load(sums, totals + at, whole), subtotal, whole)
            store(sums, totals + at, total, whole)
        store(sums, at, subtotal + load(x, row * width, columns), whole)
    for segment in range(segments):
        total = load(sums, segment * lanes, whole)
        if counts[segment] > RUN:
            total = load(sums, totals + segment * lanes, whole) + total
        _store_row(out, segment, segments, width, scaled(reduction, total, counts[segment], columns), strip)


@Loop
def take_narrow_rows(x: Array, ids: Array, out: Array, width: int, strip: Strip, first: int, last: int) -> None:
    columns = leading(strip, width)
    for row in range(first, last):
        _store_row(out, row, last, width, load(x, ids[row] * width, columns), strip)
