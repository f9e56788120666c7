"""Describes the arrays that kernels work on, and the dtypes in which they compute."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def accumulator(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The half types add up in float32, and integers in int64."""
    return np.dtype(np.int64 if dtype.kind == "i" else np.float64 if dtype.itemsize == 8 else np.float32)


def row_width(array: Array) -> int:
    return math.prod(array.shape[1:])
