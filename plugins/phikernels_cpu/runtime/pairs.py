"""A rulebook in the form that the loops walk."""

from typing import NamedTuple

from phikernels_cpu.runtime.arrays import Array


class Pairs(NamedTuple):
    """For each tap, a list of source rows and a list of targets, `counts[tap]` long.

    Targets are numbered by rank, their place in coordinate order, and each list of them ascends. A binary search
    therefore finds the pairs of any range of targets, whose sources lie close together in space; so jobs never write
    the same row, and shuffled sites are as kind to the cache as sorted ones.
    """

    rows: Array
    source_starts: Array
    ranks: Array
    target_starts: Array
    counts: Array
    taps: int
    # Each rank's row.
    order: Array
    # The number of pairs.
    size: int


class Routes(NamedTuple):
    """The pairs from inputs to outputs, and the same pairs the other way."""

    forward: Pairs
    backward: Pairs
