"""Finds the row that holds each segment's minimum or maximum, and sends gradients back to the rows."""

import math
from typing import Any

from phikernels_cpu.loops.segments import LOOKAHEAD
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.simd.compiler import Loop, inlined
from phikernels_cpu.simd.kinds import Strip
from phikernels_cpu.simd.vectors import (
    filled,
    filled_indices,
    lanes_of,
    leading,
    load,
    load_indices,
    prefetch,
    store,
    where,
)


@inlined
def _challenge(rule: Any, held: Any, value: Any, row: int, is_first: bool, columns: Any) -> tuple[Any, Any]:
    """Return the best value so far and its row, after a later row has had its turn. The first among ties wins."""
    (least, skips_masked, absent), (best, best_rows), rows = rule, held, filled_indices(row, columns)
    if skips_masked:
        worst = filled(math.inf if least else -math.inf, columns)
        bar = where(best_rows == filled_indices(absent, columns), worst, best)
        wins = value < bar if least else value > bar
    elif is_first:
        return value, rows
    else:
        wins = ((value < best if least else value > best) | (value != value)) & (best == best)
    return where(wins, value, best), where(wins, rows, best_rows)


@Loop
def find_winners(
    least: int,
    skips_masked: int,
    absent: int,
    x: Array,
    out: Array,
    winners: Array,
    offsets: Array,
    rows: Array | None,
    width: int,
    strip: Strip,
    first: int,
    last: int,
) -> None:
    """Search the rows of each segment of a Segments. Where no row wins, `out` is 0 and the winner is `absent`."""
    rule = least, skips_masked, absent
    for segment in range(first, last):
        start, stop = offsets[segment], offsets[segment + 1]
        for column in range(0, width, lanes_of(strip)):
            columns = leading(strip, width - column)
            held = filled(0, columns), filled_indices(absent, columns)
            for at in range(start, stop):
                row, upcoming = at, at + LOOKAHEAD
                if rows is not None:
                    row, upcoming = rows[row], rows[upcoming]
                prefetch(x, upcoming * width + column, columns)
                held = _challenge(rule, held, load(x, row * width + column, columns), row, at == start, columns)
            store(out, segment * width + column, held[0], columns)
            store(winners, segment * width + column, held[1], columns)


@Loop
def scatter_winners(
    least: int, skips_masked: int, rows: int, x: Array, out: Array, winners: Array, ids: Array, width: int, strip: Strip
) -> None:
    """Compute what `find_winners` does in one pass over the rows. `out` starts as 0, and `winners` as `rows`."""
    rule = least, skips_masked, rows
    for row in range(rows if width else 0):
        start = ids[row] * width
        is_first = winners[start] == rows
        for column in range(0, width, lanes_of(strip)):
            columns, at = leading(strip, width - column), start + column
            held = load(out, at, columns), load_indices(winners, at, columns)
            best, best_rows = _challenge(rule, held, load(x, row * width + column, columns), row, is_first, columns)
            store(out, at, best, columns)
            store(winners, at, best_rows, columns)


@Loop
def gather_shares(
    out_grad: Array,
    counts: Array | None,
    winners: Array | None,
    x_grad: Array,
    ids: Array,
    width: int,
    strip: Strip,
    first: int,
    last: int,
) -> None:
    """Give each row its segment's gradient, divided by `counts`, or only where `winners` names the row."""
    for row in range(first, last):
        segment, upcoming = ids[row], ids[min(row + LOOKAHEAD, last - 1)]
        for column in range(0, width, lanes_of(strip)):
            columns, at = leading(strip, width - column), segment * width + column
            prefetch(out_grad, upcoming * width + column, columns)
            share = load(out_grad, at, columns)
            if counts is not None:
                share = share / filled(max(counts[segment], 1), columns)
            if winners is not None:
                has_won = load_indices(winners, at, columns) == filled_indices(row, columns)
                share = where(has_won, share, filled(0, columns))
            store(x_grad, row * width + column, share, columns)
