"""A rulebook's table on the device, with the other forms that kernels read it in."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from phikernels_cuda import runtime
from phikernels_cuda.primitives.grouping import Groups, group
from phikernels_cuda.runtime import Array, Shared
from phikernels_cuda.runtime.programs import Program

PROGRAM = Program("primitives/pairs")
V = TypeVar("V")

# A side of the pairs, named by its row in the table.
INPUT, OUTPUT = 1, 2


def opposite(side: int) -> int:
    return INPUT + OUTPUT - side


class Neighbours(NamedTuple):
    """The struct of that name in conv.cu."""

    sources: Array
    order: Array
    taps: int
    rows: int


class Pairs:
    """An int32 `[3, count]` table of (tap, input row, output row), ordered by tap. Each other form is built once."""

    def __init__(self, table: Array, taps: int, in_rows: int, out_rows: int) -> None:
        self.table, self.taps, self.count = table, taps, int(table.shape[1])
        self.rows = {INPUT: in_rows, OUTPUT: out_rows}
        self._forms: dict[Hashable, Shared[Any]] = {}

    @classmethod
    def from_any_order(cls, given: Array, taps: int, in_rows: int, out_rows: int) -> "Pairs":
        table, ordered = runtime.cast(given, np.int32), runtime.empty(given.shape, np.int32)
        PROGRAM()("reorder", table.size, table, runtime.stable_order(table[0]), table.shape[1], ordered)
        return cls(ordered, taps, in_rows, out_rows)

    def _form(self, key: Hashable, build: Callable[[], V]) -> V:
        if key not in self._forms:
            self._forms.setdefault(key, Shared(build()))
        form: V = self._forms[key].get()
        return form

    def by_row(self, side: int) -> Groups:
        """The pairs of each row of one side."""
        return self._form(("by_row", side), lambda: group(self.table[side], self.rows[side], self.taps))

    def tap_starts(self) -> Array:
        """The first pair of each tap, and then their count."""
        return self._form("tap_starts", self._find_tap_starts)

    def _find_tap_starts(self) -> Array:
        starts = runtime.empty(self.taps + 1, np.int64)
        PROGRAM()("find_tap_starts", starts.size, self.table[0], self.count, self.taps, starts)
        return starts

    def neighbours(self, side: int) -> Neighbours:
        """What each row of one side meets on the other, under each tap."""
        return self._form(("neighbours", side), lambda: self._find_neighbours(side))

    def _find_neighbours(self, side: int) -> Neighbours:
        launch, rows, count = PROGRAM(), self.rows[side], self.count
        taps, sources, targets = self.table[0], self.table[opposite(side)], self.table[side]
        masks = runtime.zeros(rows, np.int32)
        launch("mark_taps", count, taps, targets, count, masks)
        order, positions = runtime.stable_order(masks), runtime.empty(rows, np.int32)
        launch("invert", rows, order, rows, positions)
        neighbours = runtime.zeros((self.taps, rows), np.int32)
        launch("fill_neighbours", count, taps, sources, targets, count, positions, rows, neighbours)
        return Neighbours(neighbours, order, self.taps, rows)
