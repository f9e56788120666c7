"""Converts between a rulebook's public table and the lists of pairs that the loops walk."""

import numpy as np

from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.pairs import Pairs, Routes


def from_table(taps: Array, sources: Array, targets: Array, volume: int, target_count: int) -> Pairs:
    taps = taps.astype(np.int64)
    order, counts = np.lexsort((targets, taps)), np.bincount(taps, minlength=volume)
    starts = np.cumsum(counts) - counts
    rows, ranks = sources[order].astype(np.int32), targets[order].astype(np.int32)
    return Pairs(rows, starts, ranks, starts, counts, volume, np.arange(target_count, dtype=np.int32))


def routes_of(table: Array, volume: int, input_count: int, output_count: int) -> Routes:
    taps, inputs, outputs = table
    forward = from_table(taps, inputs, outputs, volume, output_count)
    return Routes(forward, from_table(taps, outputs, inputs, volume, input_count))


def to_table(backward: Pairs) -> Array:
    """Build PHI's table, from the pairs that lead from outputs to inputs."""
    taps = np.repeat(np.arange(backward.taps), backward.counts)
    within_tap = np.arange(len(taps)) - (np.cumsum(backward.counts) - backward.counts)[taps]
    inputs = backward.order[backward.ranks[backward.target_starts[taps] + within_tap]]
    table = np.array([taps, inputs, backward.rows[backward.source_starts[taps] + within_tap]], np.int32)
    return table[:, np.argsort(taps * len(backward.order) + inputs, kind="stable")]
