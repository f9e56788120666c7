"""Holds a rulebook on the device, in each of the forms that kernels read it in."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from phikernels_cuda import runtime
from phikernels_cuda.primitives.grouping import Groups, group
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import Program, constant

PROGRAM = Program("primitives/pairs")
MASK_BITS = constant("primitives/pairs.cu", "MASK_BITS")
V = TypeVar("V")

# A side of the pairs, named by its row in the table.
INPUT, OUTPUT = 1, 2
# In a window of more taps than this, most are absent, so memory should follow the pairs that there are.
LARGE_WINDOW = 5**3
# With more entries than this for each pair, a warp that takes 32 rows of `Neighbours` has seldom two at work.
MOST_ENTRIES_PER_PAIR = 64

# keep(key, build) returns build(), or what an earlier call with that key built.
Keep = Callable[[Hashable, Callable[[], Any]], Any]


def opposite(side: int) -> int:
    return INPUT + OUTPUT - side


class Neighbours(NamedTuple):
    """For each row of one side, the row that it meets under each tap."""

    sources: Array
    order: Array
    taps: int
    rows: int
    mirrored: bool = False


class RowLists(NamedTuple):
    """Row `r` has the pairs `order[offsets[r]:offsets[r + 1]]`, each with its tap and its row on the other side."""

    offsets: Array
    order: Array
    taps: Array
    sources: Array
    rows: int


class TapLists(NamedTuple):
    """The pairs of tap `t` are `starts[t]:starts[t + 1]` of `inputs` and `outputs`, which may be longer than needed."""

    inputs: Array
    outputs: Array
    starts: Array

    def rows_of(self, side: int) -> Array:
        return self.inputs if side == INPUT else self.outputs


class Pairs:
    """An int32 `[3, count]` table of (tap, input row, output row), ordered by tap. `keep` caches its other forms."""

    def __init__(
        self, table: Array, taps: int, in_rows: int, out_rows: int, keep: Keep = lambda key, build: build()
    ) -> None:
        self._table, self.taps, self._keep = table, taps, keep
        self.rows = {INPUT: in_rows, OUTPUT: out_rows}

    @classmethod
    def from_any_order(cls, given: Array, taps: int, in_rows: int, out_rows: int) -> "Pairs":
        table, ordered = runtime.cast(given, np.int32), runtime.empty(given.shape, np.int32)
        PROGRAM()("reorder_columns", table.size, table, runtime.stable_order(table[0]), *table.shape, ordered)
        return cls(ordered, taps, in_rows, out_rows)

    @property
    def table(self) -> Array:
        return self._table

    @property
    def count(self) -> int:
        return int(self.table.shape[1])

    def _form(self, key: Hashable, build: Callable[[], V]) -> V:
        form: V = self._keep(key, build)
        return form

    def by_row(self, side: int) -> Groups:
        """Group the pairs by their row on one side."""
        return self._form(("by_row", side), lambda: group(self.table[side], self.rows[side], self.taps))

    def by_tap(self) -> TapLists:
        return TapLists(self.table[INPUT], self.table[OUTPUT], self._form("tap_starts", self._find_tap_starts))

    def tap_starts_on_host(self) -> list[int]:
        """Return `by_tap().starts`, for which the host waits once."""
        return self._form("tap_starts_on_host", lambda: list(map(int, runtime.download(self.by_tap().starts))))

    def _find_tap_starts(self) -> Array:
        starts = runtime.empty(self.taps + 1, np.int64)
        PROGRAM()("find_tap_starts", starts.size, self.table[0], self.count, self.taps, starts)
        return starts

    def row_lists(self, side: int) -> RowLists | None:
        """Return what takes the place of `neighbours` where those would be nearly all empty."""
        if self.taps <= LARGE_WINDOW or self.taps * self.rows[side] <= MOST_ENTRIES_PER_PAIR * self.count:
            return None
        segments, order = self.by_row(side)
        return RowLists(segments.offsets, order, self.table[0], self.table[opposite(side)], self.rows[side])

    def neighbours(self, side: int) -> Neighbours:
        return self._form(("neighbours", side), lambda: _with_like_rows_together(self._sources(side)))

    def _sources(self, side: int) -> Array:
        """Return `[taps, rows]`: the row plus one that each row of `side` meets, or 0."""
        table, rows = self.table, self.rows[side]
        sources = runtime.zeros((self.taps, rows), np.int32)
        PROGRAM()("fill_sources", self.count, table[0], table[opposite(side)], table[side], self.count, rows, sources)
        return sources


def _with_like_rows_together(sources: Array) -> Neighbours:
    launch, (taps, rows) = PROGRAM(), sources.shape
    masks, uses = runtime.empty(rows, np.int32), runtime.zeros(MASK_BITS, np.int32)
    launch("mark_taps", rows, sources, taps, rows, masks, uses)
    launch("rank_masks", rows, uses, rows, masks)
    order, ordered = runtime.stable_order(masks), runtime.empty(sources.shape, np.int32)
    launch("reorder_columns", sources.size, sources, order, taps, rows, ordered)
    return Neighbours(ordered, order, taps, rows)
