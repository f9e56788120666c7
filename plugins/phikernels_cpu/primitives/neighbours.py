"""Searches a set of sites for the pairs that a window makes, and refuses too many before storing any."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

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
SEARCH_COST = 4
# One search serves up to this many taps along x, and needs room for every site under each.
TAPS_AT_ONCE = 8


class _Search(NamedTuple):
    """The sites `first:last`, against `taps` taps along x from the tap `start`, which is (kz, ky, kx)."""

    start: tuple[int, int, int]
    taps: int
    first: int
    last: int


def submanifold(ctx: Context, indices: Array, geometry: Geometry) -> Routes:
    """Pair the sites with each other. The taps after the centre have the pairs of those before it, reversed."""
    count, (cells, order) = indices.shape[1], _sorted_cells(ctx, indices, geometry)
    _, _, height, width = _padded_grid(geometry)
    (dz, dy, dx), (pz, py, px) = geometry.dilations, geometry.paddings

    def match(search: _Search, inputs: Array, outputs: Array, ends: Array) -> None:
        (kz, ky, kx), taps, first, last = search
        shift = ((kz * dz - pz) * height + ky * dy - py) * width + kx * dx - px
        ahead = int(cells.searchsorted(cells[first] + shift)) if first else 0
        loops.windows.match_neighbours(cells, ahead, shift, dx, taps, inputs, outputs, ends, first, last)

    # From one tap to the next a search steps over every site between them, so distant taps are searched alone.
    searches = _searches(ctx, geometry, count, geometry.volume // 2, TAPS_AT_ONCE if dx <= TAPS_AT_ONCE else 1)
    if count * geometry.volume > MAX_PAIRS:
        _check_pairs(count + 2 * _count_only(ctx, searches, match))
    # The centre's list, which pairs each site with itself, comes first.
    ranks, counts = _collect(ctx, searches, 2, match, np.arange(count, dtype=np.int32))
    input_starts = count + np.cumsum(counts) - counts
    starts = np.concatenate([input_starts, [0], input_starts[::-1] + counts.sum()])
    mirrored, counts = starts[::-1].copy(), np.concatenate([counts, [count], counts[::-1]])
    rows = _rows_of(ctx, ranks, order)
    forward = Pairs(rows, starts, ranks, mirrored, counts, len(counts), rows[:count])
    return Routes(forward, forward._replace(source_starts=mirrored, target_starts=starts))


def regular(ctx: Context, indices: Array, geometry: Geometry) -> tuple[Routes, Tensor]:
    """Find the inputs of each tap, and then number the outputs by sorting the cells that they land on."""
    count, (_, order), out_grid = indices.shape[1], _sorted_cells(ctx, indices, geometry), geometry.out_grid
    axes, origins = _divide_by_strides(ctx, indices, order, geometry)
    if count * geometry.volume > MAX_PAIRS:
        _check_pairs(int(np.prod(list(map(_taps_that_land, axes)), axis=0).sum()))

    def select(search: _Search, inputs: Array, ends: Array) -> None:
        start, taps, first, last = search
        on_line = np.empty(last - first + 1, np.int32)
        loops.windows.select_inputs(*axes, start, taps, on_line, inputs, ends, first, last)

    inputs, counts = _collect(ctx, _searches(ctx, geometry, count, geometry.volume, TAPS_AT_ONCE), 1, select)
    starts = np.concatenate([[0], np.cumsum(counts)])
    # Cells are linear in coordinates, so a pair's output cell is its site's part less its tap's.
    tap_shifts = np.zeros(1, np.int64)
    for axis in axes:
        tap_shifts = np.add.outer(tap_shifts * axis.out_extent, axis.tap_quotients).ravel()
    cells, outputs = np.empty(len(inputs), np.int64), np.empty(len(inputs), np.int32)
    job = loops.windows.output_cells.over_range(origins, tap_shifts, starts, inputs, cells)
    threads.run_range(ctx, job, len(counts), SEARCH_COST * len(inputs))
    out_cells, _ = sites.rank_cells(ctx, cells, sites.sort_cells(ctx, cells, math.prod(out_grid)), outputs)
    del cells

    out_order = np.arange(len(out_cells), dtype=np.int32)
    forward = Pairs(_rows_of(ctx, inputs, order), starts, outputs, starts, counts, len(counts), out_order)
    in_order = np.arange(count, dtype=np.int32) if order is None else order
    backward = forward._replace(rows=outputs, ranks=inputs, order=in_order)
    return Routes(forward, backward), sites.sites_of(ctx, out_cells, out_grid, indices.dtype)


def _check_pairs(pairs: int) -> None:
    if pairs > MAX_PAIRS:
        raise phi.InvalidArgumentError(f"x and this kernel make at least {pairs:,} pairs, past the limit of 2**31 - 1")


def _padded_grid(geometry: Geometry) -> tuple[int, ...]:
    return (geometry.grid[0], *(n + 2 * pad for n, pad in zip(geometry.grid[1:], geometry.paddings, strict=True)))


def _sorted_cells(ctx: Context, indices: Array, geometry: Geometry) -> tuple[Array, Array | None]:
    """Return the sites' cells, ascending and followed by sentinels, and the row of each unless they came sorted.

    The grid is padded, so that a neighbour past the end of one line is never mistaken for a site on the next.
    """
    count, padded = indices.shape[1], _padded_grid(geometry)
    cells, verdicts = np.empty(count + loops.windows.SENTINELS, np.int64), []
    cells[count:] = np.iinfo(np.int64).max
    flatten = loops.sites.flatten.over_range(indices, count, geometry.grid, padded, cells)
    # Each job starts one site early, to compare it with its own first.
    threads.run_range(ctx, lambda first, last: verdicts.append(flatten(max(first - 1, 0), last)), count, indices.size)
    inside, ascending = map(all, zip(*verdicts, strict=True))
    order = None if ascending or not inside else sites.sort_cells(ctx, cells[:count], math.prod(padded))[:count]
    if not inside or (order is not None and (cells[1:count] == cells[: count - 1]).any()):
        # These sites were built with check=False. Checking them now raises the usual error.
        phi.sparse_coo(indices, np.empty((count, 0)), (*geometry.grid, 0))
    return cells, order


def _rows_of(ctx: Context, ranks: Array, order: Array | None) -> Array:
    if order is None:
        return ranks
    rows = np.empty_like(ranks)

    def job(first: int, last: int) -> None:
        order.take(ranks[first:last], out=rows[first:last], mode="clip")

    threads.run_range(ctx, job, len(ranks), SEARCH_COST * len(ranks))
    return rows


def _divide_by_strides(
    ctx: Context, indices: Array, order: Array | None, geometry: Geometry
) -> tuple[list[Any], Array]:
    """Return a `loops.windows.Axis` for z, y and x, and the output cell of each site's quotients, in sorted order."""
    count, axes = indices.shape[1], []
    for size, gap, stride, extent in zip(
        geometry.kernel_sizes, geometry.dilations, geometry.strides, geometry.out_grid[1:], strict=True
    ):
        axes.append(
            loops.windows.Axis(*np.empty((2, count), np.int32), *np.divmod(np.arange(size) * gap, stride), extent)
        )
    origins = np.empty(count, np.int64)

    def job(first: int, last: int) -> None:
        batch, *coordinates = indices[:, first:last] if order is None else indices.take(order[first:last], axis=1)
        cells = origins[first:last]
        cells[:] = batch
        for axis, along, padding, stride in zip(axes, coordinates, geometry.paddings, geometry.strides, strict=True):
            remainders = np.add(along, padding, out=axis.remainders[first:last], casting="unsafe")
            quotients = np.floor_divide(remainders, stride, out=axis.quotients[first:last])
            remainders -= quotients * stride
            cells *= axis.out_extent
            cells += quotients

    threads.run_range(ctx, job, count, 2 * indices.size)
    return axes, origins


def _taps_that_land(axis: Any) -> Array:
    """Count, for each site, the taps along one axis that take it to an output."""
    # Remainders and quotients are below 2**31. As one sorted key, the taps that suit a site form a range.
    taps = np.sort((axis.tap_remainders << 32) + axis.tap_quotients)
    keys = (axis.remainders.astype(np.int64) << 32) + axis.quotients
    counts: Array = taps.searchsorted(keys, "right") - taps.searchsorted(keys - axis.out_extent, "right")
    return counts


def _searches(ctx: Context, geometry: Geometry, count: int, taps: int, at_once: int) -> list[list[_Search]]:
    """Cut the first `taps` taps into groups. Each group has one search for each stretch of the sites."""
    _, kh, kw = geometry.kernel_sizes
    groups = [
        ((*divmod(line // kw, kh), kx), min(at_once, kw - kx, taps - line - kx))
        for line in range(0, taps, kw)
        for kx in range(0, min(kw, taps - line), at_once)
    ]
    stretches = -(-threads.thread_count(ctx, SEARCH_COST * count * taps) // max(len(groups), 1))
    cuts = threads.even_cuts(count, stretches)
    return [[_Search(*group, *stretch) for stretch in itertools.pairwise(cuts)] for group in groups]


def _run(
    ctx: Context, groups: list[list[_Search]], lists: int, find: Callable[..., None], keep: Callable[..., None]
) -> None:
    """Call `find(search, *lists, ends)` with empty lists for each search, and `keep(search, found)` with each tap's."""

    def job(search: _Search) -> None:
        pitch = search.last - search.first + 1
        room, starts = np.empty((lists, search.taps * pitch), np.int32), np.arange(search.taps) * pitch
        ends = starts.copy()
        find(search, *room, ends)
        keep(search, [room[:, start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)])

    searches = list(itertools.chain.from_iterable(groups))
    work = SEARCH_COST * sum(each.taps * (each.last - each.first) for each in searches)
    threads.run_jobs(ctx, threads.thread_count(ctx, work), job, zip(searches))


def _count_only(ctx: Context, groups: list[list[_Search]], match: Callable[..., None]) -> int:
    sizes: list[int] = []

    def keep(_: _Search, found: list[Array]) -> None:
        sizes.append(sum(each.shape[1] for each in found))
        _check_pairs(2 * sum(sizes))

    _run(ctx, groups, 2, match, keep)
    return sum(sizes)


def _collect(
    ctx: Context, groups: list[list[_Search]], lists: int, find: Callable[..., None], *before: Array
) -> tuple[Array, Array]:
    """Join `before`, the first list of every tap, and then the second if there is one. Return each tap's count too."""
    found: dict[_Search, list[Array]] = {}
    _run(ctx, groups, lists, find, lambda search, views: found.update({search: [view.copy() for view in views]}))
    by_tap = [pieces for group in groups for pieces in zip(*map(found.pop, group), strict=True)]
    pieces = [*before, *(piece[side] for side in range(lists) for tap in by_tap for piece in tap)]
    starts = [0, *itertools.accumulate(map(len, pieces))]
    joined = np.empty(starts[-1], np.int32)

    def job(first: int, last: int) -> None:
        np.concatenate(pieces[first:last], out=joined[starts[first] : starts[last]])

    threads.run_range(ctx, job, len(pieces), len(joined))
    return joined, np.array([sum(piece.shape[1] for piece in tap) for tap in by_tap], np.int64)
