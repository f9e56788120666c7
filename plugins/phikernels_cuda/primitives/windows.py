"""Builds rulebooks on the device. Memory follows the number of sites and taps, not the grid.

The host waits only to check new sites, and to learn how many output sites there are when they are not the input's.
"""

import math
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

import phikernels as phi
from phikernels import Geometry, Rulebook, Tensor
from phikernels_cuda import runtime
from phikernels_cuda.primitives.cells import MOST_AXES, CellTable, Grid, cell_table, require_valid, sites_at
from phikernels_cuda.primitives.common import INDICES, kept
from phikernels_cuda.primitives.pairs import INPUT, LARGE_WINDOW, OUTPUT, Keep, Neighbours, Pairs, TapLists
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import WARP, Program, constant, divide_up

__all__ = ["pairs_for_gradient", "rulebook_for", "sites_at"]

PROGRAM = Program("primitives/windows", INDICES, AXES=range(1, MOST_AXES))
STRIP = constant("primitives/windows.cu", "STRIP")
MAX_PAIRS = 2**31 - 1
# Past this many outputs for each site, it is better to wait for the true number of pairs than to take memory for the
# most that there could be.
MOST_READERS_ASSUMED = 32


class Window(NamedTuple):
    out_grid: Grid
    taps: int
    size: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    multiplier: tuple[int, ...]
    divisor: tuple[int, ...]

    @classmethod
    def of(cls, geometry: Geometry) -> "Window":
        _, sizes, paddings, dilations, strides, _, transposed_shape = geometry
        ones, unused = (1,) * len(sizes), (1,) * (MOST_AXES - 1 - len(sizes))
        axes = paddings, dilations, ones, strides
        if transposed_shape is not None:
            axes = tuple(map(operator.neg, paddings)), tuple(map(operator.neg, dilations)), strides, ones
        return cls(Grid.of(geometry.out_grid), geometry.volume, *[each + unused for each in (sizes, *axes)])


class Search(NamedTuple):
    window: Window
    outputs: CellTable
    sites: Array
    rows: int
    readers: Array | None = None
    order: Array | None = None

    @classmethod
    def of(cls, sites: Tensor, geometry: Geometry, out_sites: Tensor | None) -> "Search":
        outputs = CellTable(None, None, 0) if out_sites is None else cell_table(out_sites, geometry.out_grid)
        return cls(Window.of(geometry), outputs, sites.data, sites.shape[1])

    @property
    def tasks(self) -> int:
        return self.window.taps * divide_up(self.rows, STRIP)

    def launch(self, name: str, threads: int, *arguments: Any) -> None:
        PROGRAM(self.sites.dtype, self.window.out_grid.axes - 1)(name, threads, self, *arguments)

    def total_pairs(self) -> int:
        """Wait for the number of pairs, and raise if it is past the limit."""
        total = runtime.zeros(1, np.int64)
        self.launch("total_pairs", self.rows, total)
        return _within_limit(int(runtime.download(total)[0]))

    def counts(self) -> Array:
        counts = runtime.empty(self.tasks, np.int32)
        self.launch("count_pairs", self.tasks * WARP, counts)
        return counts

    def write_table(self, ends: Array, total: int) -> Array:
        table = runtime.empty((3, total), np.int32)
        if total:
            self.launch("write_pairs", self.tasks * WARP, ends, table[0], table[INPUT], table[OUTPUT], None)
        return table


class SubmanifoldPairs(Pairs):
    """The pairs of sites with themselves. Only `table` needs their number, so usual layers never wait for it."""

    def __init__(self, sites: Tensor, geometry: Geometry, keep: Keep) -> None:
        super().__init__(None, geometry.volume, sites.shape[1], sites.shape[1], keep)
        self._sites, self._geometry = sites, geometry

    def _search(self) -> Search:
        """Return a search, unless it would find too many pairs."""
        search = Search.of(self._sites, self._geometry, self._sites)
        if self.taps * search.rows > MAX_PAIRS:
            search.total_pairs()
        return search

    @property
    def table(self) -> Array:
        def build() -> Array:
            search = self._search()
            return search.write_table(*runtime.running_sum(search.counts()))

        return self._form("table", build)

    def by_tap(self) -> TapLists:
        """Gather the lists from the neighbours that the forward pass found, and so in their order of rows."""
        most = self.taps * self.rows[INPUT]
        if self.taps > LARGE_WINDOW or most > MAX_PAIRS:
            return super().by_tap()

        def build() -> TapLists:
            known = self.neighbours(INPUT)
            search = self._search()._replace(readers=known.sources, order=known.order)
            rows, starts = runtime.empty((2, most), np.int32), runtime.zeros(self.taps + 1, np.int64)
            ends = runtime.cumulative(search.counts())
            search.launch("write_pairs", search.tasks * WARP, ends, None, rows[0], rows[1], starts)
            return TapLists(rows[0], rows[1], starts)

        return self._form("by_tap", build)

    def row_lists(self, side: int) -> None:
        """Choosing them would take a wait for the number of pairs."""

    def neighbours(self, side: int) -> Neighbours:
        # The window is centred, so where one site reads another, that one reads it through the opposite tap.
        return super().neighbours(INPUT)._replace(mirrored=side == OUTPUT)

    def _sources(self, side: int) -> Array:
        search = self._search()
        readers = runtime.zeros((self.taps, search.rows), np.int32)
        search.launch("find_readers", (self.taps // 2 + 1) * divide_up(search.rows, STRIP) * WARP, readers)
        return readers


def rulebook_for(x: Tensor, geometry: Geometry) -> tuple[Rulebook, Pairs]:
    """Return the rulebook of the sites of `x`. Each of its forms is cached on them once it is needed."""
    sites = x.indices
    pairs, out_sites = _pairs_of(sites, geometry)

    def table() -> Array:
        # The caller may ask at any time, from any device and stream.
        with runtime.on_device(sites.place.device):
            return _pairs_of(sites, geometry)[0].table

    return Rulebook(sites, geometry, out_sites, table), pairs


def _pairs_of(sites: Tensor, geometry: Geometry) -> tuple[Pairs, Tensor]:
    def keep(key: Hashable, build: Callable[[], Any]) -> Any:
        return kept(sites, geometry, build, part=key)

    require_valid(sites, geometry.grid)
    if geometry.subm:
        return SubmanifoldPairs(sites, geometry, keep), sites
    table, out_sites = keep("outputs", lambda: _find_outputs(sites, geometry))
    return Pairs(table, geometry.volume, sites.shape[1], out_sites.shape[1], keep), out_sites


def pairs_for_gradient(x: Tensor, rulebook: Tensor | None, geometry: Geometry, **outputs: Tensor) -> Pairs:
    def from_table(table: Array) -> Pairs:
        _within_limit(table.shape[1])
        return Pairs.from_any_order(table, geometry.volume, x.data.shape[0], outputs["out_grad"].shape[0])

    return Rulebook.for_gradient(rulebook, lambda: rulebook_for(x, geometry)[::-1], from_table, **outputs)


def _find_outputs(sites: Tensor, geometry: Geometry) -> tuple[Array, Tensor]:
    """Return the table and the sorted output sites."""
    search = Search.of(sites, geometry, None)
    counts, total, cells = _output_cells(search, geometry)
    out_sites = sites_at(cells, geometry.out_grid, sites.dtype)
    return Search.of(sites, geometry, out_sites).write_table(runtime.cumulative(counts), total), out_sites


def _output_cells(search: Search, geometry: Geometry) -> tuple[Array, int, Array]:
    """Return each task's number of pairs, their total, and the sorted output cells."""
    readers = geometry.most_outputs_per_site
    most = readers * search.rows
    if readers > MOST_READERS_ASSUMED or most > MAX_PAIRS:
        most = search.total_pairs()
    room = min(most, math.prod(geometry.out_grid))
    seen, cells = runtime.zeros(2 * room, np.int64), runtime.empty(room, np.int64)
    totals, counts = runtime.zeros(2, np.int32), runtime.empty(search.tasks, np.int32)
    search.launch("find_output_cells", search.tasks * WARP, seen, seen.size, cells, totals, counts)
    total, outputs = runtime.download(totals).tolist()
    return counts, total, runtime.sorted_copy(cells[:outputs])


def _within_limit(pairs: int) -> int:
    if pairs > MAX_PAIRS:
        raise phi.InvalidArgumentError(f"the rulebook has {pairs:,} pairs, past the limit of {MAX_PAIRS:,} on a GPU")
    return pairs
