"""How every reference kernel is registered, and the precision in which it computes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

import phikernels as phi

Array: TypeAlias = NDArray[Any]
F = TypeVar("F", bound=Callable[..., Any])

FLOATS = ("float16", "bfloat16", "float32", "float64")
NUMBERS = (*FLOATS, "int32", "int64")
REDUCTIONS = {"SUM": np.add, "MEAN": np.add, "MIN": np.minimum, "MAX": np.maximum}


def kernel(op: str, *layouts: phi.Layout, dtypes: Sequence[str] = FLOATS) -> Callable[[F], F]:
    def register(function: F) -> F:
        # NaN and overflow are results here, not accidents to warn about.
        quiet = np.errstate(all="ignore")(function)
        for layout in layouts or (phi.Layout.ANY,):
            # The prefix finds the built-in op even where a plugin has taken its name.
            phi.register_kernel(f"phi.{op}", backend="reference", layout=layout, dtypes=dtypes)(quiet)
        return quiet

    return register


def wide(value: phi.Tensor, rows: Any = ...) -> Array:
    """Copy the values, or some rows, to float64 or int64, so that the oracle's own rounding does not count."""
    data: Array = value.data[rows]
    return data.astype(np.int64 if data.dtype.kind in "iu" else np.float64)


def rows_of(array: Array) -> Array:
    """`array` with all axes but the first flattened into one."""
    return array.reshape(len(array), math.prod(array.shape[1:]))


def reduce_rows(reduction: np.ufunc, rows: Array, groups: Array, count: int) -> Array:
    """For each of `count` groups, the reduction of its rows, or 0 if it has none."""
    out = np.zeros((count, *rows.shape[1:]), rows.dtype)
    order = np.argsort(groups, kind="stable")
    present, starts = np.unique(groups[order], return_index=True)
    out[present] = reduction.reduceat(rows[order], starts, axis=0)
    return out


def divide_rows(totals: Array, counts: Array) -> Array:
    """Divide each row by `max(count, 1)`. Integers truncate toward zero, and never pass through floating point."""
    divisors = np.maximum(counts, 1).astype(np.int64)[:, None]
    quotient: Array = (
        totals / divisors
        if totals.dtype.kind == "f"
        else totals // divisors + ((totals < 0) & (totals % divisors != 0))
    )
    return quotient


def mean_rows(rows: Array, groups: Array, count: int) -> Array:
    """Average each group's rows. Integers are added as Python's, since their sum may not fit where their mean does."""
    totals = reduce_rows(np.add, rows.astype(object) if rows.dtype.kind == "i" else rows, groups, count)
    return divide_rows(totals, np.bincount(groups, minlength=count)).astype(rows.dtype)


def tie_counts(wins: Array, groups: Array, count: int, ties: str) -> Array:
    """Return what each group's gradient is divided by, column by column. `wins` marks the rows that win."""
    counts = reduce_rows(np.add, wins.astype(np.int64), groups, count)
    return np.maximum(counts, 1) if ties == "split" else np.ones_like(counts)
