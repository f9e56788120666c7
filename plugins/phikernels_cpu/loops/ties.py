"""The gradient of a MIN or MAX over edges: finds the winners, counts those that tie, and gathers their shares.

A row is cut into *parts*, each one strip of one head. `wins` has an integer for each part of each edge's message, with
a bit for each column in which it equals the result.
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
    filled,
    filled_indices,
    lanes_of,
    leading,
    load,
    load_indices,
    mask_of,
    prefetch,
    store,
    where,
)


@Loop
def count_ties(
    wins: Array, targets: Array, edges: int, parts: int, seen: Array, slots: Array, counts: Array, strip: Strip
) -> int:
    """Give each part of a result that has a tie a slot of `counts`, which holds each column's number of winners.

    `seen` and `slots` have a zero for each part. Most parts have no tie, keep the slot 0 and take no other memory.
    Return the number of slots in use.
    """
    lanes, used = lanes_of(strip), 0
    columns = leading(strip, lanes)
    one = filled_indices(1, columns)
    for at in range(edges):
        for part in range(parts):
            result, bits = targets[at] * parts + part, wins[at * parts + part]
            again = bits & seen[result]
            seen[result] |= bits
            if again:
                if not slots[result]:
                    used += 1
                    slots[result] = used
                    store(counts, used * lanes, one, columns)
                count = load_indices(counts, slots[result] * lanes, columns)
                store(counts, slots[result] * lanes, where(mask_of(again, columns), count + one, count), columns)
    return used


@inlined
def shared(grad: Any, ties: tuple[Array, Array] | None, result: int, strip: Strip) -> Any:
    """Divide the gradient of one part of a result among its winners. `ties` has the slots and the counts."""
    if ties is not None:
        slots, counts = ties
        if slots[result]:
            # Lanes past the end of a row are loaded too, or they would hold 0 / 0.
            grad = grad / load(counts, slots[result] * lanes_of(strip), leading(strip, lanes_of(strip)))
    return grad


@inlined
def _meets_a_tie(slots: Array, targets: Array, start: int, stop: int, parts: int, part: int) -> bool:
    found = 0
    for at in range(start, stop):
        found |= slots[targets[at] * parts + part]
    return found != 0


@Loop
def gather_wins(
    x: Array | None,
    out: Array,
    out_grad: Array | None,
    x_grad: Array,
    wins: Array | None,
    ties: tuple[Array, Array] | None,
    corrects: int,
    offsets: Array | None,
    sources: Array | None,
    targets: Array,
    weights: Weighting | None,
    edges: Array | None,
    heads: int,
    head_width: int,
    parts: int,
    strip: Strip,
    first: int,
    last: int,
) -> None:
    """Give each source its share of the gradient of each result that it wins.

    With `x`, the loop compares each message with `out`, and writes any `wins`. Without, it reads `wins`. Without
    `out_grad` it gathers nothing. If it only `corrects` an earlier pass, it leaves what no tie can change.

    The edges are either sorted by source, with `offsets`, and the range counts sources. Or they come in any order, with
    `sources`; the range then counts edges, and each is added to `x_grad`.
    """
    width, lanes = heads * head_width, lanes_of(strip)
    for item in range(first, last):
        source, start, stop, part = item, item, item + 1, -1
        if offsets is not None:
            start, stop = offsets[item], offsets[item + 1]
        if sources is not None:
            source = sources[item]
        for head in range(1 if weights is None else heads):
            for offset in range(0, head_width, lanes):
                columns, column, part = leading(strip, head_width - offset), head * head_width + offset, part + 1
                if ties is not None and corrects and not _meets_a_tie(ties[0], targets, start, stop, parts, part):
                    continue
                own = result = subtotal = filled(0, columns)
                if x is not None:
                    own = load(x, source * width + column, columns)
                if sources is not None and out_grad is not None:
                    subtotal = load(x_grad, source * width + column, columns)
                for run in range(start, stop, RUN):
                    for at in range(run, min(run + RUN, stop)):
                        target, edge = targets[at], at if edges is None else edges[at]
                        upcoming, has_won = target if offsets is None else targets[at + LOOKAHEAD], columns
                        if weights is not None and edges is not None:
                            prefetch_weights(weights, edges[at + LOOKAHEAD], offset, columns)
                        if x is not None:
                            prefetch(out, upcoming * width + column, columns)
                            message = own
                            if weights is not None:
                                message = as_stored(weighted(own, weights, edge, head, offset, columns), out)
                            has_won = (message == load(out, target * width + column, columns)) & columns
                            if wins is not None:
                                wins[at * parts + part] = bits_of(has_won)
                        elif wins is not None:
                            has_won = mask_of(wins[at * parts + part], columns)
                        if out_grad is not None:
                            prefetch(out_grad, upcoming * width + column, columns)
                            if ties is not None:
                                prefetch(ties[1], ties[0][upcoming * parts + part] * lanes, columns)
                            grad = load(out_grad, target * width + column, columns)
                            grad = shared(grad, ties, target * parts + part, strip)
                            if weights is not None and not weights.adds:
                                grad = weighted(grad, weights, edge, head, offset, columns)
                            subtotal = where(has_won, subtotal + grad, subtotal)
                    result, subtotal = add_run(result, subtotal, columns)
                if out_grad is not None:
                    store(x_grad, source * width + column, result, columns)
