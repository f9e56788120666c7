"""A rulebook in the form that the loops walk."""

from typing import NamedTuple

import numpy as np

from phikernels_cpu.common import Array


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

    @property
    def size(self) -> int:
        return int(self.counts.sum())

    def new_cursors(self) -> Array:
        """Room for one job to keep its place in each tap's lists."""
        return np.empty(self.taps, np.int64)


def from_table(taps: Array, sources: Array, targets: Array, volume: int, target_count: int) -> Pairs:
    taps = taps.astype(np.int64)
    order, counts = np.lexsort((targets, taps)), np.bincount(taps, minlength=volume)
    starts = np.cumsum(counts) - counts
    rows, ranks = sources[order].astype(np.int32), targets[order].astype(np.int32)
    return Pairs(rows, starts, ranks, starts, counts, volume, np.arange(target_count, dtype=np.int32))


def to_table(backward: Pairs) -> Array:
    """PHI's table, from the pairs that lead from outputs to inputs."""
    taps = np.repeat(np.arange(backward.taps), backward.counts)
    within_tap = np.arange(len(taps)) - (np.cumsum(backward.counts) - backward.counts)[taps]
    inputs = backward.order[backward.ranks[backward.target_starts[taps] + within_tap]]
    table = np.array([taps, inputs, backward.rows[backward.source_starts[taps] + within_tap]], np.int32)
    return table[:, np.argsort(taps * len(backward.order) + inputs, kind="stable")]
