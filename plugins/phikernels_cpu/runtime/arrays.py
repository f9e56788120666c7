"""Describes the arrays that kernels work on, and the dtypes in which they compute."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from phikernels import Context

Array: TypeAlias = NDArray[Any]

# A sum over more taps or channels than this is taken in float64. In float32 its error could pass 1e-4.
LONG_SUM = 4096


def accumulator(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in which values are added: float32 for the half types, and int64 for integers."""
    return np.dtype(np.int64 if dtype.kind == "i" else np.float64 if dtype.itemsize == 8 else np.float32)


def zeros(ctx: Context, shape: tuple[int, ...], dtype: Any) -> Array:
    """Allocate zeros that start on a cache line, as those from `ctx.zeros` need not."""
    array: Array = ctx.empty(shape, dtype)
    # NumPy fills bytes with `memset`, and wider types with a slower loop.
    array.reshape(-1).view(np.uint8).fill(0)
    return array


def rounded(array: Array, dtype: Any) -> Array:
    """Convert to a narrower dtype. A value that is too large becomes an infinity, with no warning."""
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def row_width(array: Array) -> int:
    return math.prod(array.shape[1:])
