"""Reduces rows by an index in one pass, taking them as they come."""

from phikernels_cpu.loops.segments import Reduction, propagating_max, propagating_min, scaled
from phikernels_cpu.loops.weighting import weighted
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.weighting import Weighting
from phikernels_cpu.simd.compiler import Loop
from phikernels_cpu.simd.kinds import Strip
from phikernels_cpu.simd.vectors import filled, lanes_of, leading, load, store


@Loop
def scatter_rows(
    reduction: int,
    x: Array,
    out: Array,
    keys: Array,
    counts: Array,
    rows: Array | None,
    divisors: Array | None,
    weights: Weighting | None,
    messages: int,
    segments: int,
    heads: int,
    head_width: int,
    strip: Strip,
) -> int:
    """Compute what `reduce_segments` does, with the same bits, if no key occurs more than `sums.RUN` times.

    Return how often the commonest key occurs.
    """
    width, longest = heads * head_width, 0
    for key in range(segments):
        counts[key] = 0
    for at in range(0, segments * width, lanes_of(strip)):
        columns = leading(strip, segments * width - at)
        store(out, at, filled(0, columns), columns)
    for position in range(messages):
        key, row = keys[position], position if rows is None else rows[position]
        counts[key] += 1
        is_first, longest = counts[key] == 1, max(longest, counts[key])
        for head in range(1 if weights is None else heads):
            for offset in range(0, head_width, lanes_of(strip)):
                columns, column = leading(strip, head_width - offset), head * head_width + offset
                value, result = load(x, row * width + column, columns), load(out, key * width + column, columns)
                if divisors is not None:
                    value = value / filled(max(divisors[row], 1), columns)
                if weights is not None:
                    value = weighted(value, weights, position, head, offset, columns)
                if reduction < Reduction.MIN:
                    result += value
                elif is_first:
                    result = value
                elif reduction == Reduction.MAX:
                    result = propagating_max(result, value)
                else:
                    result = propagating_min(result, value)
                store(out, key * width + column, result, columns)
    if Reduction.SUM < reduction < Reduction.MIN:
        for key in range(segments):
            for at in range(key * width, (key + 1) * width, lanes_of(strip)):
                columns = leading(strip, (key + 1) * width - at)
                store(out, at, scaled(reduction, load(out, at, columns), counts[key], columns), columns)
    return longest
