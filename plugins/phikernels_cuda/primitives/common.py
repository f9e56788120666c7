"""Registers kernels, and caches what they derive from an index."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

import phikernels as phi
from phikernels_cuda import runtime
from phikernels_cuda.runtime import Array, Shared

F = TypeVar("F", bound=Callable[..., Any])
V = TypeVar("V")

FLOATS = ("float16", "bfloat16", "float32", "float64")
INDICES = ("int32", "int64")
NUMBERS = (*FLOATS, *INDICES)


def kernel(
    op: str, layout: phi.Layout = phi.Layout.ANY, dtypes: Sequence[str] = FLOATS, **options: Any
) -> Callable[[F], F]:
    # The prefix finds the built-in op even where a plugin has taken its name.
    return phi.register_kernel(f"phi.{op}", backend="cuda", layout=layout, dtypes=dtypes, **options)


def kept(index: phi.Tensor, key: Hashable, build: Callable[[], V], part: Hashable = None) -> V:
    """Return `build()`, which depends on `index`, `key` and `part` alone.

    A frozen index caches it, for use on any stream. The parts under one key are evicted together.
    """
    if not index.frozen:
        return build()
    parts: dict[Hashable, Shared[V]] = index.cached(("cuda", key), dict, evictable=True)
    if runtime.is_capturing():
        # What a graph builds has no values until it is replayed, so other calls must not find it.
        return parts[part].get_for_graph(index) if part in parts else build()
    return (parts.get(part) or parts.setdefault(part, Shared(build()))).get()


def accumulator(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in which kernels keep sums, which they call `Acc`."""
    return np.dtype(np.int64 if dtype.kind == "i" else np.float64 if dtype.itemsize == 8 else np.float32)


def width_of(array: Array) -> int:
    """Count the elements in a row."""
    return math.prod(array.shape[1:])
