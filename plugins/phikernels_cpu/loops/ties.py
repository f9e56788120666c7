"""The gradient of a MIN or MAX over edges: finds the winners, counts them, and gathers their shares.

A row is cut into *parts*, each one strip of one head. `wins` has a packed mask for each part of each edge's message,
with a bit for each column in which it equals the result.

A *tally* counts winners in int8, so that a part's counts take one cache line. It has `counts` and `links`, with a row
for each part of each result and then spare rows. Counts that are about to overflow move to a spare row, and `links`
chains those rows to their part's, counting from 1, with 0 at the end.

`ties` is the tallies' sum: in int8 again, a slot for each part that does not fit or else 0, and each slot's int32.
"""

from typing import Any

from phikernels_cpu.loops.segments import LOOKAHEAD
from phikernels_cpu.loops.sums import RUN, add_run
from phikernels_cpu.loops.weighting import prefetch_weights, weighted
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.weighting import Weighting
from phikernels_cpu.simd.compiler import Loop, inlined
from phikernels_cpu.simd.kinds import Strip
from phikernels_cpu.simd.vectors import (
    as_stored,
    bits_of,
    converted,
    filled,
    filled_indices,
    incremented,
    lanes_of,
    leading,
    load,
    load_bits,
    load_indices,
    mask_of,
    prefetch,
    prefetch_line,
    store,
    store_bits,
    where,
)

# A pass that reads one row for each edge takes half as long over it, and so must ask for rows further ahead.
FAR_AHEAD = 3 * LOOKAHEAD
MOST_IN_A_ROW = 127


@inlined
def _count(tally: Any, row: int, has_won: Any, spare: int, strip: Strip) -> int:
    """Add one edge's wins to a row of a tally, and return its next spare row."""
    (counts, links), lanes = tally, lanes_of(strip)
    whole = leading(strip, lanes)
    before = load_indices(counts, row * lanes, whole)
    after = incremented(before, has_won)
    if bits_of(after < before):
        store(counts, spare * lanes, before, whole)
        links[spare], links[row] = links[row], spare + 1
        after, spare = after - before, spare + 1
    store(counts, row * lanes, after, whole)
    return spare


@Loop
def add_tallies(counts: Array, links: Array, tallies: int, rows: int, ties: Any, size: int, strip: Strip) -> None:
    """Add up the tallies, each of which has `rows` rows for `size` parts. `ties` may start with the first of them."""
    (narrow, slots, wide), lanes, used = ties, lanes_of(strip), 0
    whole = leading(strip, lanes)
    one = filled_indices(1, whole)
    for part in range(size):
        winners = filled_indices(0, whole)
        for start in range(0, tallies * rows, rows):
            row = part + 1
            while row:
                winners += converted(load_indices(counts, (start + row - 1) * lanes, whole), winners)
                row = links[start + row - 1]
        # A column with no winner, as past the end of a row, must not give 0 / 0.
        winners = where(winners > one, winners, one)
        store(narrow, part * lanes, winners, whole)
        if bits_of(winners > filled_indices(MOST_IN_A_ROW, whole)):
            used += 1
            slots[part] = used
            store(wide, used * lanes, winners, whole)


@inlined
def shared(grad: Any, ties: Any, part: int, strip: Strip) -> Any:
    """Divide the gradient of one part of a result among its winners."""
    if ties is not None:
        (narrow, slots, wide), lanes = ties, lanes_of(strip)
        whole = leading(strip, lanes)
        grad = grad / (load(wide, slots[part] * lanes, whole) if slots[part] else load(narrow, part * lanes, whole))
    return grad


@inlined
def _meets_a_tie(
    tied: Array, wins: Array | None, targets: Array, start: int, stop: int, parts: int, part: int, strip: Strip
) -> bool:
    found = 0
    for at in range(start, stop):
        won = -1 if wins is None else load_bits(wins, at * parts + part, strip)
        found |= load_bits(tied, targets[at] * parts + part, strip) & won
    return found != 0


@inlined
def _note(seen: Array, at: int, size: int, bits: int, strip: Strip) -> None:
    """Note that these columns of a part were won, and `size` parts further on, any that had been won before."""
    earlier = load_bits(seen, at, strip)
    store_bits(seen, at, earlier | bits, strip)
    if earlier & bits:
        store_bits(seen, size + at, load_bits(seen, size + at, strip) | earlier & bits, strip)


@Loop
def gather_wins(
    x: Array | None,
    out_grad: Array | None,
    seen: Array | None,
    tally: tuple[Array, Array] | None,
    wins: Array | None,
    ties: Any,
    tied: Array,
    corrects: int,
    out: Array,
    x_grad: Array,
    offsets: Array | None,
    sources: Array,
    targets: Array,
    edges: Array | None,
    weights: Weighting | None,
    results: int,
    heads: int,
    head_width: int,
    strip: Strip,
    first: int,
    last: int,
) -> None:
    """Give each source its share of the gradient of each result that it wins.

    With `x`, the loop compares each message with `out`, and notes the winners in any `wins` and `tally`. Or it notes
    them in `seen`, which has for each part the columns that were won, and then for each those that were won again.
    Without `x` it reads `wins`. Without `out_grad` it gathers nothing. If it `corrects` an earlier pass, it visits only
    the sources that may have won a column which is `tied`.

    With `offsets`, the range counts segments of edges, each with one source. Without, it counts edges, which
    come in any order and are each added to `x_grad`.
    """
    width, lanes = heads * head_width, lanes_of(strip)
    parts = heads * ((head_width + lanes - 1) // lanes)
    spare, final = results * parts, 0 if offsets is None else offsets[last]
    for item in range(first, last):
        source, start, stop, part = sources[item], item, item + 1, -1
        if offsets is not None:
            start, stop = offsets[item], offsets[item + 1]
        for head in range(1 if weights is None else heads):
            for offset in range(0, head_width, lanes):
                columns, column, part = leading(strip, head_width - offset), head * head_width + offset, part + 1
                span = targets, start, stop, parts, part, strip
                if tally is not None and corrects and not _meets_a_tie(tied, None, *span):
                    continue
                if ties is not None and corrects and not _meets_a_tie(tied, wins, *span):
                    continue
                own = result = subtotal = filled(0, columns)
                if x is not None:
                    own = load(x, source * width + column, columns)
                if offsets is None and out_grad is not None:
                    subtotal = load(x_grad, source * width + column, columns)
                for run in range(start, stop, RUN):
                    for at in range(run, min(run + RUN, stop)):
                        target, edge = targets[at], at if edges is None else edges[at]
                        upcoming, has_won = target, columns
                        if offsets is not None:
                            upcoming = targets[at + LOOKAHEAD if wins is None else min(at + FAR_AHEAD, final)]
                        if weights is not None and edges is not None:
                            prefetch_weights(weights, edges[at + LOOKAHEAD], offset, columns)
                        if x is not None:
                            prefetch(out, upcoming * width + column, columns)
                            message = own
                            if weights is not None:
                                message = as_stored(weighted(own, weights, edge, head, offset, columns), out)
                            has_won = (message == load(out, target * width + column, columns)) & columns
                            if seen is not None:
                                _note(seen, target * parts + part, results * parts, bits_of(has_won), strip)
                            if wins is not None and tally is not None:
                                store_bits(wins, at * parts + part, bits_of(has_won), strip)
                                prefetch_line(tally[0], (upcoming * parts + part) * lanes)
                                spare = _count(tally, target * parts + part, has_won, spare, strip)
                        elif wins is not None:
                            has_won = mask_of(load_bits(wins, at * parts + part, strip), columns)
                        if out_grad is not None:
                            prefetch(out_grad, upcoming * width + column, columns)
                            if ties is not None:
                                prefetch_line(ties[0], (upcoming * parts + part) * lanes)
                            grad = load(out_grad, target * width + column, columns)
                            grad = shared(grad, ties, target * parts + part, strip)
                            if weights is not None and not weights.adds:
                                grad = weighted(grad, weights, edge, head, offset, columns)
                            subtotal = where(has_won, subtotal + grad, subtotal)
                    result, subtotal = add_run(result, subtotal, columns)
                if out_grad is not None:
                    store(x_grad, source * width + column, result, columns)
