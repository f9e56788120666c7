"""Rulebooks, built on the device. Memory follows the number of sites and pairs, not the grid."""

from typing import Any

import numpy as np

import phikernels as phi
from phikernels import Geometry, Rulebook, Tensor
from phikernels_cuda import runtime
from phikernels_cuda.primitives.grouping import group_distinct
from phikernels_cuda.primitives.pairs import OUTPUT, Pairs
from phikernels_cuda.runtime import Array, Shared
from phikernels_cuda.runtime.programs import WARP, Program, divide_up

PROGRAM = Program("primitives/windows", ("int32", "int64"))
# The rows that one warp looks through. As in windows.cu.
STRIP = 128
MAX_PAIRS = 2**31 - 1

# The struct CellTable in windows.cu.
CellTable = tuple[Array | None, Array | None, int]
NO_TABLE: CellTable = (None, None, 0)


def rulebook_for(x: Tensor, geometry: Geometry) -> tuple[Rulebook, Pairs]:
    sites = x.indices
    shared = sites.cached(("cuda", geometry), lambda: Shared(_build(sites, geometry)))
    pairs, new_sites = shared.get()
    return Rulebook(sites, geometry, new_sites or sites, lambda: shared.get()[0].table), pairs


def pairs_for_gradient(x: Tensor, rulebook: Tensor | None, geometry: Geometry, **outputs: Tensor) -> Pairs:
    if rulebook is not None and not isinstance(rulebook, Rulebook):
        _require_few_enough(rulebook.shape[1])
        return Pairs.from_any_order(rulebook.data, geometry.volume, x.data.shape[0], outputs["out_grad"].shape[0])
    own, pairs = rulebook_for(x, geometry)
    if rulebook is None:
        own.check_outputs(**outputs)
    return pairs


def on_output_sites(rulebook: Rulebook, values: Array) -> Tensor:
    return phi.sparse_coo(rulebook.out_sites, values, (*rulebook.geometry.out_grid, values.shape[1]), check=False)


def sites_at(cells: Array, grid: tuple[int, ...], dtype: Any) -> Tensor:
    sites = runtime.empty((4, cells.size), dtype)
    PROGRAM(dtype)("unflatten", cells.size, grid, cells, cells.size, sites)
    return phi.tensor(sites).freeze()


def _build(sites: Tensor, geometry: Geometry) -> tuple[Pairs, Tensor | None]:
    """The pairs, and the output sites unless they are the input's."""
    launch, rows = PROGRAM(sites.dtype), sites.shape[1]
    own_cells = hash_sites(sites.data, geometry.grid)
    if own_cells is None:
        # They were built with check=False. The check on the host names the row.
        phi.sparse_coo(sites.numpy(), np.empty((rows, 0)), (*geometry.grid, 0))
    window = (*geometry.out_grid, *geometry.kernel_sizes, *geometry.paddings, *geometry.dilations, *geometry.strides)
    tasks = geometry.volume * divide_up(rows, STRIP)
    search = (window, own_cells if geometry.subm else NO_TABLE, sites.data, rows, tasks)

    counts = runtime.empty(tasks, np.int32)
    launch("count_pairs", tasks * WARP, *search, counts)
    ends, count = runtime.running_sum(counts)
    _require_few_enough(count)
    table, out_cells = runtime.empty((3, count), np.int32), None if geometry.subm else runtime.empty(count, np.int64)
    launch("write_pairs", tasks * WARP, *search, ends, table, out_cells)
    if geometry.subm:
        return Pairs(table, geometry.volume, rows, rows), None
    occupied, _ = group_distinct(out_cells, table[OUTPUT])
    return Pairs(table, geometry.volume, rows, occupied.size), sites_at(occupied, geometry.out_grid, sites.dtype)


def hash_sites(sites: Array, grid: tuple[int, ...]) -> CellTable | None:
    """The sites by their cells, or None if one is repeated or outside the grid."""
    launch, rows = PROGRAM(sites.dtype), sites.shape[1]
    cells, faults = runtime.empty(rows, np.int64), runtime.zeros(1, np.int32)
    table = (cells, runtime.zeros(2 * rows, np.int32), 2 * rows)
    launch("flatten", rows, grid, sites, rows, cells)
    launch("insert_cells", rows, table, rows, faults)
    return None if runtime.download(faults)[0] else table


def _require_few_enough(pairs: int) -> None:
    if pairs > MAX_PAIRS:
        raise phi.InvalidArgumentError(f"the rulebook has {pairs:,} pairs, past the limit of {MAX_PAIRS:,} on a GPU")
