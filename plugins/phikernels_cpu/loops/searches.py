"""Finds each query's neighbours in a Forest.

Neighbours are ranked by distance and then by row. That order is total, so the result does not depend on the tree.
"""

import math
from typing import Any

from phikernels_cpu.loops.forests import squared_distances
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.forests import LANES, NO_ROW, Forest, Queries, Scratch
from phikernels_cpu.simd import target
from phikernels_cpu.simd.bits import count_ones
from phikernels_cpu.simd.compiler import Loop, inlined
from phikernels_cpu.simd.kinds import Strip
from phikernels_cpu.simd.lanes import first_lane, least, pack
from phikernels_cpu.simd.vectors import (
    bits_of,
    filled,
    filled_indices,
    leading,
    load,
    load_indices,
    load_repeated,
    mask_of,
    store,
    where,
)

# What `search` does. It is no enum, so that one compiled loop serves all three.
COUNT, LIST_BY_ROW, LIST_BY_DISTANCE = range(3)
# Up to this many candidates, comparing each with all the others is faster than merging, since it has no branches.
RUN = 2 * target.VECTOR_BYTES


@inlined
def _sort(distances: Array | None, scratch: Scratch, source: int, count: int, lanes: Any) -> int:
    """Sort the candidates in one half of the scratch, by row if there are no distances. Return where they are now."""
    rows, other = scratch.rows, scratch.room - source
    zero, one = filled_indices(0, lanes), filled_indices(1, lanes)
    for at in range(0, count, LANES):
        run, own_rows, ranks = at & -RUN, load_indices(rows, source + at, lanes), zero
        for rival in range(source + run, source + min(run + RUN, count)):
            precedes = where(filled_indices(rows[rival], lanes) < own_rows, one, zero)
            if distances is not None:
                own, distance = load(distances, source + at, lanes), load_repeated(distances, rival, lanes)
                precedes = where(distance == own, precedes, where(distance < own, one, zero))
            ranks += precedes
        store(scratch.ranks, 0, ranks, lanes)
        for lane in range(min(LANES, count - at)):
            place = other + run + scratch.ranks[lane]
            rows[place] = rows[source + at + lane]
            if distances is not None:
                distances[place] = distances[source + at + lane]
    run = RUN
    while run < count:
        source, other = other, source
        for start in range(0, count, 2 * run):
            middle, stop = source + min(start + run, count), source + min(start + 2 * run, count)
            left, right = source + start, middle
            for place in range(other + start, other + stop - source):
                is_right = rows[right] < rows[left]
                if distances is not None:
                    is_right = (distances[right] < distances[left]) | (distances[right] == distances[left]) & is_right
                is_right = (left == middle) | (right < stop) & is_right
                taken = right if is_right else left
                rows[place] = rows[taken]
                if distances is not None:
                    distances[place] = distances[taken]
                left, right = left + 1 - is_right, right + is_right
        run *= 2
    return other


@inlined
def _ahead_of(distances: Any, rows: Any, bound: Any, bound_rows: Any) -> int:
    bits: int = bits_of(distances < bound) | bits_of(distances == bound) & bits_of(rows < bound_rows)
    return bits


@Loop
def search(
    task: int,
    forest: Forest,
    queries: Queries,
    offsets: Array,
    pairs: Array,
    total: int,
    scratch: Scratch,
    strip: Strip,
    first: int,
    last: int,
) -> int:
    """COUNT writes each query's number of pairs after its offset, and returns their sum. It stops past `total`.

    The other tasks need the finished offsets, and write the `[2, total]` pairs.
    """
    lanes, counted = leading(strip, LANES), 0
    for position in range(first, last):
        query, sample = queries.order[position], queries.samples[position]
        wanted = queries.limit if task == COUNT else offsets[query + 1] - offsets[query]
        if not wanted:
            continue
        # If some must be left out, near boxes go first, and the bound shrinks to the last candidate that is kept.
        is_choosing = task != COUNT and wanted == queries.limit
        bound = filled(queries.reach, lanes)
        bound_rows = filled_indices(NO_ROW if queries.reach == math.inf else 0, lanes)
        skipped = filled_indices(-1 if queries.loops else query, lanes)
        top, end = forest.tops[sample], forest.ends[sample]
        found, base, depth, crowded, has_sorted, is_done = 0, 0, 0, wanted, False, False
        is_shuffled = top < end and forest.children[top] >= 0
        while not is_done:
            block = -1
            while depth and block < 0:
                parent, bits = scratch.parents[depth - 1], scratch.pending[depth - 1]
                if is_choosing:
                    gaps = load(scratch.gaps, (depth - 1) * LANES, lanes)
                    bits &= _ahead_of(gaps, load_indices(forest.rows, parent * LANES, lanes), bound, bound_rows)
                    nearest = least(where(mask_of(bits, lanes), gaps, filled(math.inf, lanes)))
                    choices = bits & bits_of(gaps == filled(nearest, lanes))
                else:
                    choices = bits
                if bits:
                    lane = first_lane(choices)
                    block, scratch.pending[depth - 1] = forest.children[parent] + lane, bits ^ 1 << lane
                else:
                    depth -= 1
            if block < 0 and top < end:
                block, top = top, top + 1
            is_done = block < 0
            if not is_done:
                distances = squared_distances(forest, block, queries.points, query, lanes)
                rows = load_indices(forest.rows, block * LANES, lanes)
                bits = _ahead_of(distances, rows, bound, bound_rows)
                if forest.children[block] >= 0:
                    store(scratch.gaps, depth * LANES, distances, lanes)
                    scratch.parents[depth], scratch.pending[depth] = block, bits
                    depth += 1
                    continue
                bits &= bits_of(rows != skipped)
                if task != COUNT:
                    pack(scratch.distances, base + found, distances, bits)
                    pack(scratch.rows, base + found, rows, bits)
                found += count_ones(bits)
                is_done = not is_choosing and found >= wanted
            is_untidy = found > wanted or (task == LIST_BY_DISTANCE and not has_sorted)
            if task != COUNT and (is_untidy if is_done else found >= crowded):
                base = _sort(scratch.distances, scratch, base, found, lanes)
                found, crowded, has_sorted, is_shuffled = wanted, 2 * wanted, True, True
                bound = load_repeated(scratch.distances, base + wanted - 1, lanes)
                bound_rows = filled_indices(scratch.rows[base + wanted - 1], lanes)
        if task == COUNT:
            offsets[query + 1] = min(found, wanted)
            counted += offsets[query + 1]
            if counted > total:
                break
            continue
        if task == LIST_BY_ROW and is_shuffled:
            base = _sort(None, scratch, base, wanted, lanes)
        start = offsets[query]
        for at in range(wanted):
            pairs[start + at], pairs[total + start + at] = query, scratch.rows[base + at]
    return counted
