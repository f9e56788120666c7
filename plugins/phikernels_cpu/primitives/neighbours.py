"""Searches a set of sites for the pairs that a window makes, and refuses too many before storing any."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

import phikernels as phi
from phikernels import Context, Geometry, Tensor
from phikernels_cpu import loops
from phikernels_cpu.primitives import sites
from phikernels_cpu.runtime import threads
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.pairs import Pairs, Routes

MAX_PAIRS = 2**31 - 1
# Testing one site against one tap takes about as long as streaming this many elements.
SEARCH_COST = 2
# A search takes a stretch of sites, with room for the most pairs that they could make. This much room stays in the
# cache. Fewer sites would not pay for starting each tap's list, and the keys of more would leave the cache.
ROOM, LEAST_SITES, MOST_SITES = 1 << 18, 256, 8192
# From one tap to the next a merge steps over every site between them, so taps that are further apart merge alone.
NEAR_TAPS = 8

# `search(lists, lengths, first, last)` fills the lists of a stretch of sites, and returns their total length.
Search: TypeAlias = Callable[[Array, Array, int, int], int]


def submanifold(ctx: Context, indices: Array, geometry: Geometry) -> tuple[Routes, None]:
    """Pair the sites with each other. The taps after the centre have the pairs of those before it, reversed."""
    padded, shifts, source_lists = _centred_taps(geometry)
    count, taps, gap = indices.shape[1], len(source_lists), geometry.dilations[-1]
    cells, order = _sorted_cells(ctx, indices, geometry.grid, padded)
    at_once = geometry.kernel_sizes[-1] if gap <= NEAR_TAPS else 1
    search = functools.partial(loops.windows.match_neighbours, cells, shifts, len(shifts), at_once, gap)
    if count * taps > MAX_PAIRS:
        _count_pairs(ctx, search, count, taps)
    ranks, list_starts, lengths = _collect(ctx, search, count, taps, taps)
    starts, counts = list_starts[source_lists], lengths[source_lists]
    rows, mirrored = ranks if order is None else _rows_of(ctx, ranks, order), starts[::-1].copy()
    # The centre's list pairs each site with itself.
    in_order = rows[list_starts[-1] :]
    forward = Pairs(rows, starts, ranks, mirrored, counts, taps, in_order, len(rows))
    return Routes(forward, Pairs(rows, mirrored, ranks, starts, counts, taps, in_order, len(rows))), None


@functools.lru_cache(maxsize=64)
def _centred_taps(geometry: Geometry) -> tuple[tuple[int, ...], Array, Array]:
    """Return the padded grid, how many cells back each tap before the centre reads, and each tap's list of inputs.

    With padding, a neighbour past the end of one line is never mistaken for a site on the next.
    """
    padded = [extent + padding for extent, padding in zip(geometry.grid[1:], geometry.paddings, strict=True)]
    half = geometry.volume // 2
    inputs = 2 * np.arange(half)
    source_lists = np.concatenate([inputs, [2 * half], inputs[::-1] + 1])
    return (geometry.grid[0], *padded), -_tap_cells(_tap_offsets(geometry), padded)[:half], source_lists


def _tap_offsets(geometry: Geometry) -> list[Array]:
    axes = zip(geometry.kernel_sizes, geometry.dilations, geometry.paddings, strict=True)
    return [np.arange(size, dtype=np.int64) * gap - padding for size, gap, padding in axes]


def _tap_cells(coordinates: list[Array], extents: Any) -> Array:
    """Return a cell for each tap, from the coordinates of the taps along each axis."""
    cells = np.zeros(1, np.int64)
    for along, extent in zip(coordinates, extents, strict=True):
        cells = np.add.outer(cells * extent, along).ravel()
    return cells


def regular(ctx: Context, indices: Array, geometry: Geometry) -> tuple[Routes, Tensor]:
    """Find the inputs of each tap, and then number the cells that they land on. The windows may be transposed."""
    (axes, tap_shifts, most_per_site), count, out_grid = _strided_taps(geometry), indices.shape[1], geometry.out_grid
    _, order = _sorted_cells(ctx, indices, geometry.grid, geometry.grid)
    in_order = np.arange(count, dtype=np.int32) if order is None else order
    sorted_sites = indices if order is None else indices.take(order, axis=1)
    origins, taps = np.empty(count, np.uint64), len(tap_shifts)

    def keys_of(first: int, last: int) -> Array:
        keys = np.empty((axes.ndim, last - first), np.int64)
        loops.windows.find_keys(sorted_sites, count, axes, keys, origins, first, last)
        return keys

    def search(lists: Array, lengths: Array, first: int, last: int) -> int:
        kept = np.empty((axes.ndim, last - first + 1), np.int32), np.empty(axes.ndim + 1, np.int64)
        return int(loops.windows.select_inputs(keys_of(first, last), axes, taps, *kept, lists, lengths, first, last))

    if count * most_per_site > MAX_PAIRS:
        _check_pairs(_pairs_from_keys(keys_of(0, count), axes))
    inputs, starts, counts = _collect(ctx, search, count, taps, most_per_site)
    # Cells are linear in coordinates, so a pair's output cell is its site's part less its tap's.
    cells = np.empty(len(inputs), np.int64)
    job = loops.windows.output_cells.over_range(origins, tap_shifts, starts, counts, inputs, cells)
    threads.run_range(ctx, job, taps, SEARCH_COST * len(inputs))
    out_cells, outputs = sites.number_cells(ctx, cells, math.prod(out_grid))
    del cells

    rows = inputs if order is None else _rows_of(ctx, inputs, order)
    out_order = np.arange(len(out_cells), dtype=np.int32)
    forward = Pairs(rows, starts, outputs, starts, counts, taps, out_order, len(rows))
    backward = Pairs(outputs, starts, inputs, starts, counts, taps, in_order, len(rows))
    return Routes(forward, backward), sites.sites_of(ctx, out_cells, out_grid, indices.dtype)


@functools.lru_cache(maxsize=64)
def _strided_taps(geometry: Geometry) -> tuple[Any, Array, int]:
    """Return a `loops.windows.Axes`, each tap's part of an output cell, and the most outputs that one site has."""
    ones, offsets, extents = (1,) * len(geometry.strides), _tap_offsets(geometry), geometry.out_grid[1:]
    multipliers, divisors = ones, geometry.strides
    if geometry.transposed_shape is not None:
        multipliers, divisors, offsets = divisors, multipliers, [-each for each in offsets]
    quotients, remainders = zip(*map(np.divmod, offsets, divisors), strict=True)
    tap_keys = (np.concatenate(remainders) << 32) + np.concatenate(quotients)
    numbers = np.array([multipliers, divisors, extents, geometry.kernel_sizes], np.int64)
    axes = loops.windows.Axes(len(ones), *numbers, tap_keys)
    return axes, _tap_cells(list(quotients), extents).view(np.uint64), geometry.most_outputs_per_site


def _pairs_from_keys(keys: Array, axes: Any) -> int:
    """Count the pairs without listing them. On each axis, the keys of the taps that suit a site form a range."""
    pairs, tap_keys = np.ones(keys.shape[1], np.int64), np.split(axes.tap_keys, np.cumsum(axes.kernel_sizes)[:-1])
    for own, taps, extent in zip(keys, map(np.sort, tap_keys), axes.out_extents, strict=True):
        pairs *= taps.searchsorted(own, "right") - taps.searchsorted(own - extent, "right")
    return int(pairs.sum())


def _check_pairs(pairs: int) -> None:
    if pairs > MAX_PAIRS:
        raise phi.InvalidArgumentError(f"x and this kernel make at least {pairs:,} pairs, past the limit of 2**31 - 1")


def _sorted_cells(
    ctx: Context, indices: Array, grid: tuple[int, ...], padded: tuple[int, ...]
) -> tuple[Array, Array | None]:
    """Return the ascending cells in the `padded` grid, then sentinels, and each one's row unless they came sorted."""
    axes, count = indices.shape
    cells = np.empty(count + loops.windows.SENTINELS, np.int64)
    cells[count:] = 2**63 - 1
    inside, ascending = loops.sites.flatten(indices, axes, count, np.array(grid + padded, np.int64), cells)
    order = None if ascending or not inside else sites.sort_cells(ctx, cells[:count], math.prod(padded))[:count]
    if not inside or (order is not None and (cells[1:count] == cells[: count - 1]).any()):
        # These sites were built with check=False. Checking them now raises the usual error.
        phi.sparse_coo(indices, np.empty((count, 0)), (*grid, 0))
    return cells, order


def _rows_of(ctx: Context, ranks: Array, order: Array) -> Array:
    rows = np.empty_like(ranks)

    def job(first: int, last: int) -> None:
        order.take(ranks[first:last], out=rows[first:last], mode="clip")

    threads.run_range(ctx, job, len(ranks), 4 * len(ranks))
    return rows


def _stretches(ctx: Context, count: int, taps: int, most_per_site: int) -> tuple[int, int]:
    """Return the number of threads to search with, and the number of sites in a stretch."""
    thread_count = threads.thread_count(ctx, SEARCH_COST * count * taps)
    longest = min(max(ROOM // most_per_site, LEAST_SITES), MOST_SITES)
    stretches = -(-count // (longest * thread_count)) * thread_count
    return thread_count, -(-count // stretches) if count else 1


def _count_pairs(ctx: Context, search: Search, count: int, taps: int) -> None:
    """Run a submanifold search without keeping its lists, and raise as soon as they pass the limit."""
    (thread_count, step), totals = _stretches(ctx, count, taps, taps), []

    def job(first: int) -> None:
        lists, lengths = np.empty(taps * (step + 1), np.int32), np.empty(taps, np.int64)
        totals.append(search(lists, lengths, first, min(first + step, count)))
        _check_pairs(sum(totals))

    threads.run_jobs(ctx, thread_count, job, zip(range(0, count, step)))


def _collect(ctx: Context, search: Search, count: int, taps: int, most_per_site: int) -> tuple[Array, Array, Array]:
    """Search every stretch, and join the results into `taps` lists. Return them, and each one's start and length."""
    thread_count, step = _stretches(ctx, count, taps, most_per_site)
    stretches = range(max(-(-count // step), 1))
    lengths = np.empty((len(stretches), taps), np.int64)
    found: dict[int, Array] = {}

    def find(stretch: int) -> None:
        first, lists = stretch * step, np.empty(most_per_site * (step + 1), np.int32)
        found[stretch] = lists[: search(lists, lengths[stretch], first, min(first + step, count))].copy()

    threads.run_jobs(ctx, thread_count, find, zip(stretches))
    # The pieces lie list by list, and within a list stretch by stretch.
    ends = lengths.T.cumsum().reshape(taps, -1).T
    joined, places = np.empty(ends[-1, -1], np.int32), np.subtract(ends, lengths, order="C")

    def place(stretch: int) -> None:
        loops.windows.place_lists(found.pop(stretch), taps, lengths[stretch], places[stretch], joined)

    threads.run_jobs(ctx, threads.thread_count(ctx, len(joined)), place, zip(stretches))
    return joined, places[0].copy(), ends[-1] - places[0]
