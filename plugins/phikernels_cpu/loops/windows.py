"""Finds a rulebook's pairs, for one stretch of the sorted sites at a time.

A search writes its lists one after another, puts their lengths in `lengths`, and returns their total. A hit is as
likely as a miss, so it writes every candidate and advances only past the hits, with no branch. A list therefore needs
room for one entry more than it can keep.
"""

from typing import NamedTuple

import numpy as np

from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.simd.compiler import Loop, inlined

# The sorted cells end with this many that are greater than any real one.
SENTINELS = 4


@inlined
def _first_not_below(cells: Array, size: int, wanted: int) -> int:
    low = 0
    while size > 0:
        half = size >> 1
        low += (size - half) * (cells[low + half] < wanted)
        size = half
    return low


@inlined
def _copy(source: Array, start: int, length: int, target: Array, place: int) -> int:
    for at in range(length):
        target[place + at] = source[start + at]
    return place + length


@Loop
def match_neighbours(
    cells: Array, shifts: Array, taps: int, at_once: int, gap: int, lists: Array, lengths: Array, first: int, last: int
) -> int:
    """Pair each site with the one `shifts[tap]` cells before it, by merging the cells with themselves.

    Each tap has a list of inputs and then one of outputs. The last list is the centre's. One merge serves `at_once`
    taps that are `gap` cells apart.
    """
    pitch, total = last - first + 1, 0
    for start in range(0, taps, at_once):
        stop, room, shift = min(start + at_once, taps), total - 2 * start * pitch, shifts[start]
        for tap in range(start, stop):
            lengths[2 * tap] = room + 2 * tap * pitch
        ahead = _first_not_below(cells, first, cells[first] - shift)
        for site in range(first, last):
            wanted = cells[site] - shift
            ahead += (cells[ahead] < wanted) + (cells[ahead + 1] < wanted) + (cells[ahead + 2] < wanted)
            while cells[ahead] < wanted:
                ahead += 1
            other = ahead
            for tap in range(start, stop):
                while cells[other] < wanted:
                    other += 1
                end, hit = lengths[2 * tap], cells[other] == wanted
                lists[end], lists[end + pitch], lengths[2 * tap] = other, site, end + hit
                other += hit
                wanted += gap
        for tap in range(start, stop):
            inputs = room + 2 * tap * pitch
            length = lengths[2 * tap] = lengths[2 * tap + 1] = lengths[2 * tap] - inputs
            total = _copy(lists, inputs + pitch, length, lists, _copy(lists, inputs, length, lists, total))
    for site in range(first, last):
        lists[total + site - first] = site
    lengths[2 * taps] = last - first
    return total + last - first


class Axes(NamedTuple):
    """The spatial axes of a window that makes new sites.

    A coordinate, times its axis's multiplier, is divided by the divisor. So is the offset of each tap. Either gives a
    key: the remainder times 2**32, plus the quotient. A site's key less a tap's is the output coordinate, and is
    outside the grid if the remainders differ. Transposed windows multiply by the stride, and the others divide by it.
    """

    ndim: int
    multipliers: Array
    divisors: Array
    out_extents: Array
    kernel_sizes: Array
    # One axis after another.
    tap_keys: Array


@Loop
def find_keys(sites: Array, count: int, axes: Axes, keys: Array, origins: Array, first: int, last: int) -> None:
    """Fill `keys`, which is `[axes, last - first]`. A site's origin is the output cell that its quotients name."""
    for site in range(first, last):
        origins[site] = sites[site]
    for axis in range(axes.ndim):
        multiplier, divisor, extent = axes.multipliers[axis], axes.divisors[axis], np.uint64(axes.out_extents[axis])
        reciprocal, row = 1 / divisor, axis * (last - first) - first
        for site in range(first, last):
            # Past 2**32 a coordinate reaches no output. Up to there this product is an exact division.
            along = min(sites[(axis + 1) * count + site] * multiplier, 1 << 32)
            quotient = int((along + 0.5) * reciprocal)
            keys[row + site] = ((along - quotient * divisor) << 32) + quotient
            # An origin may wrap round, and does so again when a tap's shift is taken from it.
            origins[site] = origins[site] * extent + np.uint64(quotient)


@Loop
def select_inputs(
    keys: Array, axes: Axes, taps: int, kept: Array, sizes: Array, lists: Array, lengths: Array, first: int, last: int
) -> int:
    """List the sites that each tap takes to an output.

    Row `a` of `kept` has the `sizes[a]` sites that pass on the axes before `a`, which consecutive taps share.
    """
    pitch, total = last - first + 1, 0
    for site in range(first, last):
        kept[site - first] = site
    sizes[0] = last - first
    for tap in range(taps):
        span, earlier_keys = taps, 0
        for axis in range(axes.ndim):
            size, is_last = axes.kernel_sizes[axis], axis == axes.ndim - 1
            span //= size
            if tap % span == 0:
                tap_key, extent = axes.tap_keys[earlier_keys + tap // span % size], np.uint64(axes.out_extents[axis])
                target, start = (lists, total) if is_last else (kept, (axis + 1) * pitch)
                row, end = axis * (last - first) - first, start
                for at in range(axis * pitch, axis * pitch + sizes[axis]):
                    site = target[end] = kept[at]
                    end += int(np.uint64(keys[row + site] - tap_key) < extent)
                sizes[axis + 1] = end - start
            earlier_keys += size
        lengths[tap] = sizes[axes.ndim]
        total += lengths[tap]
    return total


@Loop
def place_lists(lists: Array, count: int, lengths: Array, places: Array, joined: Array) -> None:
    """Copy each of the `count` lists of one search to its place among those of all the searches."""
    start = 0
    for each in range(count):
        _copy(lists, start, lengths[each], joined, places[each])
        start += lengths[each]


@Loop
def output_cells(
    origins: Array, tap_shifts: Array, starts: Array, counts: Array, inputs: Array, cells: Array, first: int, last: int
) -> None:
    for tap in range(first, last):
        shift = tap_shifts[tap]
        for pair in range(starts[tap], starts[tap] + counts[tap]):
            cells[pair] = origins[inputs[pair]] - shift
