"""How every cuda kernel is registered, and what they all use."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

import phikernels as phi
from phikernels_cuda.runtime import Array, Shared

F = TypeVar("F", bound=Callable[..., Any])
V = TypeVar("V")

FLOATS = ("float16", "bfloat16", "float32", "float64")
NUMBERS = (*FLOATS, "int32", "int64")


def kernel(op: str, layout: phi.Layout = phi.Layout.ANY, dtypes: Sequence[str] = FLOATS) -> Callable[[F], F]:
    return phi.register_kernel(op, backend="cuda", layout=layout, dtypes=dtypes)


def kept(index: phi.Tensor, key: Hashable, build: Callable[[], V]) -> V:
    """A plan that depends on `index` and `key` alone. On a frozen index it is built once, for every stream."""
    return index.cached(("cuda", key), lambda: Shared(build())).get() if index.frozen else build()


def accumulator(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """`Acc` in common.cuh."""
    return np.dtype(np.int64 if dtype.kind == "i" else np.float64 if dtype.itemsize == 8 else np.float32)


def width_of(array: Array) -> int:
    """The number of elements in a row."""
    return math.prod(array.shape[1:])
