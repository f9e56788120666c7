"""Walks a rulebook's pairs, one block of targets after another, with a cursor in each tap's lists."""

from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.pairs import Pairs
from phikernels_cpu.simd.compiler import inlined


@inlined
def _seek(pairs: Pairs, tap: int, low: int, size: int, rank: int) -> int:
    """The first of `size` pairs, from `low` on, whose target is not before `rank`."""
    start = pairs.target_starts[tap]
    while size > 1:
        half = size >> 1
        low += half * (pairs.ranks[start + low + half - 1] < rank)
        size -= half
    return low + (size > 0 and pairs.ranks[start + low] < rank)


@inlined
def start_walk(pairs: Pairs, cursors: Array, rank: int) -> None:
    for tap in range(pairs.taps):
        cursors[tap] = _seek(pairs, tap, 0, pairs.counts[tap], rank)


@inlined
def take_block(pairs: Pairs, cursors: Array, tap: int, start: int, stop: int) -> tuple[int, int]:
    """The range of a tap's pairs whose targets are in the walk's next block. Each target has at most one."""
    begin = cursors[tap]
    end = cursors[tap] = _seek(pairs, tap, begin, min(stop - start, pairs.counts[tap] - begin), stop)
    return begin, end


@inlined
def source_ahead(pairs: Pairs, tap: int, pair: int) -> int:
    """The row to prefetch for `pair`, which may be past the end of the tap's list if that is not empty."""
    row: int = pairs.rows[pairs.source_starts[tap] + min(pair, pairs.counts[tap] - 1)]
    return row
