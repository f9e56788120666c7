"""Builds rulebooks, once for each set of sites and geometry."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import phikernels as phi
from phikernels import Context, Geometry, Rulebook, Tensor
from phikernels_cpu import loops
from phikernels_cpu.primitives import sites, tables
from phikernels_cpu.runtime import threads
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.pairs import Pairs

# Testing one site against one tap takes about as long as streaming this many elements.
SEARCH_COST = 4


class Routes(NamedTuple):
    """The pairs from inputs to outputs, and the same pairs the other way."""

    forward: Pairs
    backward: Pairs


def find(ctx: Context, x: Tensor, geometry: Geometry) -> tuple[Routes, Rulebook]:
    indices, build = x.indices, _submanifold if geometry.subm else _regular
    routes, new_sites = indices.cached((find, geometry), lambda: build(ctx, indices.data, geometry))
    return routes, Rulebook(indices, geometry, new_sites or indices, lambda: tables.to_table(routes.backward))


def for_gradient(ctx: Context, x: Tensor, rulebook: Tensor | None, geometry: Geometry, **outputs: Tensor) -> Routes:
    """A returned rulebook is known to match the sites and geometry, so our own form of it serves instead."""
    if rulebook is None or isinstance(rulebook, Rulebook):
        routes, own = find(ctx, x, geometry)
        own.check_outputs(**outputs)
        return routes
    taps, inputs, out_rows = rulebook.data
    forward = tables.from_table(taps, inputs, out_rows, geometry.volume, outputs["out_grad"].shape[0])
    return Routes(forward, tables.from_table(taps, out_rows, inputs, geometry.volume, len(x.data)))


def on_output_sites(rulebook: Rulebook, x: Tensor, values: Array) -> Tensor:
    if rulebook.geometry.subm:
        return x.with_values(values)
    return phi.sparse_coo(rulebook.out_sites, values, (*rulebook.geometry.out_grid, values.shape[1]), check=False)


def _sorted_cells(ctx: Context, indices: Array, geometry: Geometry) -> tuple[Array, Array | None]:
    """The sites' cells, ascending and followed by sentinels, and the row of each unless they came sorted.

    The grid is padded, so that a neighbour past the end of one line is never mistaken for a site on the next.
    """
    count, padded = indices.shape[1], _padded_grid(geometry)
    cells = np.empty(count + loops.windows.SENTINELS, np.int64)
    cells[count:] = np.iinfo(np.int64).max
    inside, ascending = loops.sites.flatten(indices, count, geometry.grid, padded, cells)
    order = None if ascending or not inside else sites.sort_cells(ctx, cells[:count], math.prod(padded))[:count]
    if not inside or (order is not None and (cells[1:count] == cells[: count - 1]).any()):
        # These sites were built with check=False. Checking them now raises the usual error.
        phi.sparse_coo(indices, np.empty((count, 0)), (*geometry.grid, 0))
    return cells, order


def _padded_grid(geometry: Geometry) -> tuple[int, ...]:
    return (geometry.grid[0], *(n + 2 * pad for n, pad in zip(geometry.grid[1:], geometry.paddings, strict=True)))


def _search_lines(
    ctx: Context, count: int, line_taps: list[int], lists: int, search: Callable[..., None]
) -> tuple[list[Array], Array]:
    """Run `search(line, *lists, ends)` for each line of taps, with room for every site under each tap.

    Returns what was found: the first list of every tap, then the second if there is one; and each tap's count.
    """
    found: list[list[Array]] = [[] for _ in line_taps]

    def job(line: int) -> None:
        room = np.empty((lists, line_taps[line] * (count + 1)), np.int32)
        starts = np.arange(line_taps[line]) * (count + 1)
        ends = starts.copy()
        search(line, *room, ends)
        found[line] = [room[:, start:end].copy() for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]

    thread_count = threads.thread_count(ctx, SEARCH_COST * count * sum(line_taps))
    threads.run_jobs(ctx, thread_count, job, zip(range(len(line_taps))))
    by_tap = list(itertools.chain.from_iterable(found))
    counts = np.array([each.shape[1] for each in by_tap], np.int64)
    return [each[side] for side in range(lists) for each in by_tap], counts


def _submanifold(ctx: Context, indices: Array, geometry: Geometry) -> tuple[Routes, None]:
    """Only the taps before the centre are searched: those after it have the same pairs, the other way round."""
    count, (cells, order) = indices.shape[1], _sorted_cells(ctx, indices, geometry)
    (_, _, height, width), (_, kh, kw) = _padded_grid(geometry), geometry.kernel_sizes
    (dz, dy, dx), (pz, py, px) = geometry.dilations, geometry.paddings
    whole_lines, remainder = divmod(geometry.volume // 2, kw)
    line_taps = [kw] * whole_lines + [remainder] * (remainder > 0)

    def search(line: int, inputs: Array, outputs: Array, ends: Array) -> None:
        shift = ((line // kh * dz - pz) * height + line % kh * dy - py) * width - px
        loops.windows.match_neighbours(cells, count, shift, dx, len(ends), inputs, outputs, ends)

    lists, counts = _search_lines(ctx, count, line_taps, 2, search)
    # The centre's list, which pairs each site with itself, comes first.
    ranks = np.concatenate([np.arange(count, dtype=np.int32), *lists])
    input_starts = count + np.cumsum(counts) - counts
    starts = np.concatenate([input_starts, [0], input_starts[::-1] + counts.sum()])
    mirrored, counts = starts[::-1].copy(), np.concatenate([counts, [count], counts[::-1]])
    rows = ranks if order is None else order.take(ranks)
    forward = Pairs(rows, starts, ranks, mirrored, counts, len(counts), rows[:count])
    return Routes(forward, forward._replace(source_starts=mirrored, target_starts=starts)), None


def _regular(ctx: Context, indices: Array, geometry: Geometry) -> tuple[Routes, Tensor]:
    """Find the inputs of each tap, and then number the outputs by sorting the cells that they land on."""
    count, (_, order) = indices.shape[1], _sorted_cells(ctx, indices, geometry)
    ordered = indices if order is None else indices.take(order, axis=1)
    (kd, kh, kw), out_grid = geometry.kernel_sizes, geometry.out_grid
    axes = [_axis(ordered[1 + axis], geometry, axis) for axis in range(3)]

    def search(line: int, inputs: Array, ends: Array) -> None:
        on_line = np.empty(count + 1, np.int32)
        loops.windows.select_inputs(*axes, *divmod(line, kh), count, kw, on_line, inputs, ends)

    lists, counts = _search_lines(ctx, count, [kw] * (kd * kh), 1, search)
    inputs, starts = np.concatenate(lists), np.concatenate([[0], np.cumsum(counts)])
    del lists
    if len(inputs) > np.iinfo(np.int32).max:
        raise phi.InvalidArgumentError(f"x and this kernel make {len(inputs):,} pairs, past the limit of 2**31 - 1")

    # Cells are linear in coordinates, so a pair's output cell is its site's part less its tap's.
    origins, tap_shifts = ordered[0].astype(np.int64), np.zeros(1, np.int64)
    for axis in axes:
        origins *= axis.out_extent
        origins += axis.quotients
        tap_shifts = np.add.outer(tap_shifts * axis.out_extent, axis.tap_quotients).ravel()
    cells, outputs = np.empty(len(inputs), np.int64), np.empty(len(inputs), np.int32)
    job = loops.windows.output_cells.over_range(origins, tap_shifts, starts, inputs, cells)
    threads.run_range(ctx, job, len(counts), SEARCH_COST * len(inputs))
    out_count = loops.sites.rank_cells(cells, sites.sort_cells(ctx, cells, math.prod(out_grid)), len(cells), outputs)

    in_rows, in_order = (inputs, np.arange(count, dtype=np.int32)) if order is None else (order.take(inputs), order)
    forward = Pairs(in_rows, starts, outputs, starts, counts, len(counts), np.arange(out_count, dtype=np.int32))
    backward = forward._replace(rows=outputs, ranks=inputs, order=in_order)
    return Routes(forward, backward), sites.sites_of(ctx, cells[:out_count], out_grid, indices.dtype)


def _axis(coordinates: Array, geometry: Geometry, axis: int) -> Any:
    stride = geometry.strides[axis]
    remainders = np.add(coordinates, geometry.paddings[axis], dtype=np.int32, casting="unsafe")
    quotients = remainders // stride
    remainders -= quotients * stride
    reaches = np.arange(geometry.kernel_sizes[axis]) * geometry.dilations[axis]
    return loops.windows.Axis(quotients, remainders, *np.divmod(reaches, stride), geometry.out_grid[1 + axis])
