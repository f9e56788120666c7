"""The parts of sequence pooling that are not plain reductions."""

from phikernels_cpu.loops.segments import LOOKAHEAD, scaled
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.simd.compiler import Loop
from phikernels_cpu.simd.kinds import Strip
from phikernels_cpu.simd.vectors import (
    filled,
    filled_indices,
    lanes_of,
    leading,
    load,
    load_indices,
    prefetch,
    store,
    where,
)


@Loop
def find_maxima(
    x: Array, out: Array, max_index: Array, offsets: Array, width: int, strip: Strip, first: int, last: int
) -> None:
    """Each sequence's maximum and its row: the first NaN, or else the first among ties."""
    for sequence in range(first, last):
        start, stop = offsets[sequence], offsets[sequence + 1]
        for column in range(0, width, lanes_of(strip)):
            columns = leading(strip, width - column)
            best, best_rows = filled(0, columns), filled_indices(-1, columns)
            if start < stop:
                best, best_rows = load(x, start * width + column, columns), filled_indices(start, columns)
            for row in range(start + 1, stop):
                prefetch(x, (row + LOOKAHEAD) * width + column, columns)
                value = load(x, row * width + column, columns)
                wins = ((value > best) | (value != value)) & (best == best)
                best, best_rows = where(wins, value, best), where(wins, filled_indices(row, columns), best_rows)
            store(out, sequence * width + column, best, columns)
            store(max_index, sequence * width + column, best_rows, columns)


@Loop
def spread_gradients(
    reduction: int,
    out_grad: Array,
    max_index: Array | None,
    x_grad: Array,
    offsets: Array,
    width: int,
    strip: Strip,
    first: int,
    last: int,
) -> None:
    """Give each sequence's gradient to all its rows, scaled, or with `max_index` to the rows that it names."""
    for sequence in range(first, last):
        start, stop = offsets[sequence], offsets[sequence + 1]
        for column in range(0, width, lanes_of(strip)):
            columns, at = leading(strip, width - column), sequence * width + column
            grad = scaled(reduction, load(out_grad, at, columns), stop - start, columns)
            chosen = filled_indices(0, columns) if max_index is None else load_indices(max_index, at, columns)
            for row in range(start, stop):
                share = grad
                if max_index is not None:
                    share = where(chosen == filled_indices(row, columns), grad, filled(0, columns))
                store(x_grad, row * width + column, share, columns)
