"""Finds the least and the greatest value in each column of a matrix."""

import numpy as np

from phikernels_cuda import runtime
from phikernels_cuda.primitives.common import FLOATS
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import Program, divide_up

PROGRAM = Program("primitives/extremes", FLOATS)
# Each thread ends with two atomics on its column's keys, so it should first read many rows.
ROWS_PER_THREAD, MOST_TEAMS = 32, 4096


def column_extremes(values: Array) -> Array:
    """Return `[2, columns]` for floats that have at least one row. A NaN in a column becomes one of its extremes."""
    launch, (rows, columns) = PROGRAM(values.dtype), values.shape
    packed = values if values.flags.c_contiguous else runtime.copy(values)
    teams, keys = min(divide_up(rows, ROWS_PER_THREAD), MOST_TEAMS), runtime.zeros((2, columns), np.int64)
    launch("find_extreme_keys", teams * columns, packed, rows, columns, teams, keys)
    extremes = runtime.empty((2, columns), values.dtype)
    launch("decode_keys", 2 * columns, keys, columns, extremes)
    return extremes
