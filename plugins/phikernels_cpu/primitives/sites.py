"""Sorts and numbers the cells of a grid. Time and memory follow the number of cells given, however large the grid."""

import functools
from typing import Any

import numpy as np

from phikernels import Context, Tensor
from phikernels_cpu import loops
from phikernels_cpu.primitives import segments
from phikernels_cpu.runtime import threads
from phikernels_cpu.runtime.arrays import Array

# Sorting one cell, and ranking one, take about as long as streaming this many elements.
SORT_COST = 16
RANK_COST = 4
# A bitmap of the grid is quicker than a sort, and takes about as much memory, up to this many bits for each cell given.
BITS_PER_CELL = 128


def sort_cells(ctx: Context, cells: Array, limit: int) -> Array:
    """Sort int64 `cells`, which are at most `limit`, in place. Return the stable order, as a Segments' members."""
    count = len(cells)
    order, position_bits = segments.new_members(count), count.bit_length()
    if limit.bit_length() + position_bits > 63:
        order[:count] = np.argsort(cells, kind="stable")
        cells[:] = cells[order[:count]]
        return order
    # Sorting values that carry their own positions is several times as fast as an argsort.
    threads.run_range(ctx, loops.sites.tag_positions.over_range(cells, position_bits), count, count)
    _sort(ctx, cells)
    threads.run_range(ctx, loops.sites.untag_positions.over_range(cells, position_bits, order), count, count)
    return order


def _sort(ctx: Context, values: Array) -> None:
    """Split at medians until each thread has a piece, and then sort the pieces."""
    pieces, thread_count = [values], threads.thread_count(ctx, SORT_COST * len(values))
    while len(pieces) < thread_count:
        threads.run_jobs(ctx, len(pieces), lambda piece: piece.partition(len(piece) // 2), zip(pieces))
        pieces = [half for piece in pieces for half in np.split(piece, [len(piece) // 2])]
    threads.run_jobs(ctx, thread_count, np.ndarray.sort, zip(pieces))


def rank_cells(ctx: Context, cells: Array, order: Array, ranks: Array) -> tuple[Array, Array]:
    """Give `ranks[order[i]]` the rank of the sorted `cells[i]`. Return the distinct cells, and the offset of each."""
    thread_count = threads.thread_count(ctx, RANK_COST * len(cells))
    # Each cut moves back to where its cell starts, so that no two jobs share a rank.
    inner = threads.even_cuts(len(cells), thread_count)[1:-1]
    cuts = sorted({0, *cells.searchsorted(cells[inner]).tolist(), len(cells)})

    def count_distinct(first: int, last: int) -> int:
        return 1 + int(np.count_nonzero(cells[first + 1 : last] != cells[first : last - 1]))

    *before, total = threads.running_totals(ctx, thread_count, count_distinct, cuts)
    distinct, offsets = np.empty(total, np.int64), np.empty(total + 1, np.int64)
    offsets[0] = 0
    job = functools.partial(loops.sites.rank_cells, cells, order, ranks, distinct, offsets[1:])
    threads.run_jobs(ctx, thread_count, job, zip(before, cuts[:-1], cuts[1:], strict=True))
    return distinct, offsets


def number_cells(ctx: Context, cells: Array, limit: int) -> tuple[Array, Array]:
    """Return the distinct `cells` in ascending order, and the rank of each cell among them. It overwrites `cells`."""
    count, ranks = len(cells), np.empty(len(cells), np.int32)
    if limit > BITS_PER_CELL * count:
        return rank_cells(ctx, cells, sort_cells(ctx, cells, limit), ranks)[0], ranks
    words, before = np.zeros(limit // 64 + 1, np.int64), np.empty(limit // 64 + 1, np.int32)
    distinct = np.empty(loops.sites.mark_cells(cells, count, words, len(words), before), np.int64)
    job = loops.sites.rank_marked.over_range(cells, words, before, ranks, distinct)
    threads.run_range(ctx, job, count, RANK_COST * count)
    return distinct, ranks


def sites_of(ctx: Context, cells: Array, grid: tuple[int, ...], dtype: Any) -> Tensor:
    """Return the frozen coordinates of ascending cells."""
    sites = np.empty((len(grid), len(cells)), dtype)
    job = loops.sites.unflatten.over_range(cells, len(cells), np.array(grid, np.int64), len(grid), sites)
    threads.run_range(ctx, job, len(cells), sites.size)
    return ctx.frozen(sites)
