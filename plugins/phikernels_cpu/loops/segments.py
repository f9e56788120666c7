"""Reduces segments of rows, keeping the result in registers. It serves graphs, sequences, softmax and voxels."""

import enum
import math
from typing import Any

from phikernels_cpu.loops.sums import RUN, add_run
from phikernels_cpu.loops.weighting import prefetch_weights, weighted
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.weighting import Weighting
from phikernels_cpu.simd.compiler import Loop, inlined
from phikernels_cpu.simd.kinds import Strip
from phikernels_cpu.simd.vectors import (
    filled,
    lanes_of,
    leading,
    load,
    prefetch,
    prefetch_line,
    store,
    where,
)

# How many members ahead a gather asks for its row. A list of members ends with this many spare entries.
LOOKAHEAD = 16


class Reduction(enum.IntEnum):
    """Loops take its plain value, so that one compiled variant serves several, for a branch on each segment."""

    SUM = enum.auto()
    MEAN = enum.auto()
    SQRT = enum.auto()
    MIN = enum.auto()
    MAX = enum.auto()


NUMBERS = {reduction.name: reduction.value for reduction in Reduction}


@Loop
def count_keys(keys: Array, counts: Array, first: int, last: int) -> None:
    for position in range(first, last):
        counts[keys[position]] += 1


@Loop
def start_cursors(cursors: Array, parts: int, count: int, offsets: Array, place: int, first: int, last: int) -> None:
    """Turn each part's count of each key into the place where its first member goes, counting on from `place`."""
    for key in range(first, last):
        offsets[key] = place
        for part in range(parts):
            cursors[part * count + key], place = place, place + cursors[part * count + key]


@Loop
def place_members(keys: Array, payload: Array | None, cursors: Array, members: Array, first: int, last: int) -> None:
    for position in range(first, last):
        prefetch_line(members, cursors[keys[min(position + 2 * LOOKAHEAD, last - 1)]])
        key = keys[position]
        place = cursors[key]
        cursors[key] = place + 1
        members[place] = position if payload is None else payload[position]


@Loop
def balance(offsets: Array, count: int, cuts: Array, parts: int) -> None:
    """Turn each of `cuts` from a cost into the segment that reaches it. A segment costs one more than its length."""
    for part in range(parts + 1):
        goal, low, high = cuts[part], 0, count
        while low < high:
            middle = (low + high) >> 1
            if offsets[middle] + middle < goal:
                low = middle + 1
            else:
                high = middle
        cuts[part] = low


@Loop
def measure(offsets: Array, count: int, lengths: Array) -> None:
    for segment in range(count):
        lengths[segment] = offsets[segment + 1] - offsets[segment]


@inlined
def propagating_max(best: Any, value: Any) -> Any:
    return where((value > best) | (value != value), value, best)


@inlined
def propagating_min(best: Any, value: Any) -> Any:
    return where((value < best) | (value != value), value, best)


@inlined
def scaled(reduction: int, total: Any, length: int, columns: Any) -> Any:
    if reduction == Reduction.MEAN:
        return total / filled(max(length, 1), columns)
    if reduction == Reduction.SQRT:
        return total / filled(math.sqrt(max(length, 1)), columns)
    return total


@inlined
def _message(terms: Any, rows: Array | None, weights: Any, divisors: Array | None, at: int, spot: Any) -> Any:
    x, width, edges = terms
    head, offset, column, columns = spot
    row = at
    if rows is not None:
        row = rows[at]
        prefetch(x, rows[at + LOOKAHEAD] * width + column, columns)
    else:
        prefetch(x, (at + LOOKAHEAD) * width + column, columns)
    value = load(x, row * width + column, columns)
    if divisors is not None:
        value = value / filled(max(divisors[row], 1), columns)
    if weights is not None:
        prefetch_weights(weights, edges[at + LOOKAHEAD], offset, columns)
        value = weighted(value, weights, edges[at], head, offset, columns)
    return value


@Loop
def reduce_segments(
    summed: int | None,
    extreme: int | None,
    x: Array,
    out: Array,
    offsets: Array,
    rows: Array | None,
    divisors: Array | None,
    weights: Weighting | None,
    edges: Array | None,
    heads: int,
    head_width: int,
    strip: Strip,
    first: int,
    last: int,
) -> None:
    """Reduce the messages `offsets[s]:offsets[s + 1]` into `out[s]`, which is 0 if there are none.

    Message `p` is `x[rows[p]] / divisors[rows[p]]` with the weights of `edges[p]`, less whichever parts are None. The
    Reduction is given as `summed` or as `extreme`, so that only the code for its kind is compiled.
    """
    width = heads * head_width
    terms = (x, width, edges)
    for segment in range(first, last):
        start, stop = offsets[segment], offsets[segment + 1]
        for head in range(1 if weights is None else heads):
            for column in range(0, head_width, lanes_of(strip)):
                columns = leading(strip, head_width - column)
                spot = (head, column, head * head_width + column, columns)
                result = filled(0, columns)
                if summed is not None:
                    # Most segments are one run, which has no total to be added to.
                    for at in range(start, min(start + RUN, stop)):
                        result += _message(terms, rows, weights, divisors, at, spot)
                    subtotal = filled(0, columns)
                    for run in range(start + RUN, stop, RUN):
                        for at in range(run, min(run + RUN, stop)):
                            subtotal += _message(terms, rows, weights, divisors, at, spot)
                        result, subtotal = add_run(result, subtotal, columns)
                    result = scaled(summed, result, stop - start, columns)
                if extreme is not None and start < stop:
                    result = _message(terms, rows, weights, divisors, start, spot)
                    if extreme == Reduction.MAX:
                        for at in range(start + 1, stop):
                            result = propagating_max(result, _message(terms, rows, weights, divisors, at, spot))
                    else:
                        for at in range(start + 1, stop):
                            result = propagating_min(result, _message(terms, rows, weights, divisors, at, spot))
                store(out, segment * width + spot[2], result, columns)
