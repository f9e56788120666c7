"""Rulebooks: which input row meets which output row under each tap."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import phikernels as phi
from phikernels import Context, Geometry, Layout, Rulebook, Tensor
from phikernels_reference import common
from phikernels_reference.common import Array


@common.kernel("window_pairs", Layout.SPARSE_COO)
def window_pairs(ctx: Context, x: Tensor, **window: Any) -> tuple[Tensor, Tensor]:
    rulebook = rulebook_for(x, ctx.geometry)
    return rulebook.on_outputs(np.empty((rulebook.out_sites.shape[1], 0), x.dtype)), rulebook.as_table()


def rulebook_for(x: Tensor, geometry: Geometry) -> Rulebook:
    sites = x.indices
    table, new_sites = sites.cached(("reference", geometry), lambda: _build(sites, geometry), evictable=True)
    return Rulebook(sites, geometry, sites if new_sites is None else new_sites, lambda: table)


def _build(sites: Tensor, geometry: Geometry) -> tuple[Array, Tensor | None]:
    """The table, and the output sites unless they are the input's."""
    # Sites that were built with check=False are checked now; for any others this is remembered.
    phi.sparse_coo(sites, np.empty((sites.shape[1], 0)), (*geometry.grid, 0))
    hits = (_hits(sites.data, geometry, tap) for tap in range(geometry.volume))
    if geometry.subm:
        own_cells = np.ravel_multi_index(tuple(sites.data), _addressable(geometry))
        order = np.argsort(own_cells)

        def on_sites(taps: Array, in_rows: Array, cells: Array) -> Array:
            out_rows = order[np.searchsorted(own_cells, cells, sorter=order).clip(max=len(order) - 1)]
            return np.array([taps, in_rows, out_rows], np.int32)[:, own_cells[out_rows] == cells]

        # Each tap's misses are dropped before the next is tried, so that memory follows the pairs.
        return np.concatenate([on_sites(*each) for each in hits], axis=1), None

    taps, in_rows, cells = np.concatenate(list(hits), axis=1)
    out_cells, out_rows = np.unique(cells, return_inverse=True)
    out_sites = np.array(np.unravel_index(out_cells, _addressable(geometry)), sites.dtype)
    return np.array([taps, in_rows, out_rows], np.int32), phi.tensor(out_sites).freeze()


def _addressable(geometry: Geometry) -> tuple[int, ...]:
    """The output grid, with a batch of at least one, which NumPy needs even to flatten no sites."""
    return tuple(max(extent, 1) for extent in geometry.out_grid)


def _hits(sites: Array, geometry: Geometry, tap: int) -> Array:
    """Return (tap, input row, flat output cell) for each site that this tap takes to an output."""
    offset = np.array(np.unravel_index(tap, geometry.kernel_sizes)) * geometry.dilations - geometry.paddings
    if geometry.transposed_shape is None:
        outputs, remainders = np.divmod(sites[1:].T - offset, geometry.strides)
    else:
        outputs = sites[1:].T * np.array(geometry.strides) + offset
        remainders = np.zeros_like(outputs)
    rows = np.flatnonzero(((remainders == 0) & (outputs >= 0) & (outputs < geometry.out_grid[1:])).all(axis=1))
    cells = np.ravel_multi_index((sites[0, rows], *outputs[rows].T), _addressable(geometry))
    return np.array([np.full(len(rows), tap), rows, cells], np.int64)


def table_for_gradient(x: Tensor, given: Tensor | None, geometry: Geometry, **outputs: Tensor) -> Array:
    def find() -> tuple[Array, Rulebook]:
        rulebook = rulebook_for(x, geometry)
        return rulebook.data, rulebook

    return Rulebook.for_gradient(given, find, np.asarray, **outputs).astype(np.int64)


def by_tap(table: Array) -> Iterator[tuple[int, Array, Array]]:
    """Each tap, with its input rows and output rows. No row occurs twice under one tap."""
    taps, in_rows, out_rows = table[:, np.argsort(table[0], kind="stable")]
    present, starts, counts = np.unique(taps, return_index=True, return_counts=True)
    for tap, start, stop in zip(present, starts, starts + counts, strict=True):
        yield tap, in_rows[start:stop], out_rows[start:stop]
