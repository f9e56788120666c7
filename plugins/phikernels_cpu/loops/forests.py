"""Builds a Forest, and measures the distance from a point to the entries of a block."""

import functools
import math
from typing import Any

import numpy as np

from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.forests import LANES, NO_ROW, Forest
from phikernels_cpu.simd.bits import count_ones
from phikernels_cpu.simd.compiler import Loop, inlined
from phikernels_cpu.simd.kinds import Strip, element_type
from phikernels_cpu.simd.lanes import greatest, least, pack
from phikernels_cpu.simd.vectors import bits_of, filled, leading, load, load_indices, load_repeated, where

# The axis of a split is chosen from about this many of its points.
PROBES = 16


@functools.cache
def strip_for(dtype: np.dtype[Any]) -> Strip:
    return Strip(element_type(dtype), LANES, 1, False, "any width")


@inlined
def squared_distances(forest: Forest, block: int, points: Array, row: int, lanes: Any) -> Any:
    """Measure to each point, or to the nearest place in each box.

    Rounding never reverses an order, so a box's result is at most that of any point in it.
    """
    total, at, is_leaf = filled(0, lanes), block * forest.axes * LANES, forest.children[block] < 0
    for axis in range(forest.axes):
        own, nearest = load_repeated(points, row * forest.axes + axis, lanes), load(forest.low, at, lanes)
        if not is_leaf:
            high = load(forest.high, at, lanes)
            capped = where(high < own, high, own)
            nearest = where(capped > nearest, capped, nearest)
        gap = nearest - own
        total += gap * gap
        at += LANES
    return total


@inlined
def _widest_axis(x: Array, axes: int, order: Array, first: int, count: int) -> int:
    best, widest = 0, -1.0
    for axis in range(axes):
        low = high = x[order[first] * axes + axis]
        for at in range(first, first + count, count // PROBES):
            value = x[order[at] * axes + axis]
            low, high = min(low, value), max(high, value)
        if high - low > widest:
            best, widest = axis, high - low
    return best


@inlined
def _present(count: int) -> int:
    return (1 << min(count, LANES)) - 1


@inlined
def _select(keys: Array, room: int, count: int, rank: int, lanes: Any) -> tuple[Any, int]:
    """Return the key that sorting would put at `rank`, and how many equal ones it would put before it.

    The keys are in the first of three parts of `room` elements, and the other two are scratch.
    """
    source, chance = 0, count
    while True:
        chance = (chance * 25173 + 13849) & 0xFFFF
        pivot, lower = load_repeated(keys, source + (chance * count >> 16), lanes), max(source, room)
        upper, below, above = 3 * room - lower, 0, 0
        for at in range(0, count, LANES):
            values, present = load(keys, source + at, lanes), _present(count - at)
            less, more = bits_of(values < pivot) & present, bits_of(values > pivot) & present
            pack(keys, lower + below, values, less)
            pack(keys, upper + above, values, more)
            below, above = below + count_ones(less), above + count_ones(more)
        if rank < below:
            source, count = lower, below
        elif rank >= count - above:
            source, count, rank = upper, above, rank - (count - above)
        else:
            return pivot, rank - below


@Loop
def arrange(
    x: Array, axes: int, order: Array, first: int, size: int, keys: Array, sides: Array, room: int, strip: Strip
) -> None:
    """Put one sample's part of `order` in the order of a k-d tree whose splits are at powers of two.

    Splits are stable, so equal points stay in the order of their rows, and a search among them ends early.
    """
    lanes, whole = leading(strip, LANES), LANES
    while whole < size:
        whole *= 2
    for start in range(0, size, 2 * LANES):
        span, begin = start & -start if start else whole, first + start
        while span > LANES:
            count = min(span, size - start)
            span >>= 1
            if count <= span:
                continue
            axis = _widest_axis(x, axes, order, begin, count)
            for at in range(count):
                keys[at] = x[order[begin + at] * axes + axis]
            pivot, quota = _select(keys, room, count, span, lanes)
            left = 0
            for at in range(0, count, LANES):
                values, rows = load(keys, at, lanes), load_indices(order, begin + at, lanes)
                present = _present(count - at)
                less, ties = bits_of(values < pivot) & present, bits_of(values == pivot) & present
                while ties and quota:
                    less, ties, quota = less | ties & -ties, ties & ties - 1, quota - 1
                pack(sides, left, rows, less)
                pack(sides, room + at - left, rows, present ^ less)
                left += count_ones(less)
            for at in range(count):
                order[begin + at] = sides[at if at < span else room + at - span]


@Loop
def fill_leaves(x: Array, order: Array, offsets: Array, forest: Forest, first: int, last: int) -> None:
    """Copy each sample's points into the blocks from its top on."""
    axes = forest.axes
    for sample in range(first, last):
        block, stop = forest.tops[sample], offsets[sample + 1]
        for start in range(offsets[sample], stop, LANES):
            for lane in range(LANES):
                is_used, row = start + lane < stop, order[min(start + lane, stop - 1)]
                forest.rows[block * LANES + lane] = row if is_used else NO_ROW
                for axis in range(axes):
                    forest.low[(block * axes + axis) * LANES + lane] = x[row * axes + axis] if is_used else math.nan
            forest.children[block] = -1
            block += 1
        forest.ends[sample] = block


@Loop
def add_boxes(forest: Forest, sample: int, strip: Strip) -> None:
    """Add levels of boxes after a sample's leaves, until one block is left at the top."""
    lanes, axes, top, end = leading(strip, LANES), forest.axes, forest.tops[sample], forest.ends[sample]
    while end - top > 1:
        block = end
        for first in range(top, end, LANES):
            for lane in range(LANES):
                is_used, child = first + lane < end, min(first + lane, end - 1)
                lowest = least(load_indices(forest.rows, child * LANES, lanes))
                forest.rows[block * LANES + lane] = lowest if is_used else NO_ROW
                for axis in range(axes):
                    source, at = (child * axes + axis) * LANES, (block * axes + axis) * LANES + lane
                    low = load(forest.low, source, lanes)
                    high = low if forest.children[child] < 0 else load(forest.high, source, lanes)
                    # The first entry is always in use, and stands in for those that are NaN.
                    inside = load_repeated(forest.low, source, lanes)
                    forest.low[at] = least(where(low < inside, low, inside)) if is_used else math.nan
                    forest.high[at] = greatest(where(high > inside, high, inside))
            forest.children[block] = first
            block += 1
        top, end = end, block
    forest.tops[sample], forest.ends[sample] = top, end
