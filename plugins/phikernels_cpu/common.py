"""What every family needs: registration, and the dtypes in which it computes."""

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


def kernel(op: str, layout: phi.Layout = phi.Layout.ANY, dtypes: Sequence[str] = FLOATS) -> Callable[[F], F]:
    return phi.register_kernel(op, backend="cpu", layout=layout, dtypes=dtypes)


def accumulator(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The half types add up in float32, and integers in int64."""
    return np.dtype(np.int64 if dtype.kind == "i" else np.float64 if dtype.itemsize == 8 else np.float32)


def row_width(array: Array) -> int:
    return math.prod(array.shape[1:])
