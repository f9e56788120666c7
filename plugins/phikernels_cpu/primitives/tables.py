"""Converts between a rulebook's public table and the lists of pairs that the loops walk."""

import itertools

import numpy as np

from phikernels import Tensor
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.pairs import Pairs, Routes


def routes_in(table: Tensor, taps: int, input_count: int, output_count: int, known: Routes | None = None) -> Routes:
    """Return a table's routes, which a frozen table keeps. The kernel that made the table passes them as `known`."""
    sizes = taps, input_count, output_count
    return table.cached((routes_in, sizes), lambda: known or routes_of(table.data, *sizes), evictable=True)


def routes_of(table: Array, volume: int, input_count: int, output_count: int) -> Routes:
    taps, inputs, outputs = table = table.astype(np.int32, copy=False)
    if (taps[1:] < taps[:-1]).any():
        taps, inputs, outputs = table.take(taps.astype(np.uint16).argsort(kind="stable"), axis=1)
    bounds = taps.searchsorted(np.arange(volume + 1, dtype=np.int32)).astype(np.int64)

    def toward(targets: Array, sources: Array, target_count: int) -> Pairs:
        ranks, rows = targets.copy(), sources.copy()
        _sort_within_taps(ranks, rows, bounds)
        order = np.arange(target_count, dtype=np.int32)
        return Pairs(rows, bounds, ranks, bounds, np.diff(bounds), volume, order, len(rows))

    return Routes(toward(outputs, inputs, output_count), toward(inputs, outputs, input_count))


def to_table(routes: Routes) -> Array:
    """Build PHI's table. The two routes of a search list their sources in the same order of pairs."""
    counts = routes.forward.counts
    table, bounds = np.empty((3, routes.forward.size), np.int32), np.concatenate([[0], counts.cumsum()])
    for tap, (start, stop) in enumerate(itertools.pairwise(bounds.tolist())):
        table[0, start:stop] = tap
        for row, pairs in enumerate(routes, 1):
            table[row, start:stop] = pairs.rows[pairs.source_starts[tap] :][: stop - start]
    _sort_within_taps(table[1], table[2], bounds)
    return table


def _sort_within_taps(keys: Array, others: Array, bounds: Array) -> None:
    """Order the pairs of each tap, which are `bounds[tap]:bounds[tap + 1]`, by their keys."""
    if np.count_nonzero(drops := keys[1:] < keys[:-1]) < len(bounds) and set(drops.nonzero()[0] + 1) <= set(bounds):
        return
    both = np.left_shift(keys, 32, dtype=np.int64)
    both |= others
    for start, stop in itertools.pairwise(bounds.tolist()):
        both[start:stop].sort()
    others[:] = both
    keys[:] = np.right_shift(both, 32, out=both)
