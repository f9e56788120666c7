"""Describes how batched points are laid out for searching."""

from typing import NamedTuple

from phikernels_cpu.runtime.arrays import Array

LANES = 16
# Levels in a tree of 2**31 points.
MAX_DEPTH = 8
NO_ROW = 2**31 - 1


class Forest(NamedTuple):
    """Each sample's points, in blocks of LANES entries that are compared with a query at once.

    A leaf's entries are points, and an inner block's are the boxes around its children. A search of a sample visits
    the blocks from `tops[sample]` to `ends[sample]`: the root of a k-d tree, or all the leaves of a small sample.
    """

    # [blocks, axes, LANES]: the points, or the boxes' low corners. An unused entry is NaN, and so passes no test.
    low: Array
    # The boxes' high corners.
    high: Array
    # [blocks, LANES]: each point's row, or the lowest row in each box, or NO_ROW.
    rows: Array
    # Each block's first child, which the others follow, or -1 for a leaf.
    children: Array
    tops: Array
    ends: Array
    axes: int


class Queries(NamedTuple):
    points: Array
    # The rows of `points` in the order of searching, and the Forest's sample for each of those.
    order: Array
    samples: Array
    # The square of the radius.
    reach: float
    limit: int
    loops: int


class Scratch(NamedTuple):
    """What one thread needs for a search."""

    # The candidates. Each array has two halves of `room` elements, between which sorting moves them.
    distances: Array
    rows: Array
    room: int
    ranks: Array
    # For each level above the current block: its parent, the children still to visit, and their distances.
    parents: Array
    pending: Array
    gaps: Array
